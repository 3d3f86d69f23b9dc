"""From measurements to a report."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from .._records.advice import Advisory, RuledOut
from .._records.measurements import Measurements
from .._records.report import Report, Stage
from .._records.units import count, duration, listing
from .._records.window import Window, no_pause, total
from . import curves, figures, stages, verdict, what_if
from .case import Case, as_ms, host_times_s, step_times_s
from .findings import Finding, Rule, as_advisory
from .gpu_time import gpu_time
from .rules import (
    crowding,
    gpu_memory,
    gpu_speed,
    gpu_transfer,
    host_lines,
    loader_stalls,
    overhead,
    ranks,
    runtime,
    trends,
    workers,
)

OnError = Callable[[str, BaseException], None]

_LEAST_STEPS = 3
# Specific rules come before general ones, which leave alone what has been accounted for.
RULES: tuple[Rule, ...] = (
    ranks.duplicated_loading,
    ranks.unsplit_sampler,
    loader_stalls.worker_restart,
    loader_stalls.slow_sampler,
    crowding.worker_threads,
    loader_stalls.slow_handover,
    loader_stalls.slow_samples,
    workers.supply,
    crowding.too_many_workers,
    loader_stalls.slow_loader,
    workers.innocent_loader,
    crowding.training_threads,
    runtime.debug_mode,
    runtime.recompilation,
    trends.slowing_down,
    runtime.varying_shapes,
    gpu_transfer.slow_transfer,
    host_lines.frequent_sync,
    overhead.slow_logging_calls,
    host_lines.tiny_ops,
    runtime.gc_pauses,
    overhead.slow_callbacks,
    host_lines.host_bound,
    gpu_memory.small_batch,
    runtime.padding_waste,
    overhead.validation_overhead,
    overhead.checkpoint_overhead,
    trends.memory_growth,
    gpu_memory.memory_spikes,
    gpu_memory.memory_pressure,
    gpu_speed.full_precision,
    gpu_speed.unfused_optimizer,
    gpu_speed.throttled,
    gpu_speed.shared_gpu,
    gpu_speed.gpu_unused,
    gpu_speed.data_parallel,
    ranks.straggler,
    ranks.missing_no_sync,
    ranks.communication_bound,
)


def _raise(part: str, error: BaseException) -> None:
    raise error


def diagnose(
    measured: Measurements, pause: Callable[[], None] = no_pause, on_error: OnError = _raise
) -> Report:
    """`pause` is called often, so that the caller can make way for other threads."""
    windows = [window for window in measured.windows if window.steps and window.wall_s > 0]
    whole = total(windows, pause)
    report = _timings(measured, windows, whole, pause)
    crash = gpu_memory.out_of_memory(measured)
    if crash and crash.code not in measured.ignore:
        advisory = Advisory(
            crash.code, "critical", crash.title, crash.evidence, crash.fix, ranks=[measured.rank]
        )
        report = replace(report, advisories=[advisory])
    if whole.steps < _LEAST_STEPS:
        seen = (
            f"only {count(report.steps, 'training step')}, too few to judge"
            if report.steps
            else "no training steps"
        )
        return replace(report, headline=f"The doctor saw {seen}.")
    parts = stages.split(windows)
    latest = parts[-1][0]
    case = Case(measured, latest, whole if len(parts) == 1 else total(latest, pause), pause)
    report = _advise(case, report, _stage_findings(parts, pause), on_error)
    try:
        return replace(
            report,
            faster_gpu_speedup=figures.faster_gpu_speedup(case),
            loaders=[figures.loader_activity(case, feed, whole.wall_s) for feed in case.feeds],
            stages=[_stage(part, change, pause) for part, change in parts] if len(parts) > 1 else [],
        )
    except Exception as error:
        on_error("describing the loaders", error)
        return report


def _timings(
    measured: Measurements, windows: list[Window], whole: Window, pause: Callable[[], None]
) -> Report:
    gpu, steady = gpu_time(whole), whole.steps > 0
    worker_counts = {loader.name: loader.num_workers for loader in measured.loaders}
    history = []
    for window in windows:
        history.append(curves.point(window, worker_counts))
        pause()
    heard = {summary.rank for summary in measured.ranks} - set(measured.silent_ranks)
    missing = [rank for rank in range(measured.world_size) if rank not in heard] if measured.ranks else []
    return Report(
        run_id=measured.run_id,
        verdict="inconclusive",
        steps=measured.startup.steps + whole.steps,
        clock="device" if gpu else "host",
        step_ms=as_ms(step_times_s(whole)) if steady else None,
        host_ms=as_ms(host_times_s(whole)) if gpu else None,
        gpu_idle_ms=as_ms(gpu.idle_s) if gpu and gpu.has_utilization else None,
        gpu_split_ms=figures.gpu_split(gpu, whole) if gpu else None,
        startup_steps=measured.startup.steps,
        startup_s=round(measured.startup.wall_s, 4),
        samples_per_s=round(whole.samples / whole.wall_s, 2) if whole.samples else None,
        positions_per_s=round(whole.positions / whole.wall_s, 2) if whole.positions else None,
        precision=measured.setup.precision,
        regions_ms=figures.per_step_ms(whole.regions_s, whole.steps) if steady else {},
        callbacks_ms=figures.per_step_ms(whole.spans_s, whole.steps) if steady else {},
        history=history,
        missing_ranks=missing,
        notes=_notes(measured, missing, without_utilization=gpu is not None and not gpu.has_utilization),
        measurements=measured,
    )


def _notes(measured: Measurements, missing_ranks: list[int], without_utilization: bool) -> list[str]:
    notes = list(measured.missing)
    if without_utilization:
        notes.append(
            "Without GPU utilization, events show the wait for data, but not idling inside other phases."
        )
    if not measured.machine.sees_runqueue and measured.loaders:
        notes.append(
            "This system doesn't tell how long a worker waits for a core, so that counts as blocked."
        )
    if missing_ranks:
        notes.append(f"No report, or no last one, came from rank {listing(missing_ranks)}.")
    if measured.error:
        notes.append(f"The run ended with {measured.error}.")
    return notes


def _stage(windows: list[Window], change: str, pause: Callable[[], None]) -> Stage:
    whole = total(windows, pause)
    return Stage(whole.first_step, whole.steps, as_ms(step_times_s(whole)), change)


def _stage_findings(parts: list[tuple[list[Window], str]], pause: Callable[[], None]) -> list[Finding]:
    if len(parts) < 2:
        return []
    before, now = (_stage(*part, pause) for part in parts[-2:])
    return [
        Finding(
            "workload-changed",
            None,
            f"The work changed near step {now.first_step:,}",
            f"The {now.change}, and a step from {duration(before.step_ms.total / 1e3)} to "
            f"{duration(now.step_ms.total / 1e3)}. The verdict and all gains are for the steps since then.",
            "Nothing, if you meant it to.",
        )
    ]


def _advise(case: Case, report: Report, found: list[Finding], on_error: OnError) -> Report:
    priced: list[tuple[Finding, Advisory]] = [(f, a) for f in found if (a := as_advisory(case, f))]
    ruled_out: list[RuledOut] = []
    for rule in RULES:
        try:
            for result in list(rule(case, found)):
                if isinstance(result, RuledOut):
                    ruled_out.append(result)
                elif advisory := as_advisory(case, result):
                    found = [*found, result]
                    priced.append((result, advisory))
        except Exception as error:
            on_error(f"the rule {rule.__name__}", error)
        case.pause()
    priced = [pair for pair in priced if not any(_replaces(other, pair) for other in priced)]
    priced.sort(key=lambda pair: _rank(pair[1]))
    judged, headline = verdict.judge(
        case, found, [f for f, advisory in priced if advisory.severity != "info"]
    )
    codes = {advisory.code for _, advisory in priced}
    priced = [pair for pair in priced if pair[1].code not in case.measured.ignore]
    small = [finding.cure for finding, advisory in priced if advisory.severity == "info" and finding.cure]
    return replace(
        report,
        verdict=judged,
        headline=headline,
        advisories=[
            *report.advisories,
            *(_with_ranks(case, finding, advisory) for finding, advisory in priced),
        ],
        info_speedup=what_if.speedup(case, what_if.together(small)).expected if small else None,
        ruled_out=[entry for entry in ruled_out if entry.code not in codes],
    )


def _replaces(one: tuple[Finding, Advisory], other: tuple[Finding, Advisory]) -> bool:
    same_loader = one[0].target is None or other[0].target in (None, one[0].target)
    outranked = one[1].severity == "info" and other[1].severity != "info"
    return other[0].code in one[0].replaces and same_loader and not outranked


def _rank(advisory: Advisory) -> tuple[Any, ...]:
    """By recoverable time. A warning without a figure stands for a crash, or for an unused GPU."""
    unpriced = {"critical": 100.0, "warning": 1.5, "info": 1.0}[advisory.severity]
    return advisory.severity == "info", -(advisory.speedup.expected if advisory.speedup else unpriced)


def _with_ranks(case: Case, finding: Finding, advisory: Advisory) -> Advisory:
    if finding.ranks is not None:
        return advisory
    alike = [s.rank for s in case.measured.ranks if s.advisory and s.advisory.code == advisory.code]
    return replace(advisory, ranks=sorted({*advisory.ranks, *alike}))

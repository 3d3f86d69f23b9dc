"""From measurements to a report: the account, then the verdict, and only then the rules."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from msgspec.structs import replace

from .._records.measurements import Measurements
from .._records.migrations import migrated
from .._records.names import BETWEEN_STEP_PHASES, FETCH, SAMPLES, TOKENS, TRAIN
from .._records.profile import Profile
from .._records.report import Report, Stage
from .._records.units import count, duration, listing
from .._records.window import Window, no_pause, total
from . import (
    account,
    catalogue,
    curves,
    device_waits,
    figures,
    flops,
    inference,
    operator_account,
    profile_notes,
    profiled,
    stages,
    trace_verdict,
    verdict,
    work,
)
from .resolve import Attempt, resolve
from .rule import MIN_STEPS, Rule
from .run import Run, as_ms, step_times_s
from .unseen_waits import with_unseen_waits


def _call(part: str, function: Callable[[], Any]) -> Any:
    return function()


def diagnose(
    stored: Measurements,
    pause: Callable[[], None] = no_pause,
    attempt: Attempt = _call,
    rules: Iterable[Rule] | None = None,
) -> Report:
    """`pause` is called often, so that the caller can make way for other threads."""
    measured = migrated(stored)
    windows = [window for window in measured.windows if window.steps and window.wall_s > 0]
    whole = total(windows, pause)
    if moved := with_unseen_waits(measured, windows, whole):
        windows, whole = moved, total(moved, pause)
    entire = Run(measured, windows, whole, pause)
    report = _timings(entire)
    parts = stages.split(windows, measured.periods)
    latest = parts[-1][0]
    run = entire if len(parts) == 1 else Run(measured, latest, total(latest, pause), pause)
    run.stages = [_stage(part, change, pause) for part, change in parts] if len(parts) > 1 else []
    report = replace(
        report,
        account=attempt("the account", lambda: account.of_run(entire)),
        flops=attempt("counting FLOPs", lambda: flops.of_run(run)),
        stages=run.stages,
    )
    if profile := entire.profile:
        report = attempt("the profile", lambda: _with_profile(report, entire, profile)) or report
    if run.from_trace and run.profile:
        judged, headline = trace_verdict.judge(run, run.profile)
        report = replace(report, verdict=judged, headline=headline)
    elif run.steps < MIN_STEPS:
        seen = f"only {count(run.steps if run.stages else report.steps, 'training step')}"
        seen += f" since the {run.stages[-1].change}" if run.stages else ""
        seen = f"{seen}, too few to judge" if report.steps else "no training steps"
        report = replace(report, headline=f"The doctor saw {seen}.")
    else:
        judged, headline = attempt("the verdict", lambda: verdict.judge(run)) or ("inconclusive", "")
        if run.stages:  # the report's other figures are for the whole run
            headline += (
                f" That is since step {run.stages[-1].first_step:,}, when the {run.stages[-1].change}."
            )
        report = replace(report, verdict=judged, headline=headline, next_step=_next_step(run, judged))
        report = attempt("describing the loaders", lambda: _with_loaders(report, run)) or report
    rules = catalogue.every_rule() if rules is None else rules
    rules = [rule for rule in rules if not (measured.is_inference and rule.code in inference.TRAINING_ONLY)]
    report = replace(report, **resolve(run, rules, attempt)._asdict())
    report = _without_own_curves(report)
    if measured.stall:  # the steps before it say nothing of the job as it is
        ended = "The run ended in a stall" if measured.finished else "The job has stalled"
        headline = f"{ended}: no step for {duration(measured.stall.seconds)}."
        report = replace(report, verdict="inconclusive", headline=headline, ruled_out=[])
    return inference.reworded(report) if measured.is_inference else report


def _without_own_curves(report: Report) -> Report:
    """Where another rank's loader is at fault, this rank's would show that more workers gain nothing."""
    theirs = {one.target for one in report.advisories if report.measurements.rank not in one.ranks}
    loaders = [replace(one, speedup_by_workers={}) if one.name in theirs else one for one in report.loaders]
    return replace(report, loaders=loaders)


def _with_profile(report: Report, run: Run, profile: Profile) -> Report:
    return replace(
        report,
        breakdown=profiled.breakdown(profile),
        gpu_account=operator_account.of_profile(profile) if profile.on_gpu and not run.from_trace else None,
        notes=[*report.notes, *profile_notes.notes(run, profile)],
    )


def _next_step(run: Run, judged: str) -> str | None:
    if judged != "compute-bound" or run.measured.is_deep or run.measured.is_inference:
        return None
    return "To see which operators take that time, run again with `deep=True` or `gpudoctor run --deep`."


def _with_loaders(report: Report, run: Run) -> Report:
    # The workers' totals start anew with each period.
    first_step = max((period.first_step for period in run.measured.periods if period.change), default=0)
    wall_s = sum(window.wall_s for window in run.measured.windows if window.first_step >= first_step)
    return replace(
        report,
        faster_gpu_speedup=figures.faster_gpu_speedup(run),
        loaders=[figures.loader_activity(run, loader, wall_s) for loader in run.loaders],
    )


def _timings(run: Run) -> Report:
    measured, whole, gpu, steady = run.measured, run.whole, run.gpu, run.steps > 0
    wall_s = run.total_s * run.steps if gpu else whole.wall_s
    callbacks_s = device_waits.callbacks_s(run.lines, whole, gpu) if steady else {}
    rates_per_s = {name: round(amount / wall_s, 2) for name, amount in work.amounts(whole).items()}
    history, drawn = [], curves.Curves()
    for window in run.windows:
        history.append(drawn.point(window, measured.periods))
        run.pause()
    steps_s = wall_s - run.steps * sum(run.step_s[phase] for phase in BETWEEN_STEP_PHASES)
    heard = {summary.rank for summary in measured.ranks} - set(measured.silent_ranks)
    missing = (
        [rank for rank in range(measured.world_size) if rank not in heard]
        if measured.ranks and not run.from_trace
        else []
    )
    return Report(
        run_id=measured.run_id,
        written_at=measured.taken_at,
        verdict="inconclusive",
        steps=measured.startup.steps + whole.steps + measured.left_out_steps,
        clock="device" if gpu else "host",
        step_ms=as_ms(run.step_s) if steady else None,
        host_ms=as_ms(run.host_s) if gpu and not run.from_trace else None,
        gpu_idle_ms=as_ms(gpu.idle_s) if gpu and gpu.has_utilization else None,
        gpu_split_ms=figures.gpu_split(gpu, callbacks_s) if gpu else None,
        startup_steps=measured.startup.steps,
        startup_s=round(measured.startup.wall_s, 4),
        job_s=measured.job_s or None,
        steps_share=round(min(1.0, steps_s / measured.job_s), 4) if measured.job_s else None,
        samples_per_s=rates_per_s.get(SAMPLES),
        positions_per_s=rates_per_s.get(TOKENS),
        counts_per_s={name: round(amount / wall_s, 2) for name, amount in whole.counts.items()},
        precision=measured.setup.precision,
        regions_ms=figures.per_step_ms(whole.regions_s, whole.steps) if steady else {},
        callbacks_ms=figures.per_step_ms(callbacks_s, 1),
        history=history,
        missing_ranks=missing,
        notes=_notes(run, missing),
        measurements=measured,
    )


def _notes(run: Run, missing_ranks: list[int]) -> list[str]:
    measured, whole, gpu = run.measured, run.whole, run.gpu
    notes = list(measured.missing)
    if run.from_trace:
        return notes
    if (
        whole.steps
        and not whole.host_s.get(FETCH)
        and not any(name.startswith(TRAIN) for name in whole.loaders)
    ):
        notes.insert(
            0,
            "No loader was seen, so making batches counts as `forward`, and nothing is ruled out about data. "
            "`watch().batches(...)` times any iterable, and `count` gives a throughput.",
        )
    if measured.suspended_s:
        notes.insert(
            0, f"The process was suspended or at a prompt, so {duration(measured.suspended_s)} are left out."
        )
    if stalls_s := measured.ended_stalls_s:
        times = "once" if len(stalls_s) == 1 else f"{len(stalls_s)} times"
        left_out = " The steps' figures leave that out." * bool(measured.stalled_s)
        notes.insert(0, f"The job stalled {times}, for {duration(sum(stalls_s))}, and went on.{left_out}")
    if run.hides_waits_for_ranks:
        notes.append(
            "Collectives that overlap with computing can't be seen, as under FSDP and DeepSpeed. A GPU that "
            "waits in one reads as busy, so busy time counts as unknown, and a slow network is not ruled out."
        )
    elif gpu and gpu.hides_waits_for:
        notes.append(
            f"The model is spread over {measured.setup.cards_with_weights} cards and only one is timed, so "
            "its busy and idle time in the model count as unknown."
        )
    if gpu and run.total_s * run.steps > 1.05 * whole.wall_s:
        notes.append("The host was far ahead when the run ended, so a step's time is taken from the GPU.")
    if gpu and not gpu.has_utilization:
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

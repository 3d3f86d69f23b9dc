"""The words that every output shares, so that they all say the same."""

from __future__ import annotations

from typing import NamedTuple

from .._records.advice import Advisory, Location, SetAt, Speedup
from .._records.names import FLOPS, INFERENCE, PHASES, SAMPLES, TOKENS, TRAINING
from .._records.report import LoaderActivity, Report, WorkerActivity
from .._records.units import count, duration, factor, listing
from .escaping import plain

NO_STEPS = "No training steps were seen, so there is nothing to diagnose."

_GAIN_WORTH_READING = 1.25
_MIN_START_PART_SHARE = 0.1

PHASE_MEANINGS = {
    "fetch": "waiting for a batch",
    "transfer": "copying it to the device",
    "forward": "model and loss",
    "backward": "gradients",
    "optimizer": "updating weights",
    "communication": "exchanges with other ranks",
    "generation": "rollouts or generated text",
    "validation": "spread over the steps",
    "checkpoint": "spread over the steps",
    "other": "logging, callbacks, the rest",
}
_FLOPS_SOURCES = {
    "count": "by your `count`",
    "capture": "by the captured operators' shapes",
    "trace": "by the operators' shapes",
    "framework": "by the framework's estimate",
}


def milliseconds(value_ms: float) -> str:
    if not value_ms:
        return "0 ms"
    if value_ms >= 10_000:
        return f"{value_ms / 1e3:,.1f} s"
    return f"{value_ms:,.{0 if value_ms >= 100 else 1 if value_ms >= 1 else 2}f} ms"


def percent(share: float) -> str:
    return "<1%" if 0 < share < 0.005 else f"{share:.0%}"


def rate(per_s: float) -> str:
    return f"{per_s:,.0f}" if per_s >= 100 else f"{per_s:.3g}"


def gain(speedup: Speedup) -> str:
    if 0 < speedup.high < 1:
        return f"{factor(1 / speedup.expected)} slower"
    low, high = factor(speedup.low), factor(speedup.high)
    return f"{factor(speedup.expected)} faster" + ("" if low == high else f" ({low} to {high})")


def place(location: Location) -> str:
    return f"{location.file}:{location.line}"


def where_set(at: SetAt) -> str:
    return f"{at.file}:{at.line}" + (f", from `{at.setting}`" if at.setting else "")


def scope(advisory: Advisory, report: Report) -> str:
    """The loader and ranks that an advisory is about, where the run has others too."""
    parts = []
    if advisory.target and (advisory.target not in ("train", INFERENCE) or len(report.loaders) > 1):
        parts.append(f"{advisory.target} loader")
    if 0 < len(advisory.ranks) < report.measurements.world_size:
        parts.append(f"rank{'s' if len(advisory.ranks) > 1 else ''} {listing(advisory.ranks)}")
    return ", ".join(parts)


def on_rank(report: Report) -> str:
    """Phases and loaders are those of the rank that wrote the report."""
    return f" on rank {report.measurements.rank}" if report.measurements.world_size > 1 else ""


def ruled_out(report: Report) -> str:
    return f"Ruled out{on_rank(report)}"


def thread(report: Report) -> str:
    """Whose time the account holds."""
    if report.measurements.traces and report.clock == "device":
        return "The GPU"
    return "The main thread" if report.kind == INFERENCE else "The training thread"


def meaning(phase: str, report: Report) -> str:
    return (
        "the model, and using its output"
        if (report.kind, phase) == (INFERENCE, "forward")
        else PHASE_MEANINGS[phase]
    )


def headline(report: Report) -> str:
    return report.headline or ("" if report.steps else NO_STEPS)


def pace(report: Report) -> str:
    parts = [count(report.steps, "inference step" if report.kind == INFERENCE else "step")]
    if report.step_ms:
        parts.append(
            f"{milliseconds(report.step_ms.total)} per step{' over all stages' * bool(report.stages)}"
        )
    each = " per rank" if report.measurements.world_size > 1 else ""
    if report.samples_per_s:
        parts.append(f"{rate(report.samples_per_s)} samples/s{each}")
    if report.positions_per_s:
        parts.append(f"{rate(report.positions_per_s)} tokens or frames/s{each}")
    own = [
        (name, per_s) for name, per_s in report.counts_per_s.items() if name not in (SAMPLES, TOKENS, FLOPS)
    ]
    parts += [f"{rate(per_s)} {plain(name)}/s{each}" for name, per_s in own[:2]]
    if report.measurements.world_size > 1:
        parts.append(count(report.measurements.world_size, "rank"))
    if report.startup_s > 0 and report.job_s is None:
        parts.append(f"start-up of {duration(report.startup_s)} left out")
    return ", ".join(parts)


def job_sentence(report: Report) -> str:
    """The share of the whole job that went to steps, and the largest parts of start-up."""
    if not report.job_s or report.steps_share is None or not report.account or not report.steps:
        return ""
    start = next((entry for entry in report.account.children if entry.kind == "start-up"), None)
    so_far = "" if report.measurements.finished else " so far"
    sentence = (
        f"{plain(report.kind).capitalize()} steps took {percent(report.steps_share)} of the job's "
        f"{duration(report.job_s)}{so_far}"
    )
    if start is None:
        return f"{sentence}."
    large = [e for e in start.children if e.seconds >= max(0.5, _MIN_START_PART_SHARE * start.seconds)]
    parts = ", ".join(f"{entry.name} {duration(entry.seconds)}" for entry in large[:3])
    return f"{sentence}, and start-up {duration(start.seconds)}{f' ({parts})' * bool(parts)}."


class PhaseRow(NamedTuple):
    name: str
    time_ms: float
    share: float
    gpu_idle_ms: float | None


def phase_rows(report: Report) -> list[PhaseRow]:
    """The phases that took any time, in the order of a step."""
    times, idle = report.step_ms, report.gpu_idle_ms
    if not times or times.total <= 0:
        return []
    return [
        PhaseRow(phase, times[phase], times[phase] / times.total, idle[phase] if idle else None)
        for phase in PHASES
        if times[phase] >= min(0.005, times.total / 200)
    ]


def gpu_shares(report: Report) -> dict[str, float]:
    """What the GPU did, as shares of a step."""
    if not (split := report.gpu_split_ms):
        return {}
    parts_ms = {
        "working": split.working,
        "waiting for data": split.waiting_for_data,
        "waiting for Python": split.waiting_for_host,
        "waiting between steps": split.waiting_between_steps,
        "waiting for ranks": split.waiting_for_ranks,
        "unknown": split.unknown,
    }
    total_ms = sum(parts_ms.values())
    return {name: ms / total_ms for name, ms in parts_ms.items() if total_ms > 0 and ms >= total_ms / 200}


def gpu_sentence(report: Report) -> str:
    shares = ", ".join(f"{name} {percent(share)}" for name, share in gpu_shares(report).items())
    return f"GPU: {shares}." if shares else ""


def hardware_outlook(report: Report) -> str:
    """Whether a better card would pay."""
    parts = []
    if report.faster_gpu_speedup is not None:
        parts.append(f"A faster GPU would make this run at most {factor(report.faster_gpu_speedup)} faster.")
    if report.precision:
        parts.append(f"Precision: {report.precision}.")
    return " ".join(filter(None, [*parts, flops_sentence(report)]))


def flop_rate(per_s: float) -> str:
    scale, prefix = (1e12, "T") if per_s >= 1e12 else (1e9, "G")
    return f"{rate(per_s / scale)} {prefix}FLOP/s"


def flops_sentence(report: Report) -> str:
    if not (flops := report.flops):
        return ""
    sentence = f"{'At least ' * flops.is_lower_bound}{flop_rate(flops.per_s)}"
    sentence += f"{on_rank(report)}, {_FLOPS_SOURCES.get(flops.source, flops.source)}"
    if flops.mfu is None or not flops.peak_per_s:
        return f"{sentence}."
    peak = f"the card's {flop_rate(flops.peak_per_s)} in {flops.number_format}"
    doubt = " That can't be, so the count or the number format is wrong." * (flops.mfu > 1)
    return f"{sentence}: an MFU of {percent(flops.mfu)} of {peak}.{doubt}"


def info_gain(report: Report) -> str:
    return f"together {factor(report.info_speedup)} faster" if report.info_speedup else ""


def is_all_clear(report: Report) -> bool:
    """Many small findings can add up to more than a warning."""
    adds_up = (report.info_speedup or 1) >= _GAIN_WORTH_READING
    # Half precision may gain a great deal, even where the run can't show how much.
    may_gain = any(advisory.code == "full-precision" for advisory in report.advisories)
    return not (by_weight(report)[0] or adds_up or may_gain or report.verdict == "inconclusive")


def has_uncured_loss(report: Report) -> bool:
    """Without this said, "no warnings" would read as health."""
    return report.verdict != "compute-bound"


def stands_out(advisory: Advisory) -> bool:
    return advisory.speedup is not None and advisory.speedup.expected >= _GAIN_WORTH_READING


def by_weight(report: Report) -> tuple[list[Advisory], list[Advisory]]:
    """The warnings, and the smaller findings."""
    found = report.advisories
    return [a for a in found if a.severity != "info"], [a for a in found if a.severity == "info"]


def rank_sentence(report: Report) -> str:
    working = [rank for rank in report.measurements.ranks if rank.work_ms > 0]
    if len(working) < 2:
        return ""
    fastest, slowest = (pick(working, key=lambda rank: rank.work_ms) for pick in (min, max))
    return (
        f"Each rank's own work takes from {milliseconds(fastest.work_ms)} (rank {fastest.rank}) "
        f"to {milliseconds(slowest.work_ms)} (rank {slowest.rank})."
    )


def loader_sentence(loader: LoaderActivity) -> str:
    who, process = ("Inference", "main") if loader.name.startswith(INFERENCE) else ("Training", TRAINING)
    parts = [f"{who} waits {milliseconds(loader.wait_ms)} per step for it."]
    if loader.load_ms is not None:
        collating = f", {milliseconds(loader.collate_ms)} of it collating" if loader.collate_ms else ""
        maker = "a worker" if loader.num_workers else f"the {process} process"
        parts.append(f"A batch takes {maker} {milliseconds(loader.load_ms)}{collating}.")
    if loader.handover_ms:
        parts.append(f"Handing it over takes {milliseconds(loader.handover_ms)}.")
    if loader.batches_ready is not None:
        parts.append(f"On average {loader.batches_ready:.1f} batches are ready.")
    return " ".join(parts)


def worker_shares(worker: WorkerActivity) -> dict[str, float]:
    shares = {
        "computing": worker.computing,
        "waiting for a core": worker.waiting_for_core,
        "blocked": worker.blocked,
        "idle": worker.idle,
    }
    return {name: share for name, share in shares.items() if share is not None}

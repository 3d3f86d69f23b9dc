"""Prices a cure. Every speed-up that the doctor promises comes from here."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

from .._records.advice import Speedup
from .._records.names import BETWEEN_STEP_PHASES, COMPUTE_PHASES, FETCH, VALIDATION
from .case import Case
from .feeds import Feed
from .pipeline import Pipeline

# Processes that need every core lose some of them to switching, and to waiting for each other.
_USABLE_SHARE_OF_CORES = 0.9
# A core that has slept runs slower at first. The clinic measures 10 to 25%.
_COLD_CORE_SLOWDOWN = 0.12
# A cure leaves some of the cost behind, and what remains may run slower once nothing idles.
_LEFT_BEHIND_SHARE = 0.2
_MOST_SHORTFALL = 0.25
_MOST_WINDFALL = 0.18  # with less to do, the rest of the step often runs quicker too


@dataclass(frozen=True)
class Cure:
    """What a change takes away, in seconds a step."""

    host_s: dict[str, float] = field(default_factory=dict)  # by phase. It counts only where the GPU idles
    step_s: dict[str, float] = field(default_factory=dict)  # by phase, on the device's timeline if any
    pipelines: dict[str, Pipeline] = field(default_factory=dict)  # loaders as they would be
    cores: float | None = None  # that the rank would have
    doubt: float = 1.0  # widens the range, where the cost is sampled or the cure's effect estimated


def together(cures: Iterable[Cure]) -> Cure:
    joint = Cure()
    for cure in cures:
        for ours, theirs in ((joint.host_s, cure.host_s), (joint.step_s, cure.step_s)):
            for phase, seconds in theirs.items():
                ours[phase] = ours.get(phase, 0.0) + seconds
        joint.pipelines.update(cure.pipelines)
    return joint


def speedup(case: Case, cure: Cure) -> Speedup:
    return speedup_to(case, _step_after_s(case, cure), cure.doubt)


def speedup_to(case: Case, after_s: float, doubt: float = 1.0) -> Speedup:
    after_s = max(after_s, 0.005 * case.total_s)
    cut_s = max(0.0, case.total_s - after_s)
    slow_s = after_s + min(cut_s, doubt * min(_LEFT_BEHIND_SHARE * cut_s, _MOST_SHORTFALL * after_s))
    fast_s = after_s - min(0.5 * after_s, doubt * _MOST_WINDFALL * min(2 * cut_s, after_s))
    return Speedup(*(round(case.total_s / seconds, 2) for seconds in (slow_s, after_s, fast_s)))


def gain(case: Case, cure: Cure) -> float:
    return case.total_s / _step_after_s(case, cure)


def saved_s(case: Case, cure: Cure) -> float:
    return case.total_s - _step_after_s(case, cure)


def _step_after_s(case: Case, cure: Cure) -> float:
    """The model is run with and without the cure, so what it can't explain stays in the step."""
    modelled_s = case.modelled_s = case.modelled_s or _modelled_step_s(case, Cure())
    cured_s = _modelled_step_s(case, cure)
    if modelled_s > case.total_s:
        return max(cured_s * case.total_s / modelled_s, min(case.total_s, _unhindered_s(case, cure)))
    # Each batch has a small cost that no probe sees. It shrinks along with the wait.
    unseen_s = min(case.total_s - modelled_s, 0.1 * modelled_s)
    return (
        cured_s * (1 + unseen_s / modelled_s * (cured_s / modelled_s)) + case.total_s - modelled_s - unseen_s
    )


def _cuts_by_phase_s(case: Case, cure: Cure) -> dict[str, float]:
    cuts_s = {phase: min(seconds, case.step_s[phase]) for phase, seconds in cure.step_s.items()}
    idle_s = case.step_s if case.gpu is None else case.gpu.idle_s
    # A host that gets through one part of the computation sooner is ahead in the next.
    shared_s = sum(idle_s[phase] - (0.0 if case.gpu else cuts_s.get(phase, 0.0)) for phase in COMPUTE_PHASES)
    for phase, seconds in cure.host_s.items():
        room_s = shared_s if case.gpu and phase in COMPUTE_PHASES else idle_s[phase]
        seconds = max(0.0, min(seconds, room_s))
        shared_s -= seconds if phase in COMPUTE_PHASES else 0.0
        cuts_s[phase] = cuts_s.get(phase, 0.0) + seconds
    return cuts_s


def _rarer(case: Case, cure: Cure) -> float:
    """The share of validation that the cure leaves out."""
    return min(1.0, cure.step_s.get(VALIDATION, 0.0) / max(case.step_s[VALIDATION], 1e-12))


def _modelled_feeds(case: Case) -> list[Feed]:
    return [feed for feed in case.feeds if feed.seen_inside]


def _own_s(case: Case, cure: Cure) -> tuple[float, float]:
    """What training itself takes, without the waits for loaders: in steps, and between them."""
    cuts_s, feeds = _cuts_by_phase_s(case, cure), _modelled_feeds(case)
    between_s = case.between_s - sum(feed.wait_s for feed in feeds if not feed.trains)
    own_s = case.total_s - case.between_s - sum(feed.wait_s for feed in feeds if feed.trains)
    waits_s = case.between_s - between_s  # rarer validation saves these too, but not here
    between_s -= sum(cuts_s.pop(phase, 0.0) for phase in BETWEEN_STEP_PHASES) - _rarer(case, cure) * waits_s
    return max(0.02 * own_s, own_s - sum(cuts_s.values())), max(0.0, between_s)


def _unhindered_s(case: Case, cure: Cure) -> float:
    own_s, between_s = _own_s(case, cure)
    return own_s * (1 - _queued_share(case)) / _coldness(case, case.step_s[FETCH], case.total_s) + between_s


def _queued_share(case: Case) -> float:
    """The part of training's own time in which the workers keep it from a core."""
    workers_rate = sum(feed.worker_cpu_s for feed in _modelled_feeds(case)) / case.total_s
    running, queued = case.cpu_rate("thread_s"), case.cpu_rate("runqueue_s")
    if not case.on_cpu or workers_rate < 0.1 or running <= 0:
        return 0.0
    awake = max(running + queued, 1 - case.step_s[FETCH] / case.total_s)
    return min(queued / awake, workers_rate / (workers_rate + case.foreign_cores), 0.9)


def _coldness(case: Case, asleep_s: float, step_s: float) -> float:
    """By what factor sleeping for batches slows the computing that follows."""
    if not case.on_cpu:
        return 1.0
    awake = max(1 - case.step_s[FETCH] / case.total_s, 1e-9)
    computing = min(1.0, (case.cpu_rate("thread_s") + case.cpu_rate("runqueue_s")) / awake)
    return 1 + _COLD_CORE_SLOWDOWN * computing * min(1.0, 2.5 * asleep_s / max(step_s, 1e-9))


def _modelled_step_s(case: Case, cure: Cure) -> float:
    case.pause()
    feeds = _modelled_feeds(case)
    pipelines = {feed.name: cure.pipelines.get(feed.name, feed.pipeline) for feed in feeds}
    own_now_s, _ = _own_s(case, Cure())
    own_s, between_s = _own_s(case, cure)
    training = [feed for feed in feeds if feed.trains]
    asleep_s = sum(feed.asleep_s(feed.pipeline, feed.wait_s) for feed in training)
    warming = 1 / _coldness(case, asleep_s, case.total_s - case.between_s)
    calm_s = own_s * (1 - _queued_share(case)) * warming
    # Loaders with workers run side by side, so each also has the others' waits to work in.
    waits_s: list[float] = []
    training.sort(key=lambda feed: (pipelines[feed.name].workers > 0, -feed.wait_s))
    for feed in training:
        waits_s.append(feed.modelled_wait_s(pipelines[feed.name], calm_s + sum(waits_s)))
    step_s = calm_s + sum(waits_s)
    inline = [pair for pair in zip(training, waits_s, strict=True) if not pipelines[pair[0].name].workers]
    # Workers go on while a cold core computes, but loading in the training process has to wait for it.
    step_s += calm_s * (_coldness(case, sum(f.asleep_s(pipelines[f.name], s) for f, s in inline), step_s) - 1)
    if any(pipelines[feed.name].workers for feed in training):
        step_s = _with_contention_s(
            case, cure, step_s, training, pipelines, warming * own_s / own_now_s * _own_cpu_s(case)
        )
    validating = [feed for feed in feeds if not feed.trains]
    kept = 1 - _rarer(case, cure)
    for feed in validating:
        consume_s = max(0.0, case.step_s[VALIDATION] - sum(other.wait_s for other in validating))
        step_s += kept * feed.modelled_wait_s(pipelines[feed.name], consume_s / len(validating))
    return step_s + between_s


def _own_cpu_s(case: Case) -> float:
    """The CPU time that training itself needs. Pool threads that spin while it waits are no need."""
    own_s, _ = _own_s(case, Cure())
    feeds = [feed for feed in _modelled_feeds(case) if feed.trains]
    loading_s = sum(f.totals.cpu_s if not f.workers else f.totals.receive_s for f in feeds) / case.steps
    in_steps = 1 - case.between_s / case.total_s
    process_s = case.cpu_rate("process_s") * case.total_s * in_steps - loading_s
    return max(0.0, min(process_s, own_s * (1 - _queued_share(case)) * case.setup.torch_threads))


def _with_contention_s(
    case: Case, cure: Cure, step_s: float, feeds: list[Feed], pipelines: dict[str, Pipeline], own_cpu_s: float
) -> float:
    cpu_s, starts_s = own_cpu_s, 0.0
    for feed in feeds:
        pipeline = pipelines[feed.name]
        cpu_s += feed.batches_a_step * (pipeline.cpu_s + pipeline.side_cpu_s + pipeline.receive_s)
        starts_s += pipeline.start_s * feed.totals.passes / case.steps
    full_s = cpu_s / ((cure.cores or case.cores) * _USABLE_SHARE_OF_CORES)
    running_s = max(step_s - starts_s, 1e-9)
    # A smooth maximum: contention begins to tell a little before the cores are full.
    return starts_s + float((running_s**8 + full_s**8) ** (1 / 8))

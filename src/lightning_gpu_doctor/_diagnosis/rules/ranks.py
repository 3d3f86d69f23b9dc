"""Ranks that wait for each other, or repeat each other's work."""

from __future__ import annotations

import statistics
from collections.abc import Iterator
from dataclasses import replace

from msgspec.structs import replace as replace_record

from ..._records.advice import Location, RuledOut
from ..._records.measurements import RankSummary
from ..._records.names import COMMUNICATION, FETCH, OTHER
from ..._records.units import duration, listing
from .. import what_if, wording
from ..case import Case
from ..findings import Area, Finding, has
from ..rank_summary import OWN_PHASES, own_time_s, usual_place
from ..what_if import Cure
from .loader_stalls import waited_for

_LEAST_GAP_SHARE = 0.1
# Even ranks with equal work differ a little from step to step, and from each other.
_WARNING_GAP_SHARE = 0.17
_LEAST_MOVING_SHARE = 0.2
_COMMUNICATION_WARNING_SHARE = 0.25


def _exchange_s(case: Case) -> float:
    """A step's communication without any waiting for a late rank: what the last to arrive sees."""
    waits_s = sorted(wait_s for _, wait_s in case.measured.recent_exchanges_s)
    own_s = case.step_s[COMMUNICATION]
    if len(waits_s) >= 4:
        own_s *= min(1.0, waits_s[len(waits_s) // 4] / max(statistics.fmean(waits_s), 1e-12) * 1.15)
    return min([own_s, *(summary.step_ms.communication / 1e3 for summary in case.measured.ranks)])


def _extra_lines(slow: RankSummary, usual: RankSummary) -> list[Location]:
    shares = {(place.file, place.line): place.share for place in usual.locations}
    extra = [
        replace_record(p, share=round(p.share - shares.get((p.file, p.line), 0.0), 3)) for p in slow.locations
    ]
    return sorted((place for place in extra if place.share >= 0.03), key=lambda place: -place.share)[:3]


def _cause(slow: RankSummary, usual: RankSummary, gap_s: float) -> tuple[Area, str, str, list[Location]]:
    """Its area, why, the fix, and the lines."""
    extra_s = {phase: (slow.step_ms[phase] - usual.step_ms[phase]) / 1e3 for phase in OWN_PHASES}
    phase, advisory = max(extra_s, key=lambda name: extra_s[name]), slow.advisory
    of_gap = slow.step_ms.total / 1e3 / gap_s
    lines = [replace_record(p, share=round(min(1.0, p.share * of_gap), 3)) for p in _extra_lines(slow, usual)]
    if (slow.gc_ms - usual.gc_ms) / 1e3 >= 0.5 * gap_s:
        fix = (
            advisory.fix
            if advisory and advisory.code == "gc-pauses"
            else "Call `gc.freeze()` before training."
        )
        return "host", f"garbage collection takes it {duration(slow.gc_ms / 1e3)} a step", fix, lines
    if phase == FETCH:
        why = f"its loader keeps it waiting {duration(slow.step_ms.fetch / 1e3)} a step"
        if advisory and advisory.target:
            return "input", f"{why} ({advisory.title})", advisory.fix, advisory.locations or lines
        return "input", why, "Look at that rank's storage, and at its share of the data.", lines
    if usual.elements and slow.elements >= 1.2 * usual.elements:
        why = f"its batches are {slow.elements / usual.elements:.1f} times as large"
        return "compute", why, "Deal samples to the ranks by length, so that each gets as much work.", []
    if advisory and advisory.code in ("throttled", "shared-gpu", "memory-pressure"):
        return "compute", f"{advisory.title[0].lower()}{advisory.title[1:]}", advisory.fix, []
    why = f"it spends {duration(extra_s[phase])} more in `{phase}`"
    if lines and lines[0].share >= 0.4:
        fix = (
            "Only that rank pays for these lines. Make them cheaper or rarer, or move them off the "
            "training thread."
        )
        return "overhead" if phase == OTHER else "host", f"{why}, in `{lines[0].function}`", fix, lines
    return "compute", why, "Look for a slower card, or another job, on that rank's machine.", lines


def _has_same_cause(slow: RankSummary, usual: RankSummary, lines: list[Location]) -> bool:
    """Whether the slow rank's own advisory is about what makes it late."""
    own = slow.advisory
    if own is None or usual.advisory is None or usual.advisory.code != own.code:
        return own is not None
    places = [[(p.file, p.line) for p in found[:1]] for found in (own.locations, lines)]
    return places[0] == places[1] != []


def straggler(case: Case, found: list[Finding]) -> Iterator[Finding | RuledOut]:
    ranks = sorted((summary for summary in case.measured.ranks if summary.steps >= 4), key=own_time_s)
    if len(ranks) < 2:
        return
    slow, usual = ranks[-1], ranks[usual_place(len(ranks))]
    # The gap costs time only if the others really wait for it.
    gap_s = min(
        own_time_s(slow) - own_time_s(usual), (usual.step_ms.communication - slow.step_ms.communication) / 1e3
    )
    skew_s = statistics.fmean(summary.step_ms.communication for summary in ranks) / 1e3 - _exchange_s(case)
    uneven = statistics.median(s.work_spread_ms / max(s.work_ms, 1e-9) for s in ranks) >= 0.25
    moving = (
        uneven and skew_s >= _LEAST_MOVING_SHARE * case.total_s and slow.step_ms.communication / 1e3 > gap_s
    )
    if moving:
        yield _moving(case, found, ranks, skew_s)
    elif gap_s >= _LEAST_GAP_SHARE * case.total_s:
        late = sorted(s.rank for s in ranks if own_time_s(s) - own_time_s(usual) >= 0.7 * gap_s)
        area, why, fix, lines = _cause(slow, usual, gap_s)
        own = slow.advisory
        ours = slow.rank == case.measured.rank and _has_same_cause(slow, usual, lines)
        yield Finding(
            "straggler",
            area,
            f"Rank {slow.rank} holds up the others"
            if len(late) == 1
            else f"Ranks {listing(late, 4)} hold up the others",
            f"Rank {slow.rank} needs {duration(own_time_s(slow))} a step where rank {usual.rank} needs "
            f"{duration(own_time_s(usual))}, because {why}. The others only wait for it.",
            fix,
            change=own.change if own and area == "input" else {},
            target=own.target if own and area == "input" else None,
            locations=lines,
            ranks=late,
            speedup=what_if.speedup_to(case, case.total_s - gap_s),
            may_warn=gap_s >= _WARNING_GAP_SHARE * case.total_s,
            replaces=frozenset({own.code} if own and ours else ()),
        )
    else:
        times = f"{duration(own_time_s(ranks[0]))} to {duration(own_time_s(slow))}"
        yield RuledOut("straggler", f"the {len(ranks):,} ranks need {times} a step for their own work")


def _moving(case: Case, found: list[Finding], ranks: list[RankSummary], skew_s: float) -> Finding:
    area: Area = "compute"
    why, fix = "the work in a step varies", "Even out the work in each step, across ranks."
    lines, codes = ranks[-1].locations[:3], frozenset[str]()
    causes = ("gc-pauses", "slow-samples", "host-bound", "loop-overhead")
    cause = next((f for code in causes for f in found if f.code == code and f.cure), None)
    shapes = case.whole.shapes
    if cause and cause.cure and what_if.speedup(case, cause.cure).expected >= 1.05:
        why, fix, lines, codes = (
            f"of this: {cause.title}",
            cause.fix,
            cause.locations,
            frozenset({cause.code}),
        )
        area = cause.area or "compute"
        skew_s += what_if.saved_s(case, cause.cure)
    elif shapes and shapes.new_steps >= 2:
        why, fix = (
            "batches differ in size",
            "Give all ranks batches of like length in the same step, with a bucketing sampler.",
        )
        lines = []
    return Finding(
        "straggler",
        area,
        "A different rank is late in each step",
        "The ranks are alike on average, but each waits "
        f"{wording.share_of_step(case, case.step_s[COMMUNICATION])} for whichever is last, because {why}.",
        fix,
        locations=lines,
        ranks=sorted(summary.rank for summary in ranks),
        speedup=what_if.speedup_to(case, max(case.total_s - skew_s, _exchange_s(case)), doubt=2.0),
        replaces=codes,
    )


def missing_no_sync(case: Case, found: list[Finding]) -> Iterator[Finding]:
    whole = case.whole
    if whole.updates < 2 or whole.reductions < 1.5 * whole.updates:
        return
    fixes = {"accelerate": "Put the step inside `with accelerator.accumulate(model):`."}
    saved_s = max(_exchange_s(case), 0.8 * case.step_s[COMMUNICATION] * (not has(found, "straggler")))
    yield Finding(
        "missing-no-sync",
        "communication",
        "Gradients are exchanged after every micro-batch",
        f"They are exchanged {whole.reductions / whole.updates:.0f} times for each update, where once would "
        f"do. Exchanging takes {wording.share_of_step(case, case.step_s[COMMUNICATION])}.",
        fixes.get(
            case.setup.framework,
            "Run forward and backward under `model.no_sync()` for all but the last micro-batch.",
        ),
        Cure(step_s={COMMUNICATION: saved_s * (1 - whole.updates / whole.reductions)}, doubt=1.5),
    )


def communication_bound(case: Case, found: list[Finding]) -> Iterator[Finding | RuledOut]:
    # Without the other ranks' figures, waiting for a late rank looks just the same.
    if len(case.measured.ranks) < 2 or has(found, "missing-no-sync"):
        return
    cost_s = _exchange_s(case)
    if cost_s < 0.1 * case.total_s:
        yield RuledOut("communication-bound", f"exchanging takes {wording.share_of_step(case, cost_s)}")
        return
    yield Finding(
        "communication-bound",
        "communication",
        "Exchanging gradients is the limit",
        f"Even the last rank to arrive spends {wording.share_of_step(case, cost_s)} in communication.",
        "Exchange less often, with larger batches or gradient accumulation. Or exchange less, with DDP's "
        f"`bf16_compress_hook`. {wording.CHANGES_RESULTS} Across machines, check that the fast network is "
        "in use.",
        Cure(step_s={COMMUNICATION: cost_s}),
        ranks=sorted(summary.rank for summary in case.measured.ranks),
        may_warn=cost_s >= _COMMUNICATION_WARNING_SHARE * case.total_s,
    )


def duplicated_loading(case: Case, found: list[Finding]) -> Iterator[Finding]:
    world_size = case.measured.world_size
    for feed in waited_for(case) if world_size > 1 else ():
        loader = feed.loader
        if loader.distribution is None or not feed.trains:
            continue
        dispatched = loader.distribution == "dispatched"
        pipeline = replace(feed.pipeline, loads_s=feed.pipeline.scaled(1 / world_size, 1 / world_size))
        yield Finding(
            "duplicated-loading",
            "input",
            "Rank 0 loads the data for all ranks" if dispatched else "Every rank loads all of the data",
            f"{wording.waiting(case, feed)} With an iterable dataset, Accelerate "
            + (
                f"loads the batches of all {world_size} ranks on rank 0."
                if dispatched
                else f"has each rank drop all but one sample in {world_size}."
            ),
            "Make the dataset read only its own rank's part, and don't pass its loader to `prepare`. "
            "Or use a dataset with `__getitem__`, which Accelerate splits before loading.",
            Cure(pipelines={feed.name: pipeline}),
            target=feed.name,
            replaces=frozenset({"straggler"} if dispatched else ()),
        )


def unsplit_sampler(case: Case, found: list[Finding]) -> Iterator[Finding]:
    feed, world_size = case.train_feed, case.measured.world_size
    plain_sampler = feed is not None and feed.loader.sampler in ("RandomSampler", "SequentialSampler")
    if feed and world_size > 1 and case.setup.framework == "torch" and plain_sampler:
        yield Finding(
            "duplicated-loading",
            None,
            "Every rank may be loading all of the data",
            f"The training loader has a `{feed.loader.sampler}`, which knows nothing of the {world_size} "
            "ranks.",
            "Unless each rank has a dataset of its own, give the loader a `DistributedSampler`. "
            f"An epoch then has {world_size} times fewer steps.",
            target=feed.name,
        )

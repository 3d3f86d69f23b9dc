"""Ranks that wait for each other, or repeat each other's work."""

from __future__ import annotations

from collections.abc import Iterator

from ..._records.advice import Location
from ..._records.names import COMMUNICATION, FETCH
from ..._records.units import duration
from .. import phrases, supply, what_if
from ..actions import Action, AsAdvised, FreezeGc
from ..activities import WASTE, Activity
from ..late_ranks import CLEAR_GAP_SHARE, Lateness, exchange_s, lateness
from ..lines import by_phase, locations
from ..rank_summary import own_time_s
from ..rule import Cleared, Finding, rule
from ..run import Run
from ..saving import Saving

_COMMUNICATION_WARNING_SHARE = 0.25


@rule("straggler")
def straggler(run: Run) -> Iterator[Finding | Cleared]:
    """One rank is late, and all the others wait for it.

    The advisory names the rank and the reason: its loader, a line, larger batches, its card or garbage
    collection. It says so when a different rank is late in each step. Then give all ranks batches of like
    length in the same step.

    Before:
        if rank == 0:
            log_images(batch)
    After:
        if rank == 0 and step % 500 == 0:
            log_images(batch)
    """
    if (late := lateness(run)) is None:
        return
    slow, usual, own = late.slow, late.usual, late.slow.advisory
    if late.moves:
        yield _moving(run, late)
    elif late.is_late:
        why, cure, lines = _cause(late)
        is_ours = slow.rank == run.measured.rank and _has_same_cause(late, lines)
        evidence = (
            f"Rank {slow.rank} needs {duration(own_time_s(slow))} per step where rank {usual.rank} "
            f"needs {duration(own_time_s(usual))}, because {why}. The others only wait for it."
        )
        if slow.idle_ms:
            evidence = (
                f"Rank {slow.rank}'s GPU idles {duration(late.gap_s)} more per step than rank "
                f"{usual.rank}'s, because {why}. If the ranks have equal work, the others wait that long."
            )
        yield Finding(
            title=late.title,
            evidence=evidence,
            action=None if isinstance(cure, str) else cure,
            fix=cure if isinstance(cure, str) else "",
            speedup=what_if.speedup_to(run, run.total_s - late.gap_s, 2.0 if slow.idle_ms else 1.0),
            locations=lines,
            target=own.target if own and late.phase == FETCH else None,
            ranks=late.late_ranks,
            warning_gain=1 / (1 - CLEAR_GAP_SHARE),
            covers=[own.code] if own and is_ours else [],
        )
    elif not run.hides_waits_for_ranks:  # a slow card reads as busy, just as those that wait for it
        times = f"{duration(own_time_s(late.ranks[0]))} to {duration(own_time_s(slow))}"
        yield Cleared(f"the {len(late.ranks):,} ranks need {times} per step for their own work")


def _cause(late: Lateness) -> tuple[str, Action | str, list[Location]]:
    """Why, the cure, and the lines. The slow rank's own advisory is part of its summary."""
    slow, usual, own, lines = late.slow, late.usual, late.slow.advisory, late.lines
    if late.by_collections:
        why = f"garbage collection takes it {duration(slow.gc_ms / 1e3)} per step"
        return why, AsAdvised(own) if own and own.code == "gc-pauses" else FreezeGc(), lines
    if late.phase == FETCH:
        why = f"its loader keeps it waiting {duration(slow.step_ms.fetch / 1e3)} per step"
        if own and own.target:
            return f"{why} ({own.title})", AsAdvised(own), own.locations or lines
        return why, "Look at that rank's storage, and at its share of the data.", lines
    if late.by_larger_batches:
        why = f"its batches are {slow.elements / usual.elements:.1f} times as large"
        return why, "Deal samples to the ranks by length, so that each gets as much work.", []
    if own and own.code in ("throttled", "shared-gpu", "memory-pressure"):
        return f"{own.title[0].lower()}{own.title[1:]}", AsAdvised(own), []
    why = (
        f"it spends {duration((slow.step_ms[late.phase] - usual.step_ms[late.phase]) / 1e3)} more in "
        f"`{late.phase}`"
    )
    if late.by_lines:
        fix = (
            "Only that rank pays for these lines. Make them cheaper or rarer, "
            "or move them off the training thread."
        )
        return f"{why}, in `{lines[0].function}`", fix, lines
    if slow.idle_ms:
        return why, "Look at that rank's lines and copies, and for another job on its cores.", lines
    return why, "Look for a slower card, or another job, on that rank's machine.", lines


def _has_same_cause(late: Lateness, lines: list[Location]) -> bool:
    """Whether the slow rank's own advisory is about what makes it late."""
    own, usual = late.slow.advisory, late.usual.advisory
    if own is None or usual is None or usual.code != own.code:
        return own is not None
    places = [[(p.file, p.line) for p in found[:1]] for found in (own.locations, lines)]
    return places[0] == places[1] != []


def _moving(run: Run, late: Lateness) -> Finding:
    """A cost that strikes each rank at other steps makes all of them wait each time."""
    why, fix = "the work in a step varies", "Even out the work in each step, across ranks."
    lines, saved_s, covers = late.slow.locations[:3], late.skew_s, []
    own = run.lines_of(*WASTE, Activity.GC, Activity.LOGGING, Activity.CALLBACK, Activity.UNKNOWN)
    own_s, loader = what_if.saved_s(run, Saving(host_s=by_phase(own))), run.train_loader
    if own_s >= max(0.05 * run.total_s, run.step_s[FETCH]):
        lines, saved_s = locations(own), saved_s + own_s
        collects = run.whole.gc_s / run.steps >= 0.5 * own_s
        why = f"{'garbage collection' if collects else f'`{lines[0].function}`'} strikes each at other steps"
        fix = "Make that cheaper or rarer, or have all ranks do it in the same step."
        covers = ["gc-pauses"] if collects else ["host-bound", "loop-overhead", "hot-spot"]
    elif loader and loader.wait_s >= 0.05 * run.total_s:
        why, lines = "some batches take far longer to load", supply.costliest_lines(run, loader)
        fix, saved_s, covers = (
            "Shrink or drop the slow samples, or raise `prefetch_factor`.",
            saved_s + loader.wait_s,
            ["slow-samples"],
        )
    elif run.whole.shapes and run.whole.shapes.new_steps >= 2:
        why, lines = "batches differ in size", []
        fix = "Give all ranks batches of like length in the same step, with a bucketing sampler."
    return Finding(
        title="A different rank is late in each step",
        evidence="The ranks are alike on average, but each waits "
        f"{phrases.share_of_step(run, run.step_s[COMMUNICATION])} for whichever is last, because {why}.",
        fix=fix,
        speedup=what_if.speedup_to(run, max(run.total_s - saved_s, exchange_s(run)), uncertainty=2.0),
        locations=lines,
        ranks=sorted(summary.rank for summary in late.ranks),
        covers=covers,
    )


@rule("communication-bound")
def communication_bound(run: Run) -> Iterator[Finding | Cleared]:
    """Exchanging gradients takes a large part of the step, even for the last rank to arrive.

    Exchange less often or compress gradients. Both can change results. Across machines, check that the
    fast network is the one in use.

    Before:
        Trainer(strategy="ddp")
    After:
        Trainer(strategy="ddp", accumulate_grad_batches=4)
    """
    # Without the other ranks' figures, waiting for a late rank looks just the same.
    if len(run.measured.ranks) < 2:
        return
    cost_s = exchange_s(run)
    if cost_s < 0.1 * run.total_s:
        if not run.hides_waits_for_ranks:
            yield Cleared(f"exchanging takes {phrases.share_of_step(run, cost_s)}")
        return
    yield Finding(
        title="Exchanging gradients is the limit",
        evidence=f"Even the last rank to arrive spends {phrases.share_of_step(run, cost_s)} in "
        "communication.",
        fix=_exchange_fix(run),
        saving=Saving(step_s={COMMUNICATION: cost_s}),
        ranks=sorted(summary.rank for summary in run.measured.ranks),
        warning_gain=1 / (1 - _COMMUNICATION_WARNING_SHARE),
    )


def _exchange_fix(run: Run) -> str:
    less = " Or exchange less, with DDP's `bf16_compress_hook`." * bool(run.whole.reductions)
    lag = run.whole.device and run.whole.device.lag_s.get(COMMUNICATION)
    # NCCL holds up the GPU and not the host. A GPU that keeps up was waiting for launches.
    if less and lag and lag.mean < 0.1 * run.step_s[COMMUNICATION] <= 0.2 * run.host_s[COMMUNICATION]:
        return (
            "Pass `gradient_as_bucket_view=True` to DDP: the GPU keeps up with the host here, so the time "
            "may go to copying each gradient back. If it stays, exchange less often, with larger batches."
        )
    return (
        f"Exchange less often, with larger batches or gradient accumulation.{less} "
        f"{phrases.CHANGES_RESULTS} Across machines, check that the fast network is in use."
    )


@rule("missing-no-sync")
def missing_no_sync(run: Run) -> Iterator[Finding]:
    """Gradients are exchanged after every micro-batch, although only the last before an update is needed.

    Before:
        model(batch).backward()
    After:
        with contextlib.nullcontext() if is_last else model.no_sync():
            model(batch).backward()
    """
    whole, late = run.whole, lateness(run)
    if whole.updates < 2 or whole.reductions < 1.5 * whole.updates:
        return
    # A late rank would still be waited for.
    saved_s = (
        exchange_s(run)
        if late and (late.is_late or late.moves)
        else max(exchange_s(run), 0.8 * run.step_s[COMMUNICATION])
    )
    yield Finding(
        title="Gradients are exchanged after every micro-batch",
        evidence=f"They are exchanged {whole.reductions / whole.updates:.0f} times for each "
        "update, where once "
        f"would do. Exchanging takes {phrases.share_of_step(run, run.step_s[COMMUNICATION])}.",
        fix="Put the step inside `with accelerator.accumulate(model):`."
        if run.setup.framework == "accelerate"
        else "Run forward and backward under `model.no_sync()` for all but the last micro-batch.",
        saving=Saving(
            step_s={COMMUNICATION: saved_s * (1 - whole.updates / whole.reductions)}, uncertainty=1.5
        ),
        rules_out=["communication-bound"],
    )


@rule("duplicated-loading")
def duplicated_loading(run: Run) -> Iterator[Finding]:
    """One rank loads the data for all, or every rank loads all of it.

    Accelerate does one or the other with an iterable dataset. A plain DDP loop without a
    `DistributedSampler` gets this as `info`, because each rank may have a dataset of its own.

    Before:
        loader = accelerator.prepare(DataLoader(stream))
    After:
        loader = DataLoader(split_dataset_by_node(stream, rank, world_size))
    """
    ranks = run.measured.world_size
    for loader in run.awaited_loaders if ranks > 1 else ():
        if loader.settings.distribution is None or not loader.trains:
            continue
        dispatched = loader.settings.distribution == "dispatched"
        how = (
            f"loads the batches of all {ranks} ranks on rank 0"
            if dispatched
            else f"has each rank drop all but one sample in {ranks}"
        )
        yield Finding(
            title="Rank 0 loads the data for all ranks" if dispatched else "Every rank loads all of the data",
            evidence=f"{phrases.waiting(run, loader)} With an iterable dataset, Accelerate {how}.",
            fix="Make the dataset read only its own rank's part, and don't pass its loader to `prepare`. "
            "Or use a dataset with `__getitem__`, which Accelerate splits before loading.",
            saving=Saving.of_loader(loader.name, loader.with_loads_scaled(1 / ranks, 1 / ranks)),
            target=loader.name,
            rules_out=[*supply.WORKER_CODES, *["straggler"] * dispatched],
        )
    fed = run.train_loader
    if (
        fed
        and ranks > 1
        and run.setup.framework == "torch"
        and fed.settings.sampler in ("RandomSampler", "SequentialSampler")
    ):
        yield Finding(
            title="Every rank may be loading all of the data",
            evidence=f"The training loader has a `{fed.settings.sampler}`, "
            f"which knows nothing of the {ranks} ranks.",
            fix="Unless each rank has a dataset of its own, give the loader a `DistributedSampler`. "
            f"An epoch then has {ranks} times fewer steps.",
            target=fed.name,
            ranks=list(range(ranks)),
        )

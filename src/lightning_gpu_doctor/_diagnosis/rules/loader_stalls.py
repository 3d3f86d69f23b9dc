"""Waits for data that no number of workers would end."""

from __future__ import annotations

import statistics
from collections.abc import Iterator
from dataclasses import replace

from ..._records.names import FETCH, VALIDATION
from ..._records.units import count, duration, size
from .. import what_if, wording
from ..case import Case
from ..feeds import Feed
from ..findings import Finding, has
from ..lines import loader_lines, locations
from ..what_if import Cure

_SLOW_BATCH_OVER_MEDIAN = 3.0
_MOST_SLOW_SHARE = 0.25
_MANY_PARTS = 16
_QUEUEING_SHARE = 0.3
_LARGE_BATCH_BYTES = 4e6


def waited_for(case: Case) -> list[Feed]:
    """The loaders whose waits are worth explaining. One validation says little about the next."""
    feeds = [feed for feed in case.feeds if feed.seen_inside and feed.wait_s >= 0.03 * case.total_s]
    return [feed for feed in feeds if feed.trains or feed.totals.passes >= 2 or feed.totals.wait_s > 2]


def worker_restart(case: Case, found: list[Finding]) -> Iterator[Finding]:
    for feed in waited_for(case):
        passes, pipeline = feed.totals.passes, feed.pipeline
        if not feed.workers or feed.loader.persistent_workers or passes + feed.started_before < 2:
            continue
        occasion = "epoch" if feed.trains else "validation"
        yield Finding(
            "worker-restart",
            "input" if feed.trains else "overhead",
            f"Workers start anew for every {occasion}",
            f"Starting and stopping {count(feed.workers, 'worker')} takes "
            f"{duration(pipeline.start_s + pipeline.warm_up_s)}, every {case.steps / passes:,.0f} steps.",
            f"Set {wording.loader_setting(case, persistent_workers=True)} "
            f"{wording.loader_place(case, feed)}. Workers then keep their copy of the dataset, and miss "
            "what you change in it between epochs.",
            Cure(pipelines={feed.name: feed.kept_alive(pipeline)}),
            wording.loader_change(persistent_workers=True),
            feed.name,
        )


def slow_sampler(case: Case, found: list[Finding]) -> Iterator[Finding]:
    for feed in waited_for(case):
        sampler_s = feed.totals.sampler_s / case.steps
        if sampler_s < 0.25 * feed.wait_s:
            continue
        group = FETCH if feed.trains else VALIDATION
        lines = [line for line in case.lines if line.group == group and line.site.call == "sampler"]
        idle = f" The workers are idle {feed.idle_share:.0%} of the time." if feed.workers else ""
        yield Finding(
            "slow-sampler",
            "input",
            f"The sampler is starving {case.trainee}",
            f"Choosing the next batch's indices takes {wording.share_of_step(case, sampler_s)}. "
            f"The sampler (`{feed.loader.sampler}`) runs in the training process.{idle}",
            "Make the sampler cheaper: work out lengths, weights or buckets once, and keep them. "
            "More workers won't help.",
            Cure(pipelines={feed.name: replace(feed.pipeline, sampler_s=0.0, opening_sampler_s=0.0)}),
            target=feed.name,
            locations=locations(lines, sampler_s),
        )


def slow_handover(case: Case, found: list[Finding]) -> Iterator[Finding]:
    for feed in waited_for(case):
        totals, pipeline = feed.totals, feed.pipeline
        parts, batch_bytes = feed.per_load(totals.batch_parts), feed.per_load(totals.batch_bytes)
        handover_s = max(pipeline.receive_s, pipeline.pin_s)
        # Receiving takes both sides several turns, and on a crowded machine each waits for a core.
        crowded = has(found, "thread-oversubscription")
        queueing = case.cpu_rate("runqueue_s") >= _QUEUEING_SHARE
        is_small = 0 < parts < _MANY_PARTS and batch_bytes < _LARGE_BATCH_BYTES
        plain = is_small and (queueing or handover_s < 0.003 + 0.001 * parts)
        if not feed.workers or plain or crowded or handover_s * feed.batches_a_step < 0.3 * feed.wait_s:
            continue
        contents = f"{count(round(parts), 'tensor')} of {size(batch_bytes)} in all" if parts else "no tensors"
        if parts >= _MANY_PARTS:
            fix = (
                "Stack or pad the parts into a few tensors in `collate_fn`. Each tensor crosses over by "
                "itself."
            )
        elif pipeline.pin_s:
            fix = "Send less: keep images as `uint8` and convert them on the GPU."
        else:
            fix = (
                "Have `collate_fn` return a few tensors, in the smallest type that holds the data. "
                "Tensors cross through shared memory, while arrays, lists and objects are copied through a "
                "pipe."
            )
        cured = replace(pipeline, receive_s=min(pipeline.receive_s, 0.001), pin_s=0.0, side_cpu_s=0.001)
        yield Finding(
            "slow-handover",
            "input",
            f"Handing batches over is starving {case.trainee}",
            f"{wording.waiting(case, feed)} {'Receiving and pinning' if pipeline.pin_s else 'Receiving'} one "
            f"takes {duration(handover_s)} in the training process. It holds {contents}.",
            f"{fix} More workers won't help.",
            Cure(pipelines={feed.name: cured}),
            target=feed.name,
        )


def slow_samples(case: Case, found: list[Finding]) -> Iterator[Finding]:
    for feed in waited_for(case):
        if has(found, "thread-oversubscription"):
            continue  # crowded pools make loading uneven
        pipeline = feed.pipeline
        times_s = [sum(load) for load in pipeline.loads_s]
        usual_s = statistics.median(times_s)
        limit_s = max(_SLOW_BATCH_OVER_MEDIAN * usual_s, usual_s + 0.02)
        slow_s = [seconds for seconds in times_s if seconds > limit_s]
        if not 2 <= len(slow_s) <= _MOST_SLOW_SHARE * len(times_s) or sum(slow_s) < 0.35 * sum(times_s):
            continue
        usual = min(pipeline.loads_s, key=lambda load: abs(sum(load) - usual_s))
        even = replace(
            pipeline, loads_s=tuple(usual if sum(load) > limit_s else load for load in pipeline.loads_s)
        )
        cure = Cure(pipelines={feed.name: even})
        saved_s = what_if.saved_s(case, cure)
        if saved_s < 0.4 * feed.wait_s:
            continue
        index = feed.loader.slowest_sample
        example = f" The slowest sample was number {index}." if index else ""
        held_up = " Batches come in order, so each holds up those behind it." if feed.workers else ""
        finding = Finding(
            "slow-samples",
            "input",
            f"Rare slow batches are starving {case.trainee}",
            f"{wording.waiting(case, feed)} One batch in {len(times_s) / len(slow_s):.0f} takes "
            f"{duration(statistics.fmean(slow_s))}, and the others {duration(usual_s)}.{held_up}{example}",
            "Find what makes those samples slow (huge files, retries, cache misses), and shrink or drop "
            "them.",
            cure,
            target=feed.name,
            locations=locations(loader_lines(feed.totals.lines, case.measured.sites), 1.0),
        )
        yield _with_deeper_queue(case, feed, finding, saved_s)


def _with_deeper_queue(case: Case, feed: Feed, finding: Finding, saved_s: float) -> Finding:
    """Where the workers have time to spare, a deeper queue rides a slow batch out."""
    batch_bytes, free_bytes = feed.per_load(feed.totals.batch_bytes), case.machine.shared_memory_bytes or 1e9
    for prefetch in (4, 8, 16, 32):
        if (
            prefetch <= feed.loader.prefetch_factor
            or not 0 < feed.workers * prefetch * batch_bytes < free_bytes / 4
        ):
            continue
        cure = Cure(pipelines={feed.name: replace(feed.pipeline, prefetch=prefetch)}, doubt=1.5)
        if what_if.saved_s(case, cure) >= 0.85 * saved_s:
            setting = (
                f"{wording.loader_setting(case, prefetch_factor=prefetch)} {wording.loader_place(case, feed)}"
            )
            fix = f"Set {setting}, so that the queue outlasts a slow batch. Or shrink or drop those samples."
            return replace(
                finding, fix=fix, cure=cure, change=wording.loader_change(prefetch_factor=prefetch)
            )
    return finding


def slow_loader(case: Case, found: list[Finding]) -> Iterator[Finding]:
    wait_s = case.unseen_wait_s
    if wait_s < 0.03 * case.total_s or wait_s < 0.3 * case.step_s[FETCH]:
        return
    lines = [line for line in case.lines if line.group == FETCH]
    yield Finding(
        "slow-loader",
        "input",
        f"The loader is starving {case.trainee}",
        f"{'The GPU' if case.gpu else 'Training'} waits {wording.share_of_step(case, wait_s)} for a batch. "
        "That time is not in a torch DataLoader, so the doctor can't see inside.",
        "Have the loader prepare batches ahead, in processes or threads of its own. "
        "Or put the data behind a torch DataLoader, and the doctor will name the cause.",
        Cure(step_s={FETCH: wait_s}),
        target="train",
        locations=locations(lines, case.host_s[FETCH]),
    )

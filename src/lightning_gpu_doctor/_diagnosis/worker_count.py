"""How many workers the machine can carry, and how many are worth having."""

from __future__ import annotations

from dataclasses import dataclass, replace

from .._records import names
from . import what_if
from .case import Case
from .feeds import Feed
from .what_if import Cure

_COUNTS = (0, 1, 2, 3, 4, 5, 6, 8, 10, 12, 16, 20, 24, 32, 48, 64)
_MEMORY_SHARE = 0.7
_SMALLEST_WORKER_BYTES = 50e6
# The count is chosen for loads this much slower, so that it is not just barely enough.
_HEADROOM = 1.3
_NEAR_BEST = 1.04
_WORTH_PERSISTING = 1.04


@dataclass(frozen=True)
class Choice:
    workers: int
    persistent: bool
    cure: Cure
    gain: float


def most_workers(case: Case, feed: Feed) -> tuple[int, str]:
    """The most that are safe, and what sets that limit."""
    loader, machine = feed.loader, case.machine
    limits = [(min(64, max(16, round(4 * case.cores))), "its cores")]
    queued_bytes = feed.per_load(feed.totals.batch_bytes) * (loader.prefetch_factor + 1)
    if (available := case.whole.mean(names.AVAILABLE_BYTES)) is not None:
        process_bytes = case.whole.mean(names.PROCESS_BYTES) or 0.0
        # A forked worker shares its parent's memory until it touches it.
        guess = max(_SMALLEST_WORKER_BYTES, process_bytes * (0.15 if loader.start_method == "fork" else 1.0))
        each = max((worker.memory_bytes or 0 for worker in loader.workers), default=0) or guess
        room = _MEMORY_SHARE * available / machine.local_ranks
        limits.append((feed.workers + int(room / (each + queued_bytes)), "its free memory"))
    if machine.shared_memory_bytes is not None and queued_bytes:
        room = _MEMORY_SHARE * machine.shared_memory_bytes / machine.local_ranks
        limits.append((max(feed.workers, int(room / queued_bytes)), "its shared memory (`/dev/shm`)"))
    return min(limits)


def gains(
    case: Case, feed: Feed, most: int, headroom: float = 1.0, persistent: bool = False
) -> dict[int, float]:
    """The predicted speed-up at each count, up to a little past where the gain ends."""
    found: dict[int, float] = {}
    for count in sorted({*(count for count in _COUNTS if count <= most), feed.workers}):
        pipeline = feed.with_workers(count, persistent)
        pipeline = replace(pipeline, loads_s=pipeline.scaled(headroom, headroom))
        found[count] = what_if.gain(case, Cure(pipelines={feed.name: pipeline}))
        values = list(found.values())
        if count > max(3, feed.workers) and max(values[-2:]) < 1.005 * max(values[:-2]):
            break
    return found


def best(case: Case, feed: Feed, most: int) -> Choice:
    choice = _best(case, feed, most, persistent=False)
    if feed.totals.passes and not feed.loader.persistent_workers:
        persistent = _best(case, feed, most, persistent=True)
        if persistent.workers and persistent.gain >= _WORTH_PERSISTING * choice.gain:
            return persistent
    return choice


def _best(case: Case, feed: Feed, most: int, persistent: bool) -> Choice:
    found = gains(case, feed, most, _HEADROOM, persistent)
    workers = min(count for count, gain in found.items() if gain * _NEAR_BEST >= max(found.values()))
    cure = Cure(pipelines={feed.name: feed.with_workers(workers, persistent)})
    return Choice(workers, persistent, cure, what_if.gain(case, cure))

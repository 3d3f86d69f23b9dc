"""Times the making of each batch, in a DataLoader worker or in the training process."""

from __future__ import annotations

import contextlib
import itertools
import time
from collections.abc import Callable, Iterator
from typing import Any

from msgspec import Struct

from . import batches
from .scheduler import RunQueue
from .stacks import Sample

# Reading a batch's contents costs more than timing it, so it is done at most this often.
_INSPECT_EVERY_S = 0.1
_MOST_COUNTED_PARTS = 2048
_LEAST_PAUSE_S = 0.00003
# While a loader keeps up, most batches are only timed, and their times go with the next metered one.
# Those at the end of a pass are lost, so a run of them stays short beside the batches made before it.
_MOST_BUSY_SHARE = 0.85
_MOST_IN_A_ROW = 31
_MADE_FOR_EACH_IN_A_ROW = 16
_LONGEST_ROW_S = 2.0
_UNUSUAL_S = 0.02

Times = tuple[float, float, float]  # in all, computing, and waiting for a core


class BatchCost(Struct):
    worker: int
    times_s: list[Times]  # of the batches that were only timed, and last of this one
    opens_pass: bool = False
    collate_s: float = 0.0
    pool_cpu_s: float = 0.0
    probe_s: float = 0.0  # the CPU time of the worker's stack sampler
    pack_s: float = 0.0
    sent_s: float = 0.0
    receive_s: float = 0.0
    pin_s: float = 0.0
    batch_bytes: int = 0
    parts: int = 0
    padding: float | None = None
    sample_s: tuple[float, float] | None = None  # the first, and the mean
    slowest: tuple[float, int] | None = None
    stacks: list[Sample] = []
    process: tuple[int, tuple[int, ...]] | None = None  # its pid and the cores that it may use


class _TimedIndices(list[Any]):
    """The fetcher loads one sample for each index that it takes, so this times the samples."""

    stamps: list[float]

    def __iter__(self) -> Iterator[Any]:
        self.stamps = stamps = []
        for index in list.__iter__(self):
            stamps.append(time.perf_counter())
            yield index
        stamps.append(time.perf_counter())


class MeteredFetcher:
    """Stands in for torch's dataset fetcher, and gives batches and their costs to `deliver`."""

    def __init__(
        self, fetcher: Any, worker: int, runqueue: RunQueue, deliver: Callable[[Any, BatchCost], Any]
    ) -> None:
        self.fetcher = fetcher
        self.stacks: list[Sample] | None = None  # takes a worker's samples, while a batch is being made
        self._worker, self._runqueue, self._deliver = worker, runqueue, deliver
        self._times_s: list[Times] = []
        self._stacks: list[Sample] = []
        self._left_in_row = self._usual_batches = 0
        self._may_block = True
        self._queued_s: float | None = None
        self._unusual_s = float("inf")
        self._last: BatchCost | None = None
        self._last_end_s = self._inspect_at_s = 0.0
        self._times_samples = (
            fetcher.auto_collation
            and not hasattr(fetcher, "dataset_iter")
            and not hasattr(type(fetcher.dataset), "__getitems__")
            and not hasattr(type(fetcher.dataset), "__getattr__")
        )

    def __getattr__(self, name: str) -> Any:
        return getattr(self.fetcher, name)

    def fetch(self, index: Any) -> Any:
        if not self._left_in_row:
            return self._fetch_metered(index)
        self._left_in_row -= 1
        batch = self._fetch_timed(index)
        seconds, _, runqueue_s = self._times_s[-1]
        if seconds - runqueue_s > self._unusual_s:
            self._left_in_row = 0
        return batch

    def _fetch_timed(self, index: Any) -> Any:
        if self._may_block:  # otherwise an older reading does, as an upper bound
            self._queued_s = self._runqueue.waited_s()
        cpu_s, started_s = time.thread_time(), time.perf_counter()
        self.stacks = self._stacks
        try:
            batch = self.fetcher.fetch(index)
        finally:
            self.stacks = None
        seconds = time.perf_counter() - started_s
        cpu_s, runqueue_s = min(seconds, time.thread_time() - cpu_s), 0.0
        if seconds - cpu_s > _LEAST_PAUSE_S and (before_s := self._queued_s) is not None:
            self._queued_s = self._runqueue.waited_s() or before_s
            runqueue_s = min(seconds - cpu_s, self._queued_s - before_s)
        self._times_s.append((seconds, cpu_s, runqueue_s))
        return batch

    def _fetch_metered(self, index: Any) -> Any:
        if self._times_samples and type(index) is list:
            index = _TimedIndices(index)
        cost = BatchCost(self._worker, self._times_s, self._last is None, stacks=self._stacks)
        collate = self.fetcher.collate_fn

        def timed_collate(samples: Any) -> Any:
            started_s = time.perf_counter()
            batch = collate(samples)
            cost.collate_s = time.perf_counter() - started_s
            return batch

        self.fetcher.collate_fn, self._may_block = timed_collate, True
        try:
            batch = self._fetch_timed(index)
        finally:
            self.fetcher.collate_fn = collate
        self._times_s, self._stacks = [], []
        # An odd batch that can't be read costs the report a figure, and must not cost the user a run.
        with contextlib.suppress(Exception):
            self._plan_row(cost.times_s)
            self._inspect(batch, index, cost)
        self._last = cost
        return self._deliver(batch, cost)

    def _plan_row(self, times_s: list[Times]) -> None:
        now_s = time.perf_counter()
        span_s, self._last_end_s = now_s - self._last_end_s, now_s
        if max(seconds - runqueue_s for seconds, _, runqueue_s in times_s) > self._unusual_s:
            self._usual_batches = 0  # rare slow batches are worth a closer look at all of them
        else:
            self._usual_batches += len(times_s)
        last_s, cpu_s, runqueue_s = times_s[-1]
        self._may_block = last_s - cpu_s - runqueue_s > 0.1 * last_s
        self._unusual_s = 3 * last_s + _UNUSUAL_S
        if sum(seconds for seconds, _, _ in times_s) < _MOST_BUSY_SHARE * span_s:
            in_time = int(_LONGEST_ROW_S * len(times_s) / span_s)
            self._left_in_row = min(_MOST_IN_A_ROW, self._usual_batches // _MADE_FOR_EACH_IN_A_ROW, in_time)

    def _inspect(self, batch: Any, index: Any, cost: BatchCost) -> None:
        if self._last is not None:
            cost.batch_bytes, cost.parts = self._last.batch_bytes, self._last.parts
        if type(index) is _TimedIndices:
            times = [b - a for a, b in itertools.pairwise(index.stamps)]
            cost.sample_s = (times[0], sum(times) / len(times))
            slowest_s = max(times)
            slowest = index[times.index(slowest_s)]
            cost.slowest = (slowest_s, slowest) if isinstance(slowest, int) else None
        if (started_s := time.perf_counter()) >= self._inspect_at_s:
            parts = batches.arrays(batch, _MOST_COUNTED_PARTS)
            cost.batch_bytes, cost.parts = batches.byte_count(parts), len(parts)
            cost.padding = batches.padding_share(parts[:16])
            self._inspect_at_s = started_s + max(_INSPECT_EVERY_S, 1000 * (time.perf_counter() - started_s))

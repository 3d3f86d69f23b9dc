"""Times the making of each batch, in a DataLoader worker or in the training process."""

from __future__ import annotations

import contextlib
import itertools
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from msgspec import Struct
from torch.utils.data import _DatasetKind

from . import batches
from .stacks import Sample, StackSampler, interval_s

# Reading a batch's contents costs more than timing it, so it is done at most this often.
_INSPECT_EVERY_S = 0.1
_MOST_COUNTED_PARTS = 2048
# In the training process, metering a quicker batch would cost a good part of what it does.
_QUICK_S = 0.0003
_QUICK_IN_A_ROW = 15
_SLOW_TO_STOP_POOLING = 3


def runqueue_s(path: str = "/proc/thread-self/schedstat") -> float | None:
    """How long a thread has been ready to run without a core."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            return int(os.read(descriptor, 64).split()[1]) * 1e-9
        finally:
            os.close(descriptor)
    except (OSError, IndexError, ValueError):
        return None


class BatchCost(Struct):
    worker: int
    start_s: float
    opens_pass: bool = False
    seconds: float = 0.0
    cpu_s: float = 0.0
    runqueue_s: float = 0.0
    collate_s: float = 0.0
    pool_cpu_s: float = 0.0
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
    quick_before: tuple[int, float] = (0, 0.0)  # how many quick batches it stands in for, and their time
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
    """Stands in for torch's dataset fetcher, and gives each batch and its cost to `deliver`."""

    def __init__(
        self, fetcher: Any, worker: int, deliver: Callable[[Any, BatchCost], Any], pools_quick: bool = False
    ) -> None:
        self._pools_quick = pools_quick
        self._slow_batches = 0  # rare slow ones are worth a closer look at all of them
        self._quick_left, self._quick, self._quick_s = 0, 0, 0.0
        self.fetcher = fetcher
        self.cost: BatchCost | None = None  # of the batch being made
        self._worker = worker
        self._deliver = deliver
        self._last: BatchCost | None = None
        self._inspect_at_s = 0.0
        self._collate_s = collate_s = [0.0]
        collate = fetcher.collate_fn
        self._times_samples = (
            fetcher.auto_collation
            and not hasattr(fetcher, "dataset_iter")
            and not hasattr(type(fetcher.dataset), "__getitems__")
            and not hasattr(type(fetcher.dataset), "__getattr__")
        )

        def timed_collate(samples: Any) -> Any:
            started_s = time.perf_counter()
            batch = collate(samples)
            collate_s[0] = time.perf_counter() - started_s
            return batch

        fetcher.collate_fn = timed_collate

    def __getattr__(self, name: str) -> Any:
        return getattr(self.fetcher, name)

    def fetch(self, index: Any) -> Any:
        if self._quick_left:
            return self._fetch_quick(index)
        if self._times_samples and type(index) is list:
            index = _TimedIndices(index)
        queued_s, cpu_s = runqueue_s(), time.thread_time()
        self.cost = cost = BatchCost(self._worker, time.perf_counter(), self._last is None)
        try:
            batch = self.fetcher.fetch(index)
        finally:
            self.cost = None
        cost.seconds = time.perf_counter() - cost.start_s
        cost.cpu_s = min(cost.seconds, time.thread_time() - cpu_s)
        if queued_s is not None and cost.seconds - cost.cpu_s > _QUICK_S / 10:
            cost.runqueue_s = min(cost.seconds - cost.cpu_s, (runqueue_s() or queued_s) - queued_s)
        return self._hand_over(batch, index, cost)

    def _fetch_quick(self, index: Any) -> Any:
        started_s = time.perf_counter()
        batch = self.fetcher.fetch(index)
        seconds = time.perf_counter() - started_s
        if seconds < 10 * _QUICK_S:
            self._quick_left -= 1
            self._quick += 1
            self._quick_s += seconds
            return batch
        return self._hand_over(batch, index, BatchCost(self._worker, started_s, False, seconds, seconds))

    def _hand_over(self, batch: Any, index: Any, cost: BatchCost) -> Any:
        last, self._last = self._last, cost
        cost.collate_s = self._collate_s[0]
        if last is not None:
            cost.batch_bytes, cost.parts = last.batch_bytes, last.parts
        cost.quick_before, self._quick, self._quick_s = (self._quick, self._quick_s), 0, 0.0
        self._slow_batches += last is not None and cost.seconds >= 100 * _QUICK_S
        quick = self._pools_quick and cost.seconds < _QUICK_S and self._slow_batches < _SLOW_TO_STOP_POOLING
        self._quick_left = _QUICK_IN_A_ROW if quick else 0
        # An odd batch that can't be read costs the report a figure, and must not cost the user a run.
        with contextlib.suppress(Exception):
            self._inspect(batch, index, cost)
        return self._deliver(batch, cost)

    def _inspect(self, batch: Any, index: Any, cost: BatchCost) -> None:
        if type(index) is _TimedIndices:
            times = [b - a for a, b in itertools.pairwise(index.stamps)]
            cost.sample_s = (times[0], sum(times) / len(times))
            slowest_s = max(times)
            slowest = index[times.index(slowest_s)]
            cost.slowest = (slowest_s, slowest) if isinstance(slowest, int) else None
        if cost.start_s >= self._inspect_at_s:
            started_s = time.perf_counter()
            parts = batches.arrays(batch, _MOST_COUNTED_PARTS)
            cost.batch_bytes, cost.parts = batches.byte_count(parts), len(parts)
            cost.padding = batches.padding_share(parts[:16])
            self._inspect_at_s = started_s + max(_INSPECT_EVERY_S, 500 * (time.perf_counter() - started_s))


# In the training process: who wants the costs that arrive from each set of workers.
receivers: dict[int, Callable[[BatchCost, float], None]] = {}


def _unwrap(channel: int, unpickling_started_s: float, batch: Any, cost: BatchCost) -> Any:
    receiver = receivers.get(channel)
    if receiver:
        receiver(cost, unpickling_started_s)
    return batch


class _Call:
    """Calls `reduce` at the moment it is pickled."""

    def __init__(self, reduce: Callable[[], tuple[Any, ...]]) -> None:
        self._reduce = reduce

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduce()


def _same(cost: BatchCost) -> BatchCost:
    return cost


class _Envelope:
    """Travels through torch's own queue and unpickles as the bare batch, leaving its cost behind.

    Pickle takes the arguments in order, so those around the batch time its packing and unpacking.
    """

    def __init__(self, channel: int, batch: Any, cost: BatchCost) -> None:
        self._channel, self._batch, self._cost = channel, batch, cost

    def __reduce__(self) -> tuple[Any, ...]:
        cost, started_s = self._cost, time.perf_counter()

        def packed() -> tuple[Any, ...]:
            cost.sent_s = time.perf_counter()
            cost.pack_s = cost.sent_s - started_s
            return _same, (cost,)

        return _unwrap, (self._channel, _Call(lambda: (time.perf_counter, ())), self._batch, _Call(packed))


class WorkerStart:
    """Takes the place of `worker_init_fn`: runs the user's, then meters this worker's fetchers."""

    def __init__(self, user_function: Any, channel: int, run_age_s: float, thinning: float) -> None:
        self._user_function = user_function
        self._channel = channel
        self._run_age_s = run_age_s
        self._thinning = thinning
        self._fetcher: MeteredFetcher | None = None

    @property
    def cost(self) -> BatchCost | None:
        return self._fetcher.cost if self._fetcher else None

    def __call__(self, worker: int) -> None:
        if self._user_function is not None:
            self._user_function(worker)
        # Another worker loop might look into what the fetcher returns.
        if sys._getframe(1).f_globals.get("__name__") != "torch.utils.data._utils.worker":
            return
        with contextlib.suppress(Exception):
            self._install(worker)

    def _install(self, worker: int) -> None:
        create_fetcher = _DatasetKind.create_fetcher
        self._pool_cpu_s = time.process_time() - time.thread_time()

        def create_metered(*args: Any, **kwargs: Any) -> Any:
            fetcher = create_fetcher(*args, **kwargs)
            # The dataset may run a DataLoader of its own, whose batches stay in this process.
            if sys._getframe(1).f_code.co_name == "_worker_loop":
                with contextlib.suppress(Exception):
                    fetcher = self._fetcher = MeteredFetcher(fetcher, worker, self._send)
            return fetcher

        _DatasetKind.create_fetcher = staticmethod(create_metered)
        threading.Thread(target=self._sample, args=(StackSampler(),), daemon=True).start()

    def _send(self, batch: Any, cost: BatchCost) -> _Envelope:
        pool_cpu_s = time.process_time() - time.thread_time()
        cost.pool_cpu_s, self._pool_cpu_s = max(0.0, pool_cpu_s - self._pool_cpu_s), pool_cpu_s
        if cost.opens_pass:
            cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else ()
            cost.process = (os.getpid(), tuple(cores))
        return _Envelope(self._channel, batch, cost)

    def _sample(self, sampler: StackSampler) -> None:
        started_s = time.perf_counter() - self._run_age_s
        with contextlib.suppress(Exception):
            while True:
                gap_s = self._thinning * interval_s(time.perf_counter() - started_s)
                sample = sampler.sample(gap_s, self, "cost")
                if sample and isinstance(sample.context, BatchCost) and len(sample.context.stacks) < 256:
                    sample.context.stacks.append(sample._replace(context=None))

"""The probe inside each DataLoader worker, and the way of its findings to the training process."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from torch.utils.data import _DatasetKind

from .loading import BatchCost, MeteredFetcher
from .scheduler import RunQueue
from .stacks import Sample, StackSampler, interval_s

_MOST_SAMPLES_A_BATCH = 256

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
        self._pool_cpu_s = self._sampler_cpu_s = self._sent_sampler_cpu_s = 0.0

    @property
    def stacks(self) -> list[Sample] | None:
        return self._fetcher.stacks if self._fetcher else None

    def __call__(self, worker: int) -> None:
        if self._user_function is not None:
            self._user_function(worker)
        # Another worker loop might look into what the fetcher returns.
        if sys._getframe(1).f_globals.get("__name__") != "torch.utils.data._utils.worker":
            return
        with contextlib.suppress(Exception):
            self._install(worker)

    def _install(self, worker: int) -> None:
        create_fetcher, runqueue = _DatasetKind.create_fetcher, RunQueue()
        self._pool_cpu_s = time.process_time() - time.thread_time()

        def create_metered(*args: Any, **kwargs: Any) -> Any:
            fetcher = create_fetcher(*args, **kwargs)
            # The dataset may run a DataLoader of its own, whose batches stay in this process.
            if sys._getframe(1).f_code.co_name == "_worker_loop":
                with contextlib.suppress(Exception):
                    fetcher = self._fetcher = MeteredFetcher(fetcher, worker, runqueue, self._send)
            return fetcher

        _DatasetKind.create_fetcher = staticmethod(create_metered)
        threading.Thread(target=self._sample, args=(StackSampler(),), daemon=True).start()

    def _send(self, batch: Any, cost: BatchCost) -> _Envelope:
        sampler_cpu_s = self._sampler_cpu_s
        cost.probe_s, self._sent_sampler_cpu_s = sampler_cpu_s - self._sent_sampler_cpu_s, sampler_cpu_s
        pool_cpu_s = time.process_time() - time.thread_time() - sampler_cpu_s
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
                sample = sampler.sample(gap_s, self, "stacks")
                stacks = sample and sample.context
                if sample and isinstance(stacks, list) and len(stacks) < _MOST_SAMPLES_A_BATCH:
                    stacks.append(sample._replace(context=None))
                self._sampler_cpu_s = time.thread_time()

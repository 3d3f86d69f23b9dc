"""Hooks torch's DataLoader, from the training process. All use of its private parts starts here."""

from __future__ import annotations

import functools
import itertools
import sys
import weakref
from collections.abc import Callable
from threading import get_ident
from time import perf_counter, thread_time
from typing import Any, Protocol

from torch.utils.data import dataloader

from .._records.names import FETCH
from . import workers
from .guard import Guard
from .loader_log import Fetch, Loaded, LoaderBook, Pass
from .loading import BatchCost, MeteredFetcher
from .patches import Function, Patches, is_tracing
from .scheduler import RunQueue
from .timeline import Timeline, Visit
from .workers import WorkerStart

STEP_FINDER = "finding the steps"
_PART = "the DataLoader probe"
_MOST_FETCHES_A_QUEUE_READING = 17
_channels = itertools.count()
# Persistent workers outlive a run, and go on sending their costs to the next.
_channel_of: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()


class Loop(Protocol):
    """The training loop, as the loader probe talks to it."""

    follows_fetches: bool  # whether it wants the calls before and after each

    def open_visit(self) -> Visit | None: ...
    def before_fetch(self, visit: Visit) -> None: ...
    def after_fetch(self, visit: Visit, batch: Any) -> None: ...
    def after_last(self, visit: Visit) -> None: ...


class _Watched:
    """What is kept for one iterator. Persistent workers give it a new visit each epoch."""

    def __init__(self, visit: Visit) -> None:
        self.visit = visit
        self.iterator: Callable[[], Any] = lambda: None
        self.sampler_s = 0.0
        self.listening_since_s = 0.0
        self.pin_thread_cpu_s: float | None = None


class LoaderProbe:
    def __init__(
        self,
        timeline: Timeline,
        book: LoaderBook,
        runqueue: RunQueue,
        guard: Guard,
        sampling: Callable[[], tuple[float, float]],
    ) -> None:
        self._timeline = timeline
        self._book = book
        self._runqueue = runqueue
        self._guard = guard
        self._sampling = sampling  # the run's age, and by how much sampling is thinned out
        self._thread_id = get_ident()
        self._iterators: dict[int, _Watched] = {}  # by id, which is quicker than a weak key
        self._fetching: _Watched | None = None  # whose `iter` or `next` is running

    def install(self, patches: Patches, loop: Loop) -> None:
        self._loop = loop
        patches.on_undo(self._release)
        patches.wrap(dataloader.DataLoader, "__iter__", self._iter)
        patches.decorate(dataloader._BaseDataLoaderIter, "__next__", self._timing_fetches)
        self._guard.run("the worker probe", self._look_inside, patches)

    def _look_inside(self, patches: Patches) -> None:
        patches.decorate(dataloader._BaseDataLoaderIter, "_next_index", self._timing_sampler)
        patches.wrap(dataloader._MultiProcessingDataLoaderIter, "__init__", self._start_workers)

    def _release(self) -> None:
        workers.receivers.clear()
        while self._iterators:
            iterator = self._iterators.popitem()[1].iterator()
            fetcher = getattr(iterator, "_dataset_fetcher", None)
            if isinstance(fetcher, MeteredFetcher):
                iterator._dataset_fetcher = fetcher.fetcher

    def _iter(self, original: Function, loader: Any) -> Any:
        ours = get_ident() == self._thread_id and not self._fetching
        watched = self._guard.run(_PART, self._open, loader) if ours else None
        if watched is None:
            return original(loader)
        timeline, visit = self._timeline, watched.visit
        if self._loop.follows_fetches:
            self._guard.run(STEP_FINDER, self._loop.before_fetch, visit)
        depth = timeline.enter(FETCH, visit)
        watched.listening_since_s = started_s = perf_counter()
        self._fetching = watched
        try:
            iterator = original(loader)
        finally:
            self._fetching = None
            timeline.note(Fetch(visit, "iter", perf_counter() - started_s, watched.sampler_s, None))
            watched.sampler_s = 0.0
            timeline.leave(depth)
        self._guard.run(_PART, self._adopt, iterator, watched)
        return iterator

    def _open(self, loader: Any) -> _Watched | None:
        visit = self._loop.open_visit()
        if visit is None:
            return None
        visit.loader = Pass(loader, self._book)
        watched = self._iterators.get(id(loader._iterator)) or _Watched(visit)  # persistent workers'
        watched.visit = visit
        return watched

    def _adopt(self, iterator: Any, watched: _Watched) -> None:
        if not isinstance(iterator, dataloader._BaseDataLoaderIter):
            return  # a subclass's own kind of iterator
        forget = functools.partial(self._iterators.pop, id(iterator))  # the dead reference is its default
        watched.iterator = watched.visit.loader.iterator = weakref.ref(iterator, forget)
        self._iterators[id(iterator)] = watched
        if iterator in _channel_of:
            self._listen(_channel_of[iterator], watched)
        elif type(iterator) is dataloader._SingleProcessDataLoaderIter:
            deliver = functools.partial(self._deliver_inline, watched.visit)
            iterator._dataset_fetcher = MeteredFetcher(iterator._dataset_fetcher, 0, self._runqueue, deliver)

    def _deliver_inline(self, visit: Visit, batch: Any, cost: BatchCost) -> Any:
        self._timeline.note(Loaded(visit, cost))
        return batch

    def _start_workers(
        self, original: Function, iterator: Any, loader: Any, *args: Any, **kwargs: Any
    ) -> None:
        watched = self._fetching if get_ident() == self._thread_id else None
        if watched is not None and watched.visit.loader.loader() is not loader:
            watched = None  # a loader inside another's dataset or sampler
        start = self._guard.run(_PART, self._worker_start, iterator, loader, watched) if watched else None
        if start is None:
            original(iterator, loader, *args, **kwargs)
            return
        user_function, loader.worker_init_fn = loader.worker_init_fn, start
        try:
            original(iterator, loader, *args, **kwargs)
        finally:
            loader.worker_init_fn = iterator._worker_init_fn = user_function

    def _worker_start(self, iterator: Any, loader: Any, watched: _Watched) -> WorkerStart:
        channel = _channel_of[iterator] = next(_channels)
        self._listen(channel, watched)
        weakref.finalize(iterator, workers.receivers.pop, channel, None)
        age_s, thinning = self._sampling()
        return WorkerStart(loader.worker_init_fn, channel, age_s, thinning * max(2, loader.num_workers))

    def _listen(self, channel: int, watched: _Watched) -> None:
        workers.receivers[channel] = lambda *arrival: self._guard.run(_PART, self._receive, watched, *arrival)

    def _receive(self, watched: _Watched, cost: BatchCost, unpickling_started_s: float) -> None:
        now_s = perf_counter()
        if get_ident() == self._thread_id:
            # Both sides were ready from here on, so the rest is the pipe and the unpickling.
            cost.receive_s = now_s - min(unpickling_started_s, max(cost.sent_s, watched.listening_since_s))
            watched.listening_since_s = now_s
        else:
            before_s, watched.pin_thread_cpu_s = watched.pin_thread_cpu_s, thread_time()
            pinning_s = 0.0 if before_s is None else watched.pin_thread_cpu_s - before_s
            cost.pin_s = max(pinning_s, now_s - unpickling_started_s)
        self._timeline.note(Loaded(watched.visit, cost))

    def _timing_sampler(self, original: Function) -> Function:
        def _next_index(iterator: Any) -> Any:
            watched, started_s = self._fetching, perf_counter()
            index = original(iterator)
            if watched is not None and get_ident() == self._thread_id:
                watched.sampler_s += perf_counter() - started_s
            return index

        return _next_index

    def _timing_fetches(self, original: Function) -> Function:
        timeline, loop, run, iterators = self._timeline, self._loop, self._guard.run, self._iterators

        def __next__(iterator: Any) -> Any:
            watched = None if is_tracing() else iterators.get(id(iterator))
            if watched is None or self._fetching or get_ident() != self._thread_id:
                return original(iterator)
            visit = watched.visit
            opened: Pass = visit.loader
            kind, ready = "next" if opened.fetched else "first", None
            if opened.fetched >= opened.queue_due:
                ready = run("the queue probe", _batches_ready, iterator, opened)
            if loop.follows_fetches:
                run(STEP_FINDER, loop.before_fetch, visit)
            # A framework's wrapper around the loader may have marked the fetch already.
            depth = 0 if timeline.mark.owner is visit else timeline.enter(FETCH, visit)
            watched.listening_since_s = started_s = perf_counter()
            self._fetching = watched
            try:
                batch = original(iterator)
            except StopIteration:
                kind = "end"
                raise
            finally:
                self._fetching = None
                timeline.note(Fetch(visit, kind, perf_counter() - started_s, watched.sampler_s, ready))
                watched.sampler_s = 0.0
                if depth:
                    timeline.leave(depth)
                if kind == "end":
                    run(STEP_FINDER, loop.after_last, visit)
            opened.fetched += 1
            if loop.follows_fetches:
                run(STEP_FINDER, loop.after_fetch, visit, batch)
            return batch

        return __next__


def _batches_ready(iterator: Any, opened: Pass) -> int | None:
    if not opened.settings.num_workers:
        opened.queue_due = sys.maxsize
        return None
    # Ever rarer. An odd gap keeps out of step with the turns of an even number of workers.
    opened.queue_due = opened.fetched + min(_MOST_FETCHES_A_QUEUE_READING, opened.fetched // 32 | 1)
    try:
        queued = iterator._data_queue.qsize()
    except NotImplementedError:  # macOS
        return None
    return int(queued + max(0, len(iterator._task_info) - iterator._tasks_outstanding))

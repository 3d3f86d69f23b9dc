"""Hooks torch's DataLoader, from the training process. All use of its private parts starts here."""

from __future__ import annotations

import functools
import itertools
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any, Protocol

from torch.utils.data import dataloader

from .._records.names import FETCH
from . import loading
from .guard import Guard
from .loader_log import Fetch, Loaded, LoaderBook, Pass
from .loading import BatchCost, MeteredFetcher, WorkerStart
from .patches import Function, Patches
from .timeline import Timeline, Visit

STEP_FINDER = "finding the steps"
_PART = "the DataLoader probe"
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
        self.sampler_s = 0.0
        self.listening_since_s = 0.0
        self.pin_thread_cpu_s: float | None = None


class LoaderProbe:
    def __init__(
        self, timeline: Timeline, book: LoaderBook, guard: Guard, sampling: Callable[[], tuple[float, float]]
    ) -> None:
        self._timeline = timeline
        self._book = book
        self._guard = guard
        self._sampling = sampling  # the run's age, and by how much sampling is thinned out
        self._thread_id = threading.get_ident()
        self._iterators: weakref.WeakKeyDictionary[Any, _Watched] = weakref.WeakKeyDictionary()
        self._fetching: _Watched | None = None  # whose `iter` or `next` is running

    def install(self, patches: Patches, loop: Loop) -> None:
        self._loop = loop
        patches.on_undo(self._release)
        patches.wrap(dataloader.DataLoader, "__iter__", self._iter)
        patches.wrap(dataloader._BaseDataLoaderIter, "__next__", self._next)
        self._guard.run("the worker probe", self._look_inside, patches)

    def _look_inside(self, patches: Patches) -> None:
        base = dataloader._BaseDataLoaderIter
        patches.put(base, "_next_index", self._timing_sampler(base._next_index))
        patches.wrap(dataloader._MultiProcessingDataLoaderIter, "__init__", self._start_workers)

    def _release(self) -> None:
        loading.receivers.clear()
        for iterator in list(self._iterators):
            fetcher = getattr(iterator, "_dataset_fetcher", None)
            if isinstance(fetcher, MeteredFetcher):
                iterator._dataset_fetcher = fetcher.fetcher
                fetcher.fetcher.collate_fn = iterator._collate_fn

    def _iter(self, original: Function, loader: Any) -> Any:
        ours = threading.get_ident() == self._thread_id and not self._fetching
        watched = self._guard.run(_PART, self._open, loader) if ours else None
        if watched is None:
            return original(loader)
        iterator = self._timed(watched, "iter", None, original, loader)
        self._guard.run(_PART, self._adopt, iterator, watched)
        return iterator

    def _open(self, loader: Any) -> _Watched | None:
        visit = self._loop.open_visit()
        if visit is None:
            return None
        visit.loader = Pass(loader, self._book)
        persistent = loader._iterator
        watched = (self._iterators.get(persistent) if persistent is not None else None) or _Watched(visit)
        watched.visit = visit
        return watched

    def _adopt(self, iterator: Any, watched: _Watched) -> None:
        if not isinstance(iterator, dataloader._BaseDataLoaderIter):
            return  # a subclass's own kind of iterator
        self._iterators[iterator] = watched
        watched.visit.loader.iterator = weakref.ref(iterator)
        if iterator in _channel_of:
            self._listen(_channel_of[iterator], watched)
        elif type(iterator) is dataloader._SingleProcessDataLoaderIter:
            visit = watched.visit
            iterator._dataset_fetcher = MeteredFetcher(
                iterator._dataset_fetcher, 0, functools.partial(self._deliver_inline, visit), pools_quick=True
            )

    def _deliver_inline(self, visit: Visit, batch: Any, cost: BatchCost) -> Any:
        self._timeline.note(Loaded(visit, cost))
        return batch

    def _start_workers(
        self, original: Function, iterator: Any, loader: Any, *args: Any, **kwargs: Any
    ) -> None:
        watched = self._fetching if threading.get_ident() == self._thread_id else None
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
        weakref.finalize(iterator, loading.receivers.pop, channel, None)
        age_s, thinning = self._sampling()
        return WorkerStart(loader.worker_init_fn, channel, age_s, thinning * max(2, loader.num_workers))

    def _listen(self, channel: int, watched: _Watched) -> None:
        loading.receivers[channel] = lambda *arrival: self._guard.run(_PART, self._receive, watched, *arrival)

    def _receive(self, watched: _Watched, cost: BatchCost, unpickling_started_s: float) -> None:
        now_s = time.perf_counter()
        if threading.get_ident() == self._thread_id:
            # Both sides were ready from here on, so the rest is the pipe and the unpickling.
            cost.receive_s = now_s - min(unpickling_started_s, max(cost.sent_s, watched.listening_since_s))
            watched.listening_since_s = now_s
        else:
            before_s, watched.pin_thread_cpu_s = watched.pin_thread_cpu_s, time.thread_time()
            pinning_s = 0.0 if before_s is None else watched.pin_thread_cpu_s - before_s
            cost.pin_s = max(pinning_s, now_s - unpickling_started_s)
        self._timeline.note(Loaded(watched.visit, cost))

    def _timing_sampler(self, original: Function) -> Function:
        def _next_index(iterator: Any) -> Any:
            watched, started_s = self._fetching, time.perf_counter()
            index = original(iterator)
            if watched is not None and threading.get_ident() == self._thread_id:
                watched.sampler_s += time.perf_counter() - started_s
            return index

        return _next_index

    def _next(self, original: Function, iterator: Any) -> Any:
        watched = self._iterators.get(iterator)
        if watched is None or self._fetching or threading.get_ident() != self._thread_id:
            return original(iterator)
        opened: Pass = watched.visit.loader
        ready = (
            self._guard.run("the queue probe", _batches_ready, iterator)
            if opened.settings.num_workers
            else None
        )
        batch = self._timed(watched, "next" if opened.fetched else "first", ready, original, iterator)
        opened.fetched += 1
        if self._loop.follows_fetches:
            self._guard.run(STEP_FINDER, self._loop.after_fetch, watched.visit, batch)
        return batch

    def _timed(self, watched: _Watched, kind: str, ready: int | None, call: Function, subject: Any) -> Any:
        timeline, visit = self._timeline, watched.visit
        if self._loop.follows_fetches:
            self._guard.run(STEP_FINDER, self._loop.before_fetch, visit)
        depth = timeline.enter(FETCH, visit)
        watched.listening_since_s = started_s = time.perf_counter()
        self._fetching = watched
        try:
            return call(subject)
        except StopIteration:
            kind = "end"
            raise
        finally:
            self._fetching = None
            timeline.note(Fetch(visit, kind, time.perf_counter() - started_s, watched.sampler_s, ready))
            watched.sampler_s = 0.0
            timeline.leave(depth)
            if kind == "end":
                self._guard.run(STEP_FINDER, self._loop.after_last, visit)


def _batches_ready(iterator: Any) -> int | None:
    try:
        queued = iterator._data_queue.qsize()
    except NotImplementedError:  # macOS
        return None
    return int(queued + max(0, len(iterator._task_info) - iterator._tasks_outstanding))

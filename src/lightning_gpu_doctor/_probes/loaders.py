"""Hooks torch's DataLoader, from the training process. All use of its private parts starts here."""

from __future__ import annotations

import functools
import os
import sys
from collections import deque
from collections.abc import Callable
from threading import get_ident
from typing import Any, NamedTuple, Protocol

import torch
from msgspec import Struct
from torch.utils.data import dataloader

from .._clock import time
from .._records.names import FETCH
from . import construction, patch_table, worker_channels, workers
from .guard import Guard
from .loader_history import BatchLoaded, EpochLoader, Fetch, LoaderRegistry
from .loader_settings import LoaderOfIterator, expected_length
from .loading import BatchCost, BatchMeter, watch_fetchers
from .objects import attributes, forgetting, is_a
from .patches import Args, Kwargs, Observer, Patches, argument
from .prefetching import Prefetching, Reading
from .scheduler import RunQueue
from .timeline import Epoch, Timeline

STEP_FINDER = "finding the steps"
_PART = "the DataLoader probe"
_MAX_FETCHES_PER_QUEUE_READING = 17


class Loop(Protocol):
    """The training loop, as the loader probe talks to it."""

    follows_fetches: bool  # whether it wants the calls before and after each

    def open_epoch(self) -> Epoch | None: ...
    def open_background_epoch(self) -> Epoch: ...
    def before_fetch(self, epoch: Epoch) -> None: ...
    def after_fetch(self, epoch: Epoch, batch: Any) -> None: ...
    def after_last(self, epoch: Epoch) -> None: ...


class _IteratorState:
    """What is kept for one iterator. Persistent workers give it a new epoch each time."""

    def __init__(self, epoch: Epoch) -> None:
        self.epoch = epoch
        self.iterator: Callable[[], Any] = lambda: None
        self.meter: BatchMeter | None = None  # of a loader without workers
        self.reading: Reading | None = None  # if another thread reads it
        self.iterator_id = self.fetcher_id = self.thread_id = 0
        self.sampler_s = self.listening_since_s = 0.0
        self.sizes: deque[int] = deque(maxlen=1024)  # of the batches that have been asked for
        self.pin_thread_cpu_s: float | None = None


class _Call(Struct, gc=False):
    state: _IteratorState
    depth: int  # 0 if it made no mark
    started_s: float
    ready: int | None = None


class Fetching(NamedTuple):
    """A call to a loader that has not returned."""

    thread_id: int
    iterator: Callable[[], Any]
    has_workers: bool
    mailbox: Any


class LoaderProbe:
    def __init__(
        self,
        timeline: Timeline,
        registry: LoaderRegistry,
        runqueue: RunQueue,
        prefetching: Prefetching,
        guard: Guard,
        sampling: Callable[[], tuple[float, float]],
    ) -> None:
        self._timeline = timeline
        self._registry = registry
        self._runqueue = runqueue
        self._prefetching = prefetching
        self._guard = guard
        self._sampling = sampling  # the run's age, and by how much sampling is thinned out
        self._pid, self._thread_id = os.getpid(), get_ident()
        self._iterators: dict[int, _IteratorState] = {}  # by id, which is quicker than a weak key
        self._fetching: dict[int, _IteratorState] = {}  # whose `iter` or `next` is running, by thread

    def install(self, patches: Patches, loop: Loop) -> None:
        self._loop = loop
        patches.on_undo(self._release)
        patches.apply(patch_table.LOADER_ITER, Observer(self._before_iter, self._after_iter))
        patches.apply(patch_table.LOADER_NEXT, Observer(self._before_next, self._after_next))
        self._guard.run("the worker probe", self._look_inside, patches)

    def is_fetching(self) -> bool:
        return self._thread_id in self._fetching

    def fetching(self) -> Fetching | None:
        """The training thread's, or else that of a thread which reads ahead for it. Any thread may ask."""
        states = self._fetching.copy()
        if (state := states.get(self._thread_id) or next(iter(states.values()), None)) is None:
            return None
        channel = worker_channels.channels.get(state.iterator_id)
        has_workers = state.epoch.loader.settings.num_workers > 0
        return Fetching(state.thread_id, state.iterator, has_workers, channel and channel.mailbox)

    def _look_inside(self, patches: Patches) -> None:
        patches.apply(patch_table.LOADER_BUILT, Observer(construction.note))
        patches.apply(patch_table.SAMPLER_NEXT, Observer(self._before_index, self._after_index))
        for row in patch_table.WORKER_STARTS:
            patches.apply(row, Observer(functools.partial(self._before_start, True), self._after_start))
        for row in (*patch_table.INLINE_STARTS, patch_table.WORKER_RESET, patch_table.STATEFUL_RESET):
            patches.apply(row, Observer(functools.partial(self._before_start, False), self._after_start))
        for row in (patch_table.WORKER_END, patch_table.STATEFUL_END):
            patches.apply(row, Observer(self._before_drop, self._after_drop))
        watch_fetchers(patches, self._meter_of)

    def _release(self) -> None:
        # A forked child lets go too, and shares the flags.
        worker_channels.release(stop_workers=os.getpid() == self._pid)
        self._iterators.clear()

    def _open(self, loader: Any, iterator: Any) -> _IteratorState | None:
        thread_id = get_ident()
        if thread_id in self._fetching:  # a loader inside another's dataset or sampler
            return None
        if thread_id == self._thread_id:
            epoch = self._loop.open_epoch()
        else:  # a thread that evaluates by itself feeds no training
            epoch = self._loop.open_background_epoch() if torch.is_grad_enabled() else None
        if epoch is None:
            return None
        epoch.loader = EpochLoader(loader, self._registry)
        state = self._iterators.get(id(iterator)) or _IteratorState(epoch)
        state.epoch, state.reading = epoch, None
        state.sizes.clear()
        return state

    def _enter(self, state: _IteratorState, ready: int | None = None) -> _Call:
        timeline, epoch, depth = self._timeline, state.epoch, 0
        state.thread_id = thread_id = get_ident()
        if thread_id != self._thread_id:
            state.reading = state.reading or self._prefetching.follow(epoch, state.meter)
            state.reading.meter = state.meter
            state.reading.set_busy(True)
            if state.meter:
                state.meter.runqueue = None  # that of the training thread says nothing here
        else:
            if self._loop.follows_fetches:
                self._guard.run(STEP_FINDER, self._loop.before_fetch, epoch)
            # A framework's wrapper around the loader may have marked the fetch already.
            depth = 0 if timeline.mark.owner is epoch else timeline.enter(FETCH, epoch)
        state.listening_since_s = started_s = time.perf_counter()
        self._fetching[thread_id] = state
        return _Call(state, depth, started_s, ready)

    def _leave(self, call: _Call, kind: str, samples: int = 0) -> None:
        state, spent_s = call.state, time.perf_counter() - call.started_s
        self._fetching.pop(get_ident(), None)
        self._timeline.note(Fetch(state.epoch, kind, spent_s, state.sampler_s, call.ready, samples))
        state.sampler_s = 0.0
        if call.depth:
            self._timeline.leave(call.depth)
        elif state.reading:
            state.reading.set_busy(False)

    def _before_iter(self, args: Args, kwargs: Kwargs) -> _Call | None:
        state = self._open(args[0], attributes(args[0]).get("_iterator"))
        return self._enter(state) if state else None

    def _after_iter(self, call: _Call, iterator: Any, error: object) -> None:
        self._leave(call, "iter")
        if error is None and is_a(iterator, dataloader._BaseDataLoaderIter):  # not a subclass's own kind
            self._adopt(iterator, call.state)

    def _before_start(self, starts_workers: bool, args: Args, kwargs: Kwargs) -> tuple[Any, ...] | None:
        """A subclass of DataLoader may make or reset its iterator without torch's `__iter__`."""
        iterator, loader = args[0], argument(args, kwargs, 1, "loader")
        opened = self._open(loader, iterator)
        call, state = opened and self._enter(opened), self._fetching.get(get_ident())
        if state is None or state.epoch.loader.loader() is not loader:
            return None
        state.iterator_id = id(iterator)
        loan = worker_channels.lend(iterator, loader, *self._sampling()) if starts_workers else None
        if loan is not None:
            self._listen(worker_channels.channels[id(iterator)], state)
        return state, call, iterator, loan, time.perf_counter()

    def _after_start(self, token: tuple[Any, ...], result: object, error: object) -> None:
        state, call, iterator, loan, started_s = token
        if loan is not None:
            worker_channels.give_back(loan)
            starting_s = time.perf_counter() - started_s - state.sampler_s
            state.epoch.loader.worker_start_s = starting_s / max(1, state.epoch.loader.settings.num_workers)
        if call is not None:
            self._after_iter(call, iterator, error)

    def _adopt(self, iterator: Any, state: _IteratorState) -> None:
        key = state.iterator_id = id(iterator)
        state.iterator = state.epoch.loader.iterator = forgetting(iterator, self._iterators, key)
        self._iterators[key] = state
        if channel := worker_channels.channels.get(key):
            self._listen(channel, state)
        elif (fetcher := attributes(iterator).get("_dataset_fetcher")) is not None:
            deliver = functools.partial(self._deliver_inline, state.epoch)
            state.meter, state.fetcher_id = BatchMeter(0, self._runqueue, deliver), id(fetcher)

    def _adopt_late(self, iterator: Any) -> _IteratorState | None:
        channel = worker_channels.channels.get(id(iterator))
        loader = channel.loader() if channel else None
        if state := self._open(LoaderOfIterator(iterator) if loader is None else loader, iterator):
            self._adopt(iterator, state)
        return state

    def _meter_of(self, fetcher: Any) -> BatchMeter | None:
        state = self._fetching.get(get_ident())
        return state.meter if state is not None and state.fetcher_id == id(fetcher) else None

    def _deliver_inline(self, epoch: Epoch, batch: Any, cost: BatchCost) -> None:
        self._timeline.note(BatchLoaded(epoch, cost))

    def _listen(self, channel: worker_channels.Channel, state: _IteratorState) -> None:
        workers.receivers[channel.number] = functools.partial(self._guard.run, _PART, self._receive, state)
        channel.mailbox.wanted = True

    def _receive(self, state: _IteratorState, cost: BatchCost, unpickling_started_s: float) -> None:
        now_s = time.perf_counter()
        if get_ident() == state.thread_id:
            # Both sides were ready from here on, so the rest is the pipe and the unpickling.
            cost.receive_s = now_s - min(unpickling_started_s, max(cost.sent_s, state.listening_since_s))
            state.listening_since_s = now_s
        else:
            before_s, state.pin_thread_cpu_s = state.pin_thread_cpu_s, time.thread_time()
            pinning_s = 0.0 if before_s is None else state.pin_thread_cpu_s - before_s
            cost.pin_s = max(pinning_s, now_s - unpickling_started_s)
        self._timeline.note(BatchLoaded(state.epoch, cost))

    def _before_index(self, args: Args, kwargs: Kwargs) -> tuple[_IteratorState, bool, float] | None:
        state = self._fetching.get(get_ident())
        if state is None or state.iterator_id != id(args[0]):
            return None
        return state, args[0]._auto_collation, time.perf_counter()

    def _after_index(self, token: tuple[_IteratorState, bool, float], index: Any, error: object) -> None:
        state, is_batch, started_s = token
        if error is None:
            state.sampler_s += time.perf_counter() - started_s
            if is_batch and type(index) in (list, tuple):
                state.sizes.append(len(index))

    def _before_next(self, args: Args, kwargs: Kwargs) -> _Call | None:
        if get_ident() in self._fetching:
            return None
        if (state := self._iterators.get(id(args[0])) or self._adopt_late(args[0])) is None:
            return None
        opened: EpochLoader = state.epoch.loader
        if opened.fetched == 1:
            size = opened.settings.batch_size
            opened.expected_length = self._guard.run("reading the sampler", expected_length, args[0], size)
        if opened.fetched >= opened.queue_due:
            return self._enter(state, self._guard.run("the queue probe", _batches_ready, args[0], opened))
        return self._enter(state)

    def _after_next(self, call: _Call, batch: Any, error: object) -> None:
        state, loop, epoch = call.state, self._loop, call.state.epoch
        opened: EpochLoader = epoch.loader
        kind = "end" if isinstance(error, StopIteration) else "next" if opened.fetched else "first"
        samples = state.sizes.popleft() if state.sizes else opened.settings.batch_size or 0
        opened.fetched += error is None
        self._leave(call, kind, samples * (error is None))
        if state.reading and get_ident() != self._thread_id:
            epoch.exhausted = kind == "end"
            self._prefetching.after_fetch(state.reading)
        elif error is None and loop.follows_fetches:
            self._guard.run(STEP_FINDER, loop.after_fetch, epoch, batch)
        elif kind == "end":
            self._guard.run(STEP_FINDER, loop.after_last, epoch)

    def _before_drop(self, args: Args, kwargs: Kwargs) -> _Call | None:
        """An iterator that is given up waits for its workers to end."""
        state = self._iterators.get(id(args[0]))
        if state is None or self.is_fetching() or attributes(args[0]).get("_shutdown"):
            return None
        return _Call(state, self._timeline.enter(FETCH, state.epoch), time.perf_counter())

    def _after_drop(self, call: _Call, result: object, error: object) -> None:
        self._leave(call, "drop")


def _batches_ready(iterator: Any, opened: EpochLoader) -> int | None:
    if not opened.settings.num_workers:
        opened.queue_due = sys.maxsize
        return None
    # Ever rarer. An odd gap keeps out of step with the turns of an even number of workers.
    opened.queue_due = opened.fetched + min(_MAX_FETCHES_PER_QUEUE_READING, opened.fetched // 32 | 1)
    if "_task_info" not in attributes(iterator):  # a subclass's own way of running workers
        return None
    try:
        queued = iterator._data_queue.qsize()
    except NotImplementedError:  # macOS
        return None
    return int(queued + max(0, len(iterator._task_info) - iterator._tasks_outstanding))

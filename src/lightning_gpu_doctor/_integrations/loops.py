"""Tells training batches from validation batches, and finds where one step ends."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Iterator
from threading import get_ident
from typing import Any, TypeVar

import torch

from .._monitor.monitor import Monitor
from .._probes.frames import stack_of
from .._probes.loaders import STEP_FINDER
from .._probes.objects import forgetting
from .._probes.recorder import DROPPED
from .._probes.timeline import Mark, Visit
from .._records.names import FETCH, FORWARD, OTHER, TRAIN, VALIDATION

T = TypeVar("T")

# Beyond these, a loop is not what it seemed.
_MOST_UPDATES_A_BATCH = 32
_MOST_FETCHES_A_STEP = 100
_MOST_BACKWARDS_AN_UPDATE = 256


class Loop:
    """A loop whose framework says what is what."""

    infers_forward = False
    follows_fetches = False

    def __init__(self, monitor: Monitor) -> None:
        self.monitor = monitor
        self.timeline = monitor.timeline
        self._outer: Visit | None = None  # of the wrapper whose `next` is running

    def open_visit(self) -> Visit | None:
        outer = self._outer
        if outer is not None:
            return outer if outer.loader is None else Visit(outer.role or TRAIN)
        return self._new_visit()

    def before_fetch(self, visit: Visit) -> None:
        pass

    def after_fetch(self, visit: Visit, batch: Any) -> None:
        pass

    def after_last(self, visit: Visit) -> None:
        if self._outer is None:
            visit.exhausted = True

    def before_backward(self) -> None:
        pass

    def after_optimizer(self, optimizer: Any) -> None:
        pass

    def _new_visit(self) -> Visit | None:
        if self.timeline.within is not None:
            return Visit(VALIDATION)
        # A callback's own pass over a loader is that callback's time.
        return None if isinstance(self.timeline.mark.owner, str) else Visit(TRAIN)

    def batches(self, source: Iterable[T], on_first: Callable[[Visit], None] | None = None) -> Iterator[T]:
        """Time a wrapper around a DataLoader, or a loader of another kind, as one pass."""
        monitor, timeline, iterator = self.monitor, self.timeline, None
        run, visit = monitor.guard.run, None
        while monitor.live and get_ident() == monitor.thread_id and self._outer is None:
            visit = visit or run(STEP_FINDER, self._new_visit)
            if visit is None:
                break
            run(STEP_FINDER, self.before_fetch, visit)
            depth, self._outer = timeline.enter(FETCH, visit), visit
            self.follows_fetches = False  # those of the loader inside say nothing about steps
            try:
                iterator = iter(source) if iterator is None else iterator
                held = [next(iterator)]
            except StopIteration:
                held = []
            finally:
                self._outer, self.follows_fetches = None, self.infers_forward
                timeline.leave(depth)
            if not held:
                run(STEP_FINDER, self.after_last, visit)
                return
            if on_first:
                run("reading the loader", on_first, visit)
                on_first = None
            run(STEP_FINDER, self.after_fetch, visit, held[0])
            yield held.pop()  # a reference left here would keep the batch's GPU memory
        yield from source if iterator is None else iterator


class InferredLoop(Loop):
    """A loop that says nothing. A batch that is followed by a backward pass is a training batch."""

    infers_forward = True
    follows_fetches = True

    def __init__(self, monitor: Monitor) -> None:
        super().__init__(monitor)
        self.axis_offset = 0
        self._marked_by_user = False
        self._trained = False  # whether the open step has had a backward pass
        self._backwards = self._updates_on_batch = 0
        self._unsure: list[Visit] = []
        self._latest: Visit | None = None  # that gave the last batch
        self._forward_from: Mark | None = None
        self._optimizers: dict[int, weakref.ref[Any]] = {}  # by id: one may define `==`
        self._closing_optimizer = 0

    def mark_step(self) -> None:
        if not self._backwards and (self._marked_by_user or not self.timeline.steps):
            self._note_training()
        if self._trained or self._marked_by_user or not self.timeline.steps:
            self._end_step()  # unless the optimizer has just ended this very step
        self._marked_by_user = True

    def end_last_step(self) -> None:
        self._settle(training=None)
        if self._trained:
            if self.timeline.mark.phase is OTHER and self.timeline.within is None:
                self.timeline.mark.phase = DROPPED  # the script may have gone on for long
            self._end_step()

    def _new_visit(self) -> Visit | None:
        return Visit() if self.timeline.mark.phase in (OTHER, FETCH, FORWARD) else None

    def before_fetch(self, visit: Visit) -> None:
        if self._trained and not self._marked_by_user:
            self._end_step()
        if visit.role is None:
            if visit not in self._unsure:
                self._unsure = [*self._unsure[-15:], visit]
            if visit.fetches > _MOST_FETCHES_A_STEP or (visit.fetches and not torch.is_grad_enabled()):
                visit.role = VALIDATION
        if visit.role != TRAIN or self.timeline.within is not None:
            self.timeline.set_within(None if visit.role == TRAIN else visit)

    def after_fetch(self, visit: Visit, batch: Any) -> None:
        visit.fetches += 1
        self._updates_on_batch = 0
        if visit.fetches == 1 and torch.is_grad_enabled() and (sampler := self.monitor.collector.sampler):
            sampler.sites.note_training_loop(stack_of(get_ident()))
        self._latest, self._forward_from = visit, self.timeline.mark
        self.monitor.note_batch(batch)

    def after_last(self, visit: Visit) -> None:
        if self._outer is not None:
            return
        visit.exhausted = True
        visit.role = visit.role or VALIDATION
        self.timeline.set_within(None)
        self._forward_from = self.timeline.mark

    def before_backward(self) -> None:
        self._note_training()
        self._backwards += 1
        if (
            self._backwards > _MOST_BACKWARDS_AN_UPDATE
            and not self._closing_optimizer
            and not self._has_loader()
        ):
            self._end_step()  # the loop updates its weights by itself
            self._trained = True

    def _note_training(self) -> None:
        timeline = self.timeline
        if self._unsure or timeline.within is not None:
            self._settle(training=self._latest if self._latest and not self._latest.exhausted else None)
        # Only now is it certain that the time since the batch, or the last backward, was a forward pass.
        for mark in reversed(timeline.step.marks):
            if mark.phase is OTHER and mark.owner is None:
                mark.phase = FORWARD
            if mark is self._forward_from:
                break
        self._forward_from = timeline.mark
        self._trained = True

    def after_optimizer(self, optimizer: Any) -> None:
        """Without a loader, a step ends with the last of the optimizers."""
        self._updates_on_batch += 1
        if not self._backwards:  # the loop gets its gradients some other way, such as `autograd.grad`
            self._note_training()
        if self._closing_optimizer == id(optimizer) and self._has_loader():
            return
        if id(optimizer) not in self._optimizers:
            self._optimizers[id(optimizer)] = forgetting(optimizer, self._optimizers, id(optimizer))
            self._closing_optimizer = id(optimizer)
        if not self._trained or self._marked_by_user or self._has_loader():
            return
        if id(optimizer) == self._closing_optimizer or self.timeline.step.optimizer_calls > len(
            self._optimizers
        ):
            self._end_step()

    def _has_loader(self) -> bool:
        latest = self._latest
        if latest is None or latest.exhausted or latest.role == VALIDATION:
            return False
        return self._updates_on_batch <= _MOST_UPDATES_A_BATCH  # or it was fetched once, for good

    def _settle(self, training: Visit | None) -> None:
        """Give the open passes their roles. Loaders that are zipped with the training one train too."""
        if training is not None and training.role != TRAIN:
            training.role = TRAIN
            if training.loader is not None:
                training.loader.log = None  # it may have been taken for validation while batches were skipped
        for visit in self._unsure:
            is_open = visit.loader is None or visit.loader.iterator() is not None
            in_step = training is not None and is_open and visit.fetches <= training.fetches
            visit.role = visit.role or (TRAIN if in_step else VALIDATION)
        self._unsure = []
        if self.timeline.within is not None:
            self.timeline.set_within(None)

    def _end_step(self) -> None:
        self._trained = False
        monitor = self.monitor
        updates = monitor.updates + (self.timeline.step.optimizer_calls > 0)
        monitor.end_step(self.axis_offset + (updates if self._closing_optimizer else self.timeline.steps + 1))
        self._forward_from = self.timeline.mark

"""Tells training batches from validation batches, and finds where one step ends."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Iterator
from threading import get_ident
from typing import Any, TypeVar

import torch

from .._monitor.monitor import Monitor
from .._probes.loaders import STEP_FINDER
from .._probes.objects import forgetting
from .._probes.timeline import Epoch, Mark
from .._records.names import FETCH, FORWARD, OTHER, TRAIN, VALIDATION
from .inference import InferenceSteps

T = TypeVar("T")

# Beyond these, a loop is not what it seemed.
_MAX_UPDATES_PER_BATCH = 32
_MAX_FETCHES_PER_STEP = 100
_MAX_BACKWARDS_PER_UPDATE = 256


class Loop:
    """A loop whose framework says what is what."""

    infers_forward = False
    follows_fetches = False

    def __init__(self, monitor: Monitor) -> None:
        self.monitor = monitor
        self.timeline = monitor.timeline
        self._outer: Epoch | None = None  # of the wrapper whose `next` is running

    def open_epoch(self) -> Epoch | None:
        outer = self._outer
        if outer is not None:
            return outer if outer.loader is None else Epoch(outer.role or TRAIN)
        return self._new_epoch()

    def open_background_epoch(self) -> Epoch:
        """Called on the thread that reads the loader."""
        return Epoch(None if self.infers_forward else VALIDATION if self.timeline.enclosing else TRAIN)

    def before_fetch(self, epoch: Epoch) -> None:
        pass

    def after_fetch(self, epoch: Epoch, batch: Any) -> None:
        pass

    def after_last(self, epoch: Epoch) -> None:
        if self._outer is None:
            epoch.exhausted = True

    def before_backward(self) -> None:
        pass

    def after_optimizer(self, optimizer: Any) -> None:
        pass

    def after_updating_backward(self) -> None:
        """Optimizers have stepped inside it, from the parameters' hooks."""

    def _new_epoch(self) -> Epoch | None:
        if self.timeline.enclosing is not None:
            return Epoch(VALIDATION)
        # A callback's own pass over a loader is that callback's time.
        return None if isinstance(self.timeline.mark.owner, str) else Epoch(TRAIN)

    def batches(self, source: Iterable[T], on_first: Callable[[Epoch], None] | None = None) -> Iterator[T]:
        """Time a wrapper around a DataLoader, or a loader of another kind, as one pass."""
        monitor, timeline, iterator = self.monitor, self.timeline, None
        run, epoch = monitor.guard.run, None
        while monitor.live and get_ident() == monitor.thread_id and self._outer is None:
            epoch = epoch or run(STEP_FINDER, self._new_epoch)
            if epoch is None:
                break
            run(STEP_FINDER, self.before_fetch, epoch)
            depth, self._outer = timeline.enter(FETCH, epoch), epoch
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
                run(STEP_FINDER, self.after_last, epoch)
                return
            if on_first:
                run("reading the loader", on_first, epoch)
                on_first = None
            run(STEP_FINDER, self.after_fetch, epoch, held[0])
            yield held.pop()  # a reference left here would keep the batch's GPU memory
        yield from source if iterator is None else iterator


class InferredLoop(Loop):
    """A loop that says nothing. A batch that is followed by a backward pass is a training batch."""

    infers_forward = True
    follows_fetches = True

    def __init__(self, monitor: Monitor, may_infer: bool) -> None:
        super().__init__(monitor)
        self._inference = InferenceSteps(monitor) if may_infer else None  # until something trains
        self.on_backward: Callable[[], None] = lambda: None
        self.on_optimizer: Callable[[Any], None] = lambda optimizer: None  # the first time that each steps
        self._marked_by_user = False
        self._trained = False  # whether the open step has had a backward pass
        self._backwards = self._updates_on_batch = 0
        self._unsure: list[Epoch] = []
        self._latest: Epoch | None = None  # that gave the last batch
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
        if self._inference is not None:
            self._inference.end_last_step()
        self._settle(training=None)
        if self._trained:
            self.timeline.drop_tail()
            self._end_step()

    def _new_epoch(self) -> Epoch | None:
        return Epoch() if self.timeline.mark.phase in (OTHER, FETCH, FORWARD) else None

    def before_fetch(self, epoch: Epoch) -> None:
        if self._trained and not self._marked_by_user:
            self._end_step()
        elif self._inference is not None:
            self._inference.before_fetch(epoch)
        if epoch.role is None:
            if epoch not in self._unsure:
                self._unsure = [*self._unsure[-15:], epoch]
            if epoch.fetches > _MAX_FETCHES_PER_STEP or (epoch.fetches and not torch.is_grad_enabled()):
                epoch.role = VALIDATION
        if epoch.role != TRAIN or self.timeline.enclosing is not None:
            self.timeline.set_enclosing(None if epoch.role == TRAIN else epoch)

    def after_fetch(self, epoch: Epoch, batch: Any) -> None:
        epoch.fetches += 1
        self._updates_on_batch = 0
        if epoch.fetches == 1 and torch.is_grad_enabled():
            self.monitor.note_fetch()
        self._latest, self._forward_from = epoch, self.timeline.mark
        self.monitor.note_batch(batch)
        if self._inference is not None:
            self._inference.after_fetch(epoch)

    def after_last(self, epoch: Epoch) -> None:
        if self._outer is not None:
            return
        epoch.exhausted = True
        epoch.role = epoch.role or VALIDATION
        if torch.is_grad_enabled() or epoch.role == TRAIN:  # otherwise it ends with its `no_grad`
            self.timeline.set_enclosing(None)
        self._forward_from = self.timeline.mark

    def before_backward(self) -> None:
        self.on_backward()
        if not self.monitor.live:  # that was the next job's
            return
        self._note_training()
        self._backwards += 1
        if (
            self._backwards > _MAX_BACKWARDS_PER_UPDATE
            and not self._closing_optimizer
            and not self._has_loader()
        ):
            self._end_step()  # the loop updates its weights by itself
            self._trained = True

    def _note_training(self) -> None:
        timeline = self.timeline
        if self._inference is not None:
            inference, self._inference = self._inference, None
            inference.give_way(self._latest if self._latest and not self._latest.exhausted else None)
        if self._unsure or timeline.enclosing is not None:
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
            self.on_optimizer(optimizer)
        if not self._trained or self._marked_by_user or self._has_loader():
            return
        if id(optimizer) == self._closing_optimizer or self.timeline.step.optimizer_calls > len(
            self._optimizers
        ):
            self._end_step()

    def after_updating_backward(self) -> None:
        if self._trained and not self._marked_by_user and not self._has_loader():
            self._end_step()

    def _has_loader(self) -> bool:
        latest = self._latest
        if latest is None or latest.exhausted or latest.role == VALIDATION:
            return False
        return self._updates_on_batch <= _MAX_UPDATES_PER_BATCH  # or it was fetched once, for good

    def _settle(self, training: Epoch | None) -> None:
        """Give the open passes their roles. Loaders that are zipped with the training one train too."""
        if training is not None:
            training.role = TRAIN
        for epoch in self._unsure:
            if not epoch.fetches:  # made early, or read by another thread
                continue
            is_open = epoch.loader is None or epoch.loader.iterator() is not None
            in_step = training is not None and is_open and epoch.fetches <= training.fetches
            epoch.role = epoch.role or (TRAIN if in_step else VALIDATION)
        self._unsure = []
        if self.timeline.enclosing is not None:
            self.timeline.set_enclosing(None)

    def _end_step(self) -> None:
        self._trained = False
        monitor = self.monitor
        updates = monitor.updates + (self.timeline.step.optimizer_calls > 0)
        monitor.end_step(updates if self._closing_optimizer else self.timeline.steps + 1)
        self._forward_from = self.timeline.mark

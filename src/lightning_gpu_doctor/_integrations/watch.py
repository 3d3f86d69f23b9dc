"""`with watch():` for any training loop."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Iterator
from typing import TypeVar

from .._probes.loaders import STEP_FINDER
from . import plain, session
from .loops import InferredLoop
from .session import Doctor, Session

T = TypeVar("T")
W = TypeVar("W", bound="watch")


class watch(Doctor):
    """Diagnoses the training loop inside the `with` block.

    It finds steps, validation and checkpoints by itself. See `batches` and `step` for a loop
    without a torch DataLoader.
    """

    def __enter__(self: W) -> W:
        current = session.current
        if current is None or current.optional:
            self._start(optional=False)
            session.outer_doctors.append(self)
        else:  # another doctor watches this loop already
            self._monitor = current.monitor
            current.monitor.options = self._options.over(current.monitor.options)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self in session.outer_doctors:
            session.outer_doctors.remove(self)
            if session.current is not None and session.current.monitor is self._monitor:
                session.current.finish(error)

    def step(self) -> None:
        """Say that a training step has just ended. From the first call on, only this ends steps."""
        if (loop := self._loop()) is not None:
            loop.monitor.guard.run(STEP_FINDER, loop.mark_step)

    def batches(self, loader: Iterable[T]) -> Iterator[T]:
        """Iterate over a loader that isn't torch's, so that its waits count as `fetch`."""
        loop = self._loop()
        return iter(loader) if loop is None else loop.batches(loader)

    def _loop(self) -> InferredLoop | None:
        current = session.current
        if current is None or current.monitor is not self._monitor:
            return None
        on_its_thread = threading.get_ident() == current.monitor.thread_id
        return current.loop if on_its_thread and isinstance(current.loop, InferredLoop) else None

    def _start(self, optional: bool) -> None:
        def install(started: Session) -> None:
            started.optional = optional
            plain.install(started)

        session.start(self, "torch", self, install)

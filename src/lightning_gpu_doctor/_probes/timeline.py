"""The training thread's phase marks. Everything here is on the hot path."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from typing import Any, Protocol

from msgspec import Struct

from .._clock import time
from .._records.names import CHECKPOINT, GENERATION, OTHER, VALIDATION
from .notes import Tallies
from .totals import OpenWindow

DROPPED = "dropped"  # a mark with this phase is outside the run

# A long validation is handed over in parts, so that memory stays bounded.
_MAX_MARKS = 1024
_MAX_NOTES = 8192


class Epoch:
    """One pass over a loader. In a plain loop its role is known only from what follows it."""

    __slots__ = ("__weakref__", "exhausted", "fetches", "loader", "role")

    def __init__(self, role: str | None = None) -> None:
        self.role = role
        self.loader: Any = None  # the loader probe's view of it, for a torch DataLoader
        self.fetches = 0
        self.exhausted = False


class Mark(Struct, gc=False):
    """The start of a stretch of time, which lasts until the next mark."""

    phase: str
    owner: str | Epoch | None  # the callback, logger or loader that the time belongs to
    enclosing: Epoch | None
    host_s: float
    event: Any = None
    device_s: float = -1.0  # when the device got here, on the host's clock

    def final_phase(self) -> str:
        validating = self.enclosing is not None and self.enclosing.role == VALIDATION
        return VALIDATION if validating and self.phase != CHECKPOINT else self.phase


class Note(Protocol):
    """Something that a probe saw during a step, which knows how to add itself to a window."""

    def add_to(self, window: OpenWindow, /) -> None: ...


class Step(Struct, gc=False):
    """One training batch, and whatever happened since the one before."""

    marks: list[Mark]
    notes: list[Note] = []
    count: int = 0  # 0 for a stretch without a batch
    axis_step: int = 0
    backward_calls: int = 0
    optimizer_calls: int = 0
    reduced: bool = False
    graph_nodes: int = 0
    gauge_s: float = 0.0  # what a fixed part of ending it took
    shapes: tuple[tuple[int, ...], ...] = ()
    tallies: Tallies | None = None


class Timeline:
    """Keeps phases exclusive: entering one suspends the one around it."""

    def __init__(self, on_step: Callable[[Step], None], now: Callable[[], float] = time.perf_counter) -> None:
        self.on_step = on_step
        self.on_mark: Callable[[Mark, Mark], None] | None = None
        self.enclosing: Epoch | None = None
        self.mark = Mark(OTHER, None, None, now())
        self.step = Step([self.mark])
        self.steps = 0
        self._stack: list[tuple[str, str | Epoch | None]] = [(OTHER, None)]
        self.now = now

    # `enter` and `leave` each make their own mark: a call more would be a tenth of the doctor's cost.
    def enter(self, phase: str, owner: str | Epoch | None = None) -> int:
        """Start a phase. Pass the result to `leave`, which also ends any phase left open inside it."""
        stack, previous = self._stack, self.mark
        stack.append((phase, owner))
        if phase is not previous.phase or owner is not previous.owner:
            self.mark = mark = Mark(phase, owner, self.enclosing, self.now())
            self.step.marks.append(mark)
            if self.on_mark:
                self.on_mark(previous, mark)
        return len(stack) - 1

    def leave(self, depth: int) -> None:
        stack, previous = self._stack, self.mark
        if depth >= len(stack):
            return
        del stack[depth:]
        phase, owner = stack[-1]
        if phase is not previous.phase or owner is not previous.owner:
            self.mark = mark = Mark(phase, owner, self.enclosing, self.now())
            marks = self.step.marks
            marks.append(mark)
            if self.on_mark:
                self.on_mark(previous, mark)
            if len(marks) > _MAX_MARKS:
                self.cut(0)

    def set_enclosing(self, epoch: Epoch | None) -> None:
        if epoch is not self.enclosing:
            self.enclosing, previous = epoch, self.mark
            self.mark = mark = Mark(*self._stack[-1], epoch, self.now())
            self.step.marks.append(mark)
            if self.on_mark:
                self.on_mark(previous, mark)

    def split(self) -> Mark:
        """Begin a new stretch of the same phase, so that the one before can be given another."""
        previous = self.mark
        self.mark = mark = Mark(*self._stack[-1], self.enclosing, self.now())
        self.step.marks.append(mark)
        if self.on_mark:
            self.on_mark(previous, mark)
        if len(self.step.marks) > _MAX_MARKS and previous.phase in (GENERATION, VALIDATION):
            self.cut(0)
        return self.mark

    def drop_tail(self) -> None:
        """Leave out what the script has done since training's last sign."""
        for mark in reversed(self.step.marks):
            if mark.phase not in (OTHER, GENERATION, VALIDATION) or mark.enclosing or mark.owner:
                return
            mark.phase = DROPPED

    def tallies(self) -> Tallies:
        """Those of the open step. Unlike notes, they take any number of additions."""
        if self.step.tallies is None:
            self.step.tallies = Tallies(defaultdict(float), defaultdict(float))
            self.step.notes.append(self.step.tallies)
        return self.step.tallies

    def note(self, note: Note) -> None:
        """Attach a note to the open step. Any thread may call this."""
        notes = self.step.notes
        if len(notes) < _MAX_NOTES:
            notes.append(note)

    def cut(self, count: int = 1, axis_step: int = 0) -> None:
        """End the open step. Its last mark is also the first of the next."""
        step, previous = self.step, self.mark
        mark = Mark(previous.phase, previous.owner, self.enclosing, self.now())
        step.marks.append(mark)
        step.count, step.axis_step = count, axis_step
        self.steps += count
        self.mark, self.step = mark, Step([mark])
        if self.on_mark:
            self.on_mark(previous, mark)
        self.on_step(step)

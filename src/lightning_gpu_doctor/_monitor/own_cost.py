"""Measures what the doctor costs, and keeps background work out of training's way."""

from __future__ import annotations

import threading

from .._clock import time
from .._probes.timeline import Step

_BUDGET_SHARE = 0.01
_MAX_THINNING = 16.0
_REVIEW_EVERY_S = 5.0
# Until then sampling is dense on purpose, so that a short job gets its lines.
_FIRST_REVIEW_S = 10.0
_SLICE_S = 0.001
# Python runs several times slower after the model has swept the CPU's caches, and timing every wrapper would
# double its cost. So one part is timed in each step, and a mark with its wrapper costs this many of it.
# Fitted on `benchmarks/overhead real`.
_MARK_OVER_GAUGE = 2.2
_MAX_GAUGE_S = 3e-5  # a longer one has waited for the GIL or a core


class Pacer:
    """Call it often during long background work. Training gets the GIL back after each slice."""

    def __init__(self) -> None:
        self._due_s = time.perf_counter() + _SLICE_S

    def __call__(self) -> None:
        if time.perf_counter() >= self._due_s:
            time.sleep(2 * _SLICE_S)
            self._due_s = time.perf_counter() + _SLICE_S


class OwnCost:
    def __init__(self) -> None:
        self.thinning = 1.0  # by what factor sampling is thinned out
        self.inline_s = 0.0  # recording the device's events
        self.workers_s = 0.0
        self._marks = 0
        self._gauges_s, self._gauges = 0.0, 0
        self._threads_s: dict[int, float] = {}
        self._first: tuple[float, float] | None = None
        self._reviewed: tuple[float, float] | None = None

    def note_step(self, step: Step) -> None:
        self._marks += len(step.marks)
        if 0 < step.gauge_s < _MAX_GAUGE_S:
            self._gauges_s += step.gauge_s
            self._gauges += 1

    def note_this_thread(self) -> None:
        self._threads_s[threading.get_ident()] = time.thread_time()

    @property
    def background_s(self) -> float:
        return sum(self._threads_s.copy().values())

    def _now(self) -> tuple[float, float]:
        marks_s = self._marks * _MARK_OVER_GAUGE * self._gauges_s / max(1, self._gauges)
        return time.perf_counter(), self.background_s + self.workers_s + self.inline_s + marks_s

    def review(self, age_s: float) -> None:
        """Thin sampling out while the cost is over budget, and back once it is well under."""
        now = self._now()
        self._first = self._first or now
        if age_s < _FIRST_REVIEW_S or self._reviewed is None:
            self._reviewed = now
        elif now[0] - self._reviewed[0] >= _REVIEW_EVERY_S:
            share = (now[1] - self._reviewed[1]) / (now[0] - self._reviewed[0])
            if share > _BUDGET_SHARE:
                self.thinning = min(_MAX_THINNING, 2 * self.thinning)
            elif share < _BUDGET_SHARE / 2:
                self.thinning = max(1.0, self.thinning / 2)
            self._reviewed = now

    def share(self) -> float | None:
        now = self._now()
        if self._first is None or now[0] - self._first[0] < 1:
            return None
        return (now[1] - self._first[1]) / (now[0] - self._first[0])

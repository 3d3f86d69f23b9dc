"""Finds where the work itself changed, so that unlike stages are not judged as one."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Sequence

from .._records.window import Window

_LEAST_WINDOWS = 3
_LEAST_STEPS = 8
_LEAST_RATIO = 1.3
_LEAST_TIME_RATIO = 1.15
_MOST_STAGES = 4
_SIGNS: dict[str, Callable[[Window], float]] = {
    "backward passes a step": lambda window: window.backward_calls / window.steps,
    "optimizer calls an update": lambda window: window.optimizer_calls / max(1, window.updates),
    "operations a step": lambda window: window.graph_nodes / window.steps,
    "samples a batch": lambda window: window.samples / window.steps,
}


def _level(values: Sequence[float]) -> float | None:
    """The value that they all stay near, if there is one. The window of the change itself may stray."""
    middle = statistics.median(values)
    strays = sum(abs(value - middle) > 0.12 * middle for value in values)
    return middle if middle > 0 and strays <= max(1, len(values) // 10) else None


def _ratio(a: float, b: float) -> float:
    return max(a, b) / max(min(a, b), 1e-12)


def _last_change(windows: list[Window]) -> tuple[int, str] | None:
    times_s = [window.wall_s / window.steps for window in windows]
    for name, sign in _SIGNS.items():
        values = [sign(window) for window in windows]
        if len(values) < 2 * _LEAST_WINDOWS or _ratio(min(values), max(values)) < _LEAST_RATIO:
            continue
        last = statistics.median(values[-_LEAST_WINDOWS:])
        index = len(values)
        while index and abs(values[index - 1] - last) <= 0.12 * last:
            index -= 1
        span = slice(max(0, index - 8), index)
        if min(index, len(values) - index) < _LEAST_WINDOWS:
            continue
        before = _level(values[span])
        enough = (
            min(sum(w.steps for w in part) for part in (windows[:index], windows[index:])) >= _LEAST_STEPS
        )
        if not (before and last and enough and _ratio(before, last) >= _LEAST_RATIO):
            continue
        if _ratio(statistics.median(times_s[span]), statistics.median(times_s[index:])) >= _LEAST_TIME_RATIO:
            return index, f"{name} went from {before:,.0f} to {last:,.0f}"
    return None


def split(windows: list[Window]) -> list[tuple[list[Window], str]]:
    """Each stage's windows, and what changed at its start."""
    stages: list[tuple[list[Window], str]] = []
    while len(stages) < _MOST_STAGES - 1 and (change := _last_change(windows)):
        stages.insert(0, (windows[change[0] :], change[1]))
        windows = windows[: change[0]]
    return [(windows, ""), *stages]

"""Puts the doctor's curves on the axis that the script logs its loss on, be it resumed or by epoch."""

from __future__ import annotations

import math
import sys
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from .._probes import patch_table
from .._probes.patches import Args, Kwargs, Observer, Patches, argument
from .._probes.timeline import Timeline

_MAX_SERIES = 32
_MIN_POINTS = 3  # of a series that is no loss
# Points that TensorBoard has read can't be moved forward, so the first ones wait for the script's first.
_PATIENCE_S, _RESUMED_PATIENCE_S = 15.0, 600.0
_MAX_OPEN_S = 300.0  # for which the points of an epoch wait for its end


@dataclass
class _Series:
    is_loss: bool
    first: tuple[int, int]  # our step, and the script's
    last: tuple[int, int]
    points: int = 1
    rises: bool = True


class StepAxis:
    def __init__(self, timeline: Timeline) -> None:
        self.own_step = 0  # of the last step that ended: the framework's count, or that of updates
        self.is_resumed = False
        self._timeline = timeline
        self._series: dict[str, _Series] = {}
        self._awaits_log = False

    def listen(self, patches: Patches, is_counted_by_framework: bool) -> None:
        """Once the script has opened its loggers."""

        def before(args: Args, kwargs: Kwargs) -> None:
            self.note(argument(args, kwargs, 1, "tag"), argument(args, kwargs, 3, "global_step"))

        for module in ("torch.utils.tensorboard.writer", "tensorboardX.writer"):
            if writer := getattr(sys.modules.get(module), "SummaryWriter", None):
                patches.apply(patch_table.ADD_SCALAR, Observer(before), writer)
                self._awaits_log = not is_counted_by_framework

    def note(self, tag: Any, step: Any) -> None:
        if type(tag) is not str or type(step).__name__ not in ("int", "int64", "int32"):
            return
        point = (self.own_step + (self._timeline.step.optimizer_calls > 0), int(step))
        if (series := self._series.get(tag)) is None:
            is_loss = "loss" in tag.lower()
            if len(self._series) < _MAX_SERIES * (1 + is_loss) and not tag.startswith("gpu_doctor/"):
                self._series[tag] = _Series(is_loss, point, point)
        elif point[0] > series.last[0]:
            series.rises &= point[1] >= series.last[1]
            series.last, series.points = point, series.points + 1

    def is_settled(self, age_s: float) -> bool:
        patience_s = _RESUMED_PATIENCE_S if self.is_resumed else _PATIENCE_S
        leading = self._leading()
        return not self._awaits_log or age_s >= patience_s or (leading is not None and leading.points > 1)

    def place(self, own_step: int) -> int:
        """The step at which the script logs next."""
        if (series := self._leading()) is None:
            return own_step
        (first_own, first), (last_own, last) = series.first, series.last
        if last_own > first_own:
            slope = (last - first) / (last_own - first_own)
        else:
            slope = min(1.0, (last + 1) / max(1, last_own))
        return max(0, math.ceil(last + slope * (own_step - last_own) - 1e-9))

    def _leading(self) -> _Series | None:
        usable = (
            one
            for one in self._series.copy().values()
            if one.rises and (one.last[1] > one.first[1] or one.points == 1)
            if one.is_loss or one.points >= _MIN_POINTS
        )
        return max(usable, key=lambda one: (one.is_loss, one.points), default=None)


class Points:
    """The curves' points, until their place on the axis is known. Those that share a step become one."""

    def __init__(self, axis: StepAxis) -> None:
        self._axis = axis
        self._waiting: deque[tuple[dict[str, float], int, float]] = deque(maxlen=512)

    def add(self, values: dict[str, float], own_step: int, age_s: float) -> None:
        self._waiting.append((values, own_step, age_s))

    def take(self, age_s: float, is_last: bool) -> Iterator[tuple[dict[str, float], int]]:
        axis, waiting = self._axis, self._waiting
        while waiting and (is_last or axis.is_settled(age_s)):
            step = axis.place(waiting[0][1])
            is_open = step == axis.place(axis.own_step + 1) and age_s - waiting[0][2] < _MAX_OPEN_S
            if is_open and not is_last:
                return
            by_tag = defaultdict(list)
            while waiting and axis.place(waiting[0][1]) == step:
                for tag, value in waiting.popleft()[0].items():
                    by_tag[tag].append(value)
            yield {tag: sum(values) / len(values) for tag, values in by_tag.items()}, step

"""Marks the `optimizer` phase: each optimizer's step, zeroing, scaling and clipping."""

from __future__ import annotations

import functools
import itertools
import sys
from collections.abc import Callable
from importlib import import_module
from types import FrameType
from typing import Any

import torch

from .._monitor.monitor import Monitor
from .._probes import compiler, patch_table
from .._probes.loaders import STEP_FINDER
from .._probes.patches import Args, Kwargs, Observer, Patches
from .._records.names import FORWARD, OPTIMIZER
from .loops import Loop

_PART = "watching the optimizers"
_torchs = import_module("torch.optim.optimizer")
HAS_OPTIMIZER_HOOKS = hasattr(_torchs, "_global_optimizer_pre_hooks")  # since torch 2.0


class OptimizerHooks:
    def __init__(self, monitor: Monitor, loop: Loop, in_backward: Callable[[], bool]) -> None:
        self._monitor, self._timeline, self._loop, self._in_backward = (
            monitor,
            monitor.timeline,
            loop,
            in_backward,
        )
        self._stepping: list[int] = []  # the depth of each optimizer that is running
        self._has_stepped = False

    def install(self) -> None:
        patches, timing = self._monitor.patches, self._monitor.timing(OPTIMIZER)
        patches.apply(patch_table.STEP_BEGINS, self._adding(self._before_step))
        patches.apply(patch_table.STEP_ENDS, self._adding(self._after_step))
        patches.apply(patch_table.ZERO_GRAD, timing)
        patches.apply(
            patch_table.SCALER, timing, getattr(torch.amp, "GradScaler", None) or torch.cuda.amp.GradScaler
        )

    def before_backward(self) -> None:
        """What led up to a backward pass inside a step was a closure's forward pass."""
        if self._stepping and self._timeline.mark.phase is OPTIMIZER:
            self._timeline.mark.phase = FORWARD

    def _adding(self, function: Callable[[Any], None]) -> Observer:
        """`step` gets its global hooks from a dict's `values()`, which compiled code never calls."""
        run = self._monitor.guard.run

        def hook(optimizer: Any, args: object, kwargs: object) -> None:
            run(_PART, function, optimizer)

        def before(args: Args, kwargs: Kwargs) -> bool | None:
            return sys._getframe(2).f_globals is vars(_torchs) or None

        return Observer(before, lambda token, hooks, error: itertools.chain(hooks, (hook,)))

    def _before_step(self, optimizer: Any) -> None:
        stepping, timeline = self._stepping, self._timeline
        if stepping and len(stepping) > (outer := _steps_on_stack() - 1):  # an earlier step raised
            timeline.leave(stepping[outer])
            del stepping[outer:]
        stepping.append(timeline.enter(OPTIMIZER))
        if len(stepping) > 1:  # a wrapper around an optimizer, or a call of `super().step()`
            return
        self._monitor.note_optimizer(optimizer)
        if not self._has_stepped:
            self._has_stepped = True
            self._monitor.guard.run("watching gradient clipping", self._watch_clipping)

    def _after_step(self, optimizer: Any) -> None:
        if self._stepping:
            self._timeline.leave(self._stepping.pop())
            if not self._stepping and not self._in_backward():
                self._monitor.guard.run(STEP_FINDER, self._loop.after_optimizer, optimizer)

    def _watch_clipping(self) -> None:
        """Compiled code checks that clipping is still as it was traced. So no graph may ever meet this patch.

        By now an optimizer has imported torch.compile, which will say when it is about to compile.
        """
        monitor, callbacks = self._monitor, compiler.start_callbacks()
        if compiler.compile_times_s():
            return
        patches = Patches(monitor.guard, monitor.thread_id)
        monitor.patches.on_undo(patches.undo)
        patches.apply(patch_table.CLIPPING, monitor.timing(OPTIMIZER))
        if callbacks is not None:
            monitor.patches.add_to(callbacks, functools.partial(_undo, patches))


def _undo(patches: Patches, *ignored: object) -> None:
    patches.undo()


def _steps_on_stack() -> int:
    frame: FrameType | None = sys._getframe()
    count = 0
    while frame is not None:
        count += frame.f_globals is vars(_torchs) and frame.f_code.co_name == "wrapper"
        frame = frame.f_back
    return max(1, count)

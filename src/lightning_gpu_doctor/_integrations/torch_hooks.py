"""Marks phases at the level of torch itself, which every framework goes through."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from .._probes import compiler, patch_table
from .._probes.batches import unobserved
from .._probes.loaders import STEP_FINDER
from .._probes.objects import is_a
from .._probes.patch_table import Patch
from .._probes.patches import Args, Kwargs, Observer, argument
from .._records.names import BACKWARD, CHECKPOINT, COMMUNICATION, FETCH, FORWARD, OTHER
from .loops import Loop
from .optimizers import OptimizerHooks
from .session import Session


class TorchHooks:
    def __init__(self, session: Session, loop: Loop, optimizers: bool = True) -> None:
        self._session = session
        self._loop = session.loop = loop
        self._monitor = monitor = session.monitor
        self._timeline = monitor.timeline
        self._in_backward = self._reduces = self._overlaps = False
        self._updates_before = 0  # in the step, when backward began
        self._loss_hook: Any = None
        self._optimizers = OptimizerHooks(monitor, loop, lambda: self._in_backward)
        monitor.start(loop)
        self._watch_backward()
        if optimizers:
            monitor.guard.run("watching the optimizers", self._optimizers.install)
        monitor.guard.run("watching checkpoints", self._watch_checkpoints)
        monitor.guard.run("watching communication", self._watch_communication)

    def time(self, row: Patch, owner: Any = None, span: str | None = None) -> None:
        """Count the calls of a row's functions as its phase."""
        self._monitor.patches.apply(row, self._monitor.timing(row.phase or OTHER, span), owner)

    def time_by_class(self, row: Patch, subject: object, only: str | None = None) -> None:
        """Count the calls of a callback's or a logger's methods under the name of its class."""
        enter = self._timeline.enter
        observer = self._monitor.timing(OTHER)._replace(
            before=lambda args, _: enter(OTHER, type(args[0]).__name__)
        )
        self._monitor.patches.apply(row, observer, type(subject), only)

    def _watch_backward(self) -> None:
        row, patches = patch_table.backward_row(), self._monitor.patches
        patches.apply(row, Observer(self._before_backward, self._after_backward))
        if row is patch_table.OLD_BACKWARD:  # TorchScript knows its builtins by identity
            builtins, key = torch.jit._builtins._get_builtin_table(), id(torch.autograd.backward)
            patches.on_undo(functools.partial(builtins.pop, key, None))
            builtins[key] = "aten::backward"

    def _before_backward(self, args: Args, kwargs: Kwargs) -> int | None:
        # Activation checkpointing runs a backward pass inside another. `autograd.grad` accumulates nothing.
        if self._in_backward or not kwargs.get("accumulate_grad", True):
            return None
        loss = args[0] if args else kwargs.get("tensors")
        if type(loss) in (list, tuple) and loss:
            loss = loss[0]
        if type(loss) is not Tensor and not is_a(loss, Tensor):
            return None
        monitor = self._monitor
        if self._loop.infers_forward:
            self._optimizers.before_backward()
            monitor.guard.run(STEP_FINDER, self._loop.before_backward)
            if not monitor.live:
                return None
        self._updates_before = self._timeline.step.optimizer_calls
        depth = self._timeline.enter(BACKWARD)
        monitor.before_backward(loss)
        if self._reduces:
            self._loss_hook = monitor.guard.run("watching DDP", self._await_reduction, loss)
        self._in_backward = True
        return depth

    def _after_backward(self, depth: int, result: object, error: object) -> None:
        self._in_backward = self._reduces = False
        if self._loss_hook is not None:
            self._loss_hook.remove()
            self._loss_hook = None
        self._timeline.leave(depth)
        if self._timeline.step.optimizer_calls > self._updates_before:
            self._monitor.guard.run(STEP_FINDER, self._loop.after_updating_backward)

    def _await_reduction(self, loss: Any) -> Any:
        """DDP waits for its gradients in autograd's last callback. One queued at the start runs before."""
        self._timeline.step.reduced = True
        queue = torch.autograd.Variable._execution_engine.queue_callback
        enter = functools.partial(
            self._monitor.guard.run, "watching DDP", self._timeline.enter, COMMUNICATION
        )
        with unobserved():
            if compiler.compiles_backward() or not loss.requires_grad:
                return None
            return Tensor.register_hook(loss, lambda _: queue(enter))

    def _watch_checkpoints(self) -> None:
        saving = self._monitor.timing(CHECKPOINT)

        def before(args: Args, kwargs: Kwargs) -> Any:
            # A dataset or a model that saves is filling a cache. Pickling a tensor saves it into memory.
            is_cache = self._timeline.mark.phase in (FETCH, FORWARD) or self._monitor.is_inference
            in_memory = type(argument(args, kwargs, 1, "f")).__name__ == "BytesIO"
            return None if is_cache or in_memory else saving.before(args, kwargs)

        for row in (
            patch_table.SAVE,
            patch_table.LEGACY_SAVE,
            patch_table.SAFETENSORS,
            patch_table.SHARDED_SAVE,
        ):
            self._monitor.patches.apply(row, saving._replace(before=before))

    def _watch_communication(self) -> None:
        patches, timing = self._monitor.patches, self._monitor.timing(COMMUNICATION)

        def before_collective(args: Args, kwargs: Kwargs) -> Any:
            if kwargs.get("async_op") is True and not self._overlaps and self._timeline.steps:
                self._overlaps = True
                self._monitor.describe(async_collectives=True)
            return timing.before(args, kwargs)

        patches.apply(patch_table.DATA_PARALLEL, Observer(self._before_scatter))
        patches.apply(patch_table.COLLECTIVES, timing._replace(before=before_collective))
        self.time(patch_table.DEEPSPEED_STEP)
        self.time(patch_table.DEEPSPEED_REDUCTION)
        patches.apply(patch_table.DDP_REDUCTION, Observer(self._before_reduction))
        patches.apply(patch_table.GROUP_END, Observer(self._before_new_group))

    def _before_scatter(self, args: Args, kwargs: Kwargs) -> None:
        cards = args[0].device_ids
        if len(cards) > 1 and not self._timeline.steps:
            self._monitor.describe(data_parallel_cards=len(cards))
            self._monitor.note_cards(cards)

    def _before_reduction(self, args: Args, kwargs: Kwargs) -> None:
        self._reduces = True

    def _before_new_group(self, args: Args, kwargs: Kwargs) -> None:
        # The store goes with the default group, and the ranks still need it for their last summaries.
        if (self._monitor.begun or self._monitor.has_inferred) and argument(args, kwargs, 0, "pg") is None:
            self._session.finish()

"""Marks phases at the level of torch itself, which every framework goes through."""

from __future__ import annotations

import functools
import sys
from importlib import import_module
from threading import get_ident
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._probes.loaders import STEP_FINDER
from .._probes.patches import Function, is_tracing
from .._records.names import BACKWARD, CHECKPOINT, COMMUNICATION, FORWARD, OPTIMIZER
from .loops import Loop
from .session import Session

_COLLECTIVES = (
    "all_gather all_gather_into_tensor all_gather_object all_gather_single all_reduce all_to_all "
    "all_to_all_single barrier broadcast broadcast_object_list gather gather_object monitored_barrier recv "
    "reduce reduce_scatter reduce_scatter_single reduce_scatter_tensor scatter _broadcast_coalesced"
)
_optimizers = import_module("torch.optim.optimizer")
HAS_OPTIMIZER_HOOKS = hasattr(_optimizers, "register_optimizer_step_pre_hook")  # since torch 2.0


class TorchHooks:
    def __init__(self, session: Session, loop: Loop, optimizers: bool = True) -> None:
        self._session = session
        self._loop = session.loop = loop
        self._monitor = monitor = session.monitor
        self._timeline = monitor.timeline
        self._thread_id = monitor.thread_id
        self._stepping: list[int] = []  # the depth of each optimizer that is running
        self._in_backward = self._reduces = False
        monitor.start(loop)
        monitor.patches.decorate(torch.autograd, "backward", self._timing_backward)
        if optimizers:
            monitor.guard.run("watching the optimizers", self._watch_optimizers)
        monitor.guard.run("watching checkpoints", self._watch_checkpoints)
        monitor.guard.run("watching communication", self._watch_communication)

    def time_as(self, phase: str, owner: Any, name: str, span: str | None = None) -> None:
        """Count calls of `owner.name` as a phase, if there is such a function."""
        if callable(getattr(owner, name, None)):
            self._monitor.patches.decorate(owner, name, functools.partial(self.timed, phase, span))

    def timed(self, phase: str, span: str | None, function: Function) -> Function:
        timeline, patches, thread_id = self._timeline, self._monitor.patches, self._thread_id

        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if is_tracing() or not patches.live or get_ident() != thread_id:
                return function(*args, **kwargs)
            depth = timeline.enter(phase, span)
            try:
                return function(*args, **kwargs)
            finally:
                timeline.leave(depth)

        return wrapper

    def _timing_backward(self, original: Function) -> Function:
        monitor, timeline, loop = self._monitor, self._timeline, self._loop

        def wrapper(*args: Any, **kwargs: Any) -> Any:
            # Activation checkpointing runs a backward pass inside another.
            if is_tracing() or not monitor.live or self._in_backward or get_ident() != self._thread_id:
                return original(*args, **kwargs)
            loss = args[0] if args else kwargs.get("tensors")
            if not isinstance(loss, Tensor):
                loss = loss[0] if isinstance(loss, (list, tuple)) and loss else None
                if not isinstance(loss, Tensor):
                    return original(*args, **kwargs)
            if loop.infers_forward:
                monitor.guard.run(STEP_FINDER, loop.before_backward)
            depth = timeline.enter(BACKWARD)
            monitor.before_backward(loss)
            hook = monitor.guard.run("watching DDP", self._await_reduction, loss) if self._reduces else None
            self._in_backward = True
            try:
                return original(*args, **kwargs)
            finally:
                self._in_backward = self._reduces = False
                if hook is not None:
                    hook.remove()
                timeline.leave(depth)

        return wrapper

    def _await_reduction(self, loss: Any) -> Any:
        """DDP waits for its gradients in autograd's last callback. One queued at the start runs before."""
        self._timeline.step.reduced = True
        compiled = getattr(
            sys.modules.get("torch._dynamo.compiled_autograd"), "compiled_autograd_enabled", False
        )
        if compiled or not loss.requires_grad:
            return None
        queue, enter = torch.autograd.Variable._execution_engine.queue_callback, self._timeline.enter
        return loss.register_hook(lambda _: queue(lambda: enter(COMMUNICATION)))

    def _watch_optimizers(self) -> None:
        patches = self._monitor.patches
        if HAS_OPTIMIZER_HOOKS:
            patches.on_undo(_optimizers.register_optimizer_step_pre_hook(self._before_step).remove)
            patches.on_undo(_optimizers.register_optimizer_step_post_hook(self._after_step).remove)
        self.time_as(OPTIMIZER, torch.optim.Optimizer, "zero_grad")
        self.time_as(OPTIMIZER, torch.nn.utils, "clip_grad_norm_")
        scaler = getattr(torch.amp, "GradScaler", None) or torch.cuda.amp.GradScaler
        for name in ("step", "unscale_", "update"):
            self.time_as(OPTIMIZER, scaler, name)

    def _before_step(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if is_tracing() or get_ident() != self._thread_id:
            return None
        stepping, timeline = self._stepping, self._timeline
        if stepping and timeline.mark.phase is not OPTIMIZER and not self._in_backward:
            stepping.clear()  # an earlier step raised
        stepping.append(timeline.enter(OPTIMIZER))
        if len(stepping) > 1:  # a wrapper around an optimizer, or a call of `super().step()`
            return None
        self._monitor.note_optimizer(optimizer)
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not (self._loop.infers_forward and callable(closure)):
            return None
        timed = self.timed(FORWARD, None, closure)
        return (
            ((args[0], timed, *args[2:]), kwargs) if len(args) > 1 else (args, {**kwargs, "closure": timed})
        )

    def _after_step(self, optimizer: Any, args: object, kwargs: object) -> None:
        if is_tracing() or get_ident() != self._thread_id or not self._stepping:
            return
        self._timeline.leave(self._stepping.pop())
        if not self._stepping and not self._in_backward:
            self._monitor.guard.run(STEP_FINDER, self._loop.after_optimizer, optimizer)

    def _watch_checkpoints(self) -> None:
        self._monitor.patches.wrap(torch, "save", self._save)
        self.time_as(CHECKPOINT, torch.serialization, "_save")  # for `from torch import save`
        self.time_as(CHECKPOINT, sys.modules.get("safetensors.torch"), "save_file")
        self.time_as(CHECKPOINT, sys.modules.get("torch.distributed.checkpoint"), "save")

    def _save(self, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        if sys._getframe(2).f_code.co_name == "__reduce__":  # pickling any tensor comes through here
            return original(*args, **kwargs)
        return self.timed(CHECKPOINT, None, original)(*args, **kwargs)

    def _watch_communication(self) -> None:
        patches = self._monitor.patches
        patches.wrap(torch.nn.DataParallel, "scatter", self._scatter)
        if not dist.is_available():
            return
        for name in _COLLECTIVES.split():
            self.time_as(COMMUNICATION, dist, name)
        patches.wrap(dist.Reducer, "prepare_for_backward", self._prepare_reduction)
        patches.wrap(dist, "destroy_process_group", self._destroy_group)

    def _scatter(self, original: Function, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if len(module.device_ids) > 1 and not self._timeline.steps:
            self._monitor.facts.update(data_parallel_cards=len(module.device_ids))
            self._monitor.guard.run(
                "finding the cards", self._monitor.devices.notice_cards, module.device_ids
            )
        return original(module, *args, **kwargs)

    def _prepare_reduction(self, original: Function, /, *args: Any) -> Any:
        self._reduces = True
        return original(*args)

    def _destroy_group(self, original: Function, /, group: Any = None) -> Any:
        # The store goes with the group, and the ranks still need it for their last summaries.
        if self._monitor.begun and (group is None or group is dist.group.WORLD):
            self._session.finish()
        return original(group)

"""Watches a loop that no trainer drives: plain PyTorch, Accelerate or Lightning Fabric."""

from __future__ import annotations

import functools
import os
import sys
import threading
from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from .._probes.patches import Function
from .._probes.timeline import Visit
from .._records.names import CHECKPOINT, OPTIMIZER, OTHER, TRANSFER
from .loops import InferredLoop, Loop
from .session import Session
from .torch_hooks import TorchHooks


def install(session: Session) -> InferredLoop:
    monitor = session.monitor
    loop = InferredLoop(monitor)
    hooks = TorchHooks(session, loop)
    session.before_finish = loop.end_last_step
    monitor.find_log_dir = open_writer_folder
    monitor.guard.run("watching Accelerate", watch_accelerate, hooks, loop)
    monitor.guard.run("watching Fabric", _watch_fabric, hooks)
    return loop


def open_writer_folder() -> str | None:
    """The folder of a SummaryWriter that the script has open. Each has a thread that knows its file."""
    for thread in reversed(threading.enumerate()):
        writer = getattr(thread, "_record_writer", None)
        if writer is not None:
            inner = getattr(writer, "_writer", writer)
            path = getattr(inner, "filename", None) or getattr(writer, "_file_name", None)
            if path:
                return os.path.dirname(os.fsdecode(path))
    return None


def watch_accelerate(hooks: TorchHooks, loop: Loop) -> None:
    loaders = sys.modules.get("accelerate.data_loader")
    if loaders is None:
        return
    # These read one batch ahead and copy to the device, so the DataLoader inside doesn't show the steps.
    for wrapper in (loaders.DataLoaderShard, loaders.DataLoaderDispatcher):
        loop.monitor.patches.wrap(wrapper, "__iter__", functools.partial(_iterate_prepared, loop))
    hooks.time_as(TRANSFER, loaders, "send_to_device")
    accelerator = sys.modules["accelerate"].Accelerator
    for name in ("save_state", "save_model", "save"):
        hooks.time_as(CHECKPOINT, accelerator, name)
    hooks.time_as(OPTIMIZER, accelerator, "clip_grad_norm_")
    if isinstance(loop, InferredLoop):
        loop.monitor.patches.wrap(accelerator, "log", functools.partial(_log, hooks, loop))


def _iterate_prepared(loop: Loop, original: Function, loader: Any) -> Iterator[Any]:
    def describe(visit: Visit) -> None:
        facts = loop.monitor.facts
        facts.update(non_blocking=bool(getattr(loader, "_non_blocking", False)))
        if loop.infers_forward:
            facts.update(framework="accelerate")
        if visit.loader is not None and type(loader).__name__ == "DataLoaderDispatcher":
            visit.loader.settings = replace(visit.loader.settings, distribution="dispatched")

    return loop.batches(original(loader), describe)


def _log(
    hooks: TorchHooks,
    loop: InferredLoop,
    original: Function,
    accelerator: Any,
    values: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Our scalars ride on the user's own call, which keeps their trackers' steps in order."""
    monitor = loop.monitor
    step = args[0] if args else kwargs.get("step")
    if type(step) is int:  # a resumed run counts on from where it was
        loop.axis_offset = max(loop.axis_offset, step - monitor.updates - 1)
    if isinstance(values, dict) and (scalars := monitor.take_scalars()):
        values = {**values, **scalars}
    return hooks.timed(OTHER, "accelerator.log", original)(accelerator, values, *args, **kwargs)


def _watch_fabric(hooks: TorchHooks) -> None:
    for package in ("lightning.fabric", "lightning_fabric"):
        fabric = getattr(sys.modules.get(package), "Fabric", None)
        hooks.time_as(TRANSFER, sys.modules.get(f"{package}.wrappers"), "move_data_to_device")
        hooks.time_as(CHECKPOINT, fabric, "save")
        hooks.time_as(OTHER, fabric, "log_dict", "fabric.log")

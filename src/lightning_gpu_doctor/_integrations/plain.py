"""Watches a loop that no trainer drives: plain PyTorch, Accelerate or Lightning Fabric."""

from __future__ import annotations

import functools
import os
import sys
import threading
from collections.abc import Iterator
from itertools import islice
from typing import Any

from msgspec.structs import replace

from .._probes import patch_table
from .._probes.objects import attributes
from .._probes.patches import Args, Instead, Kwargs, Observer, argument
from .._probes.timeline import Epoch
from .._records.names import OTHER
from .loops import InferredLoop, Loop
from .session import Session
from .torch_hooks import TorchHooks

_MAX_TAGS = 8


def install(session: Session) -> InferredLoop:
    monitor = session.monitor
    loop = InferredLoop(monitor, session.may_infer)
    hooks = TorchHooks(session, loop)
    session.before_finish = loop.end_last_step
    monitor.find_log_dir_with(open_writer_folder)
    monitor.guard.run("watching Accelerate", watch_accelerate, hooks, loop)
    monitor.guard.run("watching Fabric", _watch_fabric, hooks)
    return loop


def open_writer_folder() -> str | None:
    """The folder of a SummaryWriter that the script has open. Each has a thread that knows its file."""
    for thread in reversed(threading.enumerate()):
        writer = attributes(thread).get("_record_writer")
        if writer is not None:
            inner = getattr(writer, "_writer", writer)
            path = getattr(inner, "filename", None) or getattr(writer, "_file_name", None)
            if path:
                return os.path.dirname(os.fsdecode(path))
    return None


def watch_accelerate(hooks: TorchHooks, loop: Loop) -> None:
    if "accelerate.data_loader" not in sys.modules:
        return
    patches = loop.monitor.patches

    def batches(loader: Any, iterator: Any, error: object) -> Iterator[Any] | None:
        return (
            None if error is not None else loop.batches(iterator, functools.partial(_describe, loop, loader))
        )

    # These read one batch ahead and copy to the device, so the DataLoader inside doesn't show the steps.
    for row in (patch_table.SHARD_ITER, patch_table.DISPATCHER_ITER):
        patches.apply(row, Observer(lambda args, kwargs: args[0], batches))
    for row in (patch_table.ACCELERATE_COPY, patch_table.ACCELERATE_SAVE, patch_table.ACCELERATE_CLIP):
        hooks.time(row)
    if loop.infers_forward:
        timing = loop.monitor.timing(OTHER, "accelerator.log")
        patches.apply(
            patch_table.ACCELERATE_LOG, timing._replace(before=functools.partial(_before_log, loop, timing))
        )


def _describe(loop: Loop, loader: Any, epoch: Epoch) -> None:
    loop.monitor.describe(non_blocking=bool(attributes(loader).get("_non_blocking")))
    if loop.infers_forward and loop.monitor.framework == "torch":
        loop.monitor.describe(framework="accelerate")
    if epoch.loader is not None and type(loader).__name__ == "DataLoaderDispatcher":
        epoch.loader.settings = replace(epoch.loader.settings, distribution="dispatched")


def _before_log(loop: Loop, timing: Observer, args: Args, kwargs: Kwargs) -> Any:
    """Our scalars ride on the user's own call, which keeps their trackers' steps in order."""
    monitor = loop.monitor
    values, step = argument(args, kwargs, 1, "values"), argument(args, kwargs, 2, "step")
    for tag in islice(values, _MAX_TAGS) if type(values) is dict else ():
        monitor.axis.note(tag, step)
    if isinstance(values, dict) and (scalars := monitor.take_scalars()):
        if len(args) > 1:
            args = (args[0], {**values, **scalars}, *args[2:])
        else:
            kwargs = {**kwargs, "values": {**values, **scalars}}
    return Instead(timing.before(args, kwargs), args, kwargs)


def _watch_fabric(hooks: TorchHooks) -> None:
    for package in ("lightning.fabric", "lightning_fabric"):
        if fabric := getattr(sys.modules.get(package), "Fabric", None):
            hooks.time(patch_table.FABRIC_COPY, sys.modules[f"{package}.wrappers"])
            hooks.time(patch_table.FABRIC_SAVE, fabric)
            hooks.time(patch_table.FABRIC_LOG, fabric, "fabric.log")

"""The callback for Lightning's Trainer."""

from __future__ import annotations

import contextlib
import functools
import multiprocessing
import os
import tempfile
import weakref
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .._outputs.report_file import load_report
from .._probes.patches import Function, is_tracing
from .._probes.setup import precision_named
from .._probes.timeline import Visit
from .._records.names import BACKWARD, CHECKPOINT, OTHER, VALIDATION
from .._records.report import Report
from . import session
from .frameworks import base_classes, imported_classes
from .lightning_actions import ProfilerTap
from .loops import Loop
from .plain import open_writer_folder
from .session import Doctor, Session
from .torch_hooks import HAS_OPTIMIZER_HOOKS, TorchHooks

_NAMESPACES = ("lightning.pytorch", "pytorch_lightning")

if TYPE_CHECKING:
    _Callback = object
else:
    _Callback = type("Callback", base_classes("Callback", "lightning", *_NAMESPACES), {})


class _Fit:
    """One call of `fit`. All use of the Trainer's private parts is here."""

    def __init__(self, trainer: Any, started: Session) -> None:
        self.session = started
        self.monitor = monitor = started.monitor
        self._trainer = trainer
        self._backward_depth = 0
        started.yields = False
        monitor.find_log_dir = self._log_dir
        self.is_manual = not trainer.lightning_module.automatic_optimization
        # Under automatic optimization, Lightning's own actions already cover the update.
        self.counts_updates = not (self.is_manual and HAS_OPTIMIZER_HOOKS)
        hooks = TorchHooks(started, Loop(monitor), optimizers=self.is_manual)
        ProfilerTap(trainer, monitor.timeline, GPUDoctor).install(monitor.patches)
        hooks.time_as(CHECKPOINT, type(trainer), "save_checkpoint")
        hooks.time_as(CHECKPOINT, type(trainer.strategy), "remove_checkpoint")  # the one that it replaces
        for logger in trainer.loggers:
            for name in ("log_metrics", "save"):
                hooks.time_as(OTHER, type(logger), name, type(logger).__name__)
        # The learning-rate finder takes all callbacks away while it runs, so they may hear of no exception.
        monitor.patches.wrap_if_present(type(trainer.strategy), "on_exception", self._on_exception)
        monitor.guard.run("watching validation's start", self._wrap_validation)
        monitor.guard.run("reading the Trainer's settings", self._read_settings)

    def _on_exception(self, original: Function, strategy: Any, exception: BaseException) -> Any:
        if strategy is self._trainer.strategy:
            self.session.finish(exception)
        return original(strategy, exception)

    def _wrap_validation(self) -> None:
        # Its workers start before any hook is called.
        loop = self._trainer.fit_loop.epoch_loop.val_loop
        self.monitor.patches.wrap(
            type(loop), "run", functools.partial(self._run_validation, weakref.ref(loop))
        )

    def _run_validation(self, ours: Any, original: Function, loop: Any, *args: Any, **kwargs: Any) -> Any:
        if loop is not ours():
            return original(loop, *args, **kwargs)
        self.set_validating(True)
        try:
            return original(loop, *args, **kwargs)
        finally:
            self.set_validating(False)

    def set_validating(self, validating: bool) -> None:
        timeline = self.monitor.timeline
        if self.monitor.live and validating != (timeline.within is not None):
            timeline.set_within(Visit(VALIDATION) if validating else None)

    def _read_settings(self) -> None:
        trainer, monitor = self._trainer, self.monitor
        monitor.local_ranks = trainer.num_devices if trainer.world_size > 1 else 1
        monitor.facts.declared_precision = precision_named(trainer.precision)
        monitor.facts.update(non_blocking=True, validates_each_epoch=trainer.val_check_interval == 1.0)

    def _log_dir(self) -> str | None:
        # `trainer.log_dir` would broadcast between ranks.
        loggers = sorted(self._trainer.loggers, key=lambda logger: "TensorBoard" not in type(logger).__name__)
        for logger in loggers:
            if folder := getattr(logger, "log_dir", None):
                return str(folder)
        return open_writer_folder() or str(self._trainer.default_root_dir)

    def set_in_backward(self, inside: bool) -> None:
        if inside:
            self._backward_depth = self.monitor.timeline.enter(BACKWARD)
        elif self._backward_depth:
            self.monitor.timeline.leave(self._backward_depth)
            self._backward_depth = 0

    def end_batch(self) -> None:
        trainer, monitor = self._trainer, self.monitor
        try:
            axis_step = trainer.fit_loop.epoch_loop._batches_that_stepped
        except AttributeError:
            axis_step = trainer.global_step
        monitor.end_step(axis_step)
        if monitor.options.to_loggers:
            monitor.guard.run("sending scalars to the loggers", self._forward_scalars, axis_step)

    def _forward_scalars(self, axis_step: int) -> None:
        if scalars := self.monitor.take_scalars():
            for logger in self._trainer.loggers:
                if "TensorBoard" not in type(logger).__name__:  # it shows our own event file already
                    logger.log_metrics(dict(scalars), step=axis_step)


class GPUDoctor(Doctor, _Callback):
    """Diagnoses a Lightning run: `Trainer(callbacks=[GPUDoctor()])`."""

    _run: _Fit | None = None

    def _prepare(self) -> None:
        # A Trainer takes a bare callback only from its own namespace, so this inherits from each that
        # is in use by now. Importing the other would take over the first one's logging.
        if (bases := imported_classes("Callback", *_NAMESPACES)) not in ((), _Callback.__bases__):
            _Callback.__bases__ = bases
        # Under ddp_spawn a copy of this callback watches the run, and leaves word of its folder here.
        self._pointer = os.path.join(tempfile.gettempdir(), f"gpu_doctor_{os.urandom(8).hex()}")
        self._creator_pid = os.getpid()
        weakref.finalize(self, _remove_pointer, self._pointer, self._creator_pid)

    @property
    def report(self) -> Report:
        """The diagnosis so far, or of the last run. Before any run it has no steps."""
        if self._monitor is None:
            with contextlib.suppress(OSError, ValueError):
                return load_report(Path(os.fsdecode(Path(self._pointer).read_bytes())) / "report.json")
        return super().report

    def setup(self, trainer: Any, pl_module: Any, stage: str | None = None) -> None:
        tuning = any(getattr(callback, "_early_exit", False) for callback in trainer.callbacks)
        if stage != "fit" or tuning:
            return

        def install(started: Session) -> None:
            self._run = _Fit(trainer, started)

        if session.start(self, "lightning", trainer, install) is None:
            self._run = None

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if self._run and type(trainer.num_training_batches) is int:
            self._run.monitor.facts.update(batches_an_epoch=trainer.num_training_batches)

    def on_train_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, *args: Any, **kwargs: Any
    ) -> None:
        if self._run:
            self._run.monitor.note_batch(batch)

    def on_before_backward(self, trainer: Any, pl_module: Any, *args: Any) -> None:
        # Under manual optimization, Lightning reports no backward action.
        if not is_tracing() and self._run and self._run.is_manual:
            self._run.set_in_backward(True)

    def on_after_backward(self, trainer: Any, pl_module: Any) -> None:
        if not is_tracing() and self._run and self._run.is_manual:
            self._run.set_in_backward(False)

    def on_before_optimizer_step(self, trainer: Any, pl_module: Any, optimizer: Any, *args: Any) -> None:
        if not is_tracing() and self._run and self._run.counts_updates:
            self._run.monitor.note_optimizer(optimizer)

    def on_train_batch_end(self, trainer: Any, pl_module: Any, *args: Any, **kwargs: Any) -> None:
        if self._run and self._run.monitor.live:
            self._run.monitor.guard.run("ending the step", self._run.end_batch)

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        if self._run:
            self._run.set_validating(True)

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if self._run and "watching validation's start" in self._run.monitor.guard.failures:
            self._run.set_validating(False)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        if self._run:
            self._run.monitor.guard.run("stopping", self._run.monitor.stop)

    def teardown(self, trainer: Any, pl_module: Any, stage: str | None = None) -> None:
        if stage == "fit":  # by now the progress bar has closed
            self._finish(None)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._finish(exception)

    def _finish(self, error: BaseException | None) -> None:
        run, self._run = self._run, None
        if run is None:
            return
        run.session.finish(error)
        for name in ("log", "log_dict"):  # Lightning put these here, and they would keep the model alive
            vars(self).pop(name, None)
        folder, parent = run.monitor.folder, multiprocessing.parent_process()
        if folder and parent and parent.pid == self._creator_pid:
            with contextlib.suppress(OSError):
                Path(self._pointer).write_bytes(os.fsencode(folder))


def _remove_pointer(path: str, creator_pid: int) -> None:
    if os.getpid() == creator_pid:
        with contextlib.suppress(OSError):
            os.remove(path)

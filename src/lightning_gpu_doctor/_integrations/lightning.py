"""The callback for Lightning's Trainer."""

from __future__ import annotations

import math
import multiprocessing
import os
import tempfile
import weakref
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .._outputs.report_file import load_report
from .._probes import patch_table
from .._probes.compiler import is_tracing
from .._probes.interruptions import tolerating
from .._probes.objects import stored
from .._probes.patches import Args, Kwargs, Observer, argument
from .._probes.setup import precision_named
from .._probes.timeline import Epoch
from .._records.names import BACKWARD, TRAINING, VALIDATION
from .._records.report import Report
from . import session
from .frameworks import base_classes, imported_classes
from .lightning_actions import ProfilerTap
from .loops import Loop
from .optimizers import HAS_OPTIMIZER_HOOKS
from .plain import open_writer_folder
from .session import Doctor, Session
from .torch_hooks import TorchHooks

_NAMESPACES = ("lightning.pytorch", "pytorch_lightning")
_INFERENCE_STAGES = ("validate", "test", "predict")

if TYPE_CHECKING:
    _Callback = object
else:
    _Callback = type("Callback", base_classes("Callback", "lightning", *_NAMESPACES), {})


class _Fit:
    """One call of `fit`, or of `validate`, `test` or `predict`. The Trainer's private parts are used here."""

    def __init__(self, trainer: Any, started: Session, trains: bool) -> None:
        self.trains = trains
        self.session = started
        self.monitor = monitor = started.monitor
        self._trainer = trainer
        self._backward_depth = 0
        started.replaceable, started.optional = False, not trains
        monitor.find_log_dir_with(self._log_dir)
        monitor.loggers = list(trainer.loggers)
        self.is_manual = trains and not trainer.lightning_module.automatic_optimization
        # Under automatic optimization, Lightning's own actions already cover the update.
        self.counts_updates = not (self.is_manual and HAS_OPTIMIZER_HOOKS)
        hooks = TorchHooks(started, Loop(monitor), optimizers=self.is_manual)
        ProfilerTap(trainer, monitor.timeline, GPUDoctor, trains).install(monitor.patches)
        hooks.time(patch_table.LIGHTNING_SAVE, type(trainer))
        hooks.time(patch_table.LIGHTNING_REMOVE, type(trainer.strategy))  # the one that it replaces
        for logger in trainer.loggers:
            hooks.time_by_class(patch_table.LIGHTNING_LOGGER, logger)
        # The learning-rate finder takes all callbacks away while it runs, so they may hear of no exception.
        monitor.patches.apply(
            patch_table.LIGHTNING_ERROR, Observer(self._on_exception), type(trainer.strategy)
        )
        if trains:
            monitor.guard.run("watching validation's start", self._watch_validation)
        monitor.guard.run("reading the Trainer's settings", self._read_settings)

    def _on_exception(self, args: Args, kwargs: Kwargs) -> None:
        if args[0] is self._trainer.strategy:
            self.session.finish(argument(args, kwargs, 1, "exception"))

    def _watch_validation(self) -> None:
        # Its workers start before any hook is called.
        loop = self._trainer.fit_loop.epoch_loop.val_loop

        def before(args: Args, kwargs: Kwargs) -> bool | None:
            if args[0] is not loop:
                return None
            self.set_validating(True)
            return True

        observer = Observer(before, lambda *call: self.set_validating(False))
        self.monitor.patches.apply(patch_table.LIGHTNING_VALIDATION, observer, type(loop))

    def set_validating(self, validating: bool) -> None:
        timeline = self.monitor.timeline
        if self.trains and self.monitor.live and validating != (timeline.enclosing is not None):
            timeline.set_enclosing(Epoch(VALIDATION) if validating else None)

    def _read_settings(self) -> None:
        trainer, monitor = self._trainer, self.monitor
        monitor.set_local_ranks(trainer.num_devices if trainer.world_size > 1 else 1)
        monitor.describe(precision=precision_named(trainer.precision))
        interval = getattr(trainer, "val_check_interval", None)  # one that is a time is kept elsewhere
        monitor.describe(
            non_blocking=True,
            validates_each_epoch=type(interval) is float and interval == 1.0,  # the integer 1 is every batch
            loggers=[type(logger).__name__ for logger in trainer.loggers],
        )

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
        if monitor.timeline.steps == 1:  # a module may work it out in its first step
            monitor.guard.run("reading the module's FLOPs", self._read_flops)
        monitor.end_step(axis_step)
        if monitor.options.to_loggers:
            monitor.guard.run("sending scalars to the loggers", self._forward_scalars, axis_step)

    def _read_flops(self) -> None:
        """The attribute that Lightning's `ThroughputMonitor` asks for."""
        flops = vars(module := self._trainer.lightning_module).get("flops_per_batch")
        flops = flops or getattr(type(module), "flops_per_batch", None)  # a property is left uncalled
        if isinstance(flops, (int, float)) and 0 < flops < math.inf:
            self.monitor.describe(flops_per_step=float(flops))

    def end_inference_batch(self) -> None:
        if not self.monitor.is_inference:
            self.monitor.begin_inference()
        self.monitor.end_step()

    def _forward_scalars(self, axis_step: int) -> None:
        if scalars := self.monitor.take_scalars():
            step = self.monitor.axis.place(axis_step)
            for logger in self._trainer.loggers:
                if "TensorBoard" not in type(logger).__name__:  # it shows our own event file already
                    logger.log_metrics(dict(scalars), step=step)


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
            with tolerating(OSError, ValueError):
                return load_report(f"{os.fsdecode(Path(self._pointer).read_bytes())}/report.json")
        return super().report

    def setup(self, trainer: Any, pl_module: Any, stage: str | None = None) -> None:
        tuning = any(stored(callback, "_early_exit") is True for callback in trainer.callbacks)
        trains = stage == "fit"
        if tuning or not (trains or (stage in _INFERENCE_STAGES and self._may_infer())):
            return

        def install(started: Session) -> None:
            self._run = _Fit(trainer, started, trains)

        if session.start(self, "lightning", trainer, install) is None:
            self._run = None

    def _may_infer(self) -> bool:
        """Not inside a run, where a callback may validate, nor after one that trained."""
        is_free = session.current is None or not session.current.monitor.begun
        has_spawned_fit = self._monitor is None and self.report.steps and self.report.kind == TRAINING
        return self._run is None and is_free and not has_spawned_fit and not session.has_trained(self)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if self._run and type(trainer.num_training_batches) is int:
            self._run.monitor.describe(batches_an_epoch=trainer.num_training_batches)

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

    def on_test_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, *args: Any, **kwargs: Any
    ) -> None:
        if self._run and not self._run.trains:
            self._run.monitor.note_batch(batch)

    def on_test_batch_end(self, trainer: Any, pl_module: Any, *args: Any, **kwargs: Any) -> None:
        if self._run and not self._run.trains and self._run.monitor.live:
            self._run.monitor.guard.run("ending the step", self._run.end_inference_batch)

    on_validation_batch_start = on_predict_batch_start = on_test_batch_start
    on_validation_batch_end = on_predict_batch_end = on_test_batch_end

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
        if self._run and self._run.trains == (stage == "fit"):  # by now the progress bar has closed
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
            with tolerating(OSError):
                Path(self._pointer).write_bytes(os.fsencode(folder))


def _remove_pointer(path: str, creator_pid: int) -> None:
    if os.getpid() == creator_pid:
        with tolerating(OSError):
            os.remove(path)

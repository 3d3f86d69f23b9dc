"""The callback for the Hugging Face Trainer."""

from __future__ import annotations

import os
import sys
from types import FrameType
from typing import TYPE_CHECKING, Any

from .._probes.patches import Function
from .._probes.timeline import Visit
from .._records.names import CHECKPOINT, FORWARD, OTHER, TRANSFER, VALIDATION
from . import plain, session
from .frameworks import base_classes
from .loops import Loop
from .session import Doctor, Session
from .torch_hooks import TorchHooks

if TYPE_CHECKING:
    _Callback = object
else:
    (_Callback,) = base_classes("TrainerCallback", "transformers", "transformers.trainer_callback")

_TIMED_EVENTS = (
    "on_epoch_begin on_step_begin on_substep_end on_pre_optimizer_step on_optimizer_step on_step_end "
    "on_log on_evaluate on_save on_epoch_end"
)


def _calling_trainer() -> Any:
    """Callbacks are not handed their Trainer, whose methods are where the phases begin and end."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_code.co_varnames[:1] == ("self",) and hasattr(
            frame.f_locals.get("self"), "callback_handler"
        ):
            return frame.f_locals["self"]
        frame = frame.f_back
    return None


class _Training:
    """One call of `train`. All use of the Trainer's private parts is here."""

    def __init__(self, trainer: Any, args: Any, started: Session) -> None:
        self.session = started
        self.monitor = monitor = started.monitor
        self._args = args
        loop = Loop(monitor)
        self._hooks = hooks = TorchHooks(started, loop)
        monitor.find_log_dir = self._log_dir
        monitor.facts.declared_precision = "bf16" if args.bf16 else "fp16" if args.fp16 else None
        monitor.facts.update(validates_each_epoch=getattr(args, "eval_strategy", None) == "epoch")
        monitor.guard.run("watching Accelerate", plain.watch_accelerate, hooks, loop)
        kind, patches = type(trainer), monitor.patches
        patches.wrap(kind, "training_step", self._training_step)
        patches.wrap(kind, "evaluate", self._evaluate)
        patches.wrap(kind, "log", self._log)
        for name in ("_run_epoch", "get_batch_samples", "_maybe_log_save_evaluate"):
            patches.wrap_if_present(kind, name, self._ending_on_error)
        hooks.time_as(TRANSFER, kind, "_prepare_inputs")
        for name in ("_save_checkpoint", "save_model"):
            hooks.time_as(CHECKPOINT, kind, name)
        for callback in trainer.callback_handler.callbacks:
            if not isinstance(callback, GPUDoctorTrainerCallback):
                for event in _TIMED_EVENTS.split():
                    if getattr(type(callback), event, None) is not getattr(_Callback, event, None):
                        hooks.time_as(OTHER, type(callback), event, type(callback).__name__)

    def _log_dir(self) -> str | None:
        folder = plain.open_writer_folder() or self._args.output_dir
        return os.fspath(folder) if folder else None

    def _ending_on_error(self, function: Function, /, *args: Any, **kwargs: Any) -> Any:
        """The Trainer tells its callbacks of no exception."""
        try:
            return function(*args, **kwargs)
        except BaseException as error:
            self.session.finish(error)
            raise

    def _training_step(self, original: Function, trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
        self.monitor.note_batch(args[1] if len(args) > 1 else kwargs.get("inputs"))
        timed = self._hooks.timed(FORWARD, None, original)
        return self._ending_on_error(timed, trainer, *args, **kwargs)

    def _evaluate(self, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        timeline = self.monitor.timeline
        outer = timeline.within
        timeline.set_within(outer or Visit(VALIDATION))
        try:
            return original(*args, **kwargs)
        finally:
            timeline.set_within(outer)

    def _log(self, original: Function, trainer: Any, logs: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Our scalars ride on the Trainer's own call, which keeps its loggers' steps in order."""
        if "loss" in logs and (scalars := self.monitor.take_scalars()):
            logs.update(scalars)
        return original(trainer, logs, *args, **kwargs)


class GPUDoctorTrainerCallback(Doctor, _Callback):
    """Diagnoses a Hugging Face Trainer: `Trainer(..., callbacks=[GPUDoctorTrainerCallback()])`."""

    _run: _Training | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        def install(started: Session) -> None:
            self._run = _Training(_calling_trainer(), args, started)

        # Each `train` has a state of its own, which tells it from an earlier one that raised.
        if session.start(self, "transformers", state, install) is None:
            self._run = None

    def on_substep_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._run and self._run.monitor.live:
            self._run.monitor.guard.run("ending the step", self._run.monitor.end_step, state.global_step)

    on_step_end = on_substep_end

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        run, self._run = self._run, None
        if run:
            run.session.finish()

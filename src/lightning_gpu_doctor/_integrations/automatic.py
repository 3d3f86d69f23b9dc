"""Picks and attaches the right integration in a script that was not edited."""

from __future__ import annotations

import contextlib
import functools
import multiprocessing.util
import os
import sys
import threading
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

import torch

from .._monitor import console
from .._probes.patches import Function, Patches
from . import session
from .session import Doctor, Session
from .watch import watch


class Attachment:
    """Lasts as long as the process. It starts a run whenever training begins and nobody watches it."""

    def __init__(
        self, log_dir: str | None, ignore: list[str], steps: int | None, first_pid: int, signals: str
    ) -> None:
        self._most_steps, self._first_pid, self._signals = steps, first_pid, signals
        self._watch = watch(log_dir=log_dir, ignore=ignore)
        self._patches = Patches()
        self._accelerator: Any = None
        self._refused = False
        self._trainer_calls = 0  # that are running. What a trainer loads is no plain loop
        session.outer_doctors.insert(0, self._watch)
        session.on_start.append(self._on_start)

    def imported(self, module: ModuleType) -> None:
        wrap = self._patches.wrap
        if module is torch:
            self._trip_on(torch.utils.data.DataLoader, "__iter__")
            self._trip_on(torch.autograd, "backward")
            wrap(import_module("torch.multiprocessing.spawn").ProcessContext, "join", self._join_ranks)
        elif module.__name__ == "accelerate.accelerator":
            loaders = sys.modules["accelerate.data_loader"]
            self._trip_on(loaders.DataLoaderShard, "__iter__")
            self._trip_on(loaders.DataLoaderDispatcher, "__iter__")
            wrap(module.Accelerator, "prepare", self._prepare)
        elif module.__name__ == "transformers.trainer":
            wrap(module.Trainer, "train", self._train)
            for name in ("evaluate", "predict"):
                wrap(module.Trainer, name, self._in_trainer)
        else:
            wrap(module.Trainer, "fit", self._fit)
            for name in ("validate", "test", "predict", "tune"):
                self._patches.wrap_if_present(module.Trainer, name, self._in_trainer)

    def _trip_on(self, owner: Any, name: str) -> None:
        def around(original: Function, /, *args: Any, **kwargs: Any) -> Any:
            if session.current is not None or not self._start(from_loader=name == "__iter__"):
                return original(*args, **kwargs)
            return getattr(owner, name)(*args, **kwargs)  # again, now through the run's own hooks

        self._patches.wrap(owner, name, around)

    def _start(self, from_loader: bool) -> bool:
        # A loader may be read by a prefetching thread, or inside another loader's worker.
        elsewhere = from_loader and threading.current_thread() is not threading.main_thread()
        if (
            self._refused
            or self._trainer_calls
            or elsewhere
            or torch.utils.data.get_worker_info() is not None
        ):
            return False
        self._watch._start(optional=True)
        started = session.current
        self._refused = started is None
        if started is not None and self._accelerator is not None:
            adopt = import_module(".accelerate", __package__).adopt
            started.monitor.guard.run("watching Accelerate", adopt, self._accelerator, started)
        return started is not None

    def _prepare(self, original: Function, accelerator: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._accelerator = accelerator
        if session.current is not None and session.current.optional and not session.current.monitor.begun:
            session.current.finish()  # it began before Accelerate was in use
        return original(accelerator, *args, **kwargs)

    def _in_trainer(self, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        self._trainer_calls += 1
        try:
            return original(*args, **kwargs)
        finally:
            self._trainer_calls -= 1

    def _fit(self, original: Function, trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
        # Only now is the list final: a script may have replaced it since building the Trainer.
        if any(isinstance(callback, Doctor) for callback in trainer.callbacks):
            return self._in_trainer(original, trainer, *args, **kwargs)
        doctor = import_module(".lightning", __package__).GPUDoctor()
        trainer.callbacks = [doctor, *trainer.callbacks]
        try:
            return self._in_trainer(original, trainer, *args, **kwargs)
        finally:
            trainer.callbacks = [callback for callback in trainer.callbacks if callback is not doctor]

    def _train(self, original: Function, trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
        if any(isinstance(callback, Doctor) for callback in trainer.callback_handler.callbacks):
            return self._in_trainer(original, trainer, *args, **kwargs)
        doctor = import_module(".transformers", __package__).GPUDoctorTrainerCallback()
        trainer.add_callback(doctor)
        try:
            return self._in_trainer(original, trainer, *args, **kwargs)
        finally:
            if doctor in trainer.callback_handler.callbacks:
                trainer.remove_callback(doctor)

    def _on_start(self, started: Session) -> None:
        started.monitor.after_step = functools.partial(self._after_step, started)

    def _after_step(self, started: Session) -> None:
        steps = started.monitor.timeline.steps
        if steps == 1:
            self._signal("trained")
        if steps == self._most_steps and session.current is started:  # and the script has not ended itself
            started.before_finish = lambda: None
            started.finish()
            if started.monitor.rank == 0:
                console.say(f"GPU Doctor stopped the script after {steps:,} steps.")
            self._signal("stopped")
            self._exit()

    def _join_ranks(self, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        """Ranks that were stopped have no results for the process that spawned them."""
        ended = original(*args, **kwargs)
        if ended and os.path.exists(f"{self._signals}.stopped"):
            self._exit()
        return ended

    def _signal(self, name: str) -> None:
        with contextlib.suppress(OSError):
            Path(f"{self._signals}.{name}").touch()

    def _exit(self) -> NoReturn:
        """No exception: `finally` blocks and `on_exception` hooks would write checkpoints."""
        for child in multiprocessing.active_children():
            child.terminate()  # DataLoader workers leave quietly when their parent says so
        with contextlib.suppress(Exception):  # or Python would warn of the queues' semaphores
            vars(multiprocessing.util)["_run_finalizers"](0)
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()
        if os.getpid() == self._first_pid:
            for name in ("trained", "stopped"):
                Path(f"{self._signals}.{name}").unlink(missing_ok=True)
        os._exit(0)

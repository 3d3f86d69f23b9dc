"""One monitor at a time in a process, however many doctors there are."""

from __future__ import annotations

import atexit
import multiprocessing.util
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from .._diagnosis.diagnose import diagnose
from .._monitor import console, prelude
from .._monitor.monitor import Monitor
from .._monitor.options import Options
from .._probes.guard import cause_of
from .._probes.interruptions import is_interruption, tolerating
from .._records.advice import Advisory
from .._records.measurements import Framework, Measurements
from .._records.report import Report
from . import outer
from .loops import Loop

_MAX_SHORT_INFERENCE_REPORTS = 3  # a script may call `predict` once for each of its files


class Doctor:
    """What the integrations share: the options, and the report of the run that they last watched."""

    def __init__(
        self,
        *,
        log_dir: str | os.PathLike[str] | None = None,
        ignore: Iterable[str] = (),
        nvtx: bool = False,
        to_loggers: bool = False,
        on_advisory: Callable[[Advisory], object] | None = None,
        deep: bool = False,
    ) -> None:
        """
        Args:
            log_dir: Output goes to `<log_dir>/gpu_doctor/`. By default, the run's own log folder.
            ignore: Advisory codes to leave out.
            nvtx: Emit phases and regions as NVTX ranges, for Nsight Systems.
            to_loggers: Also send the scalars to the run's own loggers, and the advisories to W&B and MLflow.
            on_advisory: Called with each new warning, stalls included, on a thread of the doctor's.
            deep: Profile a few steps after warm-up, to see operators, kernels and FLOPs.
        """
        self._options = Options.checked(log_dir, ignore, nvtx, to_loggers, on_advisory, deep)
        self._monitor: Monitor | None = None
        self._has_trained = False  # from then on it leaves inference alone, so `report` stays training's
        self._inference_reports = 0
        if current is None and not has_trained(self) and not outer.in_trial:
            with tolerating(Exception):  # its run tries again, and says what failed
                prelude.begin_for(self, self._options)
        self._prepare()

    def _prepare(self) -> None:
        """The rest of an integration's constructor."""

    def _resume(self) -> None:
        """A run inside this doctor's own has ended."""

    @property
    def report(self) -> Report:
        """The diagnosis so far, or of the last run. Before any run it has no steps."""
        return self._monitor.report if self._monitor else diagnose(Measurements(run_id=""))

    def __getstate__(self) -> dict[str, Any]:
        # A run's threads and hooks stay in the process that runs it.
        return {
            name: None if name in ("_monitor", "_run", "_untrap") else value
            for name, value in vars(self).items()
        }


class Session:
    """A monitor, and the loop that it watches."""

    def __init__(self, monitor: Monitor, subject: object, doctor: Doctor) -> None:
        self.monitor = monitor
        self.may_infer = not has_trained(doctor)
        self._doctor = weakref.ref(doctor)
        # The trainer, accelerator or `watch`. A script may drop one to free its model while the run is open.
        self.subject = weakref.ref(subject)
        self.loop: Loop | None = None
        self.before_finish: Callable[[], None] = lambda: None
        self.replaceable = True  # whether a later run may end this one, which may have been abandoned
        self.optional = False  # whether it ends in silence when it saw no training

    def finish(self, error: BaseException | None = None, for_another: bool = False) -> None:
        global current
        if current is not self:
            return
        monitor, own = self.monitor, self._doctor()
        doctors = [
            doctor for doctor in (own, *(d for d in outer.doctors if d is not own)) if doctor is not None
        ]
        try:
            current = None
            _forget_exit()
            if monitor.live:
                monitor.guard.run("finding the last step", self.before_finish)
            is_enough = any(doctor._inference_reports >= _MAX_SHORT_INFERENCE_REPORTS for doctor in doctors)
            if monitor.has_inferred and monitor.live and not (for_another or is_enough):
                monitor.begin()
            if (self.optional or for_another) and not (monitor.begun or monitor.folder):
                monitor.stop()
            else:
                monitor.finish(error)
        except Exception as failure:
            if is_interruption(failure):
                raise
            console.warn(f"GPU Doctor could not finish its report ({cause_of(failure)}).")
        finally:
            monitor.abandon(may_train_later=for_another)
        if monitor.begun:
            for doctor in doctors:
                doctor._monitor = monitor
                doctor._has_trained |= not monitor.is_inference
                doctor._inference_reports += monitor.is_inference
            for callback in outer.on_report:
                callback()
        if not for_another and outer.doctors and self.subject() is not outer.doctors[-1]:
            outer.doctors[-1]._resume()


current: Session | None = None
_exit_finalizer: Any = None


def has_trained(doctor: Doctor) -> bool:
    return any(one._has_trained for one in (doctor, *outer.doctors))


def start(
    doctor: Doctor, framework: Framework, subject: object, install: Callable[[Session], None]
) -> Session | None:
    """Start watching `subject`. Returns None if another doctor does so already, or it can't be done."""
    global current
    if outer.in_trial and doctor not in outer.doctors:
        return None
    for prepare in outer.before_start:
        prepare()
    if current is not None:
        if current.subject() is subject:
            doctor._monitor = current.monitor
            return None
        if not current.replaceable or _runs_on_another_thread(current.monitor):
            console.say("GPU Doctor watches one run at a time in a process, so this one goes unwatched.")
            return None
        current.finish(for_another=True)
    options, monitor = doctor._options, None
    for around in reversed(outer.doctors):
        options = options.over(around._options)
    try:
        monitor = Monitor(options, framework)
        current = session = Session(monitor, subject, doctor)
        install(session)
        if session.may_infer or not session.optional:  # after training, a script may do anything
            monitor.watch_for_stalls()
        for callback in outer.on_start:
            callback(session)
        _finish_at_exit()
    except BaseException as error:
        current = None
        if monitor is not None:
            monitor.abandon()
        elif prelude.current is not None:
            prelude.current.end()
        if is_interruption(error):
            raise
        console.warn(f"GPU Doctor could not start ({cause_of(error)}). Training is not affected.")
        return None
    for watching in (doctor, *outer.doctors):
        if not (session.optional and watching._monitor and watching._monitor.begun):
            watching._monitor = monitor
    return session


def _runs_on_another_thread(monitor: Monitor) -> bool:
    others = (thread.ident for thread in threading.enumerate() if thread is not threading.current_thread())
    return monitor.thread_id in others


def _finish_current() -> None:
    if current is not None:
        current.finish(None if hasattr(sys, "ps1") else getattr(sys, "last_value", None))


def _after_cell(result: Any) -> None:
    """A notebook never exits, so a run that has begun ends with its cell."""
    if (
        current is not None
        and (current.monitor.begun or current.monitor.has_inferred)
        and current.replaceable
    ):
        current.finish(getattr(result, "error_in_exec", None))


def _notebook_events() -> Any:
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    return shell and shell.events


def _finish_at_exit() -> None:
    global _exit_finalizer
    atexit.register(_finish_current)
    if multiprocessing.parent_process() is not None:  # such a process skips atexit
        _exit_finalizer = multiprocessing.util.Finalize(None, _finish_current, exitpriority=100)
    if events := _notebook_events():
        events.register("post_run_cell", _after_cell)


def _forget_exit() -> None:
    atexit.unregister(_finish_current)
    if _exit_finalizer is not None:
        _exit_finalizer.cancel()
    if (events := _notebook_events()) and _after_cell in events.callbacks["post_run_cell"]:
        events.unregister("post_run_cell", _after_cell)


def _forget_in_child() -> None:
    global current
    if current is not None:
        current.monitor.forget_in_child()
        current = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_in_child)

"""The time before a run: samples start-up, and has it watched for a stall once that seems possible."""

from __future__ import annotations

import os
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any

import psutil

from .._clock import time
from .._diagnosis.diagnose import diagnose
from .._outputs import terminal
from .._outputs.process import this_process
from .._probes import sigterm
from .._probes.bare_stacks import StartSampler
from .._probes.guard import Guard
from .._probes.start_lines import start_lines
from .._probes.threads import Thread, within
from .._records.job import StartLine, StartUp
from .._records.measurements import VERSION, Measurements
from .._records.report import Report
from .._records.window import no_pause
from . import console, ranks
from .alerts import Alerts
from .lookout import Lookout
from .measuring import new_run_id, script_name, utc_now
from .options import Options
from .own_cost import Pacer
from .standing import TrainingThread, Whereabouts
from .writer import Writer

_WRITE_S = 3.0


def _process_start_s() -> float:
    """On the clock of `perf_counter`. The time of day at which Linux started is known only to a second."""
    created_s = psutil.Process().create_time()
    if hasattr(time, "CLOCK_BOOTTIME"):
        age_s = time.clock_gettime(time.CLOCK_BOOTTIME) - (created_s - psutil.boot_time())
    else:
        age_s = time.time() - created_s
    return time.perf_counter() - max(0.0, age_s)


def _is_interactive() -> bool:
    return hasattr(sys, "ps1") or "ipykernel" in sys.modules


class Prelude:
    """From the process's start, or the end of its last run, to a run's first step."""

    is_inference = False

    def __init__(self, sampler: StartSampler, native_id: int | None, options: Options) -> None:
        self.options, self.sampler = options, sampler
        self.has_monitor = False  # whose own lookout then takes over
        self.doctors: weakref.WeakValueDictionary[int, object] = weakref.WeakValueDictionary()
        began_s = sampler.started_s if _is_interactive() else _last_end_s or _process_start_s()
        self.began_s = min(began_s, sampler.started_s)
        self._native_id, self._guard = native_id, Guard(console.warn_now)
        self._lookout: Lookout | None = None
        self._writer: Writer | None = None
        self._writing: Thread | None = None
        self._last_words: sigterm.LastWords | None = None
        self._run_id = new_run_id()
        self._until_step: list[Any] | None = None
        self._lines: list[StartLine] | None = None
        sampler.on_still = None if _is_interactive() else self.on_still

    def on_still(self, since_s: float) -> None:
        if self._lookout is None and not self.has_monitor:
            where = Whereabouts(TrainingThread(self.sampler.thread_id, self._native_id), since_s)
            self._lookout = Lookout(self, where, self._guard, Alerts())
            self._lookout.start()

    def hand_over(self) -> None:
        self.has_monitor = True
        lookout = self._lookout
        if lookout is not None:
            was_stalled = lookout.stall is not None
            lookout.stop(ends_run=False)
            if was_stalled:
                self._guard.run("reporting the stall", self.publish_stall)
        self._lookout = None

    def note_step(self, has_stepped: bool = True) -> None:
        """Start-up ends here. Sampling goes on, since training may yet follow a pass of inference."""
        self._until_step, self._lines = list(self.sampler.stacks.values()) if has_stepped else None, None

    def release(self, may_train_later: bool) -> None:
        """Its monitor's run is over."""
        if may_train_later and _last_end_s is None and not self.sampler.is_stopped:
            self.has_monitor = False
            self.note_step(has_stepped=False)
        else:
            self.end()

    def end(self) -> None:
        global current
        current = None if current is self else current
        self.sampler.stop()
        self.hand_over()

    def record(self, run_started_s: float, pause: Callable[[], None] = no_pause) -> StartUp:
        stacks, lines = self._until_step, self._lines
        if stacks is None:
            lines = start_lines(list(self.sampler.stacks.values()), pause)
        elif lines is None:
            lines = self._lines = start_lines(stacks, pause)
        before_s = max(0.0, run_started_s - self.began_s)
        unseen_s = min(before_s, self.sampler.started_s - self.began_s)
        return StartUp(round(before_s, 3), round(unseen_s, 3), lines)

    def publish_stall(self, error: str | None = None) -> Report:
        now_s, (rank, world_size) = time.perf_counter(), ranks.position()
        stall = self._lookout.stall if self._lookout else None
        if stall and not self._last_words:
            self._last_words = sigterm.on_sigterm(self._report_sigterm, is_stalled=True)
        elif not stall and self._last_words:
            self._last_words.remove()
            self._last_words = None
        report = diagnose(
            Measurements(
                self._run_id,
                rank=rank,
                world_size=world_size,
                finished=stall is None or error is not None,
                error=error,
                ignore=sorted(self.options.ignore),
                stall=stall,
                start_up=self.record(now_s, Pacer()),
                job_s=round(now_s - self.began_s, 3),
                script=script_name(),
                process=this_process(),
                taken_at=utc_now(),
                version=VERSION,
            )
        )
        if self._writing is None or not self._writing.is_alive():
            self._writing = within(_WRITE_S, lambda: self._guard.run("writing", self._write, report))
        return report

    def _report_sigterm(self) -> None:
        report = self.publish_stall("SIGTERM")
        console.say_now(
            terminal.summary(report, self._writer.location if self._writer else None, console.width())
        )

    def _write(self, report: Report) -> None:
        self._writer = self._writer or Writer(self.options.log_dir, self._run_id, self._guard, is_guest=True)
        self._writer.add_report(report, 0, no_pause)
        self._writer.flush()
        if report.measurements.error:
            self._writer.close(_WRITE_S)

    def leave_out(self, at_s: float, at_prompt: bool = False) -> None:
        """Start-up is in no step."""


current: Prelude | None = None
_last_end_s: float | None = None


def begin(options: Options, sampler: StartSampler | None = None) -> Prelude:
    """Call it on the thread that will train, or pass a sampler of the main thread's."""
    global current
    if current is not None and not sampler and current.sampler.thread_id == threading.get_ident():
        current.options = options.over(current.options)
        return current
    if current is not None:  # a sampler that has run from Python's start knows more
        options = current.options.over(options)
        current.end()
    native_id = threading.main_thread().native_id if sampler else threading.get_native_id()
    if sampler is None:
        sampler = StartSampler()
        Thread(sampler.run).start()
    current = Prelude(sampler, native_id, options)
    return current


def begin_for(doctor: object, options: Options) -> None:
    """It lasts until a run's first step, or until no doctor is left that waits for one."""
    if _is_interactive():  # a person may take any time between two commands
        return
    is_owned = current is None or len(current.doctors) > 0
    prelude = begin(options)
    if is_owned:
        prelude.doctors[id(doctor)] = doctor
        weakref.finalize(doctor, _end_unless_wanted, weakref.ref(prelude)).atexit = False


def _end_unless_wanted(reference: weakref.ref[Prelude]) -> None:
    if (prelude := reference()) and not list(prelude.doctors.values()) and not prelude.has_monitor:
        prelude.end()


def note_end_of_run() -> None:
    global _last_end_s
    _last_end_s = time.perf_counter()


def _forget_in_child() -> None:
    global current, _last_end_s
    current = _last_end_s = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_in_child)

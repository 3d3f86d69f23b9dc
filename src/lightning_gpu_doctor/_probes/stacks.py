"""Samples another thread's stack, and what the thread is doing there."""

from __future__ import annotations

import ctypes
import dis
import os
import random
import sys
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from .._records.measurements import Site
from .._records.window import LineTime
from .sites import SiteFinder

try:
    from resource import RUSAGE_THREAD, getrusage

    def _context_switches() -> int | None:
        return getrusage(RUSAGE_THREAD).ru_nvcsw

except ImportError:  # only Linux counts them for each thread

    def _context_switches() -> int | None:
        return None


# A sampler gets the GIL when the other thread lets go of it, so pure Python would hand its samples
# to the next torch call. A short switch interval prevents that. It is set just before each sample,
# early enough that the wait for the GIL under the normal interval is over by then.
_SHORT_SWITCH_S = 0.0002
_LEAD_S = 0.006
_SECOND_LOOK_S = 0.00002  # the system adds some 50 microseconds to any sleep

# A thread that stopped at one of these instructions was running Python, not a native call.
_INTERPRETER_ONLY = {code for name, code in dis.opmap.items() if "JUMP" in name or name == "RESUME"}

_sleep_holding_gil = ctypes.PyDLL(None).usleep if sys.platform == "linux" else None
_normal_switch_s: float | None = None


def _restore_switch_interval() -> None:
    global _normal_switch_s
    if _normal_switch_s is not None and sys.getswitchinterval() < 1.01 * _SHORT_SWITCH_S:
        sys.setswitchinterval(_normal_switch_s + 1e-7)  # it is cut to whole microseconds
    _normal_switch_s = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_restore_switch_interval)


def interval_s(run_age_s: float) -> float:
    """Sample often at first, so that short jobs get their lines, and then rarely."""
    return 0.012 if run_age_s < 8 else 0.04 if run_age_s < 30 else 0.15


class Sample(NamedTuple):
    site: Site
    time: LineTime
    context: object


class _State(NamedTuple):
    asleep: bool
    sleeps: int  # so far


class StackSampler:
    """Create it on the thread to watch, and call `sample` on another."""

    def __init__(self) -> None:
        self.sites = SiteFinder()
        self._thread_id = threading.get_ident()
        self._status_path = f"/proc/self/task/{threading.get_native_id()}/status"
        self._random = random.Random()  # the user's random state stays as it is

    def sample(
        self, mean_gap_s: float, source: object, attribute: str, idle: Callable[[float], object] = time.sleep
    ) -> Sample | None:
        """Sleep for a random gap, then sample. `source.attribute` is read at the same instant."""
        global _normal_switch_s
        started_s = time.perf_counter()
        gap_s = mean_gap_s * self._random.uniform(0.1, 1.9)
        held_up = gap_s > _LEAD_S and self._is_held_up(idle, gap_s - _LEAD_S)
        _normal_switch_s = sys.getswitchinterval()
        sys.setswitchinterval(min(_normal_switch_s, _SHORT_SWITCH_S))
        try:
            switches = _context_switches()
            if not held_up:
                time.sleep(min(gap_s, _LEAD_S))
            frame = sys._current_frames().get(self._thread_id)
            context = getattr(source, attribute)
            if frame is None or context is None:
                return None
            seconds = time.perf_counter() - started_s
            position = (frame.f_code, frame.f_lasti, id(frame))
            if switches is None:
                waited_for_gil = frame.f_code.co_code[frame.f_lasti] in _INTERPRETER_ONLY
            else:
                waited_for_gil = held_up or (_context_switches() or 0) > switches + 1  # one is the sleep
        finally:
            _restore_switch_interval()
        site = self.sites.find(frame)
        del frame  # it would keep the user's tensors alive
        found = LineTime(seconds, 1)
        if waited_for_gil:
            found.interpreter_s = seconds
        elif (state := self._thread_state()).asleep:
            found.blocked_s = seconds
        elif site.loop and self._moves_on(position, state):
            found.brief_s = seconds
        return Sample(site, found, context)

    def _is_held_up(self, idle: Callable[[float], object], seconds: float) -> bool:
        """Idle, and tell whether one long call then kept the GIL. The thread has only just left that call."""
        switches, due_s, cpu_s = _context_switches(), time.perf_counter() + seconds, time.thread_time()
        idle(seconds)
        late_s = time.perf_counter() - due_s - (time.thread_time() - cpu_s)
        # A thread that wants the GIL wakes once in each switch interval. One without a core doesn't.
        return late_s > 2 * _LEAD_S and switches is not None and (_context_switches() or 0) > switches + 2

    def _thread_state(self) -> _State:
        # Opening the file releases the GIL, so a thread that only waited for it reads as running.
        try:
            with open(self._status_path, "rb", buffering=0) as file:
                status = file.read(4096)
            state = status.partition(b"\nState:")[2].lstrip()[:1]
            return _State(
                state in (b"S", b"D"), int(status.partition(b"\nvoluntary_ctxt_switches:")[2].split()[0])
            )
        except (OSError, IndexError, ValueError):
            return _State(False, 0)

    def _moves_on(self, position: object, before: _State) -> bool:
        """Whether the thread's native call ends within a fraction of a millisecond."""
        if before.sleeps and _sleep_holding_gil is not None:
            # When the call ends, the thread has to sleep until we let go of the GIL.
            _sleep_holding_gil(round(1e6 * _SECOND_LOOK_S))
            return self._thread_state().sleeps > before.sleeps
        time.sleep(_SECOND_LOOK_S)
        frame = sys._current_frames().get(self._thread_id)
        return frame is not None and position != (frame.f_code, frame.f_lasti, id(frame))

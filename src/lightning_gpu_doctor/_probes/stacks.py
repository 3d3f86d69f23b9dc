"""Samples another thread's stack, and what the thread is doing there."""

from __future__ import annotations

import ctypes
import dis
import os
import random
import sys
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from msgspec.structs import replace

from .._clock import time
from .._records.measurements import Site
from .._records.window import LineTime
from .attribution import State
from .frames import Stack, stack_of
from .interruptions import tolerating
from .repeats import LoopFrame
from .sites import SiteFinder

try:
    from resource import RUSAGE_THREAD, getrusage

    def context_switches() -> int | None:
        return getrusage(RUSAGE_THREAD).ru_nvcsw

except ImportError:  # only Linux counts them for each thread

    def context_switches() -> int | None:
        return None


# A sampler gets the GIL when the other thread lets go of it, so pure Python would hand its samples
# to the next torch call. A short switch interval prevents that. It is set just before each sample,
# early enough that the wait for the GIL under the normal interval is over by then.
_SHORT_SWITCH_US = 203  # no round number, so that it is known for ours
_LEAD_S = 0.006
_DENSE_GAP_S = 0.012
_DENSE_UNTIL_S = 2.5
_CLOSER_BY = 6
_STAT_BYTES = 128
_BRIEF_S = 0.00006
_MAX_BRIEF_S = 0.00018  # with the going to sleep
_MAX_LOOKS = 6
_TURN_GAP_S = 0.0003  # a loop that is worth a warning lasts several times as long
_SECOND_LOOK_S = 0.00003  # the system adds some 50 microseconds to any sleep

# A thread that stopped at one of these instructions was running Python, not a native call.
_INTERPRETER_ONLY = {code for name, code in dis.opmap.items() if "JUMP" in name or name == "RESUME"}

_libc_holding_gil = ctypes.PyDLL(None) if sys.platform == "linux" else None
_normal_switch_us = 5000


def _switch_us() -> int:
    return round(1e6 * sys.getswitchinterval())


def _set_switch_us(microseconds: int) -> None:
    sys.setswitchinterval((microseconds + 0.1) / 1e6)  # it is cut to whole microseconds


def _shorten_switch_interval() -> None:
    global _normal_switch_us
    # A script that saved the interval during a sample, and has put that back, gets its own again.
    if (now_us := _switch_us()) > _SHORT_SWITCH_US:
        _normal_switch_us = now_us
        _set_switch_us(_SHORT_SWITCH_US)


def _restore_switch_interval() -> None:
    if _switch_us() == _SHORT_SWITCH_US:
        _set_switch_us(_normal_switch_us)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_restore_switch_interval)


def interval_s(run_age_s: float, closely: bool = False) -> float:
    """Sample often at first, so that short jobs get their lines, and then ever more rarely."""
    rare_s = min(1.0, run_age_s / 60) / (_CLOSER_BY if closely else 1)
    return _DENSE_GAP_S if run_age_s < _DENSE_UNTIL_S else max(_DENSE_GAP_S, rare_s)


class Sample(NamedTuple):
    site: Site
    time: LineTime
    context: object


class StackSampler:
    """Create it on the thread to watch, and call `sample` on another."""

    def __init__(self, finds_loops: Callable[[Any], bool] = lambda context: False) -> None:
        if not getattr(sys, "_is_gil_enabled", lambda: True)():
            raise RuntimeError("without the GIL, another thread's frames can't be read safely")
        self.sites = SiteFinder()
        self._finds_loops = finds_loops  # by a sample's context, whether to see how long a call lasts
        self.collected_at: Callable[[float], bool] = lambda at_s: False  # whether garbage was, just then
        self._thread_id = threading.get_ident()
        self._stat: int | None = None  # kept open: each call that opens or closes would hand the GIL over
        with tolerating(OSError):
            self._stat = os.open(f"/proc/self/task/{threading.get_native_id()}/stat", os.O_RDONLY)
        has_clock = hasattr(time, "pthread_getcpuclockid")
        self._cpu_clock = time.pthread_getcpuclockid(self._thread_id) if has_clock else None
        self._random = random.Random()  # the user's random state stays as it is

    def close(self) -> None:
        _restore_switch_interval()
        descriptor, self._stat = self._stat, None
        if descriptor is not None:
            os.close(descriptor)

    def sample(
        self, mean_gap_s: float, source: object, attribute: str, idle: Callable[[float], object] = time.sleep
    ) -> Sample | None:
        """Sleep for a random gap, then sample. `source.attribute` is read at the same instant."""
        started_s = time.perf_counter()
        gap_s = mean_gap_s * self._random.uniform(0.5, 1.5)
        held_up = gap_s > _LEAD_S and self._is_held_up(idle, gap_s - _LEAD_S)
        due_s = started_s + gap_s  # when the sample would be taken, if the GIL were free
        _shorten_switch_interval()
        try:
            switches = context_switches()
            if not held_up:
                due_s = time.perf_counter() + min(gap_s, _LEAD_S)
                time.sleep(min(gap_s, _LEAD_S))
            # At once: the other thread soon takes the GIL back, which would count as a wait for it.
            switches_after, context = context_switches(), getattr(source, attribute)
            if context is None or not (stack := stack_of(self._thread_id)):
                return None
            seconds = time.perf_counter() - started_s
            if switches is None:
                waited_for_gil = stack[0].code.co_code[stack[0].offset] in _INTERPRETER_ONLY
            else:
                waited_for_gil = held_up or (switches_after or 0) > switches + 1  # one is the sleep
        finally:
            _restore_switch_interval()
        collecting = self.collected_at(due_s)
        state: State = (
            "python" if waited_for_gil or collecting else "blocked" if self._is_asleep() else "native"
        )
        # Before the site is looked up, which can take longer than a small operation does.
        is_brief = state == "native" and self._finds_loops(context) and self._moves_on(stack)
        site, loop = self.sites.find(stack, state)
        found = LineTime(
            seconds, 1, seconds * (state == "python"), seconds * is_brief, seconds * (state == "blocked")
        )
        if is_brief and loop:
            with tolerating(OSError):  # the thread may have ended
                turned = self._look_again(stack, loop)
                found = replace(found, turns=int(turned is True), exits=int(turned is False))
        return Sample(replace(site, call="gc") if collecting else site, found, context)

    def _is_held_up(self, idle: Callable[[float], object], seconds: float) -> bool:
        """Idle, and tell whether one long call then kept the GIL. The thread has only just left that call."""
        switches, due_s, cpu_s = context_switches(), time.perf_counter() + seconds, time.thread_time()
        idle(seconds)
        late_s = time.perf_counter() - due_s - (time.thread_time() - cpu_s)
        # A thread that wants the GIL wakes once in each switch interval. One without a core doesn't.
        return late_s > 2 * _LEAD_S and switches is not None and (context_switches() or 0) > switches + 2

    def _is_asleep(self) -> bool:
        # Reading releases the GIL, so a thread that only waited for it reads as running.
        with tolerating(OSError):
            return self._stat is not None and _says_asleep(os.pread(self._stat, _STAT_BYTES, 0))
        return False

    def _moves_on(self, stack: Stack) -> bool:
        """Whether the thread's native call ends within about a tenth of a millisecond."""
        if _libc_holding_gil is not None and self._cpu_clock is not None and self._stat is not None:
            with tolerating(OSError):
                return self._stops_for_gil(_libc_holding_gil, self._cpu_clock)
        time.sleep(_SECOND_LOOK_S)
        later = stack_of(self._thread_id)
        return bool(later) and [frame.offset for frame in later] != [frame.offset for frame in stack]

    def _look_again(self, stack: Stack, loop: LoopFrame) -> bool | None:
        """A moment later, a loop that repeats is often at an earlier place. One that runs once never is."""
        clock, looks, turned = self._cpu_clock, [stack], None
        while turned is None and len(looks) <= _MAX_LOOKS:
            until_s = 0.0 if clock is None else time.clock_gettime(clock) + _TURN_GAP_S / 2
            time.sleep(_TURN_GAP_S)
            looks.append(stack_of(self._thread_id))
            if not looks[-1] or (clock is not None and time.clock_gettime(clock) < until_s):
                return None  # it has ended, or has had no core
            self.sites.find(looks[-1], "native")  # which also shows the module that the loop calls next
            turned = self.sites.loops.has_turned(looks, loop)
        return turned

    def _stops_for_gil(self, libc: ctypes.PyDLL, cpu_clock: int) -> bool:
        """Keep the GIL while the thread runs a little. If its call ends, it has to go to sleep."""
        stat, since_s = ctypes.create_string_buffer(_STAT_BYTES), time.clock_gettime(cpu_clock)
        for _ in range(_MAX_LOOKS):  # it may first have to wake up, or get a core
            libc.usleep(round(1e6 * _SECOND_LOOK_S))
            libc.pread(self._stat, stat, ctypes.c_size_t(_STAT_BYTES), ctypes.c_long(0))
            if _says_asleep(stat.raw) or time.clock_gettime(cpu_clock) - since_s >= _BRIEF_S:
                break
        # A sleep can overrun by far, and a longer call has then ended too.
        return _says_asleep(stat.raw) and time.clock_gettime(cpu_clock) - since_s <= _MAX_BRIEF_S


def sleeps(native_id: int) -> bool:
    with tolerating(OSError), open(f"/proc/self/task/{native_id}/stat", "rb") as stat:
        return _says_asleep(stat.read(_STAT_BYTES))
    return False


def _says_asleep(stat: bytes) -> bool:
    return stat.rpartition(b")")[2][1:2] in (b"S", b"D")

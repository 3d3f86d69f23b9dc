"""Tells whether the process that wrote a report still runs. Only Linux on the same machine can."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
from pathlib import Path

from .._records.measurements import Process


def this_process() -> Process | None:
    with contextlib.suppress(OSError):
        return Process(_machine(), os.getpid(), _status(os.getpid())[1])
    return None


def is_gone(process: Process) -> bool:
    """False where it is unknown."""
    with contextlib.suppress(OSError, OverflowError):
        if process.machine != _machine() or process.pid <= 0:
            return False
        try:
            os.getpgid(process.pid)  # /proc may hide other users' processes
        except ProcessLookupError:
            return True
        state, start_ticks = _status(process.pid)
        return state == b"Z" or start_ticks != process.start_ticks
    return False


@functools.cache
def _machine() -> str:
    """The same for processes that know each other by the same pids."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    identity = (boot, os.stat("/proc/self/ns/pid").st_ino, os.uname().nodename)
    return hashlib.sha256(repr(identity).encode()).hexdigest()[:16]


def _status(pid: int) -> tuple[bytes, int]:
    fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    return fields[0], int(fields[19])

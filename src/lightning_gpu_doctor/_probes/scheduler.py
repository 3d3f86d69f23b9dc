"""How long a thread has been ready to run without a core, from Linux's scheduler statistics."""

from __future__ import annotations

import os
import threading
import weakref

from .interruptions import is_interruption, tolerating


class RunQueue:
    """Create it on the thread to watch. The file stays open, since opening costs more than reading."""

    def __init__(self) -> None:
        self._descriptor: int | None = None
        with tolerating(OSError):
            descriptor = os.open(f"/proc/self/task/{threading.get_native_id()}/schedstat", os.O_RDONLY)
            self._close = weakref.finalize(self, os.close, descriptor)
            self._descriptor = descriptor

    def waited_s(self) -> float | None:
        if self._descriptor is None:
            return None
        try:
            return int(os.pread(self._descriptor, 64, 0).split()[1]) * 1e-9
        except (OSError, IndexError, ValueError) as error:
            if is_interruption(error):
                raise
            return None

    def close(self) -> None:
        if self._descriptor is not None:
            self._descriptor = None
            self._close()

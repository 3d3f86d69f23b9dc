"""Diagnoses traces for the tab, one at a time and in another process, so that TensorBoard never waits."""

from __future__ import annotations

import subprocess
import sys
import threading
from pathlib import Path

import msgspec

from .._outputs.escaping import plain
from .._records.report import Report

_MAX_KEPT = 32
_MAX_WAIT_S = 0.5
_TIMEOUT_S = 1800


class TraceReports:
    def __init__(self) -> None:
        self._results: dict[object, Report | str] = {}
        self._lock = threading.Lock()
        self._reading: threading.Thread | None = None

    def get(self, files: list[Path], version: str) -> Report | str | None:
        """The report, or why there is none. None means to ask again."""
        key = (*files, version)
        with self._lock:
            if key not in self._results and not (self._reading and self._reading.is_alive()):
                self._reading = threading.Thread(target=self._read, args=(key, files), daemon=True)
                self._reading.start()
        if key not in self._results and self._reading:
            self._reading.join(_MAX_WAIT_S)
        return self._results.get(key)

    def _read(self, key: object, files: list[Path]) -> None:
        self._results = dict(list(self._results.items())[1 - _MAX_KEPT :]) | {key: _diagnosed(files)}


def _diagnosed(files: list[Path]) -> Report | str:
    command = [sys.executable, "-m", "lightning_gpu_doctor", "trace", "--format", "json"]
    command += [str(file.absolute()) for file in files]
    try:
        # Python imports from its working folder, which must not be one of the user's.
        done = subprocess.run(command, capture_output=True, cwd=Path(__file__).parents[2], timeout=_TIMEOUT_S)
        if done.returncode:
            lines = done.stderr.decode(errors="replace").splitlines() or [f"exit status {done.returncode}"]
            return plain(lines[-1].removeprefix("gpudoctor: "))
        return msgspec.json.decode(done.stdout, type=Report)
    except (OSError, subprocess.TimeoutExpired, msgspec.DecodeError) as error:
        return plain(f"The trace could not be read ({type(error).__name__}).")

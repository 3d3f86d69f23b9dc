"""Copies a run's files to a remote log folder, on a thread of its own that nothing waits for."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .._outputs import remote
from .._outputs.report_file import FILE_NAME, FOLDER_NAME, MARKER
from .._probes.threads import Thread


class Upload:
    """As on a disk, the first run takes `<url>/gpu_doctor/`, and any other a folder inside that."""

    def __init__(
        self, url: str, run_id: str, is_guest: bool, on_failure: Callable[[Exception], None]
    ) -> None:
        remote.import_driver(url)
        self.url = f"{url.rstrip('/')}/{FOLDER_NAME}"
        self._run_id, self._is_guest, self._on_failure = run_id, is_guest, on_failure
        self._target: tuple[Any, str] | None = None
        self._sent: dict[str, tuple[int, int]] = {}
        self._state = threading.Condition()
        self._wanted: Path | None = None
        self._is_busy = self._has_failed = False

    def send(self, folder: Path) -> None:
        """Returns at once. Whatever has changed in the folder goes with the next turn."""
        with self._state:
            self._wanted = folder
            if not self._is_busy:
                Thread(self._run).start()
                self._is_busy = True

    def wait(self, seconds: float) -> bool:
        """Whether everything has arrived."""
        with self._state:
            return self._state.wait_for(lambda: not self._is_busy, seconds) and not self._has_failed

    def _run(self) -> None:
        while True:
            with self._state:
                folder, self._wanted = self._wanted, None
                if folder is None:
                    self._is_busy = False
                    self._state.notify_all()
                    return
            try:
                self._copy(folder)
                self._has_failed = False
            except Exception as error:  # each driver has its own, and the next turn tries again
                self._has_failed = True
                self._on_failure(error)

    def _copy(self, folder: Path) -> None:
        system, root = self._target = self._target or self._claim((folder / MARKER).read_bytes())
        files = [file for file in folder.iterdir() if not file.name.startswith(".")]
        for file in sorted(files, key=lambda file: file.name != FILE_NAME):
            status = os.stat(file)
            if self._sent.get(file.name) != (version := (status.st_mtime_ns, status.st_size)):
                system.pipe_file(f"{root}/{file.name}", file.read_bytes())
                self._sent[file.name] = version

    def _claim(self, token: bytes) -> tuple[Any, str]:
        system, root = remote.connect(self.url)
        system.makedirs(root, exist_ok=True)
        marker = f"{root}/{MARKER}"
        if not (self._is_guest or system.exists(marker) or system.exists(f"{root}/{FILE_NAME}")):
            with contextlib.suppress(OSError, TypeError):  # another run came first, or the driver is old
                system.pipe_file(marker, token, mode="create")
        with contextlib.suppress(FileNotFoundError):
            if system.cat_file(marker) == token:
                return system, root
        system.makedirs(inner := f"{root}/{self._run_id}", exist_ok=True)
        system.pipe_file(f"{inner}/{MARKER}", token)
        self.url += f"/{self._run_id}"
        return system, inner

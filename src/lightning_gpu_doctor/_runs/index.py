"""The reports, traces and tunings beneath log folders, by the names that links use."""

from __future__ import annotations

import contextlib
import os
import re
import threading
import time
from pathlib import Path
from typing import NamedTuple

from .._outputs import remote, tuning_file
from .._outputs.escaping import plain
from .._outputs.report_file import FILE_NAME, FOLDER_NAME, MAX_BYTES, ReportError, find_reports, refusal
from .._traces import finding
from .table import Found

_MIN_REST_S = 3.0
_MAX_REST_S = 60.0
_MAX_WAIT_S = 1.0
_NAMED_FOLDER = re.compile(r"(?![A-Za-z]:\\)([^:/][^:]*):(?!//)(.+)")


class LogFolder:
    """On a disk, or behind a URL. Its runs' names start with `prefix`."""

    def __init__(self, location: str, prefix: str = "") -> None:
        self.prefix, self._location = prefix, location
        names = (FILE_NAME, tuning_file.FILE_NAME)
        self._mirror = remote.Mirror(location, names, MAX_BYTES) if remote.is_url(location) else None
        self.path = self._mirror.path if self._mirror else Path(os.path.expanduser(location))

    def reports(self) -> list[Found]:
        """Raises `ReportError` if the folder can't be read."""
        try:
            if self._mirror:
                self._mirror.update()
            os.scandir(self.path).close()
        except NotADirectoryError:
            raise ReportError(
                plain(f"{self._location}: not a folder; `gpudoctor report` shows one file")
            ) from None
        except OSError as error:
            raise refusal(self._location, error) from None
        return [
            Found(file, self.name_of(file.parent), self.known_as(file)) for file in find_reports(self.path)
        ]

    def name_of(self, path: Path) -> str:
        return Path(self.prefix, path.relative_to(self.path)).as_posix()

    def known_as(self, text: object) -> str:
        return self._mirror.url_of(text) if self._mirror else str(text)

    def close(self) -> None:
        if self._mirror:
            self._mirror.close()


def log_folders(logdir: str, logdir_spec: str) -> list[LogFolder]:
    """A spec reads "name:path,name:path"."""
    found = [LogFolder(logdir)] if logdir else []
    for entry in filter(None, logdir_spec.split(",")):
        named = _NAMED_FOLDER.fullmatch(entry)
        found.append(LogFolder(named[2], named[1]) if named else LogFolder(entry))
    return found


class Contents(NamedTuple):
    reports: dict[str, Found]
    traces: dict[str, list[Path]]
    tunings: dict[str, Path]
    problems: list[str]


class RunIndex:
    """Searches on a thread of its own and rests in proportion, so that a huge folder stalls no request."""

    def __init__(self, folders: list[LogFolder]) -> None:
        self._folders = folders
        self._contents: Contents | None = None
        self._lock = threading.Lock()
        self._due_s = 0.0

    def contents(self) -> Contents | None:
        """None until the first search has ended."""
        with self._lock:
            if time.monotonic() >= self._due_s:
                self._due_s = float("inf")
                search = threading.Thread(target=self._search, name="gpu-doctor-search", daemon=True)
                search.start()
                search.join(_MAX_WAIT_S)
        return self._contents

    def _search(self) -> None:
        start_s, found = time.monotonic(), Contents({}, {}, {}, [])
        try:
            for folder in self._folders:
                try:
                    self._add(folder, found)
                except ReportError as error:
                    found.problems.append(str(error))
            self._contents = found
        finally:
            end_s = time.monotonic()
            self._due_s = end_s + min(max(_MIN_REST_S, 20 * (end_s - start_s)), _MAX_REST_S)

    def _add(self, folder: LogFolder, found: Contents) -> None:
        for report in folder.reports():
            found.reports[plain(report.path if plain(report.folder) in found.reports else report.folder)] = (
                report
            )
        for path, files in finding.beneath(folder.path).items():
            found.traces[plain(f"trace: {folder.name_of(path)}")] = files
        with contextlib.suppress(OSError):
            for file in folder.path.glob(f"**/{FOLDER_NAME}/{tuning_file.FILE_NAME}"):
                found.tunings[plain(f"tuning: {folder.name_of(file.parents[1])}")] = file

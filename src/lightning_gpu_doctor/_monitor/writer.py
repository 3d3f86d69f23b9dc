"""Puts reports and curves into the run's folder, whatever state that folder is in."""

from __future__ import annotations

import math
import shutil
import tempfile
from collections.abc import Callable

from .._clock import time
from .._outputs import markdown, page, remote, report_file
from .._outputs.events import EventWriter
from .._outputs.folder import FolderDeleted, RunFolder
from .._probes.guard import Guard, cause_of
from .._probes.interruptions import is_interruption, tolerating
from .._records.report import Report
from .upload import Upload

_EVENTS = "writing TensorBoard events"
_FOLDER = "the log folder"
_MAX_UPLOADED_EVENTS_BYTES = 256_000  # a store can't append, so the last file is sent whole each time
# Without news, these are written when the run has grown twice as old, and at least this often.
_PAGES_EVERY_S = 300.0
_TEXT_EVERY_S = 1800.0


def findings_of(report: Report) -> object:
    """It changes when there is news."""
    return report.state, report.verdict, [(a.code, a.severity, a.title) for a in report.advisories]


class Writer:
    """A remote folder's files are written to a temporary one, and uploaded from there."""

    def __init__(self, log_dir: str | None, run_id: str, guard: Guard, is_guest: bool = False) -> None:
        self._guard, self._run_id, self._is_guest = guard, run_id, is_guest
        self._upload: Upload | None = None
        self._folder = self._claim(log_dir or ".")
        max_bytes = _MAX_UPLOADED_EVENTS_BYTES if self._upload else math.inf
        self._events = guard.run(_EVENTS, EventWriter, self._folder.path, max_bytes)
        self._findings: object = None
        self._started_s = time.perf_counter()
        self._pages_due_s = self._text_due_s = 0.0
        self._last_step = 0

    @property
    def location(self) -> str:
        return self._upload.url if self._upload else str(self._folder.path)

    def _claim(self, log_dir: str) -> RunFolder:
        is_remote = remote.is_url(log_dir)
        try:
            if not is_remote:
                return RunFolder(log_dir, self._run_id, self._is_guest)
            self._upload = Upload(log_dir, self._run_id, self._is_guest, self._upload_failed)
            return self._temporary_folder()
        except (OSError, ImportError, ValueError) as error:
            if is_interruption(error):
                raise
            problem = f"{log_dir.partition('://')[0]}://, " * is_remote + cause_of(error)
        self._guard.complain(_FOLDER, f"The log folder can't be used ({problem}), so a local one is.")
        with tolerating(OSError):
            if is_remote:
                return RunFolder(".", self._run_id)
        return self._temporary_folder()

    def _temporary_folder(self) -> RunFolder:
        return RunFolder(tempfile.mkdtemp(prefix="gpu_doctor_"), self._run_id, self._is_guest)

    def _upload_failed(self, error: Exception) -> None:
        kept = f"The files are kept in {self._folder.path}."
        self._guard.complain(_FOLDER, f"Uploading to the log folder failed ({cause_of(error)}). {kept}")

    def close(self, wait_s: float) -> None:
        """After the last report."""
        if self._upload is None:
            return
        if self._upload.wait(wait_s):
            shutil.rmtree(self._folder.path.parent, ignore_errors=True)
        else:
            self._upload = None  # so the summary names the local copy
            self._upload_failed(TimeoutError(f"no answer in {wait_s:g} s"))

    def _restore(self) -> None:
        try:
            self._folder.restore()
        except FolderDeleted as error:
            self._folder, self._findings = self._temporary_folder(), None
            self._guard.complain(_FOLDER, f"{error}, so output goes to {self.location}.")

    def add_scalars(self, values: dict[str, float], step: int) -> None:
        if self._events:
            if step < self._last_step:  # the script has turned out to log by epoch
                self._try(_EVENTS, self._events.withdraw_from, step)
                self._findings = None
            self._last_step = step
            self._try(_EVENTS, self._events.add_scalars, values, step)

    def add_file(self, name: str, data: bytes) -> None:
        self._try("restoring the log folder", self._restore)
        self._try(f"writing {name}", self._folder.write, name, data)

    def add_report(self, report: Report, step: int, pause: Callable[[], None]) -> None:
        self._try("restoring the log folder", self._restore)
        self._write("report.json", report_file.encode, report)
        now_s, final = time.perf_counter(), report.measurements.finished
        findings, age_s = findings_of(report), now_s - self._started_s
        news, self._findings = findings != self._findings or final or report.state == "stalled", findings
        if news or now_s >= self._pages_due_s:
            self._pages_due_s = now_s + min(age_s, _PAGES_EVERY_S)
            for name, render in (("report.md", markdown.render), ("report.html", page.render)):
                pause()
                self._write(name, render, report)
        if self._events and (news or now_s >= self._text_due_s):
            self._text_due_s = now_s + min(age_s, _TEXT_EVERY_S)
            if text := self._guard.run("rendering the advisories", markdown.advisories_text, report):
                self._try(_EVENTS, self._events.add_text, "gpu_doctor/advisories", text, step)

    def flush(self) -> None:
        if self._events:
            self._try("restoring the log folder", self._restore)
            self._try(_EVENTS, self._events.move_to, self._folder.path)
            self._try(_EVENTS, self._events.flush)
        if self._upload:
            self._guard.run("uploading", self._upload.send, self._folder.path)

    def _write(self, name: str, render: Callable[[Report], str | bytes], report: Report) -> None:
        content = self._guard.run(f"rendering {name}", render, report)
        if content is not None:
            data = content.encode(errors="replace") if isinstance(content, str) else content
            self._try(f"writing {name}", self._folder.write, name, data)

    def _try(self, part: str, write: Callable[..., None], *args: object) -> None:
        def patiently() -> None:
            try:
                write(*args)
            except OSError as error:  # a full disk may have room again at the next turn
                if is_interruption(error):
                    raise
                self._guard.complain(_FOLDER, f"Writing to the log folder failed ({cause_of(error)}).")

        self._guard.run(part, patiently)

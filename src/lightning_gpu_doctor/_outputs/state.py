"""How a run stands now, which a report that was cut off can't say of itself."""

from __future__ import annotations

import datetime

from .._clock import time
from .._records.report import Report
from .._records.units import duration
from . import process

_BY_ERROR = {"KeyboardInterrupt": "interrupted", "SIGTERM": "terminated"}
_UNKNOWN_GAP_S = 280.0  # for a report of a release that didn't give its own
_MISSED_REPORTS = 3
_GRACE_S = 60.0


def timestamp_s(written_at: object) -> float | None:
    """A file's own date changes when it is copied."""
    try:
        return datetime.datetime.fromisoformat(str(written_at)).timestamp()
    except (ValueError, OverflowError, OSError):  # an earlier release's report has no time
        return None


def age_s(report: Report) -> float | None:
    written_s = timestamp_s(report.written_at)
    return None if written_s is None else time.time() - written_s


def of(report: Report) -> str:
    """The report's `state`, or else interrupted, terminated, killed, silent or unfinished."""
    measured = report.measurements
    if report.state not in ("running", "stalled"):
        return _BY_ERROR.get(measured.error or "", report.state)
    if measured.process and process.is_gone(measured.process):
        return "killed"
    if (seconds := age_s(report)) is None:
        return "unfinished" if report.state == "running" else report.state
    is_overdue = seconds > _MISSED_REPORTS * (measured.report_gap_s or _UNKNOWN_GAP_S) + _GRACE_S
    return "silent" if is_overdue else report.state


def sentence(report: Report) -> str:
    state, error = of(report), report.measurements.error
    when = (report.written_at or "").replace("T", " ").replace("+00:00", " UTC")
    at = f"step {report.steps:,}{f', {when}' * bool(when)}"
    if state == "finished":
        return f"The run finished at {at}."
    if state in ("running", "stalled", "unfinished"):
        return f"These figures are as of {at}. The run had not ended."
    if state == "killed":
        return f"The run was killed: its process is gone. These figures are as of {at}."
    if state == "silent":
        return (
            f"No report has come for {duration(age_s(report) or 0.0)}, so the job was probably killed, "
            f"or this is a copy. These figures are as of {at}."
        )
    ended = f"was {state}" if error in _BY_ERROR else state
    return f"The run {ended}{f' with {error}' * bool(error)} at {at}."

"""The table of runs: what each has to gain, and how it compares with the last run of its job."""

from __future__ import annotations

import contextlib
import datetime
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from msgspec.structs import replace

from .._diagnosis.comparison import compare
from .._outputs import comparison, state
from .._outputs.escaping import plain
from .._outputs.report_file import FOLDER_NAME, ReportError
from .._outputs.wording import by_weight
from .._records.report import Report
from .._records.runs import RunRow
from .brief import load_brief

_CLEAR_FACTOR = 1.1
_MIN_STRETCHES = 3  # with fewer, a change can't be told from noise
_DAMAGE = (ArithmeticError, LookupError, ValueError, OSError)


class Found(NamedTuple):
    file: Path
    folder: str  # beneath the one that was searched
    path: str  # as the user knows it, which may be a URL


class _Loaded(NamedTuple):
    version: str
    row: RunRow
    report: Report | None = None
    started_s: float = 0.0
    changed_s: float = 0.0  # the file's own date


def version_of(files: Iterable[Path]) -> str:
    stats = [file.stat() for file in files]
    return f"{max(one.st_mtime_ns for one in stats)}-{sum(one.st_size for one in stats)}"


class RunTable:
    """Reads each report once, until it changes."""

    def __init__(self) -> None:
        self._loaded: dict[str, _Loaded] = {}
        self._changes: dict[tuple[str, ...], dict[str, Any]] = {}

    def rows(self, found: Iterable[Found]) -> list[RunRow]:
        """The latest to start comes first."""
        known, self._loaded, folders = self._loaded, {}, {}
        for one in found:
            with contextlib.suppress(OSError):  # deleted since the search
                version, loaded = version_of([one.file]), known.get(one.path)
                self._loaded[one.path] = (
                    loaded if loaded and loaded.version == version else _load(one, version)
                )
                folders[one.path] = _log_folder(one.folder)
        shared, rows = Counter(folders.values()), []
        originals = _originals(self._loaded.values())
        changes = self._compared(originals.values())
        for run in sorted(self._loaded.values(), key=_by_start, reverse=True):
            row, folder = run.row, folders[run.row.path]
            # The first run in a folder has no id in its path, and would pass for the latest.
            has_id = row.run_id and (shared[folder] > 1 or not folder)
            name = "/".join(filter(None, [folder, row.run_id if has_id else ""])) or FOLDER_NAME
            original = originals[row.run_id or row.path].row.path
            row = replace(row, run=plain(name), **changes.get(original, {}))
            if original != row.path:  # so that sums count the run once
                row = replace(row, copy_of=original, hours_back=None, gpu_hours_back=None)
            rows.append(replace(row, state=state.of(run.report)) if run.report else row)
        return rows

    def _compared(self, runs: Iterable[_Loaded]) -> dict[str, dict[str, Any]]:
        """By path, the fields that compare a run with the last one of its job."""
        last_of_job: dict[object, _Loaded] = {}
        known, self._changes = self._changes, {}
        for run in sorted(runs, key=_by_start):
            if run.report and (job := _job(run.report)):
                if last := last_of_job.get(job):
                    key = (run.row.path, run.version, last.row.path, last.version)
                    self._changes[key] = known.get(key) or _change(last, run)
                last_of_job[job] = run
        return {key[0]: fields for key, fields in self._changes.items()}

    def version(self, row: RunRow) -> str:
        return f"{self._loaded[row.path].version}-{row.state}"


def _by_start(run: _Loaded) -> tuple[float, str]:
    return run.started_s, run.row.path


def _originals(runs: Iterable[_Loaded]) -> dict[str, _Loaded]:
    """Of a run's copies, the one that got furthest, and then the oldest file."""
    ordered = sorted(runs, key=lambda run: (run.row.written_at or "", -run.changed_s))
    return {run.row.run_id or run.row.path: run for run in ordered}


def _log_folder(folder: str) -> str:
    parts = folder.split("/")
    own = max(
        (n for n, part in enumerate(parts) if part == FOLDER_NAME and n >= len(parts) - 2), default=None
    )
    return "/".join(parts[:own]).removeprefix(".") if folder == "." or own is not None else folder


def _load(found: Found, version: str) -> _Loaded:
    try:
        report, changed_s = load_brief(found.file), found.file.stat().st_mtime
        started_s = _started_s(report) or changed_s
        return _Loaded(version, _row(report, found.path, started_s), report, started_s, changed_s)
    except ReportError as error:
        cause = str(error).removeprefix(plain(f"{found.file}: "))
    except _DAMAGE as error:
        cause = f"damaged report ({type(error).__name__})"
    return _Loaded(version, RunRow(run="", path=found.path, state="unreadable", error=cause))


def _started_s(report: Report) -> float | None:
    if (written_s := state.timestamp_s(report.written_at)) is not None:
        return written_s - (report.job_s or 0.0)
    with contextlib.suppress(ValueError):  # the id holds the start, in the job's own time zone
        return datetime.datetime.strptime(report.run_id[:19], "%Y-%m-%dT%H-%M-%S").timestamp()
    return None


def _row(report: Report, path: str, started_s: float) -> RunRow:
    measured, first = report.measurements, next(iter(by_weight(report)[0]), None)
    ranks, speedup = max(1, measured.world_size), _speedup(report)
    gpus, hours = ranks * len(measured.cards), _seconds_back(report, speedup) / 3600
    is_judged = bool(report.step_ms or measured.stall)
    return RunRow(
        run="",
        path=path,
        run_id=report.run_id,
        script=measured.script or None,
        state=report.state,
        started_at=datetime.datetime.fromtimestamp(started_s // 1, datetime.timezone.utc).isoformat(),
        written_at=report.written_at,
        verdict=report.verdict,
        steps=report.steps,
        step_ms=report.step_ms.total if report.step_ms else None,
        samples_per_s=report.samples_per_s and round(ranks * report.samples_per_s, 2),
        ranks=ranks,
        gpus=gpus,
        advisory=first.code if first else None,
        advisory_title=first.title if first else None,
        speedup=speedup,
        hours_back=round(hours, 6) if is_judged else None,
        gpu_hours_back=round(gpus * hours, 6) if gpus and is_judged else None,
    )


def _speedup(report: Report) -> float | None:
    """An earlier release's report has only each cure's own gain, and so has another rank's warning."""
    gains = [one.speedup.expected for one in by_weight(report)[0] if one.speedup and one.code != "slow-start"]
    return max([*gains, report.warnings_speedup or 0.0]) or None


def _seconds_back(report: Report, speedup: float | None) -> float:
    """Of the time that the run has taken so far."""
    seconds = report.measurements.stall.seconds if report.measurements.stall else 0.0
    if speedup and report.step_ms:
        steps, step_ms = report.steps - report.startup_steps, report.step_ms
        if report.stages:  # the advisories are about the last one
            steps, step_ms = report.stages[-1].steps, report.stages[-1].step_ms
        seconds += steps * step_ms.total / 1e3 * (1 - 1 / speedup)
    for one in by_weight(report)[0]:
        if one.code == "slow-start" and one.speedup and report.job_s:  # its gain is on the whole job
            seconds += report.job_s * (1 - 1 / one.speedup.expected)
    return seconds


def _job(report: Report) -> object:
    """The same for runs of one script and model. None for a run that is too short or too unknown."""
    measured = report.measurements
    model = measured.setup.weights or next((loader.dataset for loader in measured.loaders), None)
    is_known = measured.script and model and len(report.history) >= _MIN_STRETCHES
    return (measured.script, report.kind, model) if is_known else None


def _change(before: _Loaded, after: _Loaded) -> dict[str, Any]:
    fields: dict[str, Any] = {"previous_path": before.row.path}
    with contextlib.suppress(*_DAMAGE):
        assert before.report and after.report
        result = compare(before.report, after.report)
        fields["differences"] = comparison.differences(result)
        if result.speedup is not None:
            is_clear = max(result.speedup, 1 / result.speedup) >= _CLEAR_FACTOR
            fields["speedup_over_previous"] = round(result.speedup, 3)
            fields["change"] = result.outcome if is_clear else "same"
    return fields

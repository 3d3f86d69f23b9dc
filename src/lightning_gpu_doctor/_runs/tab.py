"""The "GPU Doctor" tab. It reads reports and traces itself, whichever loader TensorBoard uses."""

from __future__ import annotations

import contextlib
import datetime
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tensorboard.backend.http_util import Respond
from tensorboard.plugins.base_plugin import FrontendMetadata, TBPlugin
from werkzeug.wrappers import Request

from .._diagnosis.comparison import compare
from .._outputs import page, run_table, state
from .._outputs.escaping import plain
from .._outputs.report_file import ReportError, load_report
from .._outputs.tuning_file import load_tuning
from .._records.report import Report
from .._records.runs import RunRow
from .index import Contents, RunIndex, log_folders
from .table import RunTable, version_of
from .trace_reports import TraceReports

_SCRIPTS = ("copy.js", "runs.js", "tab.js")


class _Pending(Exception):
    """A trace is still being read."""


class DoctorPlugin(TBPlugin):  # type: ignore[misc]
    plugin_name = "gpu_doctor"

    def __init__(self, context: Any) -> None:
        logdir_spec = getattr(context.flags, "logdir_spec", None)
        self._index = RunIndex(log_folders(context.logdir or "", logdir_spec or ""))
        self._table, self._table_lock = RunTable(), threading.Lock()
        self._trace_reports = TraceReports()

    def is_active(self) -> bool:
        found = self._index.contents()
        return found is None or bool(found.reports or found.traces or found.tunings)

    def frontend_metadata(self) -> Any:
        return FrontendMetadata(es_module_path="/tab.js", tab_name="GPU Doctor", disable_reload=True)

    def get_plugin_apps(self) -> dict[str, Any]:
        return {
            "/tab.js": _route("text/javascript", lambda _: "".join(map(page.asset, _SCRIPTS))),
            "/view.css": _route("text/css", lambda _: page.asset("view.css") + page.asset("tab.css")),
            "/runs": _route("application/json", lambda _: self._runs()),
            "/view": _route(
                "application/json", lambda r: self._view(r.args.get("run", ""), r.args.get("base"))
            ),
        }

    def _runs(self) -> dict[str, Any]:
        """Reports, and then tunings and traces, the latest first."""
        if (found := self._index.contents()) is None:
            return {"runs": [], "problems": ["Searching the log folder."], "is_searching": True}
        ids = {report.path: name for name, report in found.reports.items()}
        with self._table_lock:
            runs = [
                _entry(row, ids[row.path], self._table.version(row))
                | {"previous": ids.get(row.previous_path or "")}
                for row in self._table.rows(found.reports.values())
            ]
        others = []
        for name, files in ({name: [file] for name, file in found.tunings.items()} | found.traces).items():
            with contextlib.suppress(OSError):  # deleted since the search
                changed = datetime.datetime.fromtimestamp(
                    files[0].stat().st_mtime // 1, datetime.timezone.utc
                )
                row = RunRow(
                    run=name, path=name, state=name.partition(":")[0], started_at=changed.isoformat()
                )
                others.append(_entry(row, name, version_of(files)))
        others.sort(key=lambda entry: entry["started_at"], reverse=True)
        return {"runs": runs + others, "problems": found.problems, "now_s": time.time()}

    def _view(self, run: str, base: str | None) -> dict[str, Any]:
        found = self._index.contents() or Contents({}, {}, {}, [])
        try:
            if base is not None:
                result = compare(self._report(base, found), self._report(run, found))
                return {"html": page.render_comparison(result)}
            if run in found.tunings and run not in found.reports:
                return {"html": page.render_tuning(load_tuning(found.tunings[run]))}
            return {"html": page.render_embedded(self._report(run, found), is_live=True)}
        except _Pending:
            return {"pending": True}
        except ReportError as error:
            return {"error": str(error)}
        except Exception as error:  # figures that decode, and don't fit together
            return {"error": plain(f"This report can't be drawn ({type(error).__name__}: {error}).")}

    def _report(self, run: str, found: Contents) -> Report:
        # Only a name from the index leads to a file, so a request can't reach outside the log folders.
        if run in found.reports:
            return load_report(found.reports[run].file)
        if run in found.traces:
            return self._diagnosed(found.traces[run])
        raise ReportError("This run has no report.")

    def _diagnosed(self, files: list[Path]) -> Report:
        try:
            report = self._trace_reports.get(files, version_of(files))
        except OSError:
            raise ReportError("This trace is gone.") from None
        if report is None:
            raise _Pending
        if isinstance(report, str):
            raise ReportError(report)
        return report


def _entry(row: RunRow, name: str, version: str) -> dict[str, Any]:
    return {
        "id": name,
        "version": version,
        "cells": run_table.cells(row),
        "order": run_table.order(row),
        "script": plain(row.script or ""),
        "code": plain(row.advisory or ""),
        "started_at": row.started_at,
        "written_s": state.timestamp_s(row.written_at),
        "is_copy": row.copy_of is not None,
        "change": row.change,
        "change_in_brief": run_table.change_in_brief(row),
        "change_sentence": run_table.change_sentence(row),
    }


def _route(content_type: str, answer: Callable[[Any], object]) -> Any:
    return Request.application(lambda request: Respond(request, answer(request), content_type))

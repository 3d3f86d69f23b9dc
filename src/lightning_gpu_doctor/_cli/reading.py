"""The commands that only read: report, runs, trace, explain and compare. None of them imports torch."""

from __future__ import annotations

import codecs
import contextlib
import difflib
import os
import shutil
import sys
from pathlib import Path

from .._outputs import markdown, terminal
from .._outputs.escaping import plain
from .._outputs.report_file import ReportError, encode, load_report
from .._records.measurements import VERSION
from .._records.report import Report
from .._traces import finding
from .._traces.file import TraceError

_SLOWER, _REFUSED = 1, 2


def version() -> int:
    from importlib import metadata

    show(f"gpudoctor {metadata.version('lightning-gpu-doctor')}")
    return 0


def report(path: str, form: str, rediagnose: bool) -> int:
    try:
        found = load_report(path)
    except ReportError as error:
        return _refuse(str(error))
    if rediagnose:
        from .._diagnosis.diagnose import diagnose

        if found.measurements.version > VERSION:
            return _refuse(f"{plain(path)}: a later release measured this run; upgrade lightning-gpu-doctor")
        try:
            found = diagnose(found.measurements)
        except (ArithmeticError, LookupError, ValueError) as error:
            return _refuse(plain(f"{path}: damaged report (its measurements don't fit together: {error!r})"))
    return _print(found, form)


def runs(folder: str, form: str, sort: str) -> int:
    from .._outputs import run_table
    from .._runs.index import LogFolder
    from .._runs.table import RunTable

    try:
        with contextlib.closing(LogFolder(folder)) as searched:
            rows = RunTable().rows(searched.reports())
    except ReportError as error:
        return _refuse(str(error))
    if not rows and form == "terminal":
        return _refuse(plain(f"{folder}: no GPU Doctor report.json in this folder or beneath it"))
    if sort == "run":
        rows.sort(key=lambda row: row.run)
    elif sort != "started":
        rows.sort(key=lambda row: run_table.order(row)[sort], reverse=sort == "back")
    if form == "terminal":
        show(run_table.as_text(rows, shutil.get_terminal_size((160, 24)).columns))
    else:
        show(run_table.as_csv(rows) if form == "csv" else run_table.as_json(rows), as_file=True)
    return 0


def trace(paths: list[str], form: str) -> int:
    from .traces import report_of

    try:
        return _print(report_of(paths), form)
    except TraceError as error:
        return _refuse(plain(error))


def _print(found: Report, form: str) -> int:
    if form == "terminal":
        show(terminal.full(found, width()))
    elif form == "markdown":
        show(markdown.render(found), as_file=True)
    elif form == "json":
        show(encode(found).decode(), as_file=True)
    else:
        from .._outputs import page

        show(page.render(found), as_file=True)
    return 0


def explain(code: str | None) -> int:
    from .._diagnosis.catalogue import RULES

    sections = {name: rule.explanation for name, rule in RULES.items()}
    if code is None:
        column = max(map(len, sections)) + 2
        lines = (
            terminal.wrapped(text.partition("\n")[0], width(), name.ljust(column), " " * column)
            for name, text in sections.items()
        )
        show("\n".join(line for entry in lines for line in entry))
        return 0
    name = code.strip("`[] ").lower().replace("_", "-")
    if name in sections:
        prose, before, example = sections[name].partition("Before:")
        paragraphs = [terminal.wrapped(text, width()) for text in prose.split("\n\n")]
        show(terminal.joined([name], *paragraphs, (before + example).splitlines()))
        return 0
    near = difflib.get_close_matches(name, sections, 1) or [known for known in sections if name in known][:3]
    hint = f"Did you mean {' or '.join(near)}? " if near else ""
    return _refuse(f"no advisory is called '{plain(code)}'. {hint}`gpudoctor explain` lists them all.")


def compare(before: str, after: str, most_slower_percent: float | None) -> int:
    from .._diagnosis import comparison as diagnosis
    from .._outputs import comparison as output

    try:
        result = diagnosis.compare(_report_or_trace(before), _report_or_trace(after))
    except (ReportError, TraceError) as error:
        return _refuse(plain(error))
    show(output.render(result, width()))
    if most_slower_percent is None:
        return 0
    if result.speedup is None:
        return _refuse(f"--fail-if-slower can't judge: {result.obstacle}")
    limit = f"{most_slower_percent:g}%"
    if result.slower_by_more_than(most_slower_percent / 100):
        show(f"\nFailed: throughput fell by {1 - result.speedup:.1%}, and the limit is {limit}.")
        return _SLOWER
    if 1 - result.speedup > most_slower_percent / 100:
        show(f"\nPassed: the fall is over {limit} but within noise. Longer runs would tell.")
    else:
        show(f"\nPassed: B is not more than {limit} slower.")
    return 0


def _report_or_trace(path: str) -> Report:
    try:
        return load_report(path)
    except ReportError:
        if not finding.holds_trace(Path(path).expanduser()):
            raise
    from .traces import report_of

    return report_of([path])


def width() -> int:
    return min(shutil.get_terminal_size((100, 24)).columns, 110)


def _refuse(message: str) -> int:
    print(f"gpudoctor: {message}", file=sys.stderr)
    return _REFUSED


def show(text: str, as_file: bool = False) -> None:
    """A file's content is UTF-8 whatever the locale; other text is bent to what the terminal takes."""
    stream = sys.stdout
    encoding = codecs.lookup(getattr(stream, "encoding", None) or "utf-8").name
    text = text.rstrip("\n") + "\n"
    try:
        if as_file and encoding != "utf-8" and hasattr(stream, "buffer"):
            stream.buffer.write(text.encode())
        else:
            stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
        stream.flush()
    except BrokenPipeError:
        # The reader, such as `head`, has had enough. Python would complain when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())

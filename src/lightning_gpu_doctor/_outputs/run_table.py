"""The table of runs, for the tab, a terminal, a spreadsheet or a program."""

from __future__ import annotations

import csv
import io
import json
import shlex

import msgspec

from .._records.runs import RunRow
from .._records.units import count, duration, factor, listing
from .escaping import plain
from .terminal import cut, joined, section, wrapped
from .wording import milliseconds, rate

_HEADINGS = {
    "run": "Run",
    "state": "State",
    "verdict": "Verdict",
    "speed": "Speed",
    "advisory": "First advisory",
    "back": "GPU-hours back",
}
_FORMULA_STARTS = ("=", "+", "-", "@")
_MIN_ADVISORY_WIDTH = 24


def cells(row: RunRow) -> dict[str, str]:
    speed = f"{milliseconds(row.step_ms)}/step" if row.step_ms else ""
    if row.samples_per_s:
        speed = f"{rate(row.samples_per_s)} samples/s" + " in all" * ((row.ranks or 1) > 1)
    return {
        "run": row.run,
        "state": plain(row.state),
        "verdict": plain(row.verdict or ""),
        "speed": speed,
        "advisory": plain(row.error or row.advisory_title or ("no warning" if row.steps else "")).replace(
            "`", ""
        ),
        "back": _back(row),
    }


def order(row: RunRow) -> dict[str, list[float]]:
    """For the columns that don't sort as text."""
    return {
        "speed": [row.samples_per_s or 0.0, -(row.step_ms or 1e18)],
        "back": [row.gpu_hours_back or 0.0, row.hours_back or 0.0],
    }


def _back(row: RunRow) -> str:
    if row.hours_back is None:
        return "a copy" if row.copy_of else ""
    if row.gpu_hours_back is None:
        return "no GPU" + f", {duration(3600 * row.hours_back)}" * bool(row.hours_back)
    return _hours(row.gpu_hours_back) if row.gpu_hours_back else "0"


def _hours(hours: float) -> str:
    return "<0.01" if hours < 0.01 else f"{hours:,.{0 if hours >= 100 else 1 if hours >= 1 else 2}f}"


def change_in_brief(row: RunRow) -> str:
    speedup = row.speedup_over_previous
    if not speedup or row.change not in ("faster", "slower"):
        return ""
    return f"{factor(max(speedup, 1 / speedup))} {row.change}"


def change_sentence(row: RunRow) -> str:
    if row.previous_path is None:
        return ""
    if row.change is None:
        opening = "Its speed can't be compared with the last run of this job."
    elif row.change == "same":
        opening = "No clear change in speed since the last run of this job."
    else:
        opening = f"{change_in_brief(row)} than the last run of this job."
    differs = (
        f"What differs: {listing(row.differences, 6)}." if row.differences else "No recorded setting differs."
    )
    return plain(f"{opening} {differs}")


def as_text(rows: list[RunRow], width: int) -> str:
    table = [_HEADINGS, *map(cells, rows)]
    widths = {key: max(len(line[key]) for line in table) for key in _HEADINGS}
    # The advisory comes last, since it alone may be cut.
    keys = [key for key in _HEADINGS if key != "advisory"]
    lines = []
    for line in table:
        start = "".join(
            f"{line[key]:{'>' if key in ('speed', 'back') else '<'}{widths[key]}}  " for key in keys
        )
        lines.append(cut(start + line["advisory"], max(width, len(start) + _MIN_ADVISORY_WIDTH)).rstrip())
    gpu_hours = sum(row.gpu_hours_back or 0.0 for row in rows)
    total = f", whose cures would give back {_hours(gpu_hours)} GPU-hours" * bool(gpu_hours)
    slower, faster = ([r for r in rows if r.change == way and not r.copy_of] for way in ("slower", "faster"))
    told = [
        line
        for row in slower
        for line in (
            *wrapped(f"{row.run}: {change_sentence(row)}", width, "  ", "    "),
            plain(f"    gpudoctor compare {shlex.join([row.previous_path or '', row.path])}"),
        )
    ]
    unreadable = [f"{row.path}: {row.error}" for row in rows if row.error]
    return joined(
        lines,
        [f"{count(len(rows), 'run')}{total}."],
        ["Slower than before", *told] * bool(told),
        section("Faster than before", [f"{row.run}: {change_sentence(row)}" for row in faster], width),
        section("Unreadable", unreadable, width),
    )


def as_json(rows: list[RunRow]) -> str:
    return json.dumps(msgspec.to_builtins(rows), indent=1)


def as_csv(rows: list[RunRow]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(RunRow.__struct_fields__)
    writer.writerows(map(_csv_cell, msgspec.structs.astuple(row)) for row in rows)
    return text.getvalue()


def _csv_cell(value: object) -> object:
    if not isinstance(value, (str, list)):
        return value
    text = plain("; ".join(value) if isinstance(value, list) else value)
    return "'" * text.lstrip().startswith(_FORMULA_STARTS) + text  # or a spreadsheet would run it

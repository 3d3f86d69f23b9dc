"""Reads only what the table of runs needs of a report, which is some ten times as quick."""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import asdict

from .._outputs.report_file import MAX_BYTES, load_report
from .._records.measurements import VERSION, Measurements
from .._records.names import TRAIN
from .._records.report import SCHEMA, Point, Report
from .._records.window import Gauge, LoaderTotals, Window


def _part(whole: type[msgspec.Struct], names: str, **narrowed: Any) -> Any:
    """A record with only these fields, whose decoder skips all others."""
    fields = [
        (
            one.name,
            narrowed.get(one.name, one.type),
            msgspec.field(default=one.default)
            if one.default_factory is msgspec.NODEFAULT
            else msgspec.field(default_factory=one.default_factory),
        )
        for one in msgspec.structs.fields(whole)
        if one.name in (*names.split(), *narrowed)
    ]
    return msgspec.defstruct(whole.__name__, fields, kw_only=True, gc=False)


_SUMS = "steps wall_s samples elements positions position_steps"
_Loader = _part(LoaderTotals, "fetches padding tokens")
_Window = _part(Window, f"{_SUMS} counts", loaders=dict[str, _Loader])  # type: ignore[valid-type]
_Point = _part(Point, "step steps step_ms")
_Measurements = _part(
    Measurements,
    "run_id setup machine loaders cards world_size finished error stall job_s ignore traces script process "
    "report_gap_s version",
    windows=list[_Window],  # type: ignore[valid-type]
)
_DECODER = msgspec.json.Decoder(
    _part(
        Report,
        "schema run_id state written_at kind verdict steps startup_steps step_ms job_s samples_per_s "
        "precision advisories warnings_speedup stages",
        history=list[_Point],  # type: ignore[valid-type]
        measurements=_Measurements,
    )
)


def load_brief(file: Path) -> Report:
    """It is enough for `compare` to judge by. Raises `ReportError`."""
    with contextlib.suppress(OSError, ValueError, msgspec.DecodeError, RecursionError, OverflowError):
        if file.stat().st_size <= MAX_BYTES:
            found = _DECODER.decode(file.read_bytes())
            measured = found.measurements
            if 1 <= found.schema <= SCHEMA and measured.version <= VERSION:
                measured.windows = [_sum(measured.windows)]
                found.measurements = Measurements(**asdict(measured))
                return Report(**asdict(found))
    return load_report(file)  # which takes other encodings, and says what is wrong


def _sum(windows: list[Any]) -> Window:
    counts: dict[str, float] = {}
    for window in windows:
        for name, amount in window.counts.items():
            counts[name] = counts.get(name, 0.0) + amount
    loaders = [window.loaders[TRAIN] for window in windows if TRAIN in window.loaders]
    train = LoaderTotals(
        fetches=sum(one.fetches for one in loaders),
        padding=_gauge([one.padding for one in loaders if one.padding]),
        tokens=_gauge([one.tokens for one in loaders if one.tokens]),
    )
    sums: dict[str, Any] = {
        name: sum([getattr(window, name) for window in windows]) for name in _SUMS.split()
    }
    return Window(counts=counts, loaders={TRAIN: train}, **sums)


def _gauge(parts: list[Gauge]) -> Gauge | None:
    return Gauge(sum(one.total for one in parts), sum(one.count for one in parts)) if parts else None

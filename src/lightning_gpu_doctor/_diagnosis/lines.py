"""Turns stack samples into seconds a step at the user's lines."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from msgspec.structs import replace

from .._records.advice import Location
from .._records.measurements import Site
from .._records.names import OTHER, PHASES
from .._records.window import LineTime, Window


@dataclass(frozen=True)
class Line:
    """One site's cost in one phase, callback or logger. The shares are of its own time."""

    key: str
    site: Site
    group: str
    seconds: float
    samples: int
    interpreter: float
    brief: float
    blocked: float

    @property
    def phase(self) -> str:
        return self.group if self.group in PHASES else OTHER

    @property
    def place(self) -> Location | None:
        return self.site.user or self.site.library


def _spread(times: dict[str, LineTime], sites: dict[str, Site], group: str, scale: float) -> list[Line]:
    return [
        Line(
            key,
            sites[key],
            group,
            time.seconds * scale,
            time.samples,
            *(part_s / time.seconds for part_s in (time.interpreter_s, time.brief_s, time.blocked_s)),
        )
        for key, time in times.items()
        if key in sites and time.seconds > 0
    ]


def step_lines(window: Window, sites: dict[str, Site]) -> list[Line]:
    """Phases are timed exactly, so samples only divide each phase's time."""
    exact_s = {**window.host_s, **window.spans_s}
    exact_s[OTHER] = max(0.0, window.host_s.get(OTHER, 0.0) - sum(window.spans_s.values()))
    lines = []
    for group, times in window.lines.items():
        if window.sampled_s.get(group) and exact_s.get(group) and window.steps:
            lines += _spread(
                times, sites, group, exact_s.get(group, 0.0) / window.sampled_s[group] / window.steps
            )
    return sorted(lines, key=lambda line: -line.seconds)


def loader_lines(times: dict[str, LineTime], sites: dict[str, Site]) -> list[Line]:
    """Their seconds are shares of the time that it takes to load a batch."""
    return _spread(times, sites, "", 1 / (sum(time.seconds for time in times.values()) or 1))


def seconds_of(lines: Iterable[Line]) -> float:
    return sum(line.seconds for line in lines)


def by_phase(lines: Iterable[Line]) -> dict[str, float]:
    seconds: dict[str, float] = {}
    for line in lines:
        seconds[line.phase] = seconds.get(line.phase, 0.0) + line.seconds
    return seconds


def locations(
    lines: list[Line], whole_s: float | None = None, most: int = 4, least_share: float = 0.02
) -> list[Location]:
    """The costliest of the user's lines. A library's line follows where it holds most of that time."""
    whole_s = whole_s or seconds_of(lines)
    own_s: dict[Location, float] = {}
    under_s: dict[Location, dict[Location, float]] = {}
    for line in lines:
        if line.place is not None:
            own_s[line.place] = own_s.get(line.place, 0.0) + line.seconds
            if line.site.user and line.site.library:
                under = under_s.setdefault(line.site.user, {})
                under[line.site.library] = under.get(line.site.library, 0.0) + line.seconds
    ranked = sorted(own_s.items(), key=lambda entry: -entry[1])
    found = [entry for index, entry in enumerate(ranked) if not index or entry[1] >= least_share * whole_s]
    if found and found[0][0] in under_s:
        inner = max(under_s[found[0][0]].items(), key=lambda entry: entry[1])
        if inner[1] >= 0.3 * found[0][1]:
            found.insert(min(3, len(found)), inner)
    return [replace(place, share=round(min(1.0, s / max(whole_s, 1e-12)), 3)) for place, s in found[:most]]

"""The shapes of the page's charts. Coordinates run from 0 to 100, and the page stretches them."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from .._records.advice import StepTimes
from .._records.names import COMMUNICATION, PHASES
from .._records.report import LoaderActivity, Point, Report
from .._records.units import factor
from .wording import milliseconds, rate

_MAX_RANK_COLUMNS = 64
_MAX_WORKER_COUNTS = 12
_MIN_REACH = 35.0  # of a curve beyond its first and last reading
# A title, a unit and, for a share, the top of the axis.
_CURVES: dict[str, tuple[str, str, float | None]] = {
    "gpu/utilization_percent": ("GPU utilization", "%", 100),
    "gpu/memory_gb": ("GPU memory", " GB", None),
    "host/samples_per_s": ("Samples per second", "", None),
    "gpu/idle_percent": ("GPU idle", "%", 100),
    "gpu/sm_activity_percent": ("SM activity", "%", 100),
    "gpu/tensor_activity_percent": ("Tensor-core activity", "%", 100),
    "gpu/power_w": ("GPU power", " W", None),
    "gpu/temperature_c": ("GPU temperature", " \N{DEGREE SIGN}C", None),
    "gpu/clock_mhz": ("GPU clock", " MHz", None),
    "workers/computing_percent": ("Workers computing", "%", 100),
    "workers/waiting_for_core_percent": ("Workers waiting for a core", "%", 100),
    "workers/blocked_percent": ("Workers blocked", "%", 100),
    "workers/idle_percent": ("Workers idle", "%", 100),
    "workers/batches_ready": ("Batches ready", "", None),
    "workers/memory_gb": ("Workers' memory", " GB", None),
    "host/cores_used": ("Cores in use", "", None),
    "host/memory_gb": ("Host memory", " GB", None),
}
_MAIN_CURVES = ("gpu/utilization_percent", "gpu/memory_gb")

Span = tuple[float, float]
Tick = tuple[float, str]


class Chart(NamedTuple):
    title: str
    remark: str
    paths: list[tuple[str, str]]  # a CSS class and an SVG path
    x_ticks: list[Tick]
    y_ticks: list[Tick]
    tips: list[tuple[Span, str]]


class Column(NamedTuple):
    num_workers: int
    height: float
    speed: str
    role: str


def step_chart(report: Report) -> Chart | None:
    """The phases of a step, stacked, over the run."""
    if not (points := _points(report)):
        return None
    spans = _spans(points)
    tallest_ms = max(point.step_ms.total for point in points)
    # One long validation would flatten all the rest.
    most_ms = min(tallest_ms, 4 * report.step_ms.total) if report.step_ms else tallest_ms
    top_ms, y_ticks = _time_axis(most_ms)
    return Chart(
        "Step time over the run",
        "by step" + (f"; cut off, the tallest is {milliseconds(tallest_ms)}" if tallest_ms > top_ms else ""),
        _stacked(spans, [point.step_ms for point in points], PHASES, top_ms),
        _step_ticks(points, spans),
        y_ticks,
        [(span, _tip(f"Up to step {p.step:,}", p.step_ms)) for span, p in zip(spans, points, strict=True)],
    )


def curves(report: Report) -> tuple[list[Chart], list[Chart]]:
    """The curves shown under the step chart, on its axis, and the further ones."""
    points = _points(report)
    spans = _spans(points)
    x_ticks = _step_ticks(points, spans)
    main: list[Chart] = []
    further: list[Chart] = []
    card_gb = max((card.memory_bytes or 0 for card in report.measurements.cards), default=0) / 1e9
    for key, (title, unit, ceiling) in _CURVES.items():
        values = [point.values.get(key) for point in points]
        if not (known := [value for value in values if value is not None]):
            continue
        low, high = (f"{rate(round(pick(known), 0 if unit == '%' else 3))}{unit}" for pick in (min, max))
        remark = high if low == high else f"{low} to {high}"
        if key == "gpu/memory_gb" and card_gb:
            ceiling, remark = card_gb, f"{remark}, of {rate(card_gb)} GB"
        top = max(ceiling, *known) if ceiling else _ticks(max(known), 2)[-1]
        y_ticks = [(100 * share, f"{rate(top * share)}{unit}") for share in (0, 0.5, 1)]
        chart = Chart(title, remark, _line(spans, values, top), x_ticks, y_ticks, [])
        (main if key in _MAIN_CURVES else further).append(chart)
    return main, further


def rank_chart(report: Report) -> Chart | None:
    """Each rank's step, with waiting on top, so that a slow rank stands out below it."""
    ranks = report.measurements.ranks
    if len(ranks) < 2:
        return None
    world_size = max(report.measurements.world_size, *(rank.rank + 1 for rank in ranks))
    group = -(-world_size // _MAX_RANK_COLUMNS)
    width = 100 / -(-world_size // group)
    by_work = sorted(ranks, key=lambda rank: rank.step_ms.total - rank.step_ms.communication)
    shown = sorted({rank.rank // group: rank for rank in by_work}.items())
    spans = [((column + 0.1) * width, (column + 0.9) * width) for column, _ in shown]
    top_ms, y_ticks = _time_axis(max(rank.step_ms.total for _, rank in shown))
    order = sorted(PHASES, key=lambda phase: phase == COMMUNICATION)
    every = 1 if width > 6 else 4 if width > 3 else 8
    return Chart(
        "Step time by rank",
        f"each column is the slowest of {group} ranks" if group > 1 else "",
        _stacked(spans, [rank.step_ms for _, rank in shown], order, top_ms),
        [((column + 0.5) * width, f"{column * group}") for column in range(0, round(100 / width), every)],
        y_ticks,
        [(span, _tip(f"Rank {r.rank}", r.step_ms)) for span, (_, r) in zip(spans, shown, strict=True)],
    )


def phases_in(chart: Chart) -> list[str]:
    return [css_class.rpartition("-")[2] for css_class, _ in chart.paths]


def worker_columns(loader: LoaderActivity, report: Report) -> list[Column]:
    """Predicted speed against num_workers."""
    curve = loader.speedup_by_workers
    if len(curve) < 2 or (top := max(curve.values())) <= 0:
        return []
    own = (a for a in report.advisories if report.measurements.rank in a.ranks or not a.ranks)
    changes = (a.change.get("dataloader", {}) for a in own if a.target == loader.name)
    roles = {change.get("num_workers"): "advised" for change in changes} | {loader.num_workers: "now"}
    counts = sorted(curve)
    kept = {*counts[:: -(-len(counts) // _MAX_WORKER_COUNTS)], counts[-1]}
    return [
        Column(n, 100 * curve[n] / top, factor(curve[n]), roles.get(n, ""))
        for n in counts
        if n in kept or n in roles
    ]


def _points(report: Report) -> list[Point]:
    return [point for point in report.history if point.steps > 0]


def _spans(points: list[Point]) -> list[Span]:
    """By batches trained, because a logger's step axis may stand still or start again."""
    edges = [0, *itertools.accumulate(point.steps for point in points)]
    return list(itertools.pairwise(100 * edge / max(edges[-1], 1) for edge in edges))


def _ticks(most: float, intervals: int) -> list[float]:
    """Round figures from zero to `most` or just past it."""
    rough = most / intervals if 1e-9 < most < 1e18 else 1 / intervals
    power = 10.0 ** math.floor(math.log10(rough))
    stride = next(m * power for m in (1, 2, 2.5, 5, 10) if m * power >= rough * 0.999)
    return [stride * n for n in range(math.ceil(rough * intervals / stride - 1e-9) + 1)]


def _time_axis(most_ms: float) -> tuple[float, list[Tick]]:
    ticks = _ticks(most_ms, 5)
    scale, unit = (1e3, "s") if ticks[-1] >= 2000 else (1, "ms")
    return ticks[-1], [(100 * tick / ticks[-1], f"{tick / scale:,g} {unit}") for tick in ticks]


def _step_ticks(points: list[Point], spans: list[Span]) -> list[Tick]:
    steps = [point.step for point in points]
    if len(set(steps)) < 2 or steps != sorted(steps):
        return [(100, f"{step:,}") for step in steps[-1:]]
    stride = max(1, int(_ticks(steps[-1] - steps[0], 5)[1]))
    ticks = []
    for step in itertools.islice(range(-(-steps[0] // stride) * stride, steps[-1] + 1, stride), 10):
        at = bisect.bisect_left(steps, step)
        left, right = spans[at]
        short = (steps[at] - step) / (steps[at] - steps[at - 1]) if at else 0
        ticks.append((right - short * (right - left), f"{step:,}"))
    return ticks


def _stacked(
    spans: list[Span], times: list[StepTimes], order: Sequence[str], top_ms: float
) -> list[tuple[str, str]]:
    floors = [100.0] * len(spans)
    starts = [f"M{left:.2f} " for left, _ in spans]
    paths = []
    for phase in order:
        boxes = []
        for n, (left, right) in enumerate(spans):
            height = min(floors[n], 100 * getattr(times[n], phase) / top_ms)
            if height >= 0.05:
                boxes.append(f"{starts[n]}{floors[n]:.2f}H{right:.2f}V{floors[n] - height:.2f}H{left:.2f}z")
                floors[n] -= height
        if boxes:
            paths.append((f"gd-box gd-{phase}", "".join(boxes)))
    return paths


def _line(spans: list[Span], values: list[float | None], top: float) -> list[tuple[str, str]]:
    """Readings come less often than stretches, so the line joins them, and is level beyond them."""
    known = [
        ((left + right) / 2, 100 - 100 * value / top)
        for (left, right), value in zip(spans, values, strict=True)
        if value is not None
    ]
    # But not for long: a card that stops answering must not seem to go on.
    reach = max([_MIN_REACH, *(later[0] - earlier[0] for earlier, later in itertools.pairwise(known))])
    start, end = max(0.0, known[0][0] - reach), min(100.0, known[-1][0] + reach)
    line = f"M{start:.1f} {known[0][1]:.1f}{''.join(f'L{x:.1f} {y:.1f}' for x, y in known)}H{end:.1f}"
    return [("gd-area", f"{line}V100H{start:.1f}z"), ("gd-line", line)]


def _tip(title: str, times: StepTimes) -> str:
    phases = (f"{p} {milliseconds(ms)}" for p in PHASES if (ms := getattr(times, p)) > times.total / 100)
    return "\n".join([f"{title}: {milliseconds(times.total)}", *phases])

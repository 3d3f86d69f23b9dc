"""What gets worse as the run goes on."""

from __future__ import annotations

import itertools
import statistics
from collections.abc import Callable, Iterator
from dataclasses import replace

from ..._records import names
from ..._records.advice import RuledOut
from ..._records.names import BETWEEN_STEP_PHASES, COMMUNICATION, FETCH, PHASES, TRAIN
from ..._records.units import duration, size
from ..._records.window import Window, total
from ..case import Case, step_times_s
from ..findings import Finding
from ..lines import Line, locations, step_lines
from ..what_if import Cure

_LEAST_WINDOWS = 9
_LEAST_STEPS = 40
_LEAST_RISE = 1.25
_STEP_PHASES = tuple(phase for phase in PHASES if phase not in BETWEEN_STEP_PHASES)
_LEAST_GROWTH_BYTES = 100e6
_CRASH_HORIZON_S = 12 * 3600


def _phases_s(window: Window) -> dict[str, float]:
    """A step without what comes only now and then, and without its wait for a core."""
    times_s = step_times_s(window)
    openings_s = sum(
        t.opening_s + t.closing_s for name, t in window.loaders.items() if name.startswith(TRAIN)
    )
    times_s[FETCH] = max(0.0, times_s[FETCH] - openings_s / window.steps)
    cpu = window.cpu
    calm = 1 - min(0.9, cpu.runqueue_s / cpu.seconds) if cpu and cpu.seconds else 1.0
    return {phase: times_s[phase] * calm for phase in _STEP_PHASES}


def _mean_s(case: Case, phases_s: list[dict[str, float]], phase: str) -> float:
    return sum(times[phase] * w.steps for times, w in zip(phases_s, case.windows, strict=True)) / case.steps


def _per_step(field: str) -> Callable[[Window], float | None]:
    return lambda window: getattr(window, field) / window.steps or None


def _gauge(name: str) -> Callable[[Window], float | None]:
    return lambda window: window.mean(name)


_COMPANIONS: tuple[tuple[str, Callable[[Window], float | None], float, Callable[[float], str]], ...] = (
    ("input size", _per_step("elements"), 1.15, lambda value: f"{value:,.0f} values"),
    ("operations a step", _per_step("graph_nodes"), 1.15, lambda value: f"{value:,.0f}"),
    ("the process's memory", _gauge(names.PROCESS_BYTES), 1.08, size),
    ("the workers' memory", _gauge(names.WORKERS_BYTES), 1.3, size),
    ("GPU memory", _gauge(names.RESTING_BYTES), 1.1, size),
    ("Python's object count", _gauge(names.PYTHON_BLOCKS), 1.05, lambda value: f"{value:,.0f}"),
    ("the GPU's clock", _gauge(names.GPU_CLOCK_MHZ), 1.1, lambda value: f"{value:.0f} MHz"),
)


def _moved(early: Window, late: Window) -> dict[str, str]:
    moved = {}
    for name, read, least, show in _COMPANIONS:
        before, after = read(early), read(late)
        if before and after and max(before, after) >= least * min(before, after):
            moved[name] = f"{name} went from {show(before)} to {show(after)}"
    return moved


def _grown_lines(case: Case, early: Window, late: Window) -> list[Line]:
    before_s = {(line.group, line.key): line.seconds for line in step_lines(early, case.measured.sites)}
    lines = [line for line in step_lines(late, case.measured.sites) if line.phase in _STEP_PHASES]
    grown = [
        replace(line, seconds=line.seconds - before_s.get((line.group, line.key), 0.0)) for line in lines
    ]
    return [rise for rise, line in zip(grown, lines, strict=True) if rise.seconds > 0.4 * line.seconds]


def slowing_down(case: Case, found: list[Finding]) -> Iterator[Finding | RuledOut]:
    windows = case.windows
    if len(windows) < _LEAST_WINDOWS or case.steps < _LEAST_STEPS:
        return
    phases_s = [_phases_s(window) for window in windows]
    times_s = [sum(times.values()) for times in phases_s]
    part = max(3, len(windows) // 4)
    first_s, last_s = statistics.median(times_s[:part]), statistics.median(times_s[-part:])
    # A burst passes. A slow-down holds in nearly all of the last quarter, and at its very end.
    floor_s = min(sorted(times_s[-part:])[part // 5], statistics.median(times_s[-3:]))
    if last_s < _LEAST_RISE * first_s or floor_s < 1.15 * sorted(times_s[:part])[part * 2 // 3]:
        if last_s < 1.1 * first_s:
            yield RuledOut(
                "slowing-down", f"a step took {duration(first_s)} at first, and {duration(last_s)} lately"
            )
        return
    medians_s = [
        {p: statistics.median(t[p] for t in ts) for p in _STEP_PHASES}
        for ts in (phases_s[:part], phases_s[-part:])
    ]
    rises_s = {phase: max(0.0, medians_s[1][phase] - medians_s[0][phase]) for phase in _STEP_PHASES}
    phase = max(rises_s, key=lambda name: rises_s[name])
    level_s = first_s + 0.2 * (last_s - first_s)
    calm = [i for i in range(len(windows)) if statistics.median(times_s[max(0, i - 1) : i + 2]) < level_s]
    since = windows[min(max(calm, default=0) + 1, len(windows) - 1)].first_step
    early, late = total(windows[:part], case.pause), total(windows[-part:], case.pause)
    moved, lines = _moved(early, late), _grown_lines(case, early, late)
    lines = [line for line in lines if line.phase == phase or line.seconds > 0.2 * (last_s - first_s)]
    lost_s = {
        name: _mean_s(case, phases_s, name) - min(times[name] for times in phases_s[:3])
        for name, rise_s in rises_s.items()
        if rise_s >= 0.2 * rises_s[phase]
    }
    # When everything slows alike, the machine did, and nothing in the script would cure it.
    rest_s = [sum(times.values()) - times[phase] for times in medians_s]
    alike = rest_s[0] > 0.2 * first_s and rest_s[1] / rest_s[0] - 1 > 0.5 * (last_s / first_s - 1)
    fix = (
        "Look at these lines for something that grows: a list, a cache, or a graph kept by a tensor "
        "without `.detach()`."
    )
    if "input size" in moved:
        fix = "The inputs have grown. If you meant them to, nothing is wrong."
    elif alike and not moved:
        fix = "All phases slowed alike, so look for heat, or for another job on this machine."
    yield Finding(
        "slowing-down",
        "input" if phase == FETCH else "host" if not alike else None,
        f"Steps have become {last_s / first_s:.1f} times slower",
        f"A step took {duration(first_s)} until step {since:,}, and takes {duration(last_s)} now. "
        f"{duration(rises_s[phase])} of the rise is in `{phase}`."
        + (f" Meanwhile {', and '.join(moved.values())}." if moved else ""),
        fix,
        Cure(step_s={name: max(0.0, seconds) for name, seconds in lost_s.items()}),
        locations=locations(lines),
        may_warn="input size" not in moved
        and phase != COMMUNICATION
        and (not alike or "operations a step" in moved),
        sites=frozenset(line.key for line in lines),
    )


def _steady_growth(case: Case, gauge: str) -> tuple[float, float] | None:
    """Bytes gained and bytes a second, if memory rose in every part of the run and still does."""
    points = [(w.first_s + w.wall_s / 2, w.gauges[gauge].mean) for w in case.windows if gauge in w.gauges]
    if len(points) > 1 and points[-1][1] < points[-2][1]:
        points.pop()  # a run that ends at exit has freed its memory by the last reading
    if len(points) < 6 or points[-1][0] - points[0][0] < 1.5:
        return None
    bounds = [len(points) * index // 5 for index in range(6)]
    parts = [points[start:end] for start, end in itertools.pairwise(bounds)]
    levels = [(statistics.fmean(t for t, _ in part), statistics.median(b for _, b in part)) for part in parts]
    rates = [(b1 - b0) / max(t1 - t0, 1e-9) for (t0, b0), (t1, b1) in itertools.pairwise(levels)]
    usual = statistics.median(rates)
    if usual <= 0 or min(rates[1:]) < 0.35 * usual or rates[-1] < 0.5 * usual:
        return None
    return points[-1][1] - points[0][1], statistics.fmean(rates[-2:])


def memory_growth(case: Case, found: list[Finding]) -> Iterator[Finding]:
    last = next((window for window in reversed(case.windows) if names.AVAILABLE_BYTES in window.gauges), None)
    host_room = (last.mean(names.AVAILABLE_BYTES) or 0.0) / case.machine.local_ranks if last else None
    memory, working = case.measured.gpu_memory, case.windows[-1].gauges.get(names.WORKING_BYTES)
    gpu_room = (
        max(0.0, memory.total_bytes - max(memory.peak.allocated_bytes, working.peak if working else 0))
        if memory
        else None
    )
    kept = (
        "Look for what is kept from every step: a list of losses or outputs without `.detach()` or "
        "`.item()`, or a cache."
    )
    copied = (
        "Look for a cache in the dataset. If it holds a large Python list or dict, store that as a NumPy "
        "array: each worker slowly copies the objects that it reads."
    )
    for gauge, owner, room, fix in (
        (names.RESTING_BYTES, "GPU memory", gpu_room, kept),
        (names.PROCESS_BYTES, "The process's memory", host_room, kept),
        (names.WORKERS_BYTES, "The workers' memory", host_room, copied),
    ):
        growth = _steady_growth(case, gauge)
        if growth is None or growth[0] < _LEAST_GROWTH_BYTES or room is None:
            continue
        left_s = room / growth[1]
        # A cache stops growing once it has seen the whole dataset.
        feed, epoch = case.train_feed, case.setup.batches_an_epoch
        in_first_epoch = (
            epoch and feed and not feed.totals.passes and (epoch - case.steps) * case.total_s < left_s
        )
        may_be_cache = bool(in_first_epoch) and gauge == names.WORKERS_BYTES
        yield Finding(
            "memory-growth",
            None,
            f"{owner} will run out in about {duration(left_s)}",
            f"It has grown by {size(growth[0])}, and keeps growing by {size(growth[1] * case.total_s)} a "
            f"step. {size(room)} is left.",
            fix,
            severity="info"
            if left_s > _CRASH_HORIZON_S or may_be_cache
            else "critical"
            if left_s < 1800
            else "warning",
        )

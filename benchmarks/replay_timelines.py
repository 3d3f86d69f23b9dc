"""Replays timelines recorded on real GPUs through the doctor, and prints one JSON line for each.

    python benchmarks/replay_timelines.py DIR

docs/gpu.md describes the files. The doctor sees what it would see live: the host's phases, events
that answer only once they have completed, and NVML's utilization.
"""

from __future__ import annotations

import argparse
import bisect
import gzip
import itertools
import json
import math
import sys
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "src"))

import msgspec
from offline_doctor import OfflineDoctor
from simulated_gpu.device import BusyTime, VirtualClock

from lightning_gpu_doctor._records.names import PHASES
from lightning_gpu_doctor._records.report import Report

_LEAST_RUN_S = 15.0
_LEAST_STEPS = 60
_MOST_STEPS = 20_000
_PHASES = {phase: phase for phase in PHASES}  # the timeline compares names by identity


class Work(NamedTuple):
    launched_s: float
    start_s: float
    end_s: float
    stream: object
    kind: str


class RecordedEvents:
    """An event is the time at which the training stream has run all that was launched before it."""

    def __init__(self, work: list[Work], clock: VirtualClock) -> None:
        ordered = sorted((w.launched_s, w.end_s) for w in work)
        self._launches_s = [launched_s for launched_s, _ in ordered]
        self._drained_s = [0.0, *itertools.accumulate((end_s for _, end_s in ordered), max)]
        self._clock = clock

    def capturing(self) -> bool:
        return False

    def record(self, event: list[float] | None) -> list[float]:
        now_s = self._clock.now()
        return [max(now_s, self._drained_s[bisect.bisect_right(self._launches_s, now_s)])]

    def done(self, event: list[float]) -> bool:
        return event[0] <= self._clock.now()

    def seconds_between(self, start: list[float], end: list[float]) -> float:
        if not (self.done(start) and self.done(end)):
            raise RuntimeError("the doctor read an event that had not completed")
        return end[0] - start[0]


def _work_of_steps(recorded: dict[str, Any], first_us: float, last_us: float) -> list[Work]:
    """What these steps launched. Each repetition stands in for the steps around the recording."""
    work: list[Work] = []
    latest_us: dict[object, float] = {}
    has_launches = {entry[3] for entry in recorded["work"] if entry[0] is not None}
    for launched_us, start_us, end_us, stream, kind in sorted(recorded["work"], key=lambda entry: entry[1]):
        if launched_us is None:  # a stream runs in order, so it came after the work before it
            launched_us = latest_us.get(stream, -math.inf) if stream in has_launches else start_us
        latest_us[stream] = launched_us
        if first_us <= launched_us <= last_us:
            times_s = [(us - first_us) / 1e6 for us in (launched_us, start_us, end_us)]
            work.append(Work(times_s[0], times_s[1], times_s[2], stream, kind))
    return work


def replay(recorded: dict[str, Any], nvml: bool = True) -> Report:
    steps = sorted(recorded["steps"])
    first_us, last_us = steps[0][0], steps[-1][1]
    work = _work_of_steps(recorded, first_us, last_us)
    if not work:
        raise ValueError("its steps launch no work")
    stream = Counter(w.stream for w in work).most_common(1)[0][0]
    training = [w for w in work if w.stream == stream]
    # The next repetition starts as soon as neither the host nor the device would overlap itself.
    period_s = max((last_us - first_us) / 1e6, max(w.end_s for w in training) - training[0].start_s)
    repeats = math.ceil(
        max(_LEAST_STEPS / len(steps), min(_LEAST_RUN_S / period_s, _MOST_STEPS / len(steps)))
    )
    shifts_s = [turn * period_s for turn in range(repeats)]

    busy, clock = BusyTime(), VirtualClock()
    kernels = [w for w in work if w.kind in ("kernel", "collective")]
    for start_s, end_s in sorted((w.start_s + s, w.end_s + s) for s in shifts_s for w in kernels):
        busy.add(start_s, end_s)
    repeated = [Work(w[0] + s, w[1] + s, w[2] + s, stream, w.kind) for s in shifts_s for w in training]
    doctor = OfflineDoctor(RecordedEvents(repeated, clock), clock.now, busy if nvml else None)

    def advance(shift_s: float, to_us: float) -> None:
        clock.now_s = max(clock.now_s, shift_s + (to_us - first_us) / 1e6)

    phases = sorted(recorded["phases"], key=lambda phase: phase[1])
    for shift_s in shifts_s:
        for step_start_us, step_end_us in steps:
            for name, start_us, end_us in phases:
                if step_start_us <= start_us < step_end_us and name in _PHASES:
                    advance(shift_s, start_us)
                    depth = doctor.timeline.enter(_PHASES[name])
                    advance(shift_s, end_us)
                    doctor.timeline.leave(depth)
            advance(shift_s, step_end_us)
            doctor.end_step()
    return doctor.finish(str(recorded.get("gpu", "GPU")))


def summary(path: Path, nvml: bool = True) -> dict[str, Any]:
    text = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    report = replay(json.loads(text), nvml)
    for_data = next((a for a in report.advisories if a.code == "slow-loader"), None)
    fields = {
        "file": path.name,
        "verdict": report.verdict,
        "step_ms": report.step_ms,
        "exposed_fetch_ms": report.step_ms and report.step_ms.fetch,
        "loader_speedup": for_data and for_data.speedup,
        "host_ms": report.host_ms,
        "gpu_split_ms": report.gpu_split_ms,
        "faster_gpu_speedup": report.faster_gpu_speedup,
        "advisories": [
            {"code": a.code, "severity": a.severity, "speedup": a.speedup} for a in report.advisories
        ],
    }
    return dict(msgspec.to_builtins(fields))


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description="Replay recorded GPU timelines through the doctor.")
    parser.add_argument("folder", type=Path, metavar="DIR", help="holds *.json.gz or *.json timelines")
    parser.add_argument("--no-nvml", action="store_true", help="withhold utilization, as MIG and WSL do")
    options = parser.parse_args(arguments)
    paths = sorted([*options.folder.glob("*.json.gz"), *options.folder.glob("*.json")])
    if not paths:
        parser.error(f"no *.json.gz or *.json file in {options.folder}")
    status = 0
    for path in paths:
        try:
            print(json.dumps(summary(path, not options.no_nvml)), flush=True)
        except (OSError, EOFError, ValueError, LookupError, TypeError) as error:
            print(f"{path.name} is not a usable timeline ({type(error).__name__}: {error})", file=sys.stderr)
            status = 1
    return status


if __name__ == "__main__":
    sys.exit(main())

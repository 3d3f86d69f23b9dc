"""Reports made up for the tests of the outputs."""

from __future__ import annotations

import itertools
import math
from datetime import datetime, timedelta, timezone

from msgspec.structs import asdict, replace

from lightning_gpu_doctor._records.advice import Advisory, Location, RuledOut, Speedup, StepTimes
from lightning_gpu_doctor._records.measurements import Card, Loader, Machine, Measurements, RankSummary, Setup
from lightning_gpu_doctor._records.report import (
    Entry,
    GpuSplit,
    LoaderActivity,
    Point,
    Report,
    Stage,
    WorkerActivity,
)

HOSTILE = "<img src=x onerror=alert(1)>|**b**|[l](x) __init__ \x1b[31m\u202e\n# h\"'&amp;</style>"

_RUN_NUMBERS = itertools.count()
STARVING = Advisory(
    code="too-few-workers",
    severity="critical",
    title="num_workers=1 starving GPU",
    evidence="Training waits 46 ms of every 67 ms for a batch. The worker needs 66 ms a batch, "
    "94% of it waiting on I/O.",
    fix="Set `num_workers=4`. More than 4 gains nothing.",
    target="train",
    change={"dataloader": {"num_workers": 4}},
    speedup=Speedup(2.8, 3.1, 3.2),
    locations=[Location("data.py", 41, "Clips.__getitem__", 0.94, "audio, rate = soundfile.read(path)")],
    ranks=[0],
)
UNFUSED = Advisory(
    code="unfused-optimizer",
    severity="info",
    title="AdamW is not fused",
    evidence="The optimizer takes 2.9 ms of every step.",
    fix="Pass `fused=True`.",
    change={"optimizer": {"fused": True}},
    speedup=Speedup(1.01, 1.03, 1.04),
)


def times(**phases_ms: float) -> StepTimes:
    return StepTimes(total=sum(phases_ms.values()), **phases_ms)


def history(step_ms: StepTimes, noise: float = 0.02, points: int = 48, **values: float) -> list[Point]:
    """Stretches of ten steps that waver around `step_ms`."""
    found = []
    for n in range(points):
        scale = 1 + noise * math.sin(n * 2.4)
        scaled = StepTimes(**{phase: ms * scale for phase, ms in asdict(step_ms).items()})
        named = {name.replace("_", "/", 1): value / scale for name, value in values.items()}
        found.append(Point(10 * (n + 1), 10, scaled, named))
    return found


def empty() -> Report:
    return Report(run_id="empty", verdict="inconclusive", steps=0, measurements=Measurements("empty"))


def timed(step_ms: StepTimes, noise: float = 0.02, batch_size: int = 64, points: int = 48) -> Report:
    run_id, speed = "2026-01-09T14-02-11-7f3a", batch_size * 1e3 / step_ms.total
    return Report(
        run_id=run_id,
        verdict="compute-bound",
        headline="The model's own work takes 93% of each step.",
        steps=10 * points,
        step_ms=step_ms,
        startup_steps=2,
        startup_s=1.8,
        samples_per_s=speed,
        precision="fp32",
        ruled_out=[RuledOut("cpu-limited", "1.1 of 16 cores in use")],
        history=history(step_ms, noise, points, host_samples_per_s=speed, host_cores_used=1.1),
        measurements=Measurements(
            run_id,
            setup=Setup("lightning", optimizer="AdamW", versions={"python": "3.12.3", "torch": "2.8.0"}),
            machine=Machine(16, 16, memory_bytes=64 * 10**9, cpu="AMD EPYC 7763", system="Linux"),
            loaders=[Loader("train", "Clips", 4, batch_size)],
            finished=True,
        ),
    )


def healthy() -> Report:
    workers = [WorkerActivity(0.05, 0.01, 0.7, 0.24, 120, 210 * 10**6)] * 4
    return replace(
        timed(times(fetch=0.4, forward=6.0, backward=11.2, optimizer=2.9, other=1.0)),
        loaders=[LoaderActivity("train", 4, 0.4, 66.0, 1.2, 0.3, 10**7, 6.5, workers, {})],
        notes=["No GPU is in use, so there are no GPU figures."],
    )


def sick() -> Report:
    base = timed(times(fetch=46.1, transfer=0.1, forward=6.0, backward=11.2, optimizer=2.9, other=1.0))
    worker = WorkerActivity(0.06, None, 0.93, 0.01, 480, 210 * 10**6)
    curve = {0: 0.77, 1: 1.0, 2: 2.0, 3: 2.9, 4: 3.1, 6: 3.1, 8: 3.1}
    return replace(
        base,
        verdict="input-bound",
        headline="Training waits for data 68% of the time.",
        advisories=[STARVING, UNFUSED],
        info_speedup=1.03,
        regions_ms={"aligner": 2.4},
        callbacks_ms={"TQDMProgressBar": 0.6},
        loaders=[LoaderActivity("train", 1, 46.1, 66.0, 1.2, 0.3, 10**7, 0.0, [worker], curve)],
        measurements=replace(base.measurements, loaders=[Loader("train", "Clips", 1, 64)]),
    )


def on_gpu() -> Report:
    base = sick()
    card = Card("NVIDIA H100 80GB HBM3", 85 * 10**9, driver="570.86")
    return replace(
        base,
        clock="device",
        host_ms=base.step_ms,
        gpu_idle_ms=times(fetch=46.1, forward=1.5, optimizer=0.4, other=1.0),
        gpu_split_ms=GpuSplit(18.3, 46.1, 2.9, 0.0, 0.0, 0.0),
        faster_gpu_speedup=1.02,
        history=history(base.step_ms, 0.1, gpu_utilization_percent=27, gpu_memory_gb=31, gpu_power_w=210),
        measurements=replace(
            base.measurements, cards=[card], setup=replace(base.measurements.setup, device="cuda")
        ),
    )


def many_ranks(world_size: int = 8) -> Report:
    """Rank 3 is slow, and the last rank is absent."""
    ranks = []
    for rank in range(world_size - 1):
        fetch_ms = 40.0 if rank == 3 else 1.0 + rank % 3
        step_ms = times(fetch=fetch_ms, forward=6, backward=11, optimizer=3, communication=42 - fetch_ms)
        own = STARVING if rank == 3 else None
        ranks.append(RankSummary(rank, 480, step_ms, work_ms=20 + fetch_ms, advisory=own))
    base = timed(ranks[0].step_ms)
    return replace(
        base,
        verdict="communication-bound",
        headline="The ranks wait for rank 3 for 66% of each step.",
        advisories=[replace(STARVING, ranks=[3])],
        missing_ranks=[world_size - 1],
        notes=[f"No report, or no last one, came from rank {world_size - 1}."],
        measurements=replace(base.measurements, world_size=world_size, ranks=ranks),
    )


def with_text(text: str) -> Report:
    """`text` stands wherever a user's own words can."""
    base = on_gpu()
    advisory = Advisory(
        text, text, text, f"Slow in `{text}`.", text, text, {"env": {text: text}, text: {text: text}}
    )
    advisory = replace(advisory, locations=[Location(text, 1, text, 0.5, text)])
    line = Entry("line", text, 1.0, advisory.locations[0], [Entry("call", text, 1.0, advisory.locations[0])])
    entry = Entry("phase", text, 1.0, None, [line])
    ranks = [RankSummary(rank, 1, base.step_ms, 1.0, advisory=advisory) for rank in range(2)]
    return replace(
        base,
        run_id=text,
        verdict=text,
        headline=text,
        account=Entry("run", text, 1.0, None, [entry]),
        precision=text,
        advisories=[advisory],
        ruled_out=[RuledOut(text, text)],
        regions_ms={text: 1.0},
        callbacks_ms={text: 1.0},
        loaders=[replace(base.loaders[0], name=text, account=entry)],
        stages=[Stage(0, 1, base.step_ms, text)] * 2,
        notes=[text],
        measurements=replace(
            base.measurements,
            setup=Setup(text, versions={text: text}, variables={text: text}),
            loaders=[Loader(text, text)],
            cards=[Card(text)],
            ranks=ranks,
            error=text,
        ),
    )


def all_kinds() -> list[Report]:
    return [empty(), healthy(), sick(), on_gpu(), many_ranks(), with_text(HOSTILE)]


def of_job(report: Report, age_s: float = 0, script: str = "train.py", **measured) -> Report:
    """The report as a run of one script's would be, written that long ago."""
    written = datetime.now(timezone.utc) - timedelta(seconds=age_s)
    run_id, own = f"{written:%Y-%m-%dT%H-%M-%S}-{next(_RUN_NUMBERS):04x}", report.measurements
    fields = {
        "run_id": run_id,
        "script": script,
        "setup": replace(own.setup, weights=1000),
        "report_gap_s": 30,
    }
    fields = asdict(report) | {"measurements": replace(own, **fields | measured), "state": ""}
    return Report(**fields | {"run_id": run_id, "written_at": written.isoformat(timespec="seconds")})

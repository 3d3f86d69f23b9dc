"""The report: conclusions first, then the measurements that they came from."""

from __future__ import annotations

from collections.abc import Callable

from msgspec import Struct
from msgspec.structs import force_setattr

from .advice import Advisory, Location, RuledOut, StepTimes
from .measurements import Measurements
from .names import TRAINING

SCHEMA = 1

# Set by the outputs, which sit above the records.
html_renderers: list[Callable[[Report], str]] = []


class Entry(Struct, frozen=True, omit_defaults=True):
    """A node of the account. Its children, if it has any, add up to it."""

    kind: str
    name: str
    seconds: float
    location: Location | None = None
    children: list[Entry] = []


class WorkerActivity(Struct, frozen=True):
    """Shares of one worker's time. `waiting_for_core` is None where the system doesn't tell."""

    computing: float
    waiting_for_core: float | None
    blocked: float
    idle: float
    batches: int
    memory_bytes: int | None


class LoaderActivity(Struct, frozen=True):
    name: str
    num_workers: int
    wait_ms: float  # per step
    load_ms: float | None  # these three per batch
    collate_ms: float | None
    handover_ms: float | None
    batch_bytes: int | None
    batches_ready: float | None
    workers: list[WorkerActivity]
    speedup_by_workers: dict[int, float]
    account: Entry | None = None  # of one batch


class GpuSplit(Struct, frozen=True):
    """Milliseconds of a step. `unknown` is what can't be shown to be work or idling: see docs/gpu.md."""

    working: float
    waiting_for_data: float
    waiting_for_host: float
    waiting_between_steps: float
    waiting_for_ranks: float
    unknown: float


class Breakdown(Struct, frozen=True):
    """Milliseconds of a profiled step. On a CPU, operators take the place of kernels."""

    by_activity: dict[str, float]  # these add up to the step
    by_family: dict[str, float]
    by_operator: dict[str, float]
    by_number_format: dict[str, float]  # of the matrix families
    tensor_core_share: float | None  # of the kernels' time


class Flops(Struct, frozen=True):
    """One rank's."""

    per_step: float
    per_s: float
    source: str  # count, capture, trace or framework
    is_lower_bound: bool = False  # some kernels' FLOPs are unknown
    number_format: str | None = None
    peak_per_s: float | None = None
    mfu: float | None = None


class Stage(Struct, frozen=True):
    first_step: int
    steps: int
    step_ms: StepTimes
    change: str


class Point(Struct, frozen=True):
    """One stretch of the run, for curves."""

    step: int
    steps: int
    step_ms: StepTimes
    values: dict[str, float]


class Report(Struct, frozen=True, kw_only=True):
    """One run's diagnosis. docs/report-format.md describes each field."""

    schema: int = SCHEMA
    run_id: str
    state: str = ""
    written_at: str | None = None
    kind: str = TRAINING
    verdict: str
    headline: str = ""
    steps: int
    clock: str = "host"
    step_ms: StepTimes | None = None
    host_ms: StepTimes | None = None
    gpu_idle_ms: StepTimes | None = None
    gpu_split_ms: GpuSplit | None = None
    startup_steps: int = 0
    startup_s: float = 0.0
    job_s: float | None = None
    steps_share: float | None = None
    samples_per_s: float | None = None
    positions_per_s: float | None = None
    counts_per_s: dict[str, float] = {}
    precision: str | None = None
    faster_gpu_speedup: float | None = None
    flops: Flops | None = None
    breakdown: Breakdown | None = None
    account: Entry | None = None
    gpu_account: Entry | None = None
    next_step: str | None = None
    advisories: list[Advisory] = []
    warnings_speedup: float | None = None
    info_speedup: float | None = None
    ruled_out: list[RuledOut] = []
    regions_ms: dict[str, float] = {}
    callbacks_ms: dict[str, float] = {}
    loaders: list[LoaderActivity] = []
    stages: list[Stage] = []
    history: list[Point] = []
    missing_ranks: list[int] = []
    notes: list[str] = []
    measurements: Measurements

    def __post_init__(self) -> None:
        if not self.state:  # also for a report from before there was one
            measured = self.measurements
            ended = "failed" if measured.error else "finished" if measured.finished else None
            force_setattr(self, "state", ended or ("stalled" if measured.stall else "running"))

    def __repr__(self) -> str:
        codes = [advisory.code for advisory in self.advisories]
        return f"Report({self.run_id!r}, verdict={self.verdict!r}, steps={self.steps}, advisories={codes})"

    def _repr_html_(self) -> str | None:
        return html_renderers[-1](self) if html_renderers else None

"""Everything that one run measured: enough to diagnose it again."""

from __future__ import annotations

from msgspec import Struct, field

from .advice import Advisory, Location, SetAt, StepTimes
from .job import Stall, StartUp
from .profile import Capture, GraphBreak, Profile
from .window import Window

# Of the layout below, apart from the report's schema. Raise it, and add a migration, whenever a stored
# field changes its meaning or its default. A new field with a default needs neither.
VERSION = 2

# Names are stored as plain strings, so that a reader passes over those of a later release.
Framework = str  # lightning, accelerate, transformers or torch


class Record(Struct, frozen=True, omit_defaults=True):
    pass


class Site(Record, frozen=True):
    """Where a stack sample fell, with torch's and the frameworks' frames folded away."""

    user: Location | None = None
    library: Location | None = None  # third-party code under the user's line, or in its place
    loop: Location | None = None  # the nearest line around it in a loop, other than one over layers
    # A call of a known kind: read, copy, empty_cache, gc, compile, anomaly, sampler, lock or logging.
    call: str | None = None
    callee: str | None = None  # the call beneath the user's line, to show
    package: str | None = None  # whose code runs: None for the user's, "native" for an unknown extension's
    hook: str | None = None  # the function that torch called as a hook
    aside: bool = False  # no part of the forward pass: a hook that only watches, or code after backward
    outside_model: bool = False  # no module is being called, or only a metric
    model_call: Location | None = None  # the user's line that called the model, if `user` is inside it
    within: str | None = None  # one of the `IN_` names
    transform: str | None = None  # the class of the step of a `Compose` that is running
    frozen: bool = False  # the model that the script called has weights, and none takes a gradient
    wait: str | None = None  # one of the `WAIT_` names: a framework's own code that may wait for the device


class Load(Record, frozen=True, array_like=True):
    """The making of one batch, without any wait for a core."""

    seconds: float
    blocked_s: float


class WorkerTotals(Record, frozen=True):
    batches: int = 0
    cpu_s: float = 0.0
    runqueue_s: float = 0.0
    blocked_s: float = 0.0
    memory_bytes: int | None = None  # not shared with any other process


class Loader(Record, frozen=True):
    name: str
    dataset: str = ""
    num_workers: int = 0
    batch_size: int | None = None
    prefetch_factor: int = 2
    persistent_workers: bool = False
    pin_memory: bool = False
    in_order: bool = True
    iterable: bool = False
    shards: int | None = None  # of an iterable dataset that says how many it has
    splits_by_worker: bool = True  # if not, each worker would give all of the data
    length: int | None = None
    sampler: str = ""
    start_method: str = "fork"
    unpicklable: str | None = None  # the part that workers could not be started with
    distribution: str | None = None  # dispatched, or sharded-after-loading
    worker_cores: int | None = None  # that its workers may run on, together
    worker_threads: int | None = None
    workers: list[WorkerTotals] = []
    recent: list[Load] = []
    slowest_sample: str | None = None
    unqueued_share: float | None = None  # a read that had storage to itself, over the usual read
    worker_start_s: float | None = None  # what starting one worker took the training thread
    has_batch_sampler: bool = False  # the script's own, which rules out `batch_size`
    worker_options: list[str] = []  # settings in use that are an error without workers
    in_background: bool = False  # a thread of the script's reads it
    expected_length: int | None = None  # by its sampler, before any epoch has ended
    set_at: SetAt | None = None  # its `setting` is that of `num_workers`


class Machine(Record, frozen=True):
    cores: int = 1
    allowed_cores: int = 1
    quota_cores: float | None = None
    local_ranks: int = 1
    memory_bytes: int | None = None
    shared_memory_bytes: int | None = None  # free
    scheduler: str | None = None  # slurm or container
    cpu: str = ""
    system: str = ""
    sees_runqueue: bool = True
    shares_cores: bool | None = None  # whether the other local ranks run on this one's cores
    import_s: float | None = None  # the CPU time of this process's imports, which spawn repeats


class Card(Record, frozen=True):
    name: str
    memory_bytes: int | None = None
    capability: tuple[int, int] | None = None
    power_limit_w: float | None = None
    max_clock_mhz: float | None = None
    link_bytes_per_s: float | None = None  # the best PCIe link seen
    max_link_bytes_per_s: float | None = None
    driver: str | None = None
    busy_share: float | None = None
    is_integrated: bool = False  # it shares the host's memory


class MemoryMark(Record, frozen=True):
    step: int
    allocated_bytes: int
    shapes: str = ""


class GpuMemory(Record, frozen=True):
    total_bytes: int
    peak: MemoryMark
    largest: list[MemoryMark] = []  # the steps that held most when backward began
    fragmented_bytes: int = 0


class Setup(Record, frozen=True):
    framework: Framework = "torch"
    device: str = "cpu"
    precision: str | None = None
    optimizer: str | None = None
    optimizer_mode: str | None = None  # fused, foreach or loop; None if it can't be fused
    torch_threads: int = 1
    cudnn_benchmark: bool = False
    debug_modes: list[str] = []
    data_parallel_cards: int = 0
    non_blocking: bool | None = None
    validates_each_epoch: bool = True
    batches_an_epoch: int | None = None
    versions: dict[str, str] = {}
    variables: dict[str, str] = {}
    loggers: list[str] = []  # the classes of a trainer's loggers
    weights: int = 0  # the values that the first optimizer updates
    dense_tables: list[tuple[int, int]] = []  # the shapes of embeddings that get dense gradients
    untrained_weights: int = 0  # values that get gradients, and that no optimizer holds
    untrained_share: float = 0.0  # of backward, by their size and place
    length_options: list[str] = []  # those of a trainer's arguments that cut padding
    async_collectives: bool = False  # the script starts some that it doesn't wait for at once
    cards_with_weights: int = 1  # over which one process has spread its model
    flops_per_step: float | None = None  # as the framework has them


class RankSummary(Record, frozen=True):
    rank: int
    steps: int
    step_ms: StepTimes
    # Between two exchanges of gradients: its own work, and how much that varies.
    work_ms: float = 0.0
    work_spread_ms: float = 0.0
    elements: float = 0.0
    gc_ms: float = 0.0
    busy_share: float | None = None
    advisory: Advisory | None = None
    locations: list[Location] = []  # each with its share of the step
    # The GPU's known idling, only where `step_ms` can't show its waits for other ranks.
    idle_ms: StepTimes | None = None


class Period(Record, frozen=True):
    """A part of the run with one set of settings. No window spans two."""

    label: str
    first_step: int
    loaders: list[Loader] = []  # their settings alone
    change: str = ""  # from the period before, in words


class OpenStep(Record, frozen=True):
    """The step that had not ended when the measurements were taken."""

    seconds: float
    phase: str
    site: Site | None = None  # of its latest sample


class BusyThread(Record, frozen=True):
    name: str
    package: str  # of its class
    cores: float


class Process(Record, frozen=True):
    """Lets a reader on the same machine see whether the job still runs."""

    machine: str  # a hash
    pid: int
    start_ticks: int


class Measurements(Record, frozen=True):
    run_id: str
    setup: Setup = field(default_factory=Setup)
    machine: Machine = field(default_factory=Machine)
    startup: Window = field(default_factory=Window)
    windows: list[Window] = []
    sites: dict[str, Site] = {}
    loaders: list[Loader] = []
    batch_shapes: str = ""
    batch_bytes: int | None = None  # the mean
    recent_exchanges_s: list[tuple[float, float]] = []  # own work and wait, between gradient exchanges
    cards: list[Card] = []  # that the run trains on
    unused_cards: list[str] = []
    gpu_memory: GpuMemory | None = None
    rank: int = 0
    world_size: int = 1
    ranks: list[RankSummary] = []
    silent_ranks: list[int] = []  # that reported at first, and then no more
    finished: bool = False
    error: str | None = None  # the type of the exception that ended the run
    out_of_memory_shapes: str | None = None
    missing: list[str] = []  # what could not be measured, and why
    own_cost_share: float | None = None
    ignore: list[str] = []
    periods: list[Period] = []  # after start-up
    open_step: OpenStep | None = None
    suspended_s: float = 0.0
    suspended_steps: int = 0  # left out of the windows
    busy_thread: BusyThread | None = None  # the script's busiest beside the training thread
    is_inference: bool = False
    start_up: StartUp = field(default_factory=StartUp)  # `startup` has the first steps' phases
    job_s: float = 0.0  # since the process's start, or the end of its last run
    stall: Stall | None = None  # that lasts, or that an error ended
    ended_stalls_s: list[float] = []
    stalled_s: float = 0.0
    stalled_steps: int = 0  # left out of the windows
    traces: list[str] = []  # the files that all this was read from, if no doctor watched the run
    profile: Profile | None = None  # of this rank's trace, or of the capture
    is_deep: bool = False  # a capture was asked for
    capture: Capture | None = None
    graph_breaks: list[GraphBreak] = []
    script: str = ""  # its file's name, or the module's
    process: Process | None = None
    report_gap_s: float | None = None  # from one report to the next, while the run lasts
    taken_at: str | None = None
    version: int = 1

    @property
    def left_out_steps(self) -> int:
        return self.suspended_steps + self.stalled_steps + (self.capture.steps if self.capture else 0)

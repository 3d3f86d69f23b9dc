"""The figures of one run that several rules need, each worked out once."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property

from .._records.advice import StepTimes
from .._records.measurements import Measurements
from .._records.names import BETWEEN_STEP_PHASES, COMPUTE_PHASES, FETCH, PHASES
from .._records.window import Window
from .feeds import Feed
from .gpu_time import gpu_time
from .lines import Line, step_lines

# Workers' start-up and the system's own chores are not counted as anyone's, and add up to this.
_UNACCOUNTED_CORES = 0.3


def host_times_s(window: Window) -> dict[str, float]:
    return {phase: window.host_s.get(phase, 0.0) / max(1, window.steps) for phase in PHASES}


def step_times_s(window: Window) -> dict[str, float]:
    """On the device's timeline where there is one."""
    gpu = gpu_time(window)
    return gpu.step_s if gpu else host_times_s(window)


def as_ms(seconds: dict[str, float]) -> StepTimes:
    phases_ms = {phase: round(seconds[phase] * 1e3, 4) for phase in PHASES}
    return StepTimes(total=round(sum(phases_ms.values()), 4), **phases_ms)


class Case:
    """The run's current stage, after start-up. Times in seconds are a step's, unless named otherwise."""

    def __init__(
        self, measured: Measurements, windows: list[Window], whole: Window, pause: Callable[[], None]
    ) -> None:
        self.measured = measured
        self.setup, self.machine = measured.setup, measured.machine
        self.windows, self.whole, self.steps = windows, whole, whole.steps
        self.pause = pause
        self.modelled_s: float | None = None  # the what-if model's step without any cure
        self.gpu = gpu_time(whole)
        self.host_s = host_times_s(whole)
        self.step_s = self.gpu.step_s if self.gpu else self.host_s
        self.total_s = whole.wall_s / whole.steps
        self.compute_s = sum(self.step_s[phase] for phase in COMPUTE_PHASES)
        self.between_s = sum(self.step_s[phase] for phase in BETWEEN_STEP_PHASES)
        self.on_cpu = self.setup.device == "cpu"
        self.trainee = "training" if self.on_cpu else "GPU"
        self.held_up = "holding up training" if self.on_cpu else "holding up the GPU"

    @cached_property
    def lines(self) -> list[Line]:
        return step_lines(self.whole, self.measured.sites)

    @cached_property
    def feeds(self) -> list[Feed]:
        totals, startup = self.whole.loaders, self.measured.startup.loaders
        return [
            Feed(loader, totals[loader.name], self.whole, self.cores, loader.name in startup)
            for loader in self.measured.loaders
            if loader.name in totals
        ]

    @property
    def train_feed(self) -> Feed | None:
        return max((feed for feed in self.feeds if feed.trains), key=lambda feed: feed.wait_s, default=None)

    @property
    def unseen_wait_s(self) -> float:
        """Spent waiting for loaders that the doctor can't look into."""
        seen_s = sum(feed.wait_s for feed in self.feeds if feed.trains and feed.seen_inside)
        return max(0.0, self.step_s[FETCH] - seen_s)

    def cpu_rate(self, field: str) -> float:
        """In cores."""
        cpu = self.whole.cpu
        return float(getattr(cpu, field) / cpu.seconds) if cpu and cpu.seconds > 0 else 0.0

    @cached_property
    def cores_used(self) -> float:
        with_workers = {loader.name for loader in self.measured.loaders if loader.num_workers}
        workers_s = sum(
            t.cpu_s + t.pool_cpu_s for name, t in self.whole.loaders.items() if name in with_workers
        )
        return self.cpu_rate("process_s") + workers_s / self.whole.wall_s

    @property
    def sharing_ranks(self) -> int:
        """The ranks that run on this one's cores. A scheduler may give each its own."""
        machine = self.machine
        return 1 if machine.allowed_cores * machine.local_ranks <= machine.cores else machine.local_ranks

    @property
    def foreign_cores(self) -> float:
        """Taken by other jobs, among the cores that this one may use."""
        foreign = self.cpu_rate("machine_s") - self.cores_used * self.sharing_ranks
        return foreign if foreign > _UNACCOUNTED_CORES * self.sharing_ranks else 0.0

    @cached_property
    def cores(self) -> float:
        """What this rank and its workers can have."""
        machine = self.machine
        # The scheduler shares a busy machine fairly, so other jobs never take it all.
        cores = (
            max(machine.allowed_cores - self.foreign_cores, machine.allowed_cores / 2) / self.sharing_ranks
        )
        if machine.quota_cores:
            cores = min(cores, machine.quota_cores / machine.local_ranks)
        return max(cores, min(self.cores_used, machine.allowed_cores), 0.1)

    def recurring_s(self, seconds_in: Callable[[Window], float]) -> float:
        """A cost a step, without a single event that makes up most of it."""
        amounts = [seconds_in(window) for window in self.windows]
        total_s, largest_s = sum(amounts), max(amounts)
        return (
            total_s - largest_s if len(amounts) >= 3 and largest_s > 0.6 * total_s else total_s
        ) / self.steps

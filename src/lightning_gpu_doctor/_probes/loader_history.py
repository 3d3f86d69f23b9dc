"""What is known of each of the run's DataLoaders, across epochs and generations of workers."""

from __future__ import annotations

import statistics
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

import psutil
from msgspec import Struct
from msgspec.structs import replace

from .._clock import time
from .._records.measurements import Load, Loader, WorkerTotals
from .._records.names import TRAIN
from .construction import Clues
from .interruptions import tolerating
from .lines import SiteTable
from .loader_settings import describe
from .loading import BatchCost, Times
from .objects import stored
from .timeline import Epoch
from .totals import OpenLoader, OpenWindow, add_reading

_MAX_LOADERS_PER_ROLE = 4
_RECENT_LOADS = 256
_WORKER_SETTINGS = ("num_workers", "prefetch_factor", "persistent_workers", "pin_memory", "in_order")


class EpochLoader:
    """The loader behind an epoch. It gets its history once the epoch's role is known."""

    def __init__(self, loader: Any, registry: LoaderRegistry) -> None:
        self.settings = describe(loader)
        self.loader = weakref.ref(loader)
        self.iterator: Callable[[], Any] = lambda: None
        self.registry = registry
        self.history: LoaderHistory | None = None
        self.fetched = 0
        self.queue_due = 0  # the fetch before which the queue's length is read next
        self.first_samples_s: list[float] = []
        self.worker_start_s: float | None = None
        self.in_background = False
        self.expected_length: int | None = None
        self.clues = Clues(id(loader), id(stored(loader, "dataset")), type(loader).__name__)


class LoaderHistory:
    def __init__(self, name: str) -> None:
        self.name = name
        self.settings = Loader(name)
        self.loader: Any = lambda: None
        self.epoch: Any = lambda: None
        self.length: int | None = None
        self.opened: EpochLoader | None = None  # the latest
        self.pids: dict[int, tuple[int, float]] = {}  # each with the time at which it was alive
        self._worker_starts_s: deque[float] = deque(maxlen=16)
        self.memory_bytes: dict[int, int] = {}
        self.threads: int | None = None
        self._cores: set[int] = set()
        self._workers: dict[int, list[float]] = {}
        self._recent: deque[Times] = deque(maxlen=_RECENT_LOADS)
        self._openers: deque[Times] = deque(maxlen=16)
        self._slowest: tuple[float, int] | None = None
        self._first_samples_s: deque[float] = deque(maxlen=16)
        self._usual_samples_s: deque[float] = deque(maxlen=64)

    def add(self, cost: BatchCost, summed_s: Times, opened: EpochLoader, steady: bool) -> None:
        if cost.process:
            self.pids[cost.worker] = cost.process[0], time.time()
            self._cores.update(cost.process[1])
        first_s, usual_s = cost.sample_s or (cost.times_s[-1][0],) * 2
        if cost.opens_pass:
            if opened.worker_start_s is not None and not opened.first_samples_s:
                self._worker_starts_s.append(opened.worker_start_s)
            opened.first_samples_s.append(first_s)
            if len(opened.first_samples_s) == self.settings.num_workers:
                self._first_samples_s.append(min(opened.first_samples_s))
        else:
            self._usual_samples_s.append(usual_s)
        if not steady:
            return
        seconds, cpu_s, runqueue_s = summed_s
        amounts = (len(cost.times_s), cpu_s, runqueue_s, seconds - cpu_s - runqueue_s)
        sums = self._workers.get(cost.worker, [0.0] * 4)
        self._workers[cost.worker] = [a + b for a, b in zip(sums, amounts, strict=True)]
        # A first batch may include warming up.
        (self._openers if cost.opens_pass else self._recent).extend(cost.times_s)
        if cost.slowest and not cost.opens_pass and (self._slowest is None or cost.slowest > self._slowest):
            self._slowest = cost.slowest

    def record(self) -> Loader:
        workers = []
        for worker in range(self.settings.num_workers):
            batches, *seconds = self._workers.get(worker, [0.0] * 4)
            cpu_s, queued_s, blocked_s = (round(value, 4) for value in seconds)
            workers.append(
                WorkerTotals(
                    int(batches), cpu_s, queued_s, max(0.0, blocked_s), self.memory_bytes.get(worker)
                )
            )
        return replace(
            self.settings,
            name=self.name,
            length=self.length,
            in_background=bool(self.opened and self.opened.in_background),
            expected_length=self.opened.expected_length if self.opened else None,
            worker_cores=len(self._cores) or None,
            worker_threads=self.threads,
            workers=workers,
            recent=[
                Load(round(seconds - runqueue_s, 6), round(max(0.0, seconds - cpu_s - runqueue_s), 6))
                for seconds, cpu_s, runqueue_s in self._recent.copy() or self._openers.copy()
            ],
            slowest_sample=str(self._slowest[1]) if self._slowest else None,
            unqueued_share=self._unqueued_share(),
            worker_start_s=round(statistics.median(starts_s), 5)
            if (starts_s := self._worker_starts_s.copy())
            else None,
        )

    def _unqueued_share(self) -> float | None:
        """A pass's very first read meets no queue. That tells only where reads are otherwise even."""
        usual_s = sorted(self._usual_samples_s.copy())
        if not self._first_samples_s or len(usual_s) < 4:
            return None
        quick_s, median_s = usual_s[len(usual_s) // 4], usual_s[len(usual_s) // 2]
        return (
            statistics.median(self._first_samples_s.copy()) / median_s if quick_s > 0.7 * median_s else None
        )


class LoaderRegistry:
    """Gives a loader the same name in every epoch, even when the script builds it anew."""

    def __init__(self, sites: SiteTable, begin_period: Callable[[str, list[Loader], str], None]) -> None:
        self.sites = sites
        self._begin_period = begin_period
        self.histories: list[LoaderHistory] = []
        self.probes_s = 0.0  # the CPU time of all workers' stack samplers
        self.was_suspended: Callable[[float, float], bool] = lambda at_s, asleep_s: False
        self._turn = 0

    def history_of(self, epoch: Epoch) -> LoaderHistory:
        opened: EpochLoader = epoch.loader
        if epoch.role is None and not opened.fetched:  # made early, and nothing tells yet for what
            return LoaderHistory("")
        history, role = opened.history, epoch.role or TRAIN
        # It may have been taken for validation while batches were skipped.
        if history is None or not history.name.startswith(role):
            history = opened.history = self._history_for(opened, role)
            history.loader, history.epoch, history.opened = opened.loader, weakref.ref(epoch), opened
        return history

    def forget(self) -> None:
        for history in self.histories:
            if history.opened is not None:
                history.opened.history = None
        self.histories = []

    def _history_for(self, opened: EpochLoader, role: str) -> LoaderHistory:
        known, settings = self._match(opened, role), opened.settings
        if known is None:
            history, change = LoaderHistory(_name(role, len(self._of_role(role)))), ""
            self.histories = [*self.histories, history]
        elif change := _change(known, settings) if role == TRAIN else "":
            history = LoaderHistory(known.name)  # the earlier workers say nothing of these
            self.histories = [history if other is known else other for other in self.histories]
        else:
            history = known
        history.settings = settings
        if change or (known is None and history.name == TRAIN):
            self._begin_period("steady", [replace(h.settings, name=h.name) for h in self.histories], change)
        return history

    def _of_role(self, role: str) -> list[LoaderHistory]:
        return [history for history in self.histories if history.name.startswith(role)]

    def _match(self, opened: EpochLoader, role: str) -> LoaderHistory | None:
        same_role, loader, settings = self._of_role(role), opened.loader(), opened.settings
        for history in same_role:
            if loader is not None and history.loader() is loader:
                return history
        for history in same_role:
            epoch, is_gone = history.epoch(), history.loader() is None
            if history.settings == settings and (is_gone or epoch is None or epoch.exhausted):
                return history
        for history in same_role:
            old = history.settings
            if history.loader() is None and (old.dataset, old.batch_size) == (
                settings.dataset,
                settings.batch_size,
            ):
                return history  # built again, with other settings for its workers
        return same_role[-1] if len(same_role) >= _MAX_LOADERS_PER_ROLE else None

    def totals(self, epoch: Epoch, window: OpenWindow) -> OpenLoader:
        name = self.history_of(epoch).name
        return window.loaders[name] if name else OpenLoader()

    def poll_one_worker(self) -> float | None:
        """Read the next worker's memory, which is slow. Returns the training workers' total."""
        workers = [(history, *entry) for history in self.histories for entry in list(history.pids.items())]
        if not workers:
            return None
        self._turn += 1
        history, worker, (pid, alive_at_s) = workers[self._turn % len(workers)]
        with tolerating(psutil.Error, OSError, AttributeError):
            known_pid, process = history.pids.pop(worker), psutil.Process(pid)
            if process.create_time() <= alive_at_s + 1:  # or it is another process, with a dead worker's pid
                history.pids.setdefault(worker, known_pid)
                if private_bytes := process.memory_full_info().uss:
                    history.memory_bytes[worker] = private_bytes
                    history.threads = max(history.threads or 0, process.num_threads())
        known = [
            history for history in self.histories if history.name.startswith(TRAIN) and history.memory_bytes
        ]
        sums = [
            statistics.fmean(history.memory_bytes.values()) * history.settings.num_workers
            for history in known
        ]
        return sum(sums) if sums else None


def _name(role: str, number: int) -> str:
    return f"{role}[{number}]" if number else role


def _change(history: LoaderHistory, settings: Loader) -> str:
    pairs = ((name, getattr(history.settings, name), getattr(settings, name)) for name in _WORKER_SETTINGS)
    changes = [f"`{name}` went from {old} to {new}" for name, old, new in pairs if old != new]
    return f"{history.name} loader's {' and '.join(changes)}" if changes else ""


class Fetch(Struct, gc=False):
    """One call of `iter` or `next` on a loader."""

    epoch: Epoch
    kind: str  # "iter", "first", "next", "end", or "drop" for one that is given up before its end
    seconds: float
    sampler_s: float
    ready: int | None = None
    samples: int = 0

    def add_to(self, window: OpenWindow) -> None:
        opened: EpochLoader = self.epoch.loader
        history = opened.registry.history_of(self.epoch)
        totals = window.loaders[history.name] if history.name else OpenLoader()
        sums = totals.sums
        sums["sampler_s"] += self.sampler_s
        if self.kind == "end":
            history.length = opened.fetched
        if self.kind in ("end", "drop"):
            sums["closing_s"] += self.seconds
            return
        if history.name == TRAIN:
            window.sums["samples"] += self.samples
        if self.kind != "next":
            sums["opening_s"] += self.seconds
            sums["opening_sampler_s"] += self.sampler_s
            sums["passes"] += self.kind == "first"
        sums["fetches"] += self.kind != "iter"
        if self.ready is not None:
            add_reading(totals.gauges, "ready", self.ready)


class BatchLoaded(Struct, gc=False):
    epoch: Epoch
    cost: BatchCost

    def add_to(self, window: OpenWindow) -> None:
        cost, registry = self.cost, self.epoch.loader.registry
        seconds, cpu_s, runqueue_s = map(sum, zip(*cost.times_s, strict=True))
        if registry.was_suspended(cost.sent_s, seconds - cpu_s):
            return
        history = registry.history_of(self.epoch)
        history.add(cost, (seconds, cpu_s, runqueue_s), self.epoch.loader, steady=window.first_step > 0)
        totals = registry.totals(self.epoch, window)
        sums, loads = totals.sums, len(cost.times_s)
        sums["loads"] += loads
        sums["load_s"] += seconds
        sums["cpu_s"] += cpu_s
        sums["runqueue_s"] += runqueue_s
        sums["pool_cpu_s"] += cost.pool_cpu_s
        sums["pin_s"] += cost.pin_s
        registry.probes_s += cost.probe_s
        # In these, the metered batch stands for those that were only timed.
        sums["collate_s"] += min(seconds, loads * cost.collate_s)
        sums["pack_s"] += loads * cost.pack_s
        sums["receive_s"] += loads * cost.receive_s
        sums["batch_bytes"] += loads * cost.batch_bytes
        sums["batch_parts"] += loads * cost.parts
        if cost.opens_pass and cost.worker == 0:
            sums["opening_load_s"] += seconds
        for tokens, padding_share in cost.fillings:
            add_reading(totals.gauges, "tokens", tokens)
            add_reading(totals.gauges, "padding", padding_share)
        for sample in cost.stacks:
            registry.sites.add(totals.lines, sample.site, sample.time)

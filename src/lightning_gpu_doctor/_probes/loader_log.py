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

from .._records.measurements import Load, Loader, WorkerTotals
from .._records.names import TRAIN
from .._records.window import LoaderTotals, Window
from .interruptions import tolerating
from .lines import SiteTable
from .loader_settings import describe
from .loading import BatchCost, Times
from .notes import read_into
from .timeline import Visit

_MOST_LOADERS_A_ROLE = 4
_RECENT_LOADS = 256


class Pass:
    """The loader behind a visit. It gets its log once the visit's role is known."""

    def __init__(self, loader: Any, book: LoaderBook) -> None:
        self.settings = describe(loader)
        self.loader = weakref.ref(loader)
        self.iterator: Callable[[], Any] = lambda: None
        self.book = book
        self.log: LoaderLog | None = None
        self.fetched = 0
        self.queue_due = 0  # the fetch before which the queue's length is read next
        self.first_samples_s: list[float] = []


class LoaderLog:
    def __init__(self, name: str) -> None:
        self.name = name
        self.settings = Loader(name)
        self.loader: Any = lambda: None
        self.visit: Any = lambda: None
        self.length: int | None = None
        self.pids: dict[int, int] = {}
        self.memory_bytes: dict[int, int] = {}
        self.threads: int | None = None
        self._cores: set[int] = set()
        self._workers: dict[int, list[float]] = {}
        self._recent: deque[Times] = deque(maxlen=_RECENT_LOADS)
        self._openers: deque[Times] = deque(maxlen=16)
        self._slowest: tuple[float, int] | None = None
        self._first_samples_s: deque[float] = deque(maxlen=16)
        self._usual_samples_s: deque[float] = deque(maxlen=64)

    def add(self, cost: BatchCost, summed_s: Times, opened: Pass, steady: bool) -> None:
        if cost.process:
            self.pids[cost.worker] = cost.process[0]
            self._cores.update(cost.process[1])
        first_s, usual_s = cost.sample_s or (cost.times_s[-1][0],) * 2
        if cost.opens_pass:
            opened.first_samples_s.append(first_s)
            if len(opened.first_samples_s) == self.settings.num_workers:
                self._first_samples_s.append(min(opened.first_samples_s))
        else:
            self._usual_samples_s.append(usual_s)
        if not steady:
            return
        seconds, cpu_s, runqueue_s = summed_s
        amounts = (len(cost.times_s), cpu_s, runqueue_s, max(0.0, seconds - cpu_s - runqueue_s))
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
                WorkerTotals(int(batches), cpu_s, queued_s, blocked_s, self.memory_bytes.get(worker))
            )
        return replace(
            self.settings,
            name=self.name,
            length=self.length,
            worker_cores=len(self._cores) or None,
            worker_threads=self.threads,
            workers=workers,
            recent=[
                Load(round(seconds - runqueue_s, 6), round(max(0.0, seconds - cpu_s - runqueue_s), 6))
                for seconds, cpu_s, runqueue_s in self._recent.copy() or self._openers.copy()
            ],
            slowest_sample=str(self._slowest[1]) if self._slowest else None,
            unqueued_share=self._unqueued_share(),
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


class LoaderBook:
    """Gives a loader the same name in every epoch, even when the script builds it anew."""

    def __init__(self, sites: SiteTable) -> None:
        self.sites = sites
        self.logs: list[LoaderLog] = []
        self.probes_s = 0.0  # the CPU time of all workers' stack samplers
        self._turn = 0

    def log_of(self, visit: Visit) -> LoaderLog:
        opened: Pass = visit.loader
        if opened.log is None:
            opened.log = log = self._match(opened, visit.role or TRAIN)
            log.settings, log.loader, log.visit = opened.settings, opened.loader, weakref.ref(visit)
        return opened.log

    def _match(self, opened: Pass, role: str) -> LoaderLog:
        same_role = [log for log in self.logs if log.name.startswith(role)]
        for log in same_role:
            if log.loader() is opened.loader() is not None:
                return log
        for log in same_role:
            in_use = log.visit() is not None and not log.visit().exhausted and log.loader() is not None
            if log.settings == opened.settings and not in_use:
                return log
        if len(same_role) >= _MOST_LOADERS_A_ROLE:
            return same_role[-1]
        self.logs.append(LoaderLog(f"{role}[{len(same_role)}]" if same_role else role))
        return self.logs[-1]

    def totals(self, visit: Visit, window: Window) -> LoaderTotals:
        name = (visit.loader.log or self.log_of(visit)).name
        totals = window.loaders.get(name)
        if totals is None:
            totals = window.loaders[name] = LoaderTotals()
        return totals

    def poll_one_worker(self) -> float | None:
        """Read the next worker's memory, which is slow. Returns the training workers' total."""
        workers = [(log, *entry) for log in self.logs for entry in list(log.pids.items())]
        if not workers:
            return None
        self._turn += 1
        log, worker, pid = workers[self._turn % len(workers)]
        with tolerating(psutil.Error, OSError, AttributeError):
            process = psutil.Process(pid)
            if private_bytes := process.memory_full_info().uss:
                log.memory_bytes[worker] = private_bytes
                log.threads = max(log.threads or 0, process.num_threads())
        known = [log for log in self.logs if log.name.startswith(TRAIN) and log.memory_bytes]
        sums = [statistics.fmean(log.memory_bytes.values()) * log.settings.num_workers for log in known]
        return sum(sums) if sums else None


class Fetch(Struct, gc=False):
    """One call of `iter` or `next` on a loader."""

    visit: Visit
    kind: str  # "iter", "first", "next" or "end"
    seconds: float
    sampler_s: float
    ready: int | None

    def add_to(self, window: Window) -> None:
        opened: Pass = self.visit.loader
        totals = opened.book.totals(self.visit, window)
        totals.sampler_s += self.sampler_s
        if self.kind == "end":
            totals.closing_s += self.seconds
            opened.book.log_of(self.visit).length = opened.fetched
            return
        if self.kind != "next":
            totals.opening_s += self.seconds
            totals.opening_sampler_s += self.sampler_s
        totals.passes += self.kind == "first"
        totals.fetches += self.kind != "iter"
        if self.ready is not None:
            read_into(totals, "ready", self.ready)


class Loaded(Struct, gc=False):
    visit: Visit
    cost: BatchCost

    def add_to(self, window: Window) -> None:
        cost, book = self.cost, self.visit.loader.book
        seconds, cpu_s, runqueue_s = map(sum, zip(*cost.times_s, strict=True))
        log = book.log_of(self.visit)
        log.add(cost, (seconds, cpu_s, runqueue_s), self.visit.loader, steady=window.first_step > 0)
        totals = book.totals(self.visit, window)
        loads = len(cost.times_s)
        totals.loads += loads
        totals.load_s += seconds
        totals.cpu_s += cpu_s
        totals.runqueue_s += runqueue_s
        totals.pool_cpu_s += cost.pool_cpu_s
        totals.pin_s += cost.pin_s
        book.probes_s += cost.probe_s
        # In these, the metered batch stands for those that were only timed.
        totals.collate_s += min(seconds, loads * cost.collate_s)
        totals.pack_s += loads * cost.pack_s
        totals.receive_s += loads * cost.receive_s
        totals.batch_bytes += loads * cost.batch_bytes
        totals.batch_parts += loads * cost.parts
        if cost.opens_pass and cost.worker == 0:
            totals.opening_load_s += seconds
        if cost.padding is not None:
            read_into(totals, "padding", cost.padding)
        for sample in cost.stacks:
            book.sites.add(totals.lines, sample.site, sample.time)

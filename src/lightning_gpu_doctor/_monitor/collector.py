"""The background thread that samples the training thread and the machine, and folds finished steps."""

from __future__ import annotations

import contextlib
import math
import threading
from collections import deque
from collections.abc import Callable, Iterator

from .._clock import time
from .._probes import stacks, threads
from .._probes.guard import Guard
from .._probes.host import HostProbe
from .._probes.lines import Sampled, SiteTable
from .._probes.loader_history import LoaderRegistry
from .._probes.notes import Readings
from .._probes.prefetching import Prefetching
from .._probes.recorder import Recorder
from .._probes.scheduler import RunQueue
from .._probes.suspension import CapturedSteps, StalledSteps, Suspensions
from .._probes.timeline import Epoch, Step, Timeline
from .._records import names
from .._records.measurements import OpenStep
from .._records.window import Window
from .own_cost import OwnCost, Pacer

_SAMPLER = "the stack sampler"
# A chore's first gap in seconds, its share of the run's age after that, and its longest gap.
_CHORE_GAPS = {"fold": (0.1, 0.05, 0.5), "host": (0.25, 0.1, 8.0), "slow": (0.5, 0.3, 30.0)}
_MIN_NAP_S, _MAX_NAP_S = 0.1, 1.0
_STEPS_PER_NAP = 1000
# No line of a quicker step can be worth a warning, so there is no hurry to sample it.
_QUICKEST_TO_BLAME_S = 0.0015
# Beyond this backlog, folding stops making way for training, so that memory stays bounded.
_MAX_BACKLOG_STEPS = 2000
_MAX_KEPT_STEPS = 20_000  # should the thread be gone
_LOCK_TIMEOUT_S = 10.0


class Collector:
    """Create it on the training thread."""

    def __init__(self, timeline: Timeline, guard: Guard, cost: OwnCost) -> None:
        self.inbox: deque[Step] = deque(maxlen=_MAX_KEPT_STEPS)
        self.new_windows: deque[Window] = deque(maxlen=512)  # for the curves
        self._lock = threading.RLock()  # a signal handler may ask for the report while it is held
        self.sites = SiteTable()
        self._started_s = self._restarted_s = timeline.mark.host_s
        self.recorder = Recorder(self.sites, self._started_s, self.new_windows.append)
        self.registry = LoaderRegistry(self.sites, lambda *period: self.recorder.begin_period(*period))
        self.sampler = guard.run(
            _SAMPLER, stacks.StackSampler, lambda mark: mark.phase in (names.FORWARD, names.OTHER)
        )
        self.runqueue = RunQueue()
        self.prefetching = Prefetching(timeline)
        self.suspensions, self.stalled, self.captured = Suspensions(), StalledSteps(), CapturedSteps()
        self.registry.was_suspended = self.suspensions.spans
        self.on_sample: Callable[[stacks.Sample], None] = lambda sample: None
        self.host = guard.run("reading the machine", HostProbe, self.runqueue)
        self.looks_closely = False  # while a finding rests on samples
        self.timeline, self._guard, self._cost = timeline, guard, cost
        self._training_since_s: float | None = None
        self._due_s = dict.fromkeys(_CHORE_GAPS, 0.0)
        self._was_suspended = False  # during the sample that is being taken
        self._stop = threading.Event()
        self._thread = threads.Thread(lambda: guard.run("sampling", self._run))

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Held while the recorder, the sites or the registry change.

        Its holder may be in a finalizer of the user's, or left behind by a fork, so the wait has an end.
        """
        if not self._lock.acquire(timeout=_LOCK_TIMEOUT_S):
            raise RuntimeError("another of the doctor's threads is stuck")
        try:
            yield
        finally:
            self._lock.release()

    def age_s(self) -> float:
        """Since the end of the first step."""
        return 0.0 if self._training_since_s is None else time.perf_counter() - self._training_since_s

    def open_step(self) -> OpenStep:
        step, mark = self.timeline.step, self.timeline.mark
        sites = (note.sample.site for note in step.notes[:-64:-1] if isinstance(note, Sampled))
        return OpenStep(
            round(time.perf_counter() - step.marks[0].host_s, 6), mark.final_phase(), next(sites, None)
        )

    def trains_on(self, epoch: Epoch) -> bool:
        loader = epoch.loader and epoch.loader.loader()
        return loader is not None and any(
            history.name.startswith(names.TRAIN) and history.loader() is loader
            for history in self.registry.histories
        )

    def ends_first_epoch(self) -> bool:
        opened = next((h.opened for h in self.registry.histories if h.name == names.TRAIN), None)
        if opened is None:
            return False
        length = opened.fetched if opened.iterator() is None else opened.expected_length
        return length is not None and length - 1 <= self.timeline.steps <= length

    def restart(self, keeps_time: bool) -> None:
        """Forget the steps so far. With `keeps_time`, they were an evaluation before the first step."""
        with self.locked():
            self._restarted_s = self.timeline.step.marks[0].host_s
            self._started_s = self._started_s if keeps_time else self._restarted_s
            self.recorder = Recorder(self.sites, self._started_s, self.new_windows.append)
            self.recorder.begin_with(names.VALIDATION, self._restarted_s - self._started_s)
            self.registry.forget()
            self.new_windows.clear()
            self.stalled, self.suspensions.seconds, self.suspensions.steps = StalledSteps(), 0.0, 0
            self.timeline.steps, self._training_since_s = 0, None

    def start(self) -> None:
        if not self._thread.started and not self._stop.is_set():
            self._thread.start()

    def abandon(self) -> None:
        self._stop.set()

    def stop(self) -> None:
        """Stop sampling. Call it before the last step is cut, so that its notes are not lost."""
        self._stop.set()
        self._thread.join(2.0)
        if self.sampler:
            self._guard.run("closing the stack sampler", self.sampler.close)
        if self._training_since_s is not None:
            self._poll_host()
        self._guard.run("closing the scheduler's file", self.runqueue.close)

    def fold(self, pace: Pacer | None = None) -> None:
        inbox = self.inbox
        while inbox:
            with self.locked():
                for _ in range(min(16, len(inbox))):
                    step = inbox.popleft()
                    self._cost.note_step(step)
                    if step.marks[0].host_s < self._restarted_s:  # the device had held it back
                        continue
                    self._guard.run("the recorder", self._record, step)
            if pace and len(inbox) < _MAX_BACKLOG_STEPS:
                pace()

    def _record(self, step: Step) -> None:
        if not (self.captured.takes(step) or self.stalled.takes(step) or self.suspensions.takes(step)):
            self.recorder.add(step)

    def _run(self) -> None:
        while not self._stop.is_set():
            if self._training_since_s is None or self.sampler is None or _SAMPLER in self._guard.failures:
                self._idle(0.02)
                continue
            age_s = self.age_s()
            too_quick = self.timeline.steps * _QUICKEST_TO_BLAME_S > age_s > 0.2
            gap_s = stacks.interval_s(math.inf) if too_quick else stacks.interval_s(age_s, self.looks_closely)
            gap_s *= self._cost.thinning
            self._was_suspended = False
            self.suspensions.before_sleep()
            sample = self._guard.run(_SAMPLER, self.sampler.sample, gap_s, self.timeline, "mark", self._idle)
            self._after_sleep(0.0)
            if sample and not self._stop.is_set() and not self._was_suspended:
                self.timeline.note(Sampled(sample, self.sites))
                self.on_sample(sample)
                self._guard.run("sampling the prefetching thread", self.prefetching.sample, gap_s)
            self._chores()

    def _idle(self, seconds: float) -> None:
        end_s = time.perf_counter() + seconds
        while (left_s := end_s - time.perf_counter()) > 0 and not self._stop.is_set():
            self.suspensions.before_sleep()
            nap_s = self._nap_s()
            self._stop.wait(min(left_s, nap_s))
            self._after_sleep(min(left_s, nap_s))
            if left_s > nap_s or self._training_since_s is None or _SAMPLER in self._guard.failures:
                self._chores()
        self.suspensions.before_sleep()  # the sampler sleeps a little more

    def _nap_s(self) -> float:
        """Steps that wait to be folded take 3 kB each, so very quick ones get shorter naps."""
        step_s = self.age_s() / max(1, self.timeline.steps)
        return min(_MAX_NAP_S, max(_MIN_NAP_S, _STEPS_PER_NAP * step_s))

    def _after_sleep(self, planned_s: float) -> None:
        if self.suspensions.after_sleep(planned_s):
            self._was_suspended = True
            if self.host:  # its next reading would span the gap
                self._guard.run("reading CPU use", self.host.cpu_use, self._cost.background_s)

    def _chores(self) -> None:
        threads.hide()
        age_s = self.age_s()
        if not self._is_due("fold", age_s) and len(self.inbox) < _STEPS_PER_NAP / 2:
            return
        self.fold(Pacer())
        self._cost.note_this_thread()
        self._cost.workers_s = self.registry.probes_s
        if not self.timeline.steps:
            return
        if self._training_since_s is None:
            self._training_since_s = time.perf_counter()
        self._cost.review(age_s)
        if self._is_due("host", age_s):
            self._poll_host()
        if self._is_due("slow", age_s):
            if workers_bytes := self._guard.run("reading the workers' memory", self.registry.poll_one_worker):
                self.timeline.note(Readings({names.WORKERS_BYTES: workers_bytes}))
            if self.host and (disks := self._guard.run("reading the disks", self.host.disks)):
                self.timeline.note(Readings(disks))

    def _is_due(self, chore: str, age_s: float) -> bool:
        now_s = time.perf_counter()
        if now_s < self._due_s[chore]:
            return False
        first_s, share_of_age, last_s = _CHORE_GAPS[chore]
        self._due_s[chore] = now_s + min(last_s, max(first_s, share_of_age * age_s))
        return True

    def _poll_host(self) -> None:
        if self.host is None:
            return
        if use := self._guard.run("reading CPU use", self.host.cpu_use, self._cost.background_s):
            self.timeline.note(use)
        if memory := self._guard.run("reading memory use", self.host.memory):
            self.timeline.note(Readings(memory))

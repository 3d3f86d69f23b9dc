"""The background thread that diagnoses the run from time to time, and publishes the result."""

from __future__ import annotations

import contextlib
import os
import threading
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from msgspec.structs import replace

from .._clock import time
from .._diagnosis import curves, rank_summary
from .._diagnosis.diagnose import diagnose
from .._outputs import remote, terminal
from .._probes.guard import Guard, cause_of
from .._probes.interruptions import tolerating
from .._probes.threads import Thread, within
from .._records.advice import Advisory
from .._records.measurements import Measurements
from .._records.report import Report
from .._records.window import no_pause
from .axis import Points, StepAxis
from .collector import Collector
from .console import Outbox
from .own_cost import OwnCost, Pacer
from .ranks import RankExchange
from .trackers import Trackers
from .writer import Writer

_FIRST_REPORTS_S = (1.0, 5.0, 10.0, 20.0)
_MIN_GAP_S = 30.0
_GAP_OVER_COST = 1000
_CURVES_EVERY_S = (5.0, 15.0)  # at first, and at most
# Rank 0 reports a little later than the others, so that it finds their summaries.
_RANK_ZERO_DELAY_S = 1.0
_EARLIEST_WARNING_S = 15.0
_LAST_WRITE_TIMEOUT_S = 10.0
_LAST_UPLOAD_S = 8.0
_TURN_TIMEOUT_S = 2.0
_HURRIED_WRITE_S = 3.0


class Publisher:
    def __init__(
        self,
        measure: Callable[[], Measurements],
        collector: Collector,
        guard: Guard,
        outbox: Outbox,
        cost: OwnCost,
        axis: StepAxis,
        alert: Callable[[Advisory], None],
    ) -> None:
        self.trackers = Trackers(guard)
        self.is_guest = False  # the run is one of inference
        self.ranks: RankExchange | None = None
        self.files: deque[tuple[str, bytes]] = deque(maxlen=1)  # to keep beside the report
        self.latest_scalars: dict[str, float] | None = None
        self._measure, self._collector, self._guard = measure, collector, guard
        self._outbox, self._cost, self._alert = outbox, cost, alert
        self._writing = threading.RLock()
        self._writer: Writer | None = None
        self._axis, self._own_step = axis, 0
        self._points = Points(axis)
        self._gap_s = _MIN_GAP_S
        self._curves = curves.Curves()
        self._suspected: set[tuple[str, str | None]] = set()
        self._raised: dict[tuple[str, str | None], str] = {}  # their titles
        self._final: Report | None = None
        self._opened, self._stop = threading.Event(), threading.Event()
        self._ending = False
        self._thread: Thread | None = None
        self._hurried: Thread | None = None

    @property
    def folder(self) -> str | None:
        return self._writer.location if self._writer else None

    def start(self, log_dir: str | None, run_id: str, writes: bool, remark: str) -> None:
        def run() -> None:
            if writes:
                self._open(log_dir, run_id)
                if self._writer:
                    self._outbox.say(f"GPU Doctor is writing to {self._writer.location}{remark}")
            self._opened.set()
            self._guard.run("reporting during the run", self._report_until_stopped)
            self._stop.wait()
            self._guard.run("writing the last report", self._write_final)

        if writes and log_dir and remote.is_url(log_dir):
            with tolerating(ImportError, ValueError):  # the writer says so
                remote.import_driver(log_dir)  # a worker that is forked during an import inherits its lock
        self._thread = Thread(run)
        self._thread.start()
        self._opened.wait(0.5)  # a slow folder only delays the announcement

    def report(self, pause: Callable[[], None] = no_pause, exchange: bool = False, **changes: Any) -> Report:
        measurements = replace(self._measure(), report_gap_s=round(self._gap_s), **changes)
        report = diagnose(measurements, pause, self._guard.run)
        ranks = self.ranks
        if ranks is None:
            return report
        own = rank_summary.summarize(report, pause)
        if exchange:
            ranks.exchange(own, measurements.finished)
        if measurements.rank or (own is None and not ranks.summaries()):
            return report
        missing = list(measurements.missing)
        if ranks.failure:
            missing.append(f"The other ranks' summaries could not be read ({cause_of(ranks.failure)}).")
        summaries = rank_summary.shortened([*filter(None, [own]), *ranks.summaries()])
        merged = replace(measurements, ranks=summaries, silent_ranks=ranks.silent_ranks(), missing=missing)
        return diagnose(merged, pause, self._guard.run)

    def publish(self, log_dir: Callable[[], str | None], run_id: str, **changes: Any) -> Report:
        """Diagnose and write at once. `changes` are to the measurements."""
        report = self.report(**changes)
        self._ending |= report.measurements.finished and os.getpid() != 1  # which outlives SIGTERM

        def write() -> None:
            with self._turn():
                if not self._stop.is_set():
                    self._open(log_dir() if self._writer is None else None, run_id)
                    self._write(report, no_pause)
                    if self._writer and self._ending:
                        self._writer.close(_HURRIED_WRITE_S)

        # What stalls a job may well be the disk that holds its logs.
        if self._hurried is None or not self._hurried.is_alive():
            self._hurried = within(_HURRIED_WRITE_S, lambda: self._guard.run("writing at once", write))
        return report

    def alert_unraised(self, report: Report) -> None:
        for advisory in _warnings(report).values():
            if (advisory.code, advisory.target) not in self._raised:
                self._alert(advisory)

    def finish(self, log_dir: str | None, run_id: str, writes: bool) -> Report | None:
        """Diagnose the whole run on the calling thread, and wait a while for it to be written."""
        self._ending = True
        try:
            self._final = self._guard.run("the last diagnosis", self.report, no_pause, True)
        finally:
            self._stop.set()
        if self._thread is not None:
            self._thread.join(_LAST_WRITE_TIMEOUT_S)
            if self._thread.is_alive():
                self._guard.complain(
                    "the log folder", "The log folder is so slow that the report is unfinished."
                )
        elif writes or self._writer:
            self._open(log_dir, run_id)
            self._guard.run("writing the last report", self._write_final)
        if self._final is not None:
            self._guard.run("raising advisories", self._raise_warnings, self._final)
        self.trackers.wait()
        return self._final

    def abandon(self) -> None:
        self._stop.set()
        if self.ranks is not None:
            self.ranks.abandon()

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        """Keeps an older report from replacing a newer one. Its holder may hang in a write, so it expires."""
        has_it = self._writing.acquire(timeout=_TURN_TIMEOUT_S)
        try:
            yield
        finally:
            if has_it:
                self._writing.release()

    def _open(self, log_dir: str | None, run_id: str) -> None:
        self._writer = self._writer or self._guard.run(
            "opening the log folder", Writer, log_dir, run_id, self._guard, self.is_guest
        )

    def _report_until_stopped(self) -> None:
        delay_s = _RANK_ZERO_DELAY_S if self.ranks and self._writer else 0.0
        due_s, curves_due_s = _FIRST_REPORTS_S[0], _CURVES_EVERY_S[0]
        while not self._stop.wait(max(0.05, min(due_s + delay_s, curves_due_s) - self._collector.age_s())):
            age_s, started_s = self._collector.age_s(), time.thread_time()
            if self._ending:
                continue
            if age_s >= due_s + delay_s:
                with self._turn():
                    report = self.report(pace := Pacer(), exchange=True)
                    self._write(report, pace)
                self._collector.looks_closely = any(advisory.locations for advisory in report.advisories)
                if age_s >= _FIRST_REPORTS_S[2]:
                    self._raise_warnings(report, confirmed_only=True)
                # Ranks keep to one beat whatever their diagnosis costs, or they would seem silent.
                cost_s = 0.0 if self.ranks and not self._writer else time.thread_time() - started_s
                self._gap_s = max(_MIN_GAP_S, min(_GAP_OVER_COST * cost_s, 2 * self._gap_s))
                later_s = due_s + self._gap_s
                due_s = next((s for s in _FIRST_REPORTS_S if s > age_s), max(later_s, age_s + 1))
            elif age_s >= curves_due_s:
                with self._turn():
                    self._write(None, Pacer())
            if age_s >= curves_due_s:
                curves_due_s = age_s + min(max(_CURVES_EVERY_S[0], age_s / 4), _CURVES_EVERY_S[1])
            self._cost.note_this_thread()

    def _write_final(self) -> None:
        with self._turn():
            self._write(self._final, no_pause)
            if self._writer:
                self._writer.close(_LAST_UPLOAD_S)

    def _write(self, report: Report | None, pause: Callable[[], None]) -> None:
        windows, writer, age_s = self._collector.new_windows, self._writer, self._collector.age_s()
        if writer is None:
            windows.clear()
            return
        while self.files:
            writer.add_file(*self.files.popleft())
        while windows:
            window = windows.popleft()
            periods = self._collector.recorder.periods
            self._own_step = max(self._own_step, window.last_axis_step)
            if scalars := self._guard.run("drawing the curves", self._curves.scalars, window, periods):
                self._points.add(scalars, self._own_step, age_s)
                self.latest_scalars = scalars
            pause()
        if report is not None and (of_run := curves.run_scalars(report)):
            self._points.add(of_run, self._own_step, age_s)
        for scalars, step in self._points.take(age_s, self._ending):
            writer.add_scalars(scalars, step)
            pause()
        if report is not None:
            writer.add_report(report, self._axis.place(self._own_step), pause)
            self._guard.run("sending advisories to the loggers", self.trackers.send, report)
        writer.flush()

    def _raise_warnings(self, report: Report, confirmed_only: bool = False) -> None:
        """While the run lasts, a finding has to stand, or be gone, in two diagnoses in a row."""
        found = _warnings(report)
        for key, advisory in found.items():
            confirmed = key in self._suspected and self._collector.age_s() >= _EARLIEST_WARNING_S
            if key not in self._raised and (confirmed or not confirmed_only):
                self._raised[key] = advisory.title
                self._alert(advisory)
                text = terminal.warning_text(advisory)
                # At the end the summary follows at once, with the details.
                self._outbox.warn(text if confirmed_only else text.splitlines()[0])
        for key in [key for key in self._raised if key not in found]:
            if key not in self._suspected or not confirmed_only:
                self._outbox.say(terminal.withdrawal_text(self._raised.pop(key)))
        self._suspected = set(found)


def _warnings(report: Report) -> dict[tuple[str, str | None], Advisory]:
    """Without a stall, which the lookout announces itself."""
    return {(a.code, a.target): a for a in report.advisories if a.severity != "info" and a.code != "stalled"}

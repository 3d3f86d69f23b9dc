"""One report's life: when it begins, what it says of the run, and how it ends."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .._outputs import terminal
from .._probes.guard import Guard, cause_of
from .._records.advice import Advisory
from .._records.measurements import Measurements
from .._records.report import Report
from . import console, ranks
from .alerts import Alerts
from .axis import StepAxis
from .collector import Collector
from .measuring import new_run_id
from .own_cost import OwnCost
from .publisher import Publisher


def name_of(error: BaseException | None) -> str | None:
    if error is None:
        return None
    if type(error).__name__ == "SIGTERMException":  # Lightning's, and a `SystemExit` without a status
        return "SIGTERM"
    return None if isinstance(error, SystemExit) and not error.code else type(error).__name__


def is_out_of_memory(error: BaseException | None) -> bool:
    return "OutOfMemory" in type(error).__name__ or (
        isinstance(error, RuntimeError) and "out of memory" in cause_of(error)
    )


class Reporting:
    """A monitor has one, and a second if training follows a long run of inference."""

    def __init__(
        self,
        measure: Callable[[Measurements], Measurements],
        log_dir: Callable[[], str | None],
        alert: Callable[[Advisory], None],
        parts: tuple[Collector, Guard, console.Outbox, OwnCost, StepAxis, Alerts],
    ) -> None:
        self.run_id = new_run_id()
        self.begun = self.is_inference = False
        self.rank, self.world_size = 0, 1
        self.final: Report | None = None
        self._log_dir, self._alert = log_dir, alert
        self._collector, self._guard, self._outbox, self._cost, _, self._alerts = parts
        self._ending: dict[str, Any] = {}
        self.publisher = Publisher(lambda: measure(self._identity()), *parts[:5], self._alert_once)

    @property
    def folder(self) -> str | None:
        return self.publisher.folder

    def begin(self, remark: str) -> None:
        """By now the script has set up its ranks, loggers and compiler."""
        self.begun = True
        self._take_position()
        if self.world_size > 1:
            self._guard.run("the exchange between ranks", self._join_ranks)
        start = self.publisher.start
        self._guard.run("reporting", start, self._log_dir(), self.run_id, self.rank == 0, remark)
        self._outbox.deliver()

    def finish(self, error: str | None, out_of_memory_shapes: str | None = None) -> None:
        """Write the last report and print the summary."""
        self._ending = {"finished": True, "error": error, "out_of_memory_shapes": out_of_memory_shapes}
        if not self.begun:
            self._take_position()
        log_dir = None if self.begun else self._log_dir()
        self.final = self.publisher.finish(log_dir, self.run_id, writes=self.rank == 0)
        if text := self._summary(self.final):
            self._outbox.say(text)
        self._outbox.deliver()
        self._alerts.wait()

    def publish_now(self, **changes: Any) -> Report:
        """On any thread, while the training thread may be stuck."""
        if not self.begun:
            self._take_position()
        self._collector.fold()
        return self.publisher.publish(self._log_dir, self.run_id, **changes)

    def last_words(self, error: str | None) -> None:
        """The process is about to end. Nothing is stopped or restored, and no rank is waited for."""
        if self.rank == 0 or self.folder:
            report = self.publish_now(finished=True, error=error)
            self.publisher.alert_unraised(report)
            if text := self._summary(report):
                console.say_now(text)
            self._alerts.wait()

    def _summary(self, report: Report | None) -> str | None:
        if report is None:
            return None
        return self._guard.run("the summary", terminal.summary, report, self.folder, console.width())

    def _alert_once(self, advisory: Advisory) -> None:
        if self.rank == 0:
            self._alert(advisory)

    def _identity(self) -> Measurements:
        return Measurements(
            self.run_id,
            rank=self.rank,
            world_size=self.world_size,
            is_inference=self.is_inference,
            **self._ending,
        )

    def _take_position(self) -> None:
        self.rank, self.world_size = ranks.position()
        self._outbox.muted = self.rank > 0
        self.publisher.is_guest = self.is_inference

    def _join_ranks(self) -> None:
        self.publisher.ranks = ranks.RankExchange(ranks.job_store(), self.rank, self.world_size, self._cost)

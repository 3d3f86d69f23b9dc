"""With `to_loggers`, sends the advisories as text to W&B and MLflow, on a thread of its own."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterable
from typing import Any

from .._outputs import markdown, terminal
from .._outputs.privacy import scrubber
from .._probes.guard import Guard
from .._probes.objects import attributes
from .._probes.threads import Thread
from .._records.report import Report
from .writer import findings_of

_TAG = "gpu_doctor/advisories"
_MAX_TAG_CHARACTERS = 5000  # MLflow's limit
_LAST_SEND_S = 5.0


class Trackers:
    def __init__(self, guard: Guard) -> None:
        self._guard = guard
        self._senders: dict[str, Callable[[Report], None]] = {}  # by the tracker's name
        self._findings: object = None
        self._sending: Thread | None = None

    def find(self, loggers: Iterable[object]) -> None:
        """On the training thread, since MLflow's active run is each thread's own."""
        if run := getattr(sys.modules.get("wandb"), "run", None):
            self._senders["W&B"] = functools.partial(_to_wandb, run)
        if (mlflow := sys.modules.get("mlflow")) and (active := mlflow.active_run()):
            self._senders["MLflow"] = functools.partial(_to_mlflow, mlflow.MlflowClient(), active.info.run_id)
        for fields in map(attributes, loggers):  # Lightning's has a client of its own
            if (client := fields.get("_mlflow_client")) and (run_id := fields.get("_run_id")):
                self._senders["MLflow"] = functools.partial(_to_mlflow, client, run_id)

    def send(self, report: Report) -> None:
        """Only news. While a call hangs, all but the last report are passed over."""
        earlier, findings = self._sending, findings_of(report)
        is_busy = earlier is not None and earlier.is_alive() and not report.measurements.finished
        if not self._senders or findings == self._findings or is_busy:
            return

        def run() -> None:
            if earlier is not None:
                earlier.join(_LAST_SEND_S / 2)
            for name, sender in self._senders.copy().items():
                self._guard.run(f"sending advisories to {name}", sender, report)

        self._findings, self._sending = findings, Thread(run)
        self._sending.start()

    def wait(self) -> None:
        if self._sending is not None:
            self._sending.join(_LAST_SEND_S)


def _text(report: Report) -> str:
    return "\n".join(map(scrubber(), terminal.advisories_text(report).splitlines()))


def _to_wandb(run: Any, report: Report) -> None:
    """The summary has no step, so the script's own stay as they are."""
    if not attributes(run).get("_is_finished"):
        run.summary.update({_TAG: _text(report), "gpu_doctor/verdict": report.verdict})


def _to_mlflow(client: Any, run_id: str, report: Report) -> None:
    client.set_tag(run_id, _TAG, _text(report)[:_MAX_TAG_CHARACTERS])
    client.set_tag(run_id, "gpu_doctor/verdict", report.verdict)
    client.log_text(run_id, markdown.render(report), "gpu_doctor/report.md")

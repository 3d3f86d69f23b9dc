"""The doctor's real timeline, device clock, recorder and diagnosis, on a clock that the caller drives."""

from __future__ import annotations

from collections.abc import Callable

from simulated_gpu.device import BusyTime

from lightning_gpu_doctor._diagnosis.diagnose import diagnose
from lightning_gpu_doctor._probes.device_clock import DeviceClock, Events
from lightning_gpu_doctor._probes.lines import SiteTable
from lightning_gpu_doctor._probes.notes import Readings
from lightning_gpu_doctor._probes.recorder import Recorder
from lightning_gpu_doctor._probes.timeline import Step, Timeline
from lightning_gpu_doctor._records.measurements import Card, Measurements, Setup
from lightning_gpu_doctor._records.names import GPU_BUSY_SHARE
from lightning_gpu_doctor._records.report import Report

# As on a live run: NVML is first asked half a second after the first step, then four times a second.
_NVML_SETTLE_S = 0.5
_NVML_GAP_S = 0.25
_NVML_PERIOD_S = 1 / 6


class OfflineDoctor:
    """`busy` is seen only as NVML would report it. Without it there is no utilization, as under MIG."""

    def __init__(self, events: Events, now: Callable[[], float], busy: BusyTime | None) -> None:
        self.timeline = Timeline(self._on_step, now)
        self.clock = DeviceClock(events, now)
        self.timeline.on_mark = self.clock.on_mark
        self._recorder = Recorder(SiteTable(), now(), lambda window: None)
        self._now, self._busy = now, busy
        self._nvml_due_s: float | None = None

    def end_step(self) -> None:
        now_s = self._now()
        due_s = self._nvml_due_s or now_s + _NVML_SETTLE_S
        while self._busy is not None and due_s <= now_s:
            end_s = due_s // _NVML_PERIOD_S * _NVML_PERIOD_S
            share = self._busy.between(end_s - _NVML_PERIOD_S, end_s) / _NVML_PERIOD_S
            self.timeline.note(Readings({GPU_BUSY_SHARE: round(share, 2)}))
            due_s += _NVML_GAP_S
        self._nvml_due_s = due_s
        self.timeline.step.backward_calls = self.timeline.step.optimizer_calls = 1
        self.timeline.cut(1, self.timeline.steps + 1)

    def finish(self, card: str) -> Report:
        for step in self.clock.abandon():
            self._recorder.add(step)
        self._recorder.flush()
        startup, windows = self._recorder.snapshot()
        return diagnose(
            Measurements(
                "offline",
                Setup(device="cuda"),
                startup=startup,
                windows=windows,
                cards=[Card(card)],
                finished=True,
            )
        )

    def _on_step(self, step: Step) -> None:
        self.clock.submit(step)
        for finished in self.clock.finished_steps():
            self._recorder.add(finished)

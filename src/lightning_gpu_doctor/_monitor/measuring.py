"""Puts what a run's probes have measured into one record. Any thread may ask."""

from __future__ import annotations

import os
from typing import Any

from msgspec.structs import replace

from .._clock import time
from .._outputs.process import this_process
from .._probes.guard import Guard
from .._probes.script_code import namespace_of
from .._probes.set_at import SetAtFinder
from .._records.job import StartUp
from .._records.measurements import VERSION, Loader, Machine, Measurements
from .._records.names import INFERENCE
from .collector import Collector
from .devices import DeviceWatch
from .facts import Facts
from .own_cost import OwnCost

_SET_AT = "finding where loaders are built"


def new_run_id() -> str:
    return f"{time.strftime('%Y-%m-%dT%H-%M-%S')}-{os.urandom(2).hex()}"


def utc_now() -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S+00:00", time.gmtime())


def script_name() -> str:
    """Without its folder and arguments, which differ from run to run and may hold secrets."""
    main = namespace_of("__main__")
    module = getattr(main.get("__spec__"), "name", None)
    return str(module or os.path.basename(main.get("__file__") or "")).encode(errors="replace").decode()


class Measuring:
    def __init__(
        self, collector: Collector, devices: DeviceWatch, facts: Facts, guard: Guard, cost: OwnCost
    ) -> None:
        self.local_ranks: int | None = None
        self._collector, self._devices, self._facts = collector, devices, facts
        self._guard, self._cost = guard, cost
        self._set_at = SetAtFinder()
        self._script = guard.run("naming the script", script_name) or ""

    def note_script(self) -> None:
        """On the training thread, while the script's frames are there."""
        self._guard.run(_SET_AT, self._set_at.note_script)

    def take(self, run: Measurements, has_begun: bool, is_live: bool) -> Measurements:
        """`run` holds what only its monitor knows: its name and ranks, its start and its end."""
        collector, devices, guard = self._collector, self._devices, self._guard
        with collector.locked():
            startup, windows = collector.recorder.snapshot()
            sites = collector.sites.sites()
            loaders = [(history.record(), history.opened) for history in collector.registry.histories]
            exchanges_s, periods = list(collector.recorder.recent_exchanges_s), collector.recorder.periods
        host, cards = collector.host, devices.cards()
        setup = self._facts.setup(devices.kind, cards)
        machine = host and guard.run("reading the machine", host.machine, run.world_size, self.local_ranks)
        return replace(
            run,
            setup=setup,
            machine=machine or Machine(os.cpu_count() or 1, os.cpu_count() or 1, sees_runqueue=False),
            start_up=self._with_grouping(run.start_up),
            startup=startup,
            windows=windows,
            sites=sites,
            loaders=[
                self._placed(loader, opened.clues, setup.framework, run.is_inference)
                for loader, opened in loaders
                if opened
            ],
            batch_shapes=self._facts.batch_description(),
            batch_bytes=self._facts.mean_batch_bytes(),
            recent_exchanges_s=exchanges_s,
            cards=cards,
            unused_cards=devices.unused_cards,
            gpu_memory=devices.memory.record() if devices.memory else None,
            missing=[
                *filter(None, [devices.missing() if has_begun else None]),
                *guard.failures.copy().values(),
            ],
            own_cost_share=self._cost.share(),
            periods=periods,
            open_step=collector.open_step() if is_live else None,
            suspended_s=round(collector.suspensions.seconds, 3),
            suspended_steps=collector.suspensions.steps,
            stalled_s=round(collector.stalled.seconds, 3),
            stalled_steps=collector.stalled.steps,
            busy_thread=guard.run("reading the threads", host.threads.busiest) if host else None,
            script=self._script,
            process=guard.run("naming the process", this_process),
            taken_at=utc_now(),
            version=VERSION,
        )

    def _placed(self, loader: Loader, clues: Any, framework: str, is_inference: bool) -> Loader:
        sought = replace(loader, name=f"{INFERENCE} {loader.name}") if is_inference else loader
        return replace(loader, set_at=self._guard.run(_SET_AT, self._set_at.find, sought, clues, framework))

    def _with_grouping(self, start_up: StartUp) -> StartUp:
        if not any(line.scans_lengths and line.seconds >= 1 for line in start_up.lines):
            return start_up
        return replace(start_up, grouping_set_at=self._guard.run(_SET_AT, self._set_at.find_grouping))

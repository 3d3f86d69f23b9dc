"""One run's life cycle. Its public members are all that an integration may use."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
from msgspec.structs import replace

from .._clock import time
from .._probes.compiler import hide_from_compiler
from .._probes.frames import stack_of
from .._probes.guard import Guard
from .._probes.interpreter import CollectionProbe, CompileProbe
from .._probes.loaders import LoaderProbe, Loop
from .._probes.no_grad import NoGradProbe
from .._probes.objects import attributes
from .._probes.patches import Observer, Patches
from .._probes.timeline import DROPPED, Step, Timeline
from .._records.measurements import Framework, Measurements
from .._records.report import Report
from . import capture, console
from .alerts import Alerts
from .axis import StepAxis
from .collector import Collector
from .devices import DeviceWatch
from .facts import Facts
from .measuring import Measuring
from .options import Options
from .own_cost import OwnCost
from .reporting import Reporting, is_out_of_memory, name_of
from .watchers import Watchers

# A quicker step has hardly compiled anything, so few of those ask.
_QUICKEST_COMPILE_S = 0.04
_STEPS_PER_COMPILE_POLL = 32
# A shorter pass without gradients may be an evaluation that training follows, and gets no report yet.
_INFERENCE_REPORT_AFTER_S = 15.0
_MIN_INFERENCE_STEPS = 4
_COLLECTIONS = "watching garbage collection"
_count_graph_nodes: Callable[[], int] = getattr(torch.autograd, "_get_sequence_nr", int)


class Monitor:
    """Create it on the training thread, and call it there."""

    def __init__(self, options: Options, framework: Framework) -> None:
        self.options, self.framework = options, framework
        self.thread_id = threading.get_ident()
        self.live = True
        self.begun = self.is_inference = False
        self.updates = 0
        self._find_log_dir: Callable[[], str | None] = lambda: None
        self._step_hooks: list[Callable[[], None]] = []
        self._outbox = console.Outbox()
        self._cost = OwnCost()
        self.guard = Guard(self._outbox.warn)
        self.patches = Patches(self.guard, self.thread_id)
        self._facts = Facts(framework)
        self.timeline = Timeline(self._on_first_step)
        self.axis = StepAxis(self.timeline)
        self.loggers: list[object] = []  # a trainer's, for `to_loggers`
        self._collector = Collector(self.timeline, self.guard, self._cost)
        self._devices = DeviceWatch(
            self.timeline, self._collector.inbox.append, self.guard, self._cost, options.nvtx
        )
        self._measuring = Measuring(self._collector, self._devices, self._facts, self.guard, self._cost)
        self._alerts = Alerts()
        self._reporting = self._new_reporting()
        self.note_batch = functools.partial(
            self.guard.run, "reading the batch's shapes", self._facts.note_batch
        )
        self._compiles = self.guard.run("watching torch.compile", CompileProbe, self.timeline)
        self._collections: CollectionProbe | None = None
        self.no_grad = NoGradProbe(self.timeline, _count_graph_nodes)
        self._is_fetching: Callable[[], bool] = lambda: False
        self._graph_nodes = _count_graph_nodes()
        self._has_optimizer = self._finished = False
        self._capturing: capture.Capturing | None = None
        self._watchers = Watchers(self, self._collector, self._devices, self.guard, self._alerts)

    def start(self, loop: Loop) -> None:
        def sampling() -> tuple[float, float]:
            return self._collector.age_s(), self._cost.thinning

        self.guard.run("hiding from torch.compile", hide_from_compiler)
        collector = self._collector
        loaders = LoaderProbe(
            self.timeline, collector.registry, collector.runqueue, collector.prefetching, self.guard, sampling
        )
        self.guard.run("the DataLoader probe", loaders.install, self.patches, loop)
        self._is_fetching = loaders.is_fetching
        self.guard.run("watching `no_grad`", self.no_grad.install, self.patches)
        collector.on_sample = self.no_grad.hear
        self._collections = self.guard.run(_COLLECTIONS, CollectionProbe, self.timeline, self.patches)
        if self._collections and self._collector.sampler:
            self._collector.sampler.collected_at = self._collections.ran_at
        self._watchers.follow(loaders, loop.follows_fetches, self.patches, self._last_words)
        self._prepare_capture()

    def watch_for_stalls(self) -> None:
        """Already before the first step."""
        self._watchers.start()

    def describe(self, **setup: Any) -> None:
        """What the framework says of the run, as fields of `Setup`."""
        self._facts.update(**setup)

    def set_local_ranks(self, ranks: int) -> None:
        self._measuring.local_ranks = ranks

    def find_log_dir_with(self, find: Callable[[], str | None]) -> None:
        """It is asked at the first backward pass, when the script has opened its loggers."""
        self._find_log_dir = find

    def add_options(self, options: Options) -> None:
        self.options = options.over(self.options)
        self._prepare_capture()

    def add_step_hook(self, hook: Callable[[], None]) -> None:
        """It is called on the training thread, after each training step, until the run ends."""
        self._step_hooks.append(hook)

    def note_fetch(self) -> None:
        """The caller has just taken a training batch, so the loop around it is the training loop."""
        if self._collector.sampler:
            self._collector.sampler.sites.note_fetch(stack_of(self.thread_id))

    def note_cards(self, indices: list[int]) -> None:
        self._devices.notice_cards(indices)

    def start_range(self, name: str) -> int | None:
        return self._devices.start_range(name)

    def end_range(self, range_id: int) -> None:
        self._devices.end_range(range_id)

    def timing(self, phase: str, span: str | None = None) -> Observer:
        """Counts the calls that it hears of as a phase."""
        enter, leave = self.timeline.enter, self.timeline.leave
        return Observer(lambda args, kwargs: enter(phase, span), lambda depth, result, error: leave(depth))

    @property
    def report(self) -> Report:
        if self._reporting.final is None:
            self._collector.fold()
        return self._reporting.final or self._reporting.publisher.report()

    @property
    def rank(self) -> int:
        return self._reporting.rank

    @property
    def has_inferred(self) -> bool:
        return self.is_inference and self.timeline.steps >= _MIN_INFERENCE_STEPS

    @property
    def folder(self) -> str | None:
        return self._reporting.folder

    def take_scalars(self) -> dict[str, float] | None:
        """The newest point of the curves, once, if the user wants it in their own loggers too."""
        publisher = self._reporting.publisher
        scalars, publisher.latest_scalars = publisher.latest_scalars, None
        return scalars if self.options.to_loggers else None

    def begin(self) -> None:
        """From now on the run has a report. Training's begins by itself, at the first backward pass."""
        if not self.begun:
            self.begun = True
            self.guard.run("sampling", self._collector.start)
            self._measuring.note_script()
            is_counted = self.framework in ("lightning", "transformers")
            self.guard.run("following the loss's axis", self.axis.listen, self.patches, is_counted)
            self._find_trackers()
            self._reporting.begin(" (no GPU in use, so no GPU figures)" * (self._devices.kind == "cpu"))

    def begin_inference(self) -> None:
        """Before its first step's end."""
        self.is_inference = self._reporting.is_inference = True
        self.guard.run("finding the device", self._devices.notice_in_use)
        self._measuring.note_script()

    def turn_to_training(self) -> None:
        """The steps so far were no training. They become a part of start-up, unless they have a report."""
        if had_report := self.begun:
            self._collector.fold()
            self._reporting.finish(None)
            self._watchers.begin_again()
        self._collector.restart(keeps_time=not had_report)
        if had_report:
            self._reporting = self._new_reporting()
        self.begun = self.is_inference = self._reporting.is_inference = False

    def before_backward(self, loss: Any) -> None:
        timeline, facts = self.timeline, self._facts
        timeline.step.backward_calls += 1
        if not self.begun:
            self.guard.run("finding the device", self._devices.notice, loss)
            self.begin()
        if timeline.mark.host_s >= facts.loss_due_s and not (self._capturing and self._capturing.is_on):
            self.guard.run("reading the set-up", facts.note_loss, loss)
        if self._devices.accelerator:
            timeline.step.shapes = facts.shapes
            self._devices.before_backward()

    def note_optimizer(self, optimizer: Any) -> None:
        self.timeline.step.optimizer_calls += 1
        if id(optimizer) not in self._facts.gradients.optimizers_read:
            self.guard.run("reading the optimizer", self._read_optimizer, optimizer)

    def end_step(self, axis_step: int | None = None) -> None:
        started_s, timeline = time.perf_counter(), self.timeline
        step = timeline.step
        step.shapes = self._facts.shapes
        self.updates += step.optimizer_calls > 0
        nodes = _count_graph_nodes()
        step.graph_nodes, self._graph_nodes = nodes - self._graph_nodes, nodes
        step.gauge_s = time.perf_counter() - started_s
        is_slow = started_s - step.marks[0].host_s > _QUICKEST_COMPILE_S
        if (is_slow or not timeline.steps % _STEPS_PER_COMPILE_POLL) and self._compiles:
            self.guard.run("watching torch.compile", self._compiles.poll)
        if self._collections and self._collections.log:
            self.guard.run(_COLLECTIONS, self._collections.poll)
        if self._devices.accelerator:
            self._devices.after_step()
        self.axis.own_step = (self.updates or timeline.steps + 1) if axis_step is None else axis_step
        timeline.cut(1, self.axis.own_step)
        if timeline.steps == 1:
            self._after_first_step()
        if (prefetching := self._collector.prefetching).readings:
            self.guard.run("watching prefetching", prefetching.watch_waits, self.patches, self._is_fetching)
        if self._outbox.waiting:
            self._outbox.deliver()
        if not self.is_inference:
            if self._capturing:
                self._capturing.after_step(step)
            for hook in self._step_hooks:
                hook()
        elif self.begun or self._collector.age_s() >= _INFERENCE_REPORT_AFTER_S:
            self.begin()
            self._watchers.end_start_up()

    def _after_first_step(self) -> None:
        if not self.is_inference:
            self.begin()
            self._watchers.end_start_up()
        self._watchers.note_step()
        self.no_grad.after_first_step()
        self.guard.run("starting NVML's thread", self._devices.start_sampling)

    def stop(self) -> None:
        """End the measurement and take every patch back."""
        if not self.live:
            return
        self.live = False
        self.patches.undo()
        self._watchers.stop(None)
        self.timeline.drop_tail()
        self.timeline.leave(1)
        self.timeline.set_enclosing(None)
        self.timeline.enter(DROPPED)
        if self._collections:
            self.guard.run(_COLLECTIONS, self._collections.poll)
        if self._capturing:
            self._capturing.finish()
        self._devices.stop_sampling()
        self._devices.after_step(final=True)
        self._collector.stop()
        self.timeline.cut(0)
        self._devices.release()
        self._collector.fold()
        with self._collector.locked():
            self.guard.run("the recorder", self._collector.recorder.flush)

    def finish(self, error: BaseException | None = None) -> None:
        """Stop, write the last report and print the summary."""
        if self._finished:
            return
        self._watchers.stop(name_of(error))
        self.stop()
        self._finished = True
        self._find_trackers()
        shapes = self._facts.batch_description() if is_out_of_memory(error) else None
        self._reporting.finish(name_of(error), shapes)

    def publish_stall(self) -> Report:
        return self._reporting.publish_now()

    def leave_out(self, at_s: float, at_prompt: bool = False) -> None:
        collector = self._collector
        if self.timeline.steps:  # start-up is in no mean anyway
            (collector.suspensions.note_prompt if at_prompt else collector.stalled.moments_s.append)(at_s)

    def _last_words(self, error: str | None) -> None:
        if self.live and (self.begun or self.folder or self.has_inferred):
            self._reporting.last_words(error)

    def abandon(self, may_train_later: bool = False) -> None:
        """What must happen even if a run's start or end is cut short. It waits for nothing."""
        self.live = False
        self.patches.undo()
        for part in (self._collector, self._devices, self._reporting.publisher):
            part.abandon()
        self._watchers.release(self.begun, may_train_later)
        self._step_hooks, self._find_log_dir = [], lambda: None  # they hold on to the user's model
        self.loggers = []

    def forget_in_child(self) -> None:
        """A forked process has none of the threads, and must not report the parent's run."""
        self.live, self._finished = False, True
        self.timeline.on_mark = None
        self.patches.undo()

    def _on_first_step(self, step: Step) -> None:
        """A script that only reads a few batches, and never trains, gets no thread."""
        self.timeline.on_step = self._collector.inbox.append
        self.timeline.on_step(step)
        self.guard.run("sampling", self._collector.start)

    def _read_optimizer(self, optimizer: Any) -> None:
        self._facts.note_optimizer(optimizer)
        parameters = optimizer.param_groups[0]["params"]
        if parameters and not self._has_optimizer:
            self._has_optimizer = True
            self.axis.is_resumed = bool(attributes(optimizer).get("state"))
            self._devices.notice(parameters[0])

    def _find_trackers(self) -> None:
        if self.options.to_loggers:
            self.guard.run("finding the trackers", self._reporting.publisher.trackers.find, self.loggers)

    def _prepare_capture(self) -> None:
        if self.options.deep and self._capturing is None:
            self._capturing = capture.Capturing(
                self.timeline,
                self._collector.captured,
                self.guard,
                lambda: self._devices.kind == "cuda",
                lambda name, data: self._reporting.publisher.files.append((name, data)),
            )
            self.guard.run(capture.PART, self._capturing.install, self.patches)

    def _log_dir(self) -> str | None:
        return self.options.log_dir or self.guard.run("finding the log folder", self._find_log_dir)

    def _new_reporting(self) -> Reporting:
        parts = self._collector, self.guard, self._outbox, self._cost, self.axis, self._alerts
        return Reporting(
            self._measure,
            self._log_dir,
            lambda found: self._alerts.send(self.options.listeners, found),
            parts,
        )

    def _measure(self, run: Measurements) -> Measurements:
        run = self._watchers.added_to(replace(run, ignore=sorted(self.options.ignore)))
        run = self._measuring.take(run, self.begun, self.live)
        placed = [replace(one, last_axis_step=self.axis.place(one.last_axis_step)) for one in run.windows]
        run = replace(run, windows=placed)
        return self._capturing.added_to(run) if self._capturing else run

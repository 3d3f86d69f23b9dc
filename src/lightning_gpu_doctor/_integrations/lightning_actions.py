"""Turns the actions that Lightning reports to its profiler into phases."""

from __future__ import annotations

import contextlib
import inspect
from typing import Any, NamedTuple

from .._probes import patch_table
from .._probes.interruptions import tolerating
from .._probes.patches import Answer, Args, Kwargs, Observer, Patches
from .._probes.timeline import Timeline
from .._records.names import BACKWARD, FETCH, FORWARD, OPTIMIZER, OTHER, TRANSFER

_PHASES = {
    "train_dataloader_next": FETCH,
    "batch_to_device": TRANSFER,
    "training_step": FORWARD,
    "backward": BACKWARD,
    "optimizer_step": OPTIMIZER,
    "optimizer_zero_grad": OPTIMIZER,
}
_INFERENCE_PHASES = _PHASES | dict.fromkeys(("validation_step", "test_step", "predict_step"), FORWARD)
# These are part of the phase that they are called in.
_INNER_HOOKS = ("transfer_batch_to_device", "configure_gradient_clipping", "on_save_checkpoint", "state_dict")
_LIGHTNINGS_OWN = ("[Callback]", "[LightningModule]", "[LightningDataModule]", "[Strategy]")
_MAX_ACTIONS = 1024


class _Span(NamedTuple):
    phase: str
    owner: str | None
    depths: list[int]  # of those that are open


class _Timed:
    """The context of an action that is timed."""

    __slots__ = ("_action", "_profiler", "_span", "_stop", "_timeline")

    def __init__(self, timeline: Timeline, span: _Span, profiler: Any, action: str) -> None:
        self._timeline, self._span, self._profiler, self._action = timeline, span, profiler, action
        self._stop = profiler.stop

    def __enter__(self) -> None:
        phase, owner, depths = self._span
        depths.append(self._timeline.enter(phase, owner))

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if depths := self._span.depths:
            self._timeline.leave(depths.pop())
        if self._profiler.stop != self._stop:  # somebody has begun to listen meanwhile
            self._profiler.stop(self._action)


class _Nothing:
    """As `nullcontext`, without its two Python calls. `format` takes any arguments, and gives a false ""."""

    __enter__ = __exit__ = "".format


def _does_nothing(profiler: Any) -> bool:
    """Whether this is Lightning's stand-in for a profiler, which nobody has patched."""
    kind = type(profiler)
    if kind.__name__ != "PassThroughProfiler":
        return False
    methods = (profiler.start, profiler.stop, profiler.profile)
    files = [getattr(getattr(method, "__code__", None), "co_filename", None) for method in methods]
    is_stock = files == [inspect.getfile(kind)] * 2 + [contextlib.__file__]
    return is_stock and profiler.profile.__wrapped__.__globals__["__name__"] == kind.__base__.__module__


def _overrides(subject: Any, hook: str) -> bool:
    """Whether a hook does anything: Lightning calls every one, and most are empty."""
    function = getattr(subject, hook, None)
    module = getattr(function, "__module__", None) or ""
    return function is not None and not module.endswith(
        (".callbacks.callback", ".core.hooks", ".core.module")
    )


class ProfilerTap:
    """Listens in on `trainer.profiler`. It stays the user's own object, with nothing stored on it."""

    def __init__(self, trainer: Any, timeline: Timeline, own_callback: type, trains: bool) -> None:
        self._phases = _PHASES if trains else _INFERENCE_PHASES
        self._trainer, self._timeline, self._own_callback = trainer, timeline, own_callback
        self._profiler = trainer.profiler
        self._spans: dict[str, _Span | None] = {}
        self._answers: dict[str, Answer] = {}  # contexts that cost less than Lightning's generator
        self._may_answer = _does_nothing(self._profiler)

    def install(self, patches: Patches) -> None:
        kind = type(self._profiler)
        patches.apply(patch_table.PROFILER_START, Observer(self._on_start), kind)
        patches.apply(patch_table.PROFILER_STOP, Observer(self._on_stop), kind)
        if self._may_answer:
            patches.apply(patch_table.PROFILER_PROFILE, self._answering(kind), kind)

    def _answering(self, kind: Any) -> Observer:
        """Only as long as `start` and `stop` tell nobody but the doctor."""
        profiler, answers, start, stop = self._profiler, self._answers, kind.start, kind.stop
        own = vars(profiler)

        def before(args: Args, kwargs: Kwargs) -> Answer | None:
            if kind.start is not start or kind.stop is not stop or "start" in own or "stop" in own:
                return None
            return answers.get(args[-1]) if args[0] is profiler and type(args[-1]) is str else None

        return Observer(before)

    def _on_start(self, args: Args, kwargs: Kwargs) -> None:
        action = args[1] if len(args) > 1 else kwargs.get("action_name")
        if args[0] is self._profiler and type(action) is str:
            span = self._spans[action] if action in self._spans else self._learn(action)
            if span is not None:
                span.depths.append(self._timeline.enter(span.phase, span.owner))

    def _on_stop(self, args: Args, kwargs: Kwargs) -> None:
        action = args[1] if len(args) > 1 else kwargs.get("action_name")
        span = self._spans.get(action) if type(action) is str else None
        if span is not None and span.depths and args[0] is self._profiler:
            self._timeline.leave(span.depths.pop())

    def _learn(self, action: str) -> _Span | None:
        span = None
        if len(self._spans) < _MAX_ACTIONS:
            with tolerating(Exception):  # the time then stays with the phase around it
                span = self._span_for(action)
            self._spans[action] = span
            if action.startswith(_LIGHTNINGS_OWN):
                context = _Timed(self._timeline, span, self._profiler, action) if span else _Nothing()
                self._answers[action] = Answer(context)
        return span

    def _span_for(self, action: str) -> _Span | None:
        (subject, _, hook), module = action.rpartition("."), self._trainer.lightning_module
        if hook in self._phases and (subject.startswith("[") or action == "optimizer_step"):
            return _Span(self._phases[hook], None, [])
        if hook in _INNER_HOOKS or not hook.startswith("on_"):
            return None
        if subject.startswith("[Callback]"):
            for callback in self._trainer.callbacks:
                is_it = subject == f"[Callback]{callback.state_key}"
                if is_it and _overrides(callback, hook) and not isinstance(callback, self._own_callback):
                    return _Span(OTHER, type(callback).__name__, [])
        elif subject.startswith("[LightningModule]") and _overrides(module, hook):
            return _Span(OTHER, f"{type(module).__name__}.{hook}", [])
        return None

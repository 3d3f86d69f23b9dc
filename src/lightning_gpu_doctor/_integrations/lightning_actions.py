"""Turns the actions that Lightning reports to its profiler into phases."""

from __future__ import annotations

import contextlib
from typing import Any

from .._probes.patches import Patches, is_tracing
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
# These are part of the phase that they are called in.
_INNER_HOOKS = ("transfer_batch_to_device", "configure_gradient_clipping", "on_save_checkpoint", "state_dict")
_MOST_ACTIONS = 1024


class _Nothing:
    """As `nullcontext`, without its two Python calls. `format` takes any arguments, and gives a false ""."""

    __enter__ = __exit__ = "".format


_NOTHING = _Nothing()


class _Span:
    def __init__(self, timeline: Timeline, phase: str, owner: str | None) -> None:
        self._timeline, self._phase, self._owner = timeline, phase, owner
        self._depths: list[int] = []

    def __enter__(self) -> None:
        self._depths.append(self._timeline.enter(self._phase, self._owner))

    def __exit__(self, kind: object = None, error: object = None, traceback: object = None) -> None:
        if self._depths:
            self._timeline.leave(self._depths.pop())


def _overrides(subject: Any, hook: str) -> bool:
    """Whether a hook does anything: Lightning calls every one, and most are empty."""
    function = getattr(subject, hook, None)
    module = getattr(function, "__module__", None) or ""
    return function is not None and not module.endswith(
        (".callbacks.callback", ".core.hooks", ".core.module")
    )


class ProfilerTap:
    """Listens in on `trainer.profiler`. It stays the user's own object, with nothing stored on it."""

    def __init__(self, trainer: Any, timeline: Timeline, own_callback: type) -> None:
        self._trainer, self._timeline, self._own_callback = trainer, timeline, own_callback
        self._profiler = trainer.profiler
        self._spans: dict[str, Any] = {}

    def install(self, patches: Patches) -> None:
        # Lightning reports some 25 actions a step, so these are written out, without `Patches.wrap`.
        kind, spans = type(self._profiler), self._spans
        own_profile, own_start, own_stop = kind.profile, kind.start, kind.stop

        def profile(profiler: Any, action_name: str) -> Any:
            if is_tracing() or profiler is not self._profiler:
                return own_profile(profiler, action_name)
            return spans.get(action_name) or self._learn(action_name)

        def start(profiler: Any, action_name: str) -> None:
            own_start(profiler, action_name)
            if not is_tracing() and profiler is self._profiler:
                (spans.get(action_name) or self._learn(action_name)).__enter__()

        def stop(profiler: Any, action_name: str) -> None:
            if not is_tracing() and profiler is self._profiler:
                spans.get(action_name, _NOTHING).__exit__(None, None, None)
            own_stop(profiler, action_name)

        patches.on_undo(self._let_go)
        patches.put(kind, "start", start)
        patches.put(kind, "stop", stop)
        if kind.__name__ == "PassThroughProfiler":  # any other's `profile` calls the two above
            patches.put(kind, "profile", profile)

    def _let_go(self) -> None:
        self._trainer = self._profiler = None

    def _learn(self, action: str) -> Any:
        span: Any = _NOTHING
        with contextlib.suppress(Exception):  # the time then stays with the phase around it
            span = self._span_for(action)
        if len(self._spans) < _MOST_ACTIONS:
            self._spans[action] = span
        return span

    def _span_for(self, action: str) -> Any:
        subject, _, hook = action.rpartition(".")
        if hook in _PHASES and (subject.startswith("[") or action == "optimizer_step"):
            return _Span(self._timeline, _PHASES[hook], None)
        if hook in _INNER_HOOKS or not hook.startswith("on_"):
            return _NOTHING
        if subject.startswith("[Callback]"):
            for callback in self._trainer.callbacks:
                is_it = subject == f"[Callback]{callback.state_key}"
                if is_it and _overrides(callback, hook) and not isinstance(callback, self._own_callback):
                    return _Span(self._timeline, OTHER, type(callback).__name__)
        elif subject.startswith("[LightningModule]") and _overrides(self._trainer.lightning_module, hook):
            return _Span(self._timeline, OTHER, f"{type(self._trainer.lightning_module).__name__}.{hook}")
        return _NOTHING

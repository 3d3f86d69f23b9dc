"""Turns the actions that Lightning reports to its profiler into phases."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

from .._probes.patches import is_tracing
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
_NOTHING = contextlib.nullcontext()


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
    """Stands in for `trainer.profiler`, and passes everything on to the user's own."""

    def __init__(self, trainer: Any, timeline: Timeline, own_callback: type) -> None:
        vars(self).update(
            profiler=trainer.profiler,
            _is_idle=type(trainer.profiler).__name__ == "PassThroughProfiler",
            _trainer=trainer,
            _timeline=timeline,
            _own_callback=own_callback,
            _spans={},
        )

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.profiler)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.profiler, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.profiler, name, value)

    def __reduce_ex__(self, protocol: Any) -> Any:
        # A copy of the trainer gets the user's profiler, and needs nothing of ours to load.
        return getattr, (SimpleNamespace(profiler=self.profiler), "profiler")

    def remove(self) -> None:
        if self._trainer.profiler is self:
            self._trainer.profiler = self.profiler

    def profile(self, action: str) -> Any:
        if is_tracing():
            return self.profiler.profile(action)
        span = self._spans.get(action) or self._learn(action)
        return span if self._is_idle else self._both(span, action)

    def start(self, action: str) -> None:
        self.profiler.start(action)
        if not is_tracing():
            (self._spans.get(action) or self._learn(action)).__enter__()

    def stop(self, action: str) -> None:
        if not is_tracing():
            self._spans.get(action, _NOTHING).__exit__(None, None, None)
        self.profiler.stop(action)

    @contextlib.contextmanager
    def _both(self, span: Any, action: str) -> Iterator[Any]:
        with self.profiler.profile(action) as value, span:
            yield value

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

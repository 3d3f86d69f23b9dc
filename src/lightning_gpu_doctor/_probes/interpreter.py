"""Pauses of the whole process: garbage collection and compilation."""

from __future__ import annotations

import gc
import sys
import time

from .notes import Counts
from .patches import Patches
from .timeline import Timeline

_WORTH_NOTING_S = 0.0005


class CollectionProbe:
    def __init__(self, timeline: Timeline, patches: Patches) -> None:
        self._timeline = timeline
        self._started_s = self._unnoted_s = 0.0
        gc.callbacks.append(self._on_collection)
        patches.on_undo(lambda: gc.callbacks.remove(self._on_collection))

    def _on_collection(self, stage: str, info: dict[str, int]) -> None:
        if stage == "start":
            self._started_s = time.perf_counter()
            return
        seconds = time.perf_counter() - self._started_s
        self._unnoted_s += seconds
        if self._unnoted_s >= _WORTH_NOTING_S:
            caller = sys._getframe().f_back
            manual = info["generation"] == 2 and caller is not None and "collect" in caller.f_code.co_names
            self._timeline.note(Counts({"gc_s": self._unnoted_s, "manual_gc_s": seconds if manual else 0.0}))
            self._unnoted_s = 0.0


class CompileProbe:
    """Reads the times that torch.compile keeps of itself."""

    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self._seen = len(self._times_s())

    @staticmethod
    def _times_s() -> list[float]:
        metrics = getattr(sys.modules.get("torch._dynamo.utils"), "compilation_time_metrics", None)
        if not metrics:
            return []
        for key in ("_compile.compile_inner", "_compile.<locals>.compile_inner", "_compile"):
            if key in metrics:
                return metrics[key]  # type: ignore[no-any-return]
        return []

    def poll(self) -> None:
        times_s = self._times_s()
        if len(times_s) != self._seen:
            new_s, self._seen = times_s[self._seen :], len(times_s)
            self._timeline.note(Counts({"compiles": len(new_s), "compile_s": sum(new_s)}))

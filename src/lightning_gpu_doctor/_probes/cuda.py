"""Every call that the doctor makes to `torch.cuda`. None of them waits for the device."""

from __future__ import annotations

import os
import weakref
from typing import Any, NamedTuple

import torch

from .._records.measurements import Card

# CUDA can't be called in a forked process, and an event's destructor calls it. So a DataLoader worker
# that collects a finished run's garbage must find every event still in use.
_events: weakref.WeakSet[Any] = weakref.WeakSet()
_kept_over_fork: list[Any] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=lambda: _kept_over_fork.extend(_events), after_in_parent=_kept_over_fork.clear)


def device_of(tensor: Any) -> tuple[str, int]:
    """Call nothing else here until this has said "cuda": only then has the user initialized CUDA."""
    return tensor.device.type, tensor.device.index or 0


class CudaEvents:
    def __init__(self, index: int) -> None:
        self._index = index
        self.follow_current_stream()

    def follow_current_stream(self) -> None:
        """Events stay on the stream that trains. Those on two streams would be in no order."""
        self._stream = torch.cuda.current_stream(self._index)

    def capturing(self) -> bool:
        return bool(torch.cuda.is_current_stream_capturing())

    def record(self, event: Any | None) -> Any:
        if event is None:
            event = torch.cuda.Event(enable_timing=True)
            _events.add(event)
        event.record(self._stream)
        return event

    def done(self, event: Any) -> bool:
        return bool(event.query())

    def seconds_between(self, start: Any, end: Any) -> float:
        return float(start.elapsed_time(end)) / 1e3


class Allocator(NamedTuple):
    allocated_bytes: int
    peak_bytes: int
    reserved_bytes: int
    fragmented_bytes: int
    retries: int


def allocator(index: int) -> Allocator | None:
    stats = torch.cuda.memory_stats_as_nested_dict(index)
    if not stats:
        return None
    allocated = stats["allocated_bytes"]["all"]
    return Allocator(
        allocated["current"],
        allocated["peak"],
        stats["reserved_bytes"]["all"]["current"],
        stats["inactive_split_bytes"]["all"]["current"],
        stats["num_alloc_retries"],
    )


def card(index: int) -> tuple[Card, str | None]:
    """The card's description, and its UUID where torch tells it."""
    properties = torch.cuda.get_device_properties(index)
    uuid = getattr(properties, "uuid", None)
    described = Card(properties.name, properties.total_memory, (properties.major, properties.minor))
    return described, None if uuid is None else str(uuid)


def start_range(name: str) -> int:
    # Ranges with an id, unlike pushed ones, may overlap the user's own and end on another thread.
    return int(torch.cuda.nvtx.range_start(name))


def end_range(range_id: int) -> None:
    torch.cuda.nvtx.range_end(range_id)

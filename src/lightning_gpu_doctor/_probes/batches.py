"""Reads a batch's shapes, size and padding without changing it."""

from __future__ import annotations

import dataclasses
import re
from collections import UserDict
from typing import Any

import torch

_MOST_PARTS = 64
_MOST_DEPTH = 4
_MASK_NAME = re.compile(r"(^|_)(attention|attn|padding|pad|input|src)_mask$|^mask$")
_TENSOR = torch.Tensor


def arrays(batch: Any, most: int = _MOST_PARTS) -> list[tuple[str, Any]]:
    """The tensors and NumPy arrays in tuples, dicts and dataclasses, with their names."""
    found: list[tuple[str, Any]] = []
    _collect(batch, "", found, most, _MOST_DEPTH)
    return found


def flat_shapes(batch: Any) -> tuple[Any, ...]:
    """A quicker way for a tensor, or a plain container of tensors. Raises TypeError for all else."""
    kind = type(batch)
    if kind is _TENSOR:
        return (batch.shape,)
    if kind is dict:
        return tuple(map(_TENSOR.size, batch.values()))
    if kind is list or kind is tuple:
        return tuple(map(_TENSOR.size, batch))
    raise TypeError(kind)


def _collect(part: Any, name: str, found: list[tuple[str, Any]], most: int, depth: int) -> None:
    if isinstance(part, _TENSOR):
        if not part.is_nested:  # these have no single shape
            found.append((name, part))
        return
    items: Any
    if isinstance(part, (list, tuple)):
        if part and isinstance(part[0], (str, int, float)) and len(part) > 16:
            return
        items = zip(getattr(part, "_fields", None) or [name] * min(len(part), most), part, strict=False)
    elif isinstance(part, dict):
        items = dict.items(part)  # a subclass may load lazily
    elif isinstance(part, UserDict):
        items = part.data.items()
    elif type(part).__name__ == "ndarray":
        found.append((name, part))
        return
    elif dataclasses.is_dataclass(part) or (depth == _MOST_DEPTH and hasattr(part, "__dict__")):
        fields = getattr(part, "__dict__", None)
        items = (fields or {f.name: getattr(part, f.name, None) for f in dataclasses.fields(part)}).items()
    else:
        return
    if depth:
        for key, value in items:
            if len(found) >= most:
                return
            _collect(value, key if isinstance(key, str) else name, found, most, depth - 1)


def byte_count(parts: list[tuple[str, Any]]) -> int:
    return sum(p.numel() * p.element_size() if isinstance(p, _TENSOR) else p.nbytes for _, p in parts)


def describe(names: list[str], shapes: tuple[tuple[int, ...], ...]) -> str:
    pairs = zip(names[:6], shapes, strict=False)
    return ", ".join(f"{name[:40]} {list(shape)}".strip() for name, shape in pairs)


def padding_share(parts: list[tuple[str, Any]]) -> float | None:
    """The share of a batch that is padding, by its mask or its lengths. Only CPU tensors are read."""
    tensors = [(n, p) for n, p in parts if isinstance(p, _TENSOR) and p.device.type == "cpu" and p.numel()]
    for name, mask in tensors:
        if mask.dim() == 2 and _MASK_NAME.search(name):
            filled = mask != 0
            real = ~filled if "pad" in name and not filled[:, 0].any() else filled  # it marks the padding
            changes = int((real[:, 1:] != real[:, :-1]).sum(1).max()) if mask.shape[1] > 1 else 0
            if changes <= 1:  # a mask for masked modelling has holes all over
                return 1 - int(real.sum()) / int(real.numel())
    padded = sorted((p for _, p in tensors if p.dim() >= 2), key=lambda p: -p.numel())[:2]
    for data in padded:
        for name, lengths in tensors:
            if (
                lengths.dim() == 1
                and len(lengths) == len(data)
                and lengths.dtype in (torch.int32, torch.int64)
            ):
                share = _padding_by_lengths(data, lengths.tolist(), named="len" in name)
                if share is not None:
                    return share
    return None


def _padding_by_lengths(data: Any, lengths: list[int], named: bool) -> float | None:
    shortest, longest = min(lengths), max(lengths)
    row = data[lengths.index(shortest)]
    for axis, length in enumerate(row.shape):
        if shortest <= 0 or not (longest == length or (named and longest < length)):
            continue
        if shortest == length:
            return 0.0
        # Class labels can look like lengths. Real padding is constant, and what precedes it is not.
        tail, last = row.narrow(axis, shortest, length - shortest), row.narrow(axis, shortest - 1, 1)
        filler = tail.flatten()[0]
        if bool((tail == filler).all()) and not bool((last == filler).all()):
            return float(1 - sum(lengths) / (len(lengths) * length))
    return None

"""Reads a DataLoader's settings, without running any of the user's code."""

from __future__ import annotations

import multiprocessing
import types
from typing import Any

from torch.utils.data import IterableDataset

from .._records.measurements import Loader

_SPLITTING_LIBRARIES = ("datasets.", "webdataset.", "litdata.", "streaming.")


def _unpicklable_part(loader: Any) -> str | None:
    """Found by name, because pickling a dataset to find out could copy gigabytes."""
    dataset = loader.dataset
    parts = {"collate_fn": loader.collate_fn, "worker_init_fn": loader.worker_init_fn, "dataset": dataset}
    parts |= {f"dataset.{name}": value for name, value in getattr(dataset, "__dict__", {}).items()}
    for label, part in parts.items():
        steps = getattr(part, "__dict__", {}).get("transforms")
        for piece in [part, *(steps if isinstance(steps, list) else [])]:
            piece = getattr(piece, "__dict__", {}).get("lambd", piece)
            piece = piece.func if type(piece).__name__ == "partial" else piece
            name = (piece if isinstance(piece, types.FunctionType) else type(piece)).__qualname__
            if "<lambda>" in name or "<locals>" in name:
                return label
    return None


def _innermost(dataset: Any) -> Any:
    return dataset.dataset if type(dataset).__name__ == "IterableDatasetShard" else dataset


def _shards(dataset: Any) -> int | None:
    dataset = _innermost(dataset)
    if not type(dataset).__module__.startswith("datasets."):  # elsewhere the name may mean anything
        return None
    shards = getattr(dataset, "num_shards", None) or getattr(dataset, "n_shards", None)
    return shards if isinstance(shards, int) else None


def _splits_by_worker(loader: Any) -> bool:
    """Whether the dataset's code, or a function that it names, asks which worker it is in."""
    kind = type(_innermost(loader.dataset))
    if kind.__module__.startswith(_SPLITTING_LIBRARIES):
        return True
    members = [member for base in kind.__mro__ for member in vars(base).values()]
    functions = [f for f in (*members, loader.worker_init_fn) if isinstance(f, types.FunctionType)]
    named = [function.__globals__.get(name) for function in functions for name in function.__code__.co_names]
    functions += [function for function in named if isinstance(function, types.FunctionType)]
    return any("get_worker_info" in function.__code__.co_names for function in functions)


def describe(loader: Any) -> Loader:
    context = loader.multiprocessing_context or multiprocessing
    start_method = context.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]
    iterable = isinstance(loader.dataset, IterableDataset)
    sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    batch_size = loader.batch_size or getattr(sampler, "batch_size", None)
    while type(sampler).__name__.startswith("BatchSampler"):  # torch's, or Accelerate's around it
        sampler = getattr(sampler, "batch_sampler", None) or getattr(sampler, "sampler", None)
    dataset = type(loader.dataset).__name__
    return Loader(
        name="",
        dataset=dataset,
        num_workers=int(loader.num_workers),
        batch_size=batch_size if isinstance(batch_size, int) else None,
        prefetch_factor=int(loader.prefetch_factor or 2),
        persistent_workers=bool(loader.persistent_workers),
        pin_memory=bool(loader.pin_memory),
        in_order=bool(getattr(loader, "in_order", True)),
        iterable=iterable,
        shards=_shards(loader.dataset) if iterable else None,
        splits_by_worker=not iterable or _splits_by_worker(loader),
        sampler=type(sampler).__name__,
        start_method=start_method,
        unpicklable=None if start_method == "fork" else _unpicklable_part(loader),
        distribution="sharded-after-loading" if dataset == "IterableDatasetShard" else None,
    )

"""Looks into the user's objects are bounded, run none of their code, and cost only their own figure."""

import sys

import pytest
import small_jobs
import torch
from torch.utils.data import DataLoader

from lightning_gpu_doctor import watch
from lightning_gpu_doctor._probes import batches, loader_settings


def lines_run(function, *args):
    count = 0

    def trace(frame, event, arg):
        nonlocal count
        count += 1
        assert count < 1_000_000
        return trace

    sys.settrace(trace)
    try:
        function(*args)
    finally:
        sys.settrace(None)
    return count


def _circular():
    batch = {"x": torch.ones(2)}
    batch.update(dict.fromkeys(map(str, range(1000)), batch))
    return batch


@pytest.mark.parametrize(
    "batch",
    [
        [[[0.5] * 100] * 100] * 100,
        [[torch.ones(1)] * 1000] * 1000,
        {str(key): {str(inner): None for inner in range(300)} for key in range(300)},
        _circular(),
    ],
    ids=["numbers", "tensors", "dicts", "circular"],
)
def test_a_look_at_a_batch_is_bounded(batch):
    assert lines_run(batches.arrays, batch) < 20_000


class BatchSamplerOfItself:
    def __init__(self):
        self.sampler = self.batch_sampler = self

    def __iter__(self):
        return iter([[0, 1], [2, 3]])


def test_a_sampler_may_refer_to_itself():
    loader = DataLoader(range(4), batch_sampler=BatchSamplerOfItself())
    assert lines_run(loader_settings.describe, loader) < 20_000
    assert loader_settings.describe(loader).sampler == "BatchSamplerOfItself"


def test_no_code_of_a_batch_or_a_dataset_is_run_and_the_other_figures_stay():
    calls = []

    class Touchy:
        def __getattr__(self, name):
            calls.append(name)
            raise AttributeError(name)

        def __repr__(self):
            calls.append("repr")
            return "touchy"

        __class__ = property(lambda self: calls.append("class") or Touchy)

    class Lazy(dict):
        def items(self):
            calls.append("items")

        values = keys = __iter__ = __len__ = items

    class Traced(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            calls.append(function)

    class Samples(list):
        shard = property(lambda self: calls.append("shard"))

    traced, weight = torch.ones(2).as_subclass(Traced), torch.zeros((), requires_grad=True)
    loader = DataLoader(Samples(range(8)), 2, collate_fn=lambda _: [Touchy(), Lazy(x=traced), torch.ones(4)])
    with small_jobs.complaints() as complaints, watch() as doctor:
        for batch in loader:
            (weight * batch[2]).sum().backward()
    assert calls == complaints == []
    assert (doctor.report.steps, doctor.report.loaders[0].batch_bytes) == (4, 24)

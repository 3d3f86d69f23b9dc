"""The few calls to `torch.cuda`, against the installed torch and against the simulated device."""

import gc
import inspect
import weakref

import pytest
import torch
from gpu_jobs import Job, with_watch
from simulated_gpu.torch_cuda import Event

from lightning_gpu_doctor._probes import cuda


def test_torch_takes_the_arguments_that_the_stand_ins_take():
    calls = [
        (torch.cuda.Event.__new__, (torch.cuda.Event,), {"enable_timing": True}),
        (torch.cuda.Event.record, ("event", "stream"), {}),
        (torch.cuda.Event.query, ("event",), {}),
        (torch.cuda.Event.elapsed_time, ("start", "end"), {}),
        (torch.cuda.current_stream, (0,), {}),
        (torch.cuda.is_current_stream_capturing, (), {}),
        (torch.cuda.get_device_properties, (0,), {}),
        (torch.cuda.memory_stats_as_nested_dict, (0,), {}),
        (torch.cuda.nvtx.range_start, ("name",), {}),
        (torch.cuda.nvtx.range_end, (1,), {}),
    ]
    for function, args, kwargs in calls:
        assert inspect.signature(function).bind(*args, **kwargs)


@pytest.mark.skipif(torch.cuda.is_available(), reason="another test may have initialized CUDA")
def test_reading_the_allocator_does_not_initialize_cuda():
    assert cuda.allocator(0) is None and not torch.cuda.is_initialized()
    assert cuda.device_of(torch.ones(1)) == ("cpu", 0)


def test_events_and_streams_get_no_weak_reference(gpu, runtime):
    """It would dangle on torch 2.10 to 2.12. `benchmarks/versions` runs the real ones."""
    counts = []

    def count(step):
        events = [thing for thing in gc.get_objects() if type(thing) is Event] if step == 5 else []
        counts.extend(weakref.getweakrefcount(thing) for thing in (*events, gpu.stream))

    with_watch(Job(gpu, steps=6, kernels_s=0.001, after_update=count))
    assert len(counts) > 10 and not any(counts)


def test_events_are_never_destroyed_and_later_runs_use_them_again(gpu, runtime):
    """A forked worker that destroyed one would call CUDA."""
    first = cuda.CudaEvents(0)
    events = [weakref.ref(first.record(None)) for _ in range(3)]
    del first
    gc.collect()
    second = cuda.CudaEvents(0)
    assert [second.record(None) for _ in range(3)] == [event() for event in events]
    assert runtime.events_made == 3

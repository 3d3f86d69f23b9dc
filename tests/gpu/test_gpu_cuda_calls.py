"""The few calls to `torch.cuda`, against the installed torch and against the simulated device."""

import inspect
import os
import weakref

import pytest
import torch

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
    assert torch.cuda.Event.__weakrefoffset__ and torch.cuda.Event.__hash__


@pytest.mark.skipif(torch.cuda.is_available(), reason="another test may have initialized CUDA")
def test_reading_the_allocator_does_not_initialize_cuda():
    assert cuda.allocator(0) is None and not torch.cuda.is_initialized()
    assert cuda.device_of(torch.ones(1)) == ("cpu", 0)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_worker_never_destroys_an_event(runtime):
    event = cuda.CudaEvents(0).record(None)
    alive, pid = weakref.ref(event), os.fork()
    del event
    if not pid:
        os._exit(alive() is None)
    assert os.waitpid(pid, 0)[1] == 0
    assert alive() is None

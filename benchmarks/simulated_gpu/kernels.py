"""Turns each of torch's operations into a simulated kernel, so that an unedited job drives the device."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from .device import SimulatedGpu

_LEAST_KERNEL_S = 2e-6
_HALF_PRECISION_GAIN = 4
_aten = torch.ops.aten


class Kernels(TorchDispatchMode):
    """The CPU still computes every result, so keep the tensors tiny and `flops_per_s` low."""

    def __init__(self, gpu: SimulatedGpu, flops_per_s: float) -> None:
        super().__init__()
        self._gpu, self._flops_per_s = gpu, flops_per_s

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is _aten._local_scalar_dense.default:
            self._gpu.synchronize()
        elif function in (_aten.mm.default, _aten.addmm.default):
            left, right = args[-2:]
            gain = 1 if left.dtype == torch.float32 else _HALF_PRECISION_GAIN
            self._gpu.launch(
                max(_LEAST_KERNEL_S, 2 * left.numel() * right.shape[1] / self._flops_per_s / gain)
            )
        elif not function.is_view:
            self._gpu.launch(_LEAST_KERNEL_S)
        return function(*args, **(kwargs or {}))


class Profiler:
    """Stands in for `torch.profiler.profile`, and writes the device's true busy time as its trace."""

    def __init__(self, gpu: SimulatedGpu) -> None:
        self._gpu = gpu

    def __enter__(self) -> Profiler:
        self._started_s = self._gpu.now()
        return self

    def __exit__(self, *error: object) -> None:
        self._spans = [span for span in self._gpu.busy.spans if span[0] >= self._started_s]

    def export_chrome_trace(self, path: str) -> None:
        events = [
            {"cat": "kernel", "ts": 1e6 * start, "dur": 1e6 * (end - start)} for start, end, _ in self._spans
        ]
        Path(path).write_text(json.dumps({"traceEvents": [{"ph": "M", "name": "process_name"}, *events]}))

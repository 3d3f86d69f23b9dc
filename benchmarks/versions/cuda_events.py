"""A watched job uses real `torch.cuda.Event` objects, and then forks. It must exit with 0.

This needs a CUDA build of torch, and no card: the events' three calls to the driver are simulated.
"""

import gc
import os
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from simulated_gpu.device import SimulatedGpu
from simulated_gpu.torch_cuda import simulated_cuda

from lightning_gpu_doctor import watch

RealEvent = torch.cuda.Event
recorded_s = {}  # by id, so that nothing here keeps an event alive


def main():
    if torch.version.cuda is None:
        sys.exit(f"torch {torch.__version__} is no CUDA build")
    RealEvent.record = lambda self, stream=None: recorded_s.update({id(self): time.perf_counter()})
    RealEvent.query = lambda self: True
    RealEvent.elapsed_time = lambda self, end: 1e3 * (recorded_s[id(end)] - recorded_s[id(self)])
    weight = torch.zeros((), requires_grad=True)
    loader = torch.utils.data.DataLoader(range(60), num_workers=1, multiprocessing_context="fork")
    for _ in range(2):
        with (
            simulated_cuda(SimulatedGpu()),
            mock.patch.object(torch.cuda, "Event", RealEvent),
            tempfile.TemporaryDirectory() as folder,
            watch(log_dir=folder) as doctor,
        ):
            for batch in loader:
                (weight * batch).sum().backward()
                time.sleep(0.005)
        clock = doctor.report.clock
        del doctor
        gc.collect()
    if not (child := os.fork()):
        gc.collect()
        os._exit(0)
    status = os.waitpid(child, 0)[1]
    print(f"torch {torch.__version__}, {len(recorded_s)} real events, and a fork that ended with {status}")
    return int(bool(status) or clock != "device" or not recorded_s)


if __name__ == "__main__":
    raise SystemExit(main())

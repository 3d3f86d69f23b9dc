"""Samples at the densest rate among busy threads and constant garbage collection. Exits 1 on a hang.

The garbage owns a `threading.local`. Freeing one inside `sys._current_frames` deadlocks Python 3.11.
The training thread and a worker both make it, and both check that their locals die on time.
"""

import argparse
import faulthandler
import gc
import math
import tempfile
import threading
import time
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import torch

from lightning_gpu_doctor import watch
from lightning_gpu_doctor._monitor import collector, own_cost
from lightning_gpu_doctor._probes import stacks

PATIENCE_S = 30


class Cycle:
    def __init__(self):
        self.me, self.local = self, threading.local()


class Local:
    pass


def litter(_):
    Cycle()
    time.sleep(0.0005)
    return sum(range(200))


def work(pool):
    faulthandler.dump_traceback_later(PATIENCE_S, exit=True)
    local = Local()
    list(pool.map(litter, range(16)))
    return weakref.ref(local)


class Samples(torch.utils.data.IterableDataset):
    def __iter__(self):
        with ThreadPoolExecutor(4) as pool:
            while True:
                yield torch.tensor(float(work(pool)() is not None))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=60)
    seconds = parser.parse_args().seconds
    warnings.simplefilter("ignore", DeprecationWarning)  # of forking among threads

    # A run is this dense only at first, and while it is cheap.
    stacks._DENSE_UNTIL_S, collector._QUICKEST_TO_BLAME_S = math.inf, 0.0
    own_cost.OwnCost.review = lambda *args: None
    gc.set_threshold(10)
    weight, late = torch.zeros((), requires_grad=True), 0
    loader = torch.utils.data.DataLoader(Samples(), num_workers=1, multiprocessing_context="fork")
    with (
        tempfile.TemporaryDirectory() as folder,
        watch(log_dir=folder) as doctor,
        ThreadPoolExecutor(8) as pool,
    ):
        end_s = time.monotonic() + seconds
        for late_in_worker in loader:
            late += int(late_in_worker) + (work(pool)() is not None)
            (weight * 2).backward()
            if time.monotonic() > end_s:
                break
    faulthandler.cancel_dump_traceback_later()
    report = doctor.report
    phases = [lines for window in report.measurements.windows for lines in window.lines.values()]
    samples = sum(line.samples for lines in phases for line in lines.values())
    failures = [note for note in report.notes if "failed" in note]
    print(
        f"no hang in {seconds:.0f} s, {report.steps:,} steps and {samples:,} samples; {late} late locals",
        *failures,
    )
    return int(bool(late or failures or samples < 10 * seconds))


if __name__ == "__main__":
    raise SystemExit(main())

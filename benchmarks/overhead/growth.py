"""What grows with a run: memory and files over a million steps, and the cost of many workers."""

import random
import tempfile
import time
import warnings
from pathlib import Path

import psutil
import torch
from torch.utils.data import DataLoader

from lightning_gpu_doctor import region, watch


def _own_mb():
    return psutil.Process().memory_full_info().uss / 1e6


def _size_mb(folder, pattern):
    return sum(file.stat().st_size for file in Path(folder).rglob(pattern)) / 1e6


class NewShapes(torch.utils.data.Dataset):
    def __init__(self, first):
        self.first, self.value = first, torch.zeros(1, 1)

    def __len__(self):
        return 2500

    def __getitem__(self, index):
        return self.value.expand(1, self.first + index + 1)


def long_run(most_steps):
    weight = torch.zeros((), requires_grad=True)
    optimizer, names = torch.optim.SGD([weight], lr=0.0), random.Random(0)

    def train(first, steps):
        """Every step has a shape and a region of its own. Each round brings a new worker."""
        for start in range(first, first + steps, 2500):
            with_worker = DataLoader(range(50), batch_size=None, collate_fn=int, num_workers=1)
            inline = DataLoader(torch.utils.data.Subset(NewShapes(start), range(2450)), batch_size=None)
            for loader in (with_worker, inline):
                for _ in loader:
                    with region(f"part {names.random()}"):
                        loss = weight * 2
                    loss.backward()
                    optimizer.step()

    train(0, 5000)
    before_mb, done, started_s = _own_mb(), 0, time.perf_counter()
    print(
        "| Steps | Seconds | Memory added, MB | report.json, MB | Event files, MB |\n| --- | --- | --- | "
        "--- | --- |"
    )
    with tempfile.TemporaryDirectory() as folder, watch(log_dir=folder):
        for steps in (most_steps // 10, most_steps // 2, most_steps):
            train(done, steps - done)
            done = steps
            figures = (_own_mb() - before_mb, _size_mb(folder, "report.json"), _size_mb(folder, "events.*"))
            cells = " | ".join(f"{figure:.2f}" for figure in figures)
            print(f"| {steps:,} | {time.perf_counter() - started_s:.0f} | {cells} |", flush=True)


class Waiting(torch.utils.data.Dataset):
    def __init__(self, delay_s):
        self.delay_s = delay_s

    def __len__(self):
        return 10**6

    def __getitem__(self, index):
        time.sleep(self.delay_s)
        return index


def _cpu_s():
    """Of this process and its workers, to the nanosecond."""
    processes = [psutil.Process(), *psutil.Process().children()]
    tasks = [task for process in processes for task in Path(f"/proc/{process.pid}/task").iterdir()]
    return sum(int((task / "schedstat").read_text().split()[0]) for task in tasks) / 1e9


def _cpu_a_step_s(workers, seconds):
    weight = torch.zeros((), requires_grad=True)
    loader = DataLoader(Waiting(0.02 * workers), batch_size=None, collate_fn=int, num_workers=workers)
    steps, first_s = round(seconds / 0.02), 0.0
    for step, _ in enumerate(loader):
        (weight * 2).backward()
        if step == 2 * workers:
            first_s = _cpu_s()
        if step == 2 * workers + steps:
            return (_cpu_s() - first_s) / steps
    raise AssertionError("the dataset ended")


def many_workers(seconds):
    warnings.filterwarnings("ignore", "This DataLoader will create")
    print("| Workers | CPU time added to a 20 ms step, in all processes |\n| --- | --- |")
    for workers in (4, 16, 64):
        bare_s = _cpu_a_step_s(workers, seconds)
        with tempfile.TemporaryDirectory() as folder, watch(log_dir=folder):
            watched_s = _cpu_a_step_s(workers, seconds)
        print(f"| {workers} | {1e6 * (watched_s - bare_s):.0f} µs |", flush=True)

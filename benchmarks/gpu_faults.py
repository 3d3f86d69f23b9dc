"""Training jobs with planted GPU faults, sized to whatever card they find."""

from __future__ import annotations

import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

_TABLE_ROWS = 1024
_MOST_ROWS = 65_536


@dataclass(frozen=True)
class Job:
    rows: int  # of a batch
    width: int
    layers: int = 8
    half: bool = True
    workers: int = 0
    load_s: float = 0.0
    tiny_ops: int = 0
    reads: bool = False
    host_work_s: float = 0.0
    compiled: bool = False


@dataclass(frozen=True)
class Case:
    job: Job
    verdict: str | None
    any_of: tuple[str, ...] = ()  # advisories, one of which has to come
    quiet: bool = False  # no warning may come
    cured: Job | None = None


class _Batches(Dataset):
    def __init__(self, job: Job) -> None:
        self._ids, self._load_s = torch.arange(job.rows) % _TABLE_ROWS, job.load_s

    def __len__(self) -> int:
        return 1_000_000

    def __getitem__(self, index: int) -> torch.Tensor:
        if self._load_s:
            time.sleep(self._load_s)
        return self._ids.clone()


class _Model(torch.nn.Module):
    def __init__(self, job: Job) -> None:
        super().__init__()
        self._tiny_ops = job.tiny_ops
        self.register_buffer("table", torch.randn(_TABLE_ROWS, job.width))
        blocks = [(torch.nn.Linear(job.width, job.width), torch.nn.Tanh()) for _ in range(job.layers)]
        self.layers = torch.nn.Sequential(*(layer for block in blocks for layer in block))

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        hidden = self.layers(self.table.index_select(0, ids))
        for _ in range(self._tiny_ops):
            hidden = torch.tanh(hidden) + 0.1
        return hidden.float().square().mean()


class Training:
    def __init__(self, job: Job, device: str) -> None:
        self.job, self.device = job, device
        with torch.device(device):
            self.model = _Model(job)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-6, fused=True)
        self._forward = torch.compile(self.model, mode="reduce-overhead") if job.compiled else self.model
        self._half = torch.bfloat16 if torch.cuda.get_device_properties(0).major >= 8 else torch.float16

    def loader(self) -> DataLoader:
        pinned = self.device == "cuda"
        return DataLoader(
            _Batches(self.job), batch_size=None, num_workers=self.job.workers, pin_memory=pinned
        )

    def loss(self, ids: torch.Tensor) -> torch.Tensor:
        with torch.autocast(self.device, self._half, enabled=self.job.half):
            return self._forward(ids)

    def steps(self) -> Iterator[None]:
        for batch in self.loader():
            self._step(batch)
            yield

    def _step(self, batch: Any) -> None:
        ids = batch.to(self.device, non_blocking=True)
        loss = self.loss(ids)
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        if self.job.reads:
            loss.item()
        if self.job.host_work_s:
            time.sleep(self.job.host_work_s)

    def run(self, seconds: float, warm_up_steps: int = 3) -> tuple[float, int]:
        """The seconds a step after the warm-up, by an outside clock, and the number of all steps."""
        started_s = 0.0
        for count, _ in enumerate(self.steps(), 1):
            if count == warm_up_steps:
                torch.cuda.synchronize()
                started_s = time.perf_counter()
            elif count >= warm_up_steps + 3 and time.perf_counter() - started_s >= seconds:
                torch.cuda.synchronize()
                return (time.perf_counter() - started_s) / (count - warm_up_steps), count
        raise RuntimeError("the loader ran dry")


def _filling(job: Job, device: str, step_s: float) -> tuple[Job, float]:
    """The job with a batch so large that a step takes at least this long, and how long it takes."""
    while (measured_s := Training(job, device).run(0.0)[0]) < step_s and job.rows < _MOST_ROWS:
        job = replace(job, rows=2 * job.rows)
    return job, measured_s


def cases(device: str, width: int, least_step_s: float = 0.04) -> dict[str, Case]:
    full, step_s = _filling(Job(width // 8, width), device, least_step_s)
    fp32, _ = _filling(Job(width // 8, width, half=False), device, least_step_s)
    small = Job(8, max(4, width // 16), layers=32)
    starved = replace(full, workers=1, load_s=3 * step_s)
    reading = replace(full, reads=True, host_work_s=0.6 * step_s)
    host_causes = ("tiny-ops", "host-bound", "small-batch")
    return {
        "saturated": Case(full, "compute-bound", quiet=True),
        "healthy": Case(replace(full, workers=2, reads=True), "compute-bound", quiet=True),
        "hidden-fetch": Case(replace(full, load_s=0.4 * step_s), "compute-bound", quiet=True),
        "starved": Case(starved, "input-bound", ("too-few-workers",), cured=replace(starved, workers=4)),
        "launch-bound": Case(replace(small, layers=2, tiny_ops=400), "host-bound", host_causes),
        "sync-heavy": Case(reading, "host-bound", ("frequent-sync",), cured=replace(reading, reads=False)),
        "fp32": Case(fp32, "compute-bound", ("full-precision",)),
        "small-batch": Case(small, "host-bound", ("small-batch",)),
    }

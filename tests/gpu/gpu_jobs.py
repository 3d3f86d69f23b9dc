"""Real training jobs whose model also queues work on the simulated GPU."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass

import lightning.pytorch as pl
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState
from simulated_gpu.device import SimulatedGpu
from torch.utils.data import DataLoader, Dataset

from lightning_gpu_doctor import GPUDoctor, GPUDoctorHook, Report, watch

LOG_DIR = "logs"


@dataclass
class Job:
    gpu: SimulatedGpu
    steps: int = 35
    kernels_s: float = 0.06  # a third in forward, and the rest in backward
    load_s: float = 0.0
    workers: int = 0
    after_update: Callable[[int], object] = lambda step: None

    def loader(self) -> DataLoader:
        return DataLoader(_Samples(self.steps, self.load_s), num_workers=self.workers)

    def launch(self, kernels: int) -> None:
        for _ in range(kernels):
            self.gpu.launch(self.kernels_s / 12)


class _Samples(Dataset):
    def __init__(self, count: int, load_s: float) -> None:
        self._count, self._load_s = count, load_s

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> torch.Tensor:
        time.sleep(self._load_s)
        return torch.full((4,), index / self._count)


class Model(torch.nn.Module):
    def __init__(self, job: Job) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.job, self.layer = job, torch.nn.Linear(4, 4)

    def forward(self, batch: torch.Tensor) -> torch.Tensor:
        self.job.launch(4)
        self.job.gpu.memory.hold(30e9)
        hidden = self.layer(batch + torch.rand(4))
        hidden.register_hook(self._backward)
        return hidden.square().mean()

    def _backward(self, gradient: torch.Tensor) -> None:
        self.job.launch(8)
        self.job.gpu.memory.hold(5e9)


def _optimizer(model: torch.nn.Module) -> torch.optim.Optimizer:
    return torch.optim.SGD(model.parameters(), lr=0.01)


class _Module(pl.LightningModule):
    def __init__(self, job: Job) -> None:
        super().__init__()
        self.job, self.model = job, Model(job)

    def training_step(self, batch, index):
        return self.model(batch)

    def on_train_batch_end(self, outputs, batch, index):
        self.job.after_update(index)

    def configure_optimizers(self):
        return _optimizer(self)


def with_lightning(job: Job, **options) -> Report:
    doctor = GPUDoctor(log_dir=LOG_DIR, **options)
    quiet = dict.fromkeys(
        ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
    )
    pl.Trainer(accelerator="cpu", max_epochs=1, callbacks=[doctor], **quiet).fit(_Module(job), job.loader())
    return doctor.report


def with_accelerate(job: Job, **options) -> Report:
    hook, model = GPUDoctorHook(log_dir=LOG_DIR, **options), Model(job)
    try:
        accelerator = Accelerator(cpu=True, log_with=[hook])
        model, optimizer, loader = accelerator.prepare(model, _optimizer(model), job.loader())
        for step, batch in enumerate(loader):
            accelerator.backward(model(batch))
            optimizer.step()
            optimizer.zero_grad()
            job.after_update(step)
        accelerator.end_training()
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
        GradientState._reset_state()
    return hook.report


def plain_loop(job: Job, model: torch.nn.Module) -> None:
    optimizer = _optimizer(model)
    for step, batch in enumerate(job.loader()):
        model(batch).backward()
        optimizer.step()
        optimizer.zero_grad()
        job.after_update(step)


def with_watch(job: Job, model: torch.nn.Module | None = None, **options) -> Report:
    with watch(log_dir=LOG_DIR, **options) as doctor:
        plain_loop(job, model or Model(job))
    return doctor.report

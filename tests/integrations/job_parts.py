"""One small training job, with delays that can be planted in each phase."""

from __future__ import annotations

import random
import time
from dataclasses import dataclass, field

import numpy
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate

BATCH_SIZE = 4
VALIDATION_BATCHES = 2
# The outside clock: each planted delay's phase, start and end, as they really were.
ledger: list[tuple[str, float, float]] = []


@dataclass
class Job:
    batches: int = 12
    epochs: int = 1
    delays_s: dict[str, float] = field(default_factory=dict)
    width: int = 8
    rows: int = 1  # of each sample
    accumulate: int = 1
    bf16: bool = False
    iterable: bool = False
    loader: dict = field(default_factory=dict)
    options: dict = field(default_factory=dict)  # the doctor's
    framework: dict = field(default_factory=dict)  # the Trainer's or Accelerator's
    fail_at: tuple[int, BaseException] | None = None

    def pause(self, phase, share=1.0):
        if seconds := self.delays_s.get(phase):
            started_s = time.perf_counter()
            time.sleep(seconds * share)
            ledger.append((phase, started_s, time.perf_counter()))

    @property
    def validates(self):
        return "validation" in self.delays_s

    @property
    def saves(self):
        return "checkpoint" in self.delays_s


class Samples(Dataset):
    def __init__(self, job, batches, phase="fetch"):
        self.job, self.length, self.phase = job, batches * BATCH_SIZE, phase

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if index % BATCH_SIZE == 0:
            self.job.pause(self.phase)
        noise = random.random() + numpy.random.rand()
        return {"x": torch.rand(self.job.rows, self.job.width) + noise, "labels": torch.tensor(index % 2.0)}


class Stream(IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return (self.samples[index] for index in range(len(self.samples)))


class Cargo:
    """Frameworks move anything that has a `to`."""

    def __init__(self, job):
        self.job = job

    def to(self, *args, **kwargs):
        self.job.pause("transfer")
        return self

    def collate(self, samples):
        return {**default_collate(samples), "cargo": self}


def train_loader(job):
    samples = Samples(job, job.batches)
    settings = {"collate_fn": Cargo(job).collate} if "transfer" in job.delays_s else {}
    return DataLoader(Stream(samples) if job.iterable else samples, BATCH_SIZE, **settings, **job.loader)


def validation_loader(job):
    return DataLoader(Samples(job, VALIDATION_BATCHES, "validation"), BATCH_SIZE)


class Net(torch.nn.Module):
    def __init__(self, job):
        super().__init__()
        self.job, self.calls = job, 0
        linear = torch.nn.Linear
        self.layers = torch.nn.Sequential(
            linear(job.width, job.width), torch.nn.Dropout(0.1), linear(job.width, job.width)
        )

    def forward(self, x, labels, cargo=None):
        job = self.job
        job.pause("forward" if self.training else "validation")
        self.calls += self.training
        if job.fail_at and self.calls == job.fail_at[0]:
            raise job.fail_at[1]
        hidden = self.layers(x)
        if hidden.requires_grad:
            hidden.register_hook(lambda _: job.pause("backward"))
        return {"loss": (hidden.float().mean((1, 2)) - labels).square().mean()}


class SlowToPickle:
    def __init__(self, job):
        self.job = job

    def __reduce__(self):
        if ledger:  # some frameworks copy the optimizer's state before training
            self.job.pause("checkpoint")
        return int, ()


class Optimizer(torch.optim.SGD):
    def __init__(self, parameters, job):
        super().__init__(parameters, lr=1e-3)
        self.job = job

    def step(self, closure=None):
        loss = super().step(closure)
        self.job.pause("optimizer")
        return loss

    def state_dict(self):
        return {**super().state_dict(), **({"slow": SlowToPickle(self.job)} if self.job.saves else {})}


def seeded_net(job):
    ledger.clear()
    torch.manual_seed(0), numpy.random.seed(0), random.seed(0)
    return Net(job)

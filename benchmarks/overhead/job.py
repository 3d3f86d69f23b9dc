"""One measured run: `job.py SETTINGS_AS_JSON`. It writes its figures to `<folder>/figures.json`."""

import contextlib
import importlib
import json
import sys
import time
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from lightning_gpu_doctor import load_report

_STRETCH_STEPS = 500
_BLOCKS = 17  # for a step of about 20 ms


class Rows(Dataset):
    def __init__(self, width):
        self.row = torch.randn(width)

    def __len__(self):
        return 10**7

    def __getitem__(self, index):
        return self.row


class Clock:
    """Notes each step's end, and the CPU time that the model's own arithmetic took."""

    def __init__(self, seconds):
        self.ticks_s, self.model_cpu_s, self.seconds = [], 0.0, seconds
        self.halfway = None

    @contextlib.contextmanager
    def computing(self):
        started_s = time.thread_time()
        yield
        self.model_cpu_s += (time.thread_time() - started_s) * bool(self.ticks_s)

    def tick(self):
        self.ticks_s.append(time.perf_counter())
        age_s = self.ticks_s[-1] - self.ticks_s[0]
        if self.halfway is None and age_s >= self.seconds / 2:
            self.halfway = (self.ticks_s[-1], self.model_cpu_s)
        return age_s >= self.seconds

    def figures(self):
        ticks_s, span = self.ticks_s, min(_STRETCH_STEPS, len(self.ticks_s) - 1)
        figures = {
            "quietest_s": min(b - a for a, b in zip(ticks_s, ticks_s[span:], strict=False)) / span,
            "mean_s": (ticks_s[-1] - ticks_s[0]) / (len(ticks_s) - 1),
        }
        if self.model_cpu_s:
            figures["over_model"] = (ticks_s[-1] - ticks_s[0]) / self.model_cpu_s
            figures["late_over_model"] = (ticks_s[-1] - self.halfway[0]) / (
                self.model_cpu_s - self.halfway[1]
            )
        return figures


def build(size):
    if size == "null":
        return nn.Linear(1, 1), DataLoader(Rows(1), batch_size=1)
    blocks = [nn.Sequential(nn.Linear(256, 256), nn.LayerNorm(256), nn.GELU()) for _ in range(_BLOCKS)]
    return nn.Sequential(*blocks), DataLoader(Rows(256), batch_size=160, num_workers=2)


def lightning(tool, size, clock, folder):
    import lightning.pytorch as pl

    from lightning_gpu_doctor import GPUDoctor

    model, loader = build(size)
    computing = clock.computing if size == "real" else contextlib.nullcontext

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, batch, index):
            with computing():
                return self.model(batch).mean()

        def on_train_batch_end(self, *args):
            self.trainer.should_stop = clock.tick()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=1e-6)

    pl.Trainer(
        max_epochs=1,
        callbacks=[GPUDoctor(log_dir=folder)] if tool == "doctor" else [],
        profiler="simple" if tool == "SimpleProfiler" else None,
        logger=False,
        enable_progress_bar=False,
        enable_checkpointing=False,
    ).fit(Module(), loader)


def accelerate(tool, size, clock, folder):
    from accelerate import Accelerator

    from lightning_gpu_doctor import GPUDoctorHook

    around_step = contextlib.nullcontext
    if tool == "TraceML":
        import traceml_ai

        traceml_ai.init(mode="auto")
        around_step = traceml_ai.trace_step
    model, loader = build(size)
    computing = clock.computing if size == "real" else contextlib.nullcontext
    accelerator = Accelerator(log_with=[GPUDoctorHook(log_dir=folder)] if tool == "doctor" else None)
    model, optimizer, loader = accelerator.prepare(
        model, torch.optim.SGD(model.parameters(), lr=1e-6), loader
    )
    for batch in loader:
        with around_step(model):
            with computing():
                loss = model(batch).mean()
            accelerator.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
        if clock.tick():
            break
    accelerator.end_training()


def main(framework, tool, size, seconds, folder):
    torch.set_num_threads(1)
    importlib.import_module({"lightning": "lightning.pytorch", "accelerate": "accelerate"}[framework])
    Path(folder, "ready").touch()
    while not Path(folder).with_name("go").exists():  # the other job may still be importing
        time.sleep(0.01)
    clock = Clock(seconds)
    if size == "real":  # beneath any tool's wrapper, whose time would otherwise pass for arithmetic
        torch.autograd._engine_run_backward = clock.computing()(torch.autograd._engine_run_backward)
    {"lightning": lightning, "accelerate": accelerate}[framework](tool, size, clock, folder)
    figures = clock.figures()
    if tool == "doctor":
        figures["own_cost_share"] = load_report(folder).measurements.own_cost_share
    Path(folder, "figures.json").write_text(json.dumps(figures))


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))

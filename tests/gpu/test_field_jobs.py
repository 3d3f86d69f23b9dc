"""Five public threads, each rebuilt as a small job on the simulated GPU with its likely cause planted."""

import time
from dataclasses import dataclass

import lightning.pytorch as pl
import numpy as np
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from torch import nn
from torch.utils.data import DataLoader, Dataset

from lightning_gpu_doctor import GPUDoctor, GPUDoctorHook, watch
from lightning_gpu_doctor._cli.main import main

_SQUARE = torch.randn(384, 384)
_QUIET = dict.fromkeys(
    ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
)


def launch_slowly(gpu, host_s, kernels_s):
    """A model whose kernels are quicker than their launches. The host's time is spent in torch."""
    for _ in range(4):
        until_s = time.perf_counter() + host_s / 4
        while time.perf_counter() < until_s:
            _SQUARE @ _SQUARE
        gpu.launch(kernels_s / 4)


class Clips(Dataset):
    def __init__(self, lengths, load_s=0.0):
        self.lengths, self.load_s = lengths, load_s

    def __len__(self):
        return len(self.lengths)

    def __getitem__(self, index):
        time.sleep(self.load_s)
        return torch.ones(self.lengths[index], 8)


def advice(report):
    return {advisory.code: advisory for advisory in report.advisories}


def cleared(report):
    return {entry.code: entry.evidence for entry in report.ruled_out}


def test_styletts2(gpu, card):
    models = {"decoder": nn.GRUCell(8, 8), "critic": nn.Linear(8, 1)}
    optimizers = [torch.optim.SGD(model.parameters(), lr=0.01) for model in models.values()]
    AcceleratorState._reset_state(reset_partial_state=True)
    hook, planned = GPUDoctorHook(), set()
    accelerator = Accelerator(cpu=True, log_with=[hook])
    loader = accelerator.prepare(DataLoader(Clips([*range(10, 22)] * 5), num_workers=1))

    def decode(frame):
        state = frame
        for _ in range(120):
            state = models["decoder"](frame, state)  # the loop
        return state

    for clip in loader:
        gpu.memory.hold(33e9)
        if clip.shape not in planned:
            planned.add(clip.shape)
            launch_slowly(gpu, 0.08, 0.0)
        speech = decode(clip[:, 0])
        gpu.launch(0.005)
        for optimizer, source in zip(optimizers[::-1], (speech.detach(), speech), strict=True):
            loss = models["critic"](source).mean()
            accelerator.backward(loss)
            optimizer.step()
            loss.item()
    accelerator.end_training()
    report = hook.report
    assert (report.verdict, report.steps) == ("host-bound", 60)
    assert "the loop" in advice(report)["tiny-ops"].locations[0].source
    assert "of backward" in advice(report)["tiny-ops"].evidence
    assert advice(report)["varying-shapes"].severity != "info"
    assert {"too-few-workers", "frequent-sync"} <= set(cleared(report))


@dataclass
class Batch:
    audio: torch.Tensor


def as_batch(clips):
    return Batch(torch.stack(clips))


class Vocoder(pl.LightningModule):
    def __init__(self, gpu, host_s, kept_a_step=0):
        super().__init__()
        self.gpu, self.host_s, self.kept_a_step = gpu, host_s, kept_a_step
        self.layer, self.history = nn.Linear(8, 1), []

    def training_step(self, batch, index):
        if not index:
            self.gpu.memory.hold(36e9)  # cuDNN tries its algorithms
        self.gpu.memory.hold(9e9)
        launch_slowly(self.gpu, self.host_s, 0.008)
        self.history += map(float, range(self.kept_a_step))
        # Reading it is played by a sleep, which takes as long on a busy machine as on a quiet one.
        time.sleep(6e-8 * len(self.history))  # the history
        return self.layer(batch.audio).mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def fit(module, *loaders, **settings):
    doctor = GPUDoctor()
    pl.Trainer(accelerator="cpu", max_epochs=1, callbacks=[doctor], **_QUIET, **settings).fit(
        module, *loaders
    )
    return doctor.report


def test_piper_with_one_worker(gpu, card):
    report = fit(Vocoder(gpu, 0.008), DataLoader(Clips([4] * 30, 0.06), num_workers=1, collate_fn=as_batch))
    assert report.advisories[0].title == "num_workers=1 starving GPU"
    assert report.advisories[0].change["dataloader"]["num_workers"] >= 3


def test_piper_with_five_workers(gpu, card, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    loader = DataLoader(Clips([4] * 160, 0.002), num_workers=5, collate_fn=as_batch)
    report = fit(Vocoder(gpu, 0.012, kept_a_step=6000), loader)
    assert "your 5 workers are idle" in cleared(report)["too-few-workers"]
    assert "Start-up" in advice(report)["memory-spikes"].title
    slowing = advice(report)["slowing-down"]
    assert "the history" in slowing.locations[0].source
    assert "`forward`" in slowing.evidence
    assert "object count" in slowing.evidence


def plain_run(gpu, log_dir, host_s, kernels_s, held_bytes, workers):
    layer = nn.Linear(8, 1)
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.01)
    loader = DataLoader(
        Clips([4] * 800), 16, num_workers=workers, collate_fn=lambda clips: torch.stack(clips)
    )
    with watch(log_dir=log_dir) as doctor:
        for batch in loader:
            gpu.memory.hold(held_bytes)
            launch_slowly(gpu, host_s, kernels_s)
            layer(batch).mean().backward()
            optimizer.step()
            gpu.memory.hold(1e9)
    return doctor.report


def test_real_time_voice_cloning(gpu, card, capsys):
    report = plain_run(gpu, "slow", 0.05, 0.02, 33e9, workers=2)
    assert (report.verdict, report.precision) == ("host-bound", "fp32")
    assert report.advisories[0].title == "The GPU waits for one CPU core"
    assert "PCIe" in cleared(report)["slow-transfer"]
    assert "no slowdown for heat or power" in cleared(report)["throttled"]
    assert "small-batch" not in advice(report)
    plain_run(gpu, "quick", 0.025, 0.02, 33e9, workers=2)
    capsys.readouterr()
    assert main(["compare", "quick", "slow", "--fail-if-slower", "10"]) == 1
    assert "forward" in capsys.readouterr().out


def test_icefall(gpu, card):
    report = plain_run(gpu, "run", 0.04, 0.016, 6e9, workers=4)
    assert report.faster_gpu_speedup < 1.8
    assert min(worker.idle for worker in report.loaders[0].workers) > 0.8
    assert advice(report)["small-batch"].change["dataloader"]["batch_size"] >= 32


class Tagger(Vocoder):
    scores = np.random.default_rng(0).random(300_000)

    def training_step(self, batch, index):
        self.gpu.memory.hold(33e9)
        np.argsort(self.scores, kind="stable")  # the accuracy
        self.gpu.launch(0.005)
        return self.layer(batch.audio).mean()

    def validation_step(self, batch, index):
        self.gpu.launch(0.002)

    def on_validation_epoch_end(self):
        time.sleep(0.4)  # the scoring


def test_bert_tagger(gpu, card):
    loaders = [DataLoader(Clips([4] * n), num_workers=w, collate_fn=as_batch) for n, w in ((60, 8), (4, 0))]
    report = fit(Tagger(gpu, 0), *loaders, val_check_interval=15, num_sanity_val_steps=0)
    found = advice(report)
    assert "the accuracy" in found["host-bound"].locations[0].source
    assert "the scoring" in found["validation-overhead"].locations[0].source
    assert min(found[code].speedup.expected for code in ("host-bound", "validation-overhead")) > 1.1
    assert "too-few-workers" in cleared(report)

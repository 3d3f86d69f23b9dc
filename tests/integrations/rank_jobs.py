"""A script: one rank of a two-rank gloo job, which plays the scenarios named on its command line."""

import contextlib
import gc
import os
import random
import signal
import sys
import time

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset

import lightning_gpu_doctor as gpu_doctor

STEPS = 24


class Scenario:
    def __init__(self, name):
        self.name = name
        self.framework, self.fault, rank = name.split("-")
        self.rank = int(os.environ["RANK"])
        self.planted = self.fault if str(self.rank) == rank or rank == "all" else None


class Clips(Dataset):
    def __init__(self, scenario):
        self.scenario = scenario

    def __len__(self):
        return 2 * STEPS

    def __getitem__(self, index):
        if self.scenario.planted == "loader":
            time.sleep(0.15)  # the slow read
        return torch.ones(50 if self.scenario.planted == "batches" else 15, 8)


class ClipStream(IterableDataset):
    def __iter__(self):
        for _ in range(2 * STEPS):
            time.sleep(0.025)
            yield torch.ones(5, 8)


class Net(torch.nn.Module):
    def __init__(self, scenario):
        super().__init__()
        self.scenario, self.steps = scenario, 0
        self.linear = torch.nn.Linear(8, 8)
        self.turns = random.Random(0)
        self.litter = [[] for _ in range(300_000)] if scenario.planted == "gc" else None

    def forward(self, x):
        fault = self.scenario.planted
        self.steps += 1
        time.sleep(x.shape[1] * (0.003 if self.scenario.fault == "batches" else 0.001))  # the usual work
        if fault == "line":
            time.sleep(0.12)  # the slow line
        elif fault == "gc":
            gc.collect()
        elif fault == "moving" and self.turns.randrange(2) == self.scenario.rank:
            time.sleep(0.05)
        elif fault == "killed" and self.steps == STEPS // 2:
            os.kill(os.getpid(), signal.SIGKILL)
        return self.linear(x).sum()


def over_a_slow_link(_, bucket):
    """Stands in for the network's time: the result comes late, and the training thread is free meanwhile."""

    def late(done):
        time.sleep(0.04)
        return done.value()[0]

    return dist.all_reduce(bucket.buffer(), async_op=True).get_future().then(late)


def plain(scenario, doctor):
    net, clips = Net(scenario), Clips(scenario)
    if scenario.framework == "fsdp":
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        model = fully_shard(net, mesh=init_device_mesh("cpu", (2,)))
    else:
        model = torch.nn.parallel.DistributedDataParallel(net)
    if scenario.fault in ("link", "accumulating", "nosync"):
        model.register_comm_hook(None, over_a_slow_link)
    every = 4 if scenario.fault in ("accumulating", "nosync") else 1
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with contextlib.nullcontext() if scenario.planted == "doctorless" else doctor:
        for step, x in enumerate(DataLoader(clips, sampler=DistributedSampler(clips)), 1):
            with model.no_sync() if scenario.fault == "nosync" and step % every else contextlib.nullcontext():
                model(x).backward()
            if step % every == 0:
                optimizer.step()


def accelerate(scenario, doctor):
    from accelerate import Accelerator, DataLoaderConfiguration

    settings = DataLoaderConfiguration(dispatch_batches=scenario.fault == "dispatched")
    accelerator, net = Accelerator(cpu=True, log_with=[doctor], dataloader_config=settings), Net(scenario)
    data = ClipStream() if scenario.fault in ("dispatched", "duplicated") else Clips(scenario)
    model, optimizer, loader = accelerator.prepare(
        net, torch.optim.SGD(net.parameters(), 0.01), DataLoader(data)
    )
    for x in loader:
        accelerator.backward(model(x))
        optimizer.step()
    # `end_training` destroys the process group, which later scenarios need.
    accelerator.end_training() if scenario.name == sys.argv[-1] else doctor.finish()


def lightning(scenario, doctor):
    import pytorch_lightning as pl

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Net(scenario)

        def training_step(self, batch, index):
            return self.net(batch)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = pl.Trainer(
        accelerator="cpu", devices=2, strategy="ddp", max_epochs=1, callbacks=[doctor], **quiet
    )
    trainer.fit(Module(), DataLoader(Clips(scenario)))


LOOPS = {
    "plain": (plain, "watch"),
    "fsdp": (plain, "watch"),
    "accelerate": (accelerate, "GPUDoctorHook"),
    "lightning": (lightning, "GPUDoctor"),
}

if __name__ == "__main__":
    dist.init_process_group("gloo")
    for scenario in map(Scenario, sys.argv[1:]):
        train, doctor = LOOPS[scenario.framework]
        dist.barrier()
        print(f"=== {scenario.name}", file=sys.stderr)
        train(scenario, getattr(gpu_doctor, doctor)(log_dir=scenario.name))
    if dist.is_initialized():
        dist.destroy_process_group()

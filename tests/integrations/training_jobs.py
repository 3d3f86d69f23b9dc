"""Runs the job of job_parts under each framework, and reads what the doctor made of it."""

from __future__ import annotations

import contextlib
from importlib import import_module
from pathlib import Path

import pytest
import torch
from job_parts import (
    BATCH_SIZE,
    VALIDATION_BATCHES,
    Optimizer,
    SlowToPickle,
    seeded_net,
    train_loader,
    validation_loader,
)

import lightning_gpu_doctor as gpu_doctor


def lightning_module(job, namespace="pytorch_lightning"):
    class Module(pytest.importorskip(namespace).LightningModule):
        def __init__(self):
            super().__init__()
            self.net = seeded_net(job)

        def training_step(self, batch, index):
            return self.net(**batch)["loss"]

        def validation_step(self, batch, index):
            self.net(**batch)

        def on_train_batch_end(self, *args):
            job.pause("other")

        def configure_optimizers(self):
            return Optimizer(self.parameters(), job)

    return Module()


def lightning_trainer(job, callbacks, namespace="pytorch_lightning"):
    package = pytest.importorskip(namespace)
    bf16 = "bf16" if package.__version__.startswith("1.") else "bf16-mixed"
    settings = {
        "accelerator": "cpu",
        "max_epochs": job.epochs,
        "accumulate_grad_batches": job.accumulate,
        "precision": bf16 if job.bf16 else 32,
        "logger": False,
        "enable_checkpointing": job.saves,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "limit_val_batches": VALIDATION_BATCHES if job.validates else 0,
    }
    return package.Trainer(callbacks=callbacks, **{**settings, **job.framework})


def run_lightning(job, doctor):
    module = lightning_module(job)
    trainer = lightning_trainer(job, [doctor] if doctor else [])
    trainer.fit(module, train_loader(job), validation_loader(job))
    return module.net


def loop(job, net, optimizer, loaders, backward, save, around_step=contextlib.nullcontext, every=1):
    for _ in range(job.epochs):
        net.train()
        for index, batch in enumerate(loaders[0], 1):
            with around_step():
                backward(net(**batch)["loss"])
                if index % every == 0:
                    optimizer.step()
                    optimizer.zero_grad()
            job.pause("other")
        if job.validates:
            net.eval()
            with torch.no_grad():
                for batch in loaders[1]:
                    net(**batch)
        if job.saves:
            save()


def run_plain(job, doctor):
    net = seeded_net(job)
    optimizer, loaders = Optimizer(net.parameters(), job), (train_loader(job), validation_loader(job))

    def save():
        torch.save(optimizer.state_dict(), "last.pt")

    with doctor or contextlib.nullcontext(), torch.autocast("cpu", enabled=job.bf16):
        loop(job, net, optimizer, loaders, torch.Tensor.backward, save, every=job.accumulate)
    return net


def run_fabric(job, doctor):
    fabric = pytest.importorskip("lightning.fabric").Fabric(
        accelerator="cpu", precision="bf16-mixed" if job.bf16 else "32-true"
    )
    net = seeded_net(job)
    model, optimizer = fabric.setup(net, Optimizer(net.parameters(), job))
    loaders = fabric.setup_dataloaders(train_loader(job), validation_loader(job))

    def save():
        fabric.save("last.pt", {"slow": SlowToPickle(job)})

    with doctor or contextlib.nullcontext():
        loop(job, model, optimizer, loaders, fabric.backward, save, every=job.accumulate)
    return net


def forget_accelerate():
    """Its state is global, and refuses to change precision."""
    state = pytest.importorskip("accelerate.state")
    state.AcceleratorState._reset_state(reset_partial_state=True)
    state.GradientState._reset_state()


def accelerator_for(job, log_with):
    forget_accelerate()
    return import_module("accelerate").Accelerator(
        cpu=True,
        log_with=log_with,
        gradient_accumulation_steps=job.accumulate,
        mixed_precision="bf16" if job.bf16 else "no",
        **job.framework,
    )


def train_with(accelerator, job):
    net = seeded_net(job)
    model, optimizer, *loaders = accelerator.prepare(
        net, Optimizer(net.parameters(), job), train_loader(job), validation_loader(job)
    )
    accumulate, save = lambda: accelerator.accumulate(model), lambda: accelerator.save_state("last")
    loop(job, model, optimizer, loaders, accelerator.backward, save, accumulate)
    return net


def run_accelerate(job, doctor):
    accelerator = accelerator_for(job, [doctor] if doctor else None)
    net = train_with(accelerator, job)
    accelerator.end_training()
    return net


def hf_trainer(job, callbacks):
    transformers = pytest.importorskip("transformers")
    forget_accelerate()

    class Other(transformers.TrainerCallback):
        def on_step_begin(self, *args, **kwargs):
            job.pause("other")

    settings = {
        "output_dir": ".",
        "use_cpu": True,
        "bf16": job.bf16,
        "per_device_train_batch_size": BATCH_SIZE,
        "per_device_eval_batch_size": BATCH_SIZE,
        "gradient_accumulation_steps": job.accumulate,
        "num_train_epochs": job.epochs,
        "max_steps": job.batches * job.epochs // job.accumulate if job.iterable else -1,
        "eval_strategy": "epoch" if job.validates else "no",
        "save_strategy": "epoch" if job.saves else "no",
        "dataloader_num_workers": job.loader.get("num_workers", 0),
        "dataloader_pin_memory": False,
        "remove_unused_columns": False,
        "disable_tqdm": True,
        "report_to": [],
    }
    net, loader = seeded_net(job), train_loader(job)
    trainer = transformers.Trainer(
        net,
        transformers.TrainingArguments(**{**settings, **job.framework}),
        data_collator=loader.collate_fn,
        train_dataset=loader.dataset,
        eval_dataset=validation_loader(job).dataset,
        optimizers=(Optimizer(net.parameters(), job), None),
        callbacks=[Other(), *callbacks],
    )
    trainer.get_eval_dataloader = lambda *args: validation_loader(job)  # without the cargo
    return trainer


def run_trainer(job, doctor):
    trainer = hf_trainer(job, [doctor] if doctor else [])
    trainer.train()
    return trainer.model


FRAMEWORKS = {
    "lightning": (run_lightning, "GPUDoctor", "pytorch_lightning"),
    "accelerate": (run_accelerate, "GPUDoctorHook", "accelerate"),
    "trainer": (run_trainer, "GPUDoctorTrainerCallback", "transformers"),
    "plain": (run_plain, "watch", "torch.func"),  # the loop's hooks need torch 2.0
    "fabric": (run_fabric, "watch", "lightning.fabric"),
}


def doctor_for(framework, **options):
    pytest.importorskip(FRAMEWORKS[framework][2])
    return getattr(gpu_doctor, FRAMEWORKS[framework][1])(**options)


def diagnosed(framework, job):
    doctor = doctor_for(framework, **job.options)
    FRAMEWORKS[framework][0](job, doctor)
    return sound(doctor.report)


def sound(report):
    """The doctor hides its own failures from training, so a test has to look for them."""
    assert not [note for note in report.notes if "failed" in note]
    return report


def warnings_of(report):
    return [advisory.code for advisory in report.advisories if advisory.severity != "info"]


def events_in(folder):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    return EventAccumulator(str(Path(folder)), size_guidance={"tensors": 0, "scalars": 0}).Reload()


def report_folders():
    return sorted(path.parent.as_posix() for path in Path().rglob("report.json"))

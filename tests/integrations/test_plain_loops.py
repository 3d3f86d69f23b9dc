"""`watch` finds the steps of loops that tell it nothing."""

import itertools
import time

import pytest
import torch
from job_parts import Job, Optimizer, seeded_net, train_loader, validation_loader
from phase_checks import assert_phases
from training_jobs import accelerator_for, doctor_for, sound

from lightning_gpu_doctor import region

STEP = {"fetch": 0.016, "forward": 0.016, "backward": 0.016, "optimizer": 0.016}


class Parts:
    def __init__(self, job):
        self.job, self.net, self.doctor = job, seeded_net(job), doctor_for("plain")
        self.optimizer, self.loader = Optimizer(self.net.parameters(), job), train_loader(job)

    def step(self, batch):
        self.optimizer.zero_grad()
        self.net(**batch)["loss"].backward()
        self.optimizer.step()

    def own_batches(self):
        for _ in range(self.job.batches):
            self.job.pause("fetch")
            yield {"x": torch.ones(4, 1, 8), "labels": torch.ones(4)}

    def check(self, steps):
        report = sound(self.doctor.report)
        assert report.steps == steps
        assert_phases(report)
        return report


def test_break_leaves_no_pass_open():
    parts = Parts(Job(batches=20, delays_s=STEP))
    with parts.doctor:
        for _ in range(3):
            for index, batch in enumerate(parts.loader):
                parts.step(batch)
                if index == 3:
                    break
    assert [loader.name for loader in parts.check(12).loaders] == ["train"]


def test_validation_in_the_middle_of_an_epoch_that_breaks_off():
    parts = Parts(Job(delays_s={**STEP, "validation": 0.03}))
    with parts.doctor:
        for index, batch in enumerate(parts.loader):
            parts.step(batch)
            if index % 4 == 2:
                parts.net.eval()
                with torch.no_grad():
                    parts.net(**next(iter(validation_loader(parts.job))))
                parts.net.train()
    parts.check(12)


def test_zipped_loaders_both_train():
    parts = Parts(Job(batches=10, delays_s=STEP))
    with parts.doctor:
        for batch, _ in zip(parts.loader, train_loader(parts.job), strict=True):
            parts.step(batch)
    assert sorted(loader.name for loader in parts.check(10).loaders) == ["train", "train[1]"]


def test_closure():
    parts = Parts(Job(batches=8, delays_s={"forward": 0.008, "backward": 0.008}))
    optimizer = torch.optim.LBFGS(parts.net.parameters(), lr=0.01, max_iter=3)
    with parts.doctor:
        for batch in parts.loader:

            def closure(batch=batch):
                optimizer.zero_grad()
                loss = parts.net(**batch)["loss"]
                loss.backward()
                return loss

            optimizer.step(closure)
    parts.check(8)


def test_without_a_loader_the_optimizer_ends_a_step():
    parts = Parts(Job(batches=10, delays_s={**STEP, "fetch": 0}))
    with parts.doctor:
        for batch in parts.own_batches():
            parts.step(batch)
    parts.check(10)


def test_batches_times_a_loader_of_another_kind():
    parts = Parts(Job(batches=10, delays_s=STEP))
    with parts.doctor as doctor:
        for batch in doctor.batches(parts.own_batches()):
            parts.step(batch)
    parts.check(10)


def test_step_marks_the_steps():
    parts = Parts(Job(batches=16, delays_s={"forward": 0.008, "backward": 0.008}))
    with parts.doctor as doctor:
        for index, batch in enumerate(parts.own_batches()):
            parts.net(**batch)["loss"].backward()
            if index % 2:
                doctor.step()
    parts.check(8)


@pytest.mark.parametrize("with_optimizer", [False, True])
def test_loop_that_never_calls_backward(with_optimizer):
    parts = Parts(Job(batches=10, delays_s={"fetch": 0.016, "forward": 0.016}))
    with parts.doctor as doctor:
        for batch in parts.loader:
            torch.autograd.grad(parts.net(**batch)["loss"], list(parts.net.parameters()))
            parts.optimizer.step() if with_optimizer else doctor.step()
    parts.check(10)


def test_cycled_loader():
    parts = Parts(Job(batches=3, delays_s={**STEP, "fetch": 0}))
    with parts.doctor:
        for batch in itertools.islice(itertools.cycle(parts.loader), 10):
            parts.step(batch)
    parts.check(10)


@pytest.mark.parametrize("framework", ["plain", "accelerate"])
def test_gan_with_a_dict_of_models_and_optimizers_that_were_never_prepared(framework):
    job = Job(batches=8, delays_s=dict.fromkeys(STEP, 0.01))
    doctor, loader, backward = doctor_for(framework), train_loader(job), torch.Tensor.backward
    models = {name: seeded_net(job) for name in ("generator", "period", "resolution")}
    optimizers = {name: Optimizer(model.parameters(), job) for name, model in models.items()}

    def train():
        for batch in loader:
            backward(models["period"](**batch)["loss"] + models["resolution"](**batch)["loss"])
            optimizers["period"].step(), optimizers["resolution"].step()
            backward(models["generator"](**batch)["loss"])
            optimizers["generator"].step()

    if framework == "plain":
        with doctor:
            train()
    else:
        accelerator = accelerator_for(job, [doctor])
        models = {name: accelerator.prepare(model) for name, model in models.items()}
        loader, backward = accelerator.prepare(loader), accelerator.backward
        train()
        accelerator.end_training()
    report = sound(doctor.report)
    assert report.steps == 8
    assert_phases(report)


def test_regions_as_blocks_and_decorators():
    @region("decorated")
    def recurse(depth):
        time.sleep(0.005)
        return recurse(depth - 1) if depth else "result"

    parts = Parts(Job(batches=10))
    assert recurse(0) == "result"  # without a doctor
    with parts.doctor:
        for batch in parts.loader:
            with region("aligner"):
                time.sleep(0.02)
                recurse(1)
            parts.step(batch)
    report = sound(parts.doctor.report)
    assert 30 <= report.regions_ms["aligner"] <= report.step_ms.total
    assert 10 <= report.regions_ms["decorated"] <= report.regions_ms["aligner"] - 20
    with pytest.raises(TypeError, match="name"):
        region(3)


def test_the_users_profiler_sees_its_operations():
    parts = Parts(Job(batches=8, delays_s=STEP))
    with parts.doctor, torch.profiler.profile() as profile:
        for batch in parts.loader:
            parts.step(batch)
    assert {event.key: event.count for event in profile.key_averages()}["aten::linear"] == 16
    assert sound(parts.doctor.report).steps == 8

"""Delays planted in a phase show up in that phase, under every framework and way of training."""

import time

import pytest
import torch
from job_parts import Job, Optimizer, ledger, train_loader
from phase_checks import assert_phases
from training_jobs import (
    FRAMEWORKS,
    diagnosed,
    doctor_for,
    hf_trainer,
    lightning_module,
    lightning_trainer,
    sound,
)

STEP = {"fetch": 0.016, "forward": 0.016, "backward": 0.016, "optimizer": 0.016}
LOOPS = ["lightning", "accelerate", "trainer", "plain"]


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_every_phase_gets_its_delay_and_the_total_matches_an_outside_clock(framework):
    delays_s = {**STEP, "other": 0.016, "validation": 0.06, "checkpoint": 0.24}
    if framework != "plain":  # there, the copy is a line of the user's like any other
        delays_s["transfer"] = 0.016
    report = diagnosed(framework, Job(batches=12, epochs=2, delays_s=delays_s))

    assert report.steps == 24
    assert_phases(report)
    last_of_step = "optimizer" if framework == "trainer" else "other"
    started_s = [end_s for phase, _, end_s in ledger if phase == last_of_step][report.startup_steps - 1]
    outside_ms = 1e3 * (ledger[-1][2] - started_s) / (report.steps - report.startup_steps)
    print(f"{framework}: {report.step_ms.total / outside_ms - 1:+.2%} from the outside clock")
    assert report.step_ms.total == pytest.approx(outside_ms, rel=0.02)


@pytest.mark.parametrize("framework", LOOPS)
def test_accumulation_with_mixed_precision(framework):
    report = diagnosed(
        framework, Job(batches=12, accumulate=3, bf16=True, delays_s={**STEP, "optimizer": 0.05})
    )
    is_known = framework != "plain" or torch.__version__ >= "2.1"  # else the graph doesn't tell
    assert (report.steps, report.precision) == (12, "bf16" if is_known else None)
    assert sum(window.updates for window in report.measurements.windows) == 4
    assert_phases(report)


@pytest.mark.parametrize("framework", LOOPS)
def test_iterable_loader(framework):
    report = diagnosed(framework, Job(batches=6, epochs=2, iterable=True, delays_s=STEP))
    assert report.steps == 12
    assert [loader.name for loader in report.loaders] == ["train"]
    assert_phases(report)


def fit(module, job, loaders=None, **settings):
    doctor = doctor_for("lightning")
    lightning_trainer(job, [doctor]).fit(module, loaders or train_loader(job), **settings)
    return sound(doctor.report)


def test_lightning_closure_evaluated_many_times():
    job = Job(batches=8, delays_s={"forward": 0.008, "backward": 0.008})
    module = lightning_module(job)
    module.configure_optimizers = lambda: torch.optim.LBFGS(module.parameters(), lr=0.01, max_iter=3)
    report = fit(module, job)
    assert report.steps == 8 < module.net.calls
    assert_phases(report)


def test_lightning_manual_optimization_with_two_optimizers():
    job = Job(batches=8, delays_s=dict.fromkeys(STEP, 0.01))
    module = lightning_module(job)
    module.automatic_optimization = False
    module.configure_optimizers = lambda: [Optimizer(module.parameters(), job) for _ in range(2)]

    def training_step(self, batch, index):
        for optimizer in module.optimizers():
            optimizer.zero_grad()
            module.manual_backward(module.net(**batch)["loss"])
            optimizer.step()

    type(module).training_step = training_step
    report = fit(module, job)
    assert report.steps == 8
    assert_phases(report)


def test_lightning_with_several_loaders():
    job = Job(batches=10, delays_s=STEP)
    module = lightning_module(job)
    type(module).training_step = lambda self, batch, index: self.net(**batch["b"])["loss"]
    report = fit(module, job, {"a": train_loader(job), "b": train_loader(job)})
    assert (report.steps, [loader.name for loader in report.loaders]) == (10, ["train", "train[1]"])
    assert_phases(report)


def test_lightning_resumes_on_the_loggers_axis():
    job = Job(batches=8, delays_s=STEP)
    first = lightning_trainer(job, [])
    first.fit(lightning_module(Job()), train_loader(Job(batches=8)))
    first.save_checkpoint("first.ckpt")
    job.epochs = 2
    report = fit(lightning_module(job), job, ckpt_path="first.ckpt")
    assert report.steps == 8
    assert report.measurements.windows[-1].last_axis_step in (15, 16)
    assert_phases(report)


def test_trainer_resumes_in_the_middle_of_an_epoch():
    hf_trainer(Job(batches=16, framework={"save_strategy": "steps", "save_steps": 6}), []).train()
    doctor = doctor_for("trainer")
    trainer = hf_trainer(Job(batches=16, delays_s=STEP), [doctor])
    trainer.train(resume_from_checkpoint="checkpoint-6")
    report = sound(doctor.report)
    assert (report.steps, report.measurements.windows[-1].last_axis_step) == (10, 16)
    assert_phases(report)


@pytest.mark.parametrize("profiler", ["simple", "advanced", "pytorch"])
def test_lightning_keeps_the_users_profiler(profiler):
    job = Job(batches=8, delays_s=STEP, framework={"profiler": profiler})
    doctor = doctor_for("lightning")
    trainer = lightning_trainer(job, [doctor])
    own = trainer.profiler
    trainer.fit(lightning_module(job), train_loader(job))
    report = sound(doctor.report)
    assert trainer.profiler is own
    assert report.steps == 8
    assert min(report.step_ms.forward, report.step_ms.backward, report.step_ms.fetch) >= 16
    if profiler == "simple":
        assert len(own.recorded_durations["run_training_batch"]) == 8
        assert_phases(report)


def test_removing_the_previous_checkpoint_is_checkpoint_time(monkeypatch):
    pl = pytest.importorskip("lightning.pytorch")
    from lightning.pytorch.demos.boring_classes import BoringModel

    from lightning_gpu_doctor import GPUDoctor

    monkeypatch.setattr(pl.plugins.TorchCheckpointIO, "remove_checkpoint", lambda *args: time.sleep(0.3))
    doctor, saver = GPUDoctor(), pl.callbacks.ModelCheckpoint(every_n_train_steps=2)
    quiet = {"logger": False, "enable_progress_bar": False, "limit_val_batches": 0}
    pl.Trainer(max_steps=9, callbacks=[doctor, saver], **quiet).fit(BoringModel())
    assert doctor.report.step_ms.checkpoint > 100
    assert doctor.report.callbacks_ms["ModelCheckpoint"] < 30

"""Starting, ending and repeating runs."""

import subprocess
import sys

import pytest
from job_parts import Job, train_loader
from training_jobs import (
    FRAMEWORKS,
    accelerator_for,
    diagnosed,
    doctor_for,
    hf_trainer,
    lightning_module,
    lightning_trainer,
    report_folders,
    run_plain,
    sound,
    train_with,
)

from lightning_gpu_doctor import load_report
from lightning_gpu_doctor._integrations import session

DOCTORS = ["lightning", "accelerate", "trainer", "plain"]


@pytest.mark.parametrize("in_a_list", [False, True])
@pytest.mark.parametrize("namespace", ["lightning.pytorch", "pytorch_lightning"])
def test_both_lightning_namespaces(namespace, in_a_list):
    pytest.importorskip(namespace)
    job, doctor = Job(), doctor_for("lightning")
    trainer = lightning_trainer(job, [doctor] if in_a_list else doctor, namespace)
    trainer.fit(lightning_module(job, namespace), train_loader(job))
    assert sound(doctor.report).steps == 12


@pytest.mark.parametrize("init_trackers", [False, True])
@pytest.mark.parametrize("attach", [False, True])
def test_accelerate_hook_listed_or_attached_and_then_reused(attach, init_trackers):
    hook = doctor_for("accelerate")
    for batches in (5, 7):
        accelerator = accelerator_for(Job(), None if attach else [hook])
        if attach:
            hook.attach(accelerator)
        if init_trackers:
            accelerator.init_trackers("project", config={"lr": 1})
        train_with(accelerator, Job(batches))
        accelerator.log({"loss": 1.0}, step=batches)
        accelerator.end_training()
        report = sound(hook.report)
        assert (report.steps, report.measurements.finished) == (batches, True)
    assert len(report_folders()) == 2


def test_accelerate_hook_attached_after_prepare_or_given_bare():
    hook = doctor_for("accelerate")
    accelerator = accelerator_for(Job(), hook)
    train_with(accelerator, Job(5))
    accelerator.end_training()
    assert hook.report.steps == 5
    with pytest.raises(TypeError, match="Accelerator"):
        hook.attach("accelerator")


@pytest.mark.parametrize("framework", ["lightning", "trainer", "plain"])
def test_sweep_with_one_doctor_keeps_every_report(framework):
    doctor = doctor_for(framework)
    for batches in (4, 5, 6):
        FRAMEWORKS[framework][0](Job(batches), doctor)
        assert sound(doctor.report).steps == batches
    assert sorted(load_report(f"{folder}/report.json").steps for folder in report_folders()) == [4, 5, 6]


def test_one_lightning_trainer_fits_twice_and_validates_in_between():
    job, doctor = Job(5, delays_s={"validation": 0.001}), doctor_for("lightning")
    trainer, module = lightning_trainer(job, [doctor]), lightning_module(job)
    trainer.fit(module, train_loader(job))
    trainer.validate(module, train_loader(job), verbose=False)
    assert doctor.report.steps == 5
    trainer.fit_loop.max_epochs = 3
    trainer.fit(module, train_loader(job))
    assert (sound(doctor.report).steps, len(report_folders())) == (10, 2)


@pytest.mark.parametrize("framework", DOCTORS)
def test_watch_around_another_doctor_counts_once(framework, capsys):
    with doctor_for("plain", log_dir="outer") as outer:
        inner = diagnosed(framework, Job())
    assert (inner.steps, outer.report.steps, outer.report.run_id) == (12, 12, inner.run_id)
    assert report_folders() == ["outer/gpu_doctor"]
    assert capsys.readouterr().err.count("GPU Doctor is writing") == 1


def test_two_callbacks_count_once():
    job, first = Job(), doctor_for("lightning")
    doctors = [first, type("Second", (type(first),), {})()]  # some versions refuse two of one class
    lightning_trainer(job, list(doctors)).fit(lightning_module(job), train_loader(job))
    callbacks = [doctor_for("trainer"), doctor_for("trainer")]
    hf_trainer(job, callbacks).train()
    assert [doctor.report.steps for doctor in doctors + callbacks] == [12] * 4
    assert len(report_folders()) == 2


def test_watch_goes_on_after_a_trainer_inside_it():
    with doctor_for("plain") as doctor:
        FRAMEWORKS["lightning"][0](Job(5), doctor_for("lightning"))
        run_plain(Job(7), None)
    assert sound(doctor.report).steps == 7


@pytest.mark.parametrize("error", [KeyboardInterrupt(), ZeroDivisionError("the user's own")])
@pytest.mark.parametrize("framework", ["lightning", "trainer", "plain"])
def test_interrupt_or_exception_leaves_the_report(framework, error):
    doctor, raised = doctor_for(framework), None
    try:
        FRAMEWORKS[framework][0](Job(fail_at=(8, error)), doctor)
    except BaseException as caught:
        raised = caught
    # Lightning turns Ctrl-C into an exit, or in older versions swallows it.
    assert raised is error or (framework == "lightning" and isinstance(error, KeyboardInterrupt))
    report = load_report("gpu_doctor/report.json")
    assert (report.steps, report.measurements.error) == (7, type(error).__name__)
    assert session.current is None


def test_exception_in_lightnings_learning_rate_finder_ends_the_run():
    finder = getattr(pytest.importorskip("pytorch_lightning.callbacks"), "LearningRateFinder", None)
    if finder is None:
        pytest.skip("not in this version")
    job = Job(fail_at=(2, ZeroDivisionError()))
    trainer = lightning_trainer(job, [finder(update_attr=False), doctor_for("lightning")])
    with pytest.raises(ZeroDivisionError):
        trainer.fit(lightning_module(job), train_loader(job))
    assert session.current is None


def test_trainer_whose_dataset_raises_leaves_the_report():
    doctor = doctor_for("trainer")
    trainer = hf_trainer(Job(), [doctor])
    collate, calls = trainer.data_collator, iter(range(7, -1, -1))
    trainer.data_collator = lambda samples: 1 / next(calls) and collate(samples)
    with pytest.raises(ZeroDivisionError):
        trainer.train()
    assert session.current is None
    assert load_report("gpu_doctor/report.json").measurements.error == "ZeroDivisionError"


def test_callback_with_a_static_method_is_called_as_before():
    steps = []

    class Counter(pytest.importorskip("transformers").TrainerCallback):
        @staticmethod
        def on_step_end(args, state, control, **kwargs):
            steps.append(state.global_step)

    hf_trainer(Job(3), [Counter(), doctor_for("trainer")]).train()
    assert steps == [1, 2, 3]


def test_doctor_that_saw_no_steps_says_so(capsys):
    doctor = doctor_for("plain")
    assert doctor.report.steps == 0
    with doctor:
        list(train_loader(Job()))
    assert (doctor.report.steps, doctor.report.verdict, doctor.report.step_ms) == (0, "inconclusive", None)
    assert "no training steps" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("log_dir", 3),
        ("log_dir", ""),
        ("ignore", ["too-few-worker"]),
        ("ignore", 1),
        ("nvtx", 1),
        ("to_loggers", "yes"),
        ("logdir", "."),
    ],
)
@pytest.mark.parametrize("framework", DOCTORS)
def test_wrong_option_is_refused_by_name(framework, option, value):
    with pytest.raises((TypeError, ValueError), match=option):
        doctor_for(framework, **{option: value})


def test_importing_the_package_imports_no_framework():
    code = "import sys, lightning_gpu_doctor as d; d.load_report; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "lightning_gpu_doctor" in modules
    assert not {"torch", "lightning", "pytorch_lightning", "accelerate", "transformers"} & set(modules)

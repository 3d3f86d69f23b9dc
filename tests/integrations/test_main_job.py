"""One line in each framework: a starved job gets its advisory, a healthy one is left in peace."""

import random
import statistics
import warnings

import numpy
import pytest
import torch
from job_parts import Job
from training_jobs import FRAMEWORKS, diagnosed, doctor_for, events_in, run_plain, warnings_of

from lightning_gpu_doctor import GPUDoctorWarning, load_report
from lightning_gpu_doctor._monitor import publisher


def starved(batches=25):
    return Job(batches, delays_s={"fetch": 0.06, "forward": 0.008}, loader={"num_workers": 1})


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_one_slow_worker_is_named_in_tensorboard(framework, capsys):
    report = diagnosed(framework, starved())

    advisory = report.advisories[0]
    assert (report.verdict, advisory.code) == ("input-bound", "too-few-workers")
    assert advisory.change["dataloader"]["num_workers"] > 1
    assert ("dataloader_num_workers=" in advisory.fix) == (framework == "trainer")
    assert advisory.locations[0].file.endswith("job_parts.py")
    events = events_in("gpu_doctor")
    text = events.Tensors("gpu_doctor/advisories")[-1].tensor_proto.string_val[0].decode()
    assert "workers=1 starving training" in text
    fetch = events.Scalars("gpu_doctor/step_ms/fetch")
    assert statistics.fmean(point.value for point in fetch) > 25 and fetch[-1].step in (24, 25)
    assert load_report("gpu_doctor/report.json").advisories == report.advisories
    printed = capsys.readouterr().err
    assert printed.count("GPU Doctor is writing to") == 1
    assert "input-bound" in printed.lower()


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("framework", ["lightning", "accelerate", "trainer", "plain"])
def test_healthy_job_gets_no_warning(framework, workers):
    report = diagnosed(framework, Job(batches=20, width=1024, rows=48, loader={"num_workers": workers}))
    assert (warnings_of(report), report.verdict) == ([], "compute-bound")


def fingerprint(framework, doctor, workers):
    job = Job(batches=5, epochs=2, accumulate=2, delays_s={"fetch": 0.002, "validation": 0.001})
    job.loader = {"num_workers": workers, "shuffle": True}
    weights = [value.tolist() for value in FRAMEWORKS[framework][0](job, doctor).state_dict().values()]
    return (
        weights,
        torch.get_rng_state().tolist(),
        repr(numpy.random.get_state()[1:3]),
        numpy.random.rand(),
        random.getstate(),
    )


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_weights_and_random_state_are_bit_identical(framework, workers):
    doctor = doctor_for(framework)
    assert fingerprint(framework, doctor, workers) == fingerprint(framework, None, workers)
    assert doctor.report.steps >= 8


@pytest.mark.parametrize("blanket", ["ignore", "error"])
def test_warning_comes_once_during_the_run_past_blanket_filters(blanket, monkeypatch):
    monkeypatch.setattr(publisher, "_FIRST_REPORTS_S", (0.3, 0.5, 0.7, 1.0, 1.3, 1.6))
    monkeypatch.setattr(publisher, "_EARLIEST_WARNING_S", 0.0)
    doctor, seen = doctor_for("plain"), []
    with warnings.catch_warnings():
        warnings.simplefilter(blanket)
        warnings.filterwarnings("ignore", message=".*fork")
        warnings.showwarning = lambda message, category, *_: seen.append(
            (category, str(message), doctor.report)
        )
        run_plain(starved(40), doctor)
    [(category, text, report)] = seen
    assert category is GPUDoctorWarning and "num_workers=1 starving" in text
    assert report.steps < 40 == doctor.report.steps


def test_ignore_and_a_filter_for_the_category_both_silence_it():
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("ignore", GPUDoctorWarning)
        assert warnings_of(diagnosed("plain", starved(12))) == ["too-few-workers"]
    assert not [warning for warning in seen if warning.category is GPUDoctorWarning]
    job = starved(12)
    job.options = {"ignore": ["too-few-workers"]}
    assert warnings_of(diagnosed("plain", job)) == []

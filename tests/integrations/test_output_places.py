"""Where the output goes by default, and scalars for the user's own loggers."""

import contextlib
import csv
from pathlib import Path

import pytest
from job_parts import Job
from training_jobs import (
    accelerator_for,
    diagnosed,
    doctor_for,
    hf_trainer,
    report_folders,
    train_with,
)

from lightning_gpu_doctor._monitor import publisher


@pytest.mark.parametrize(
    ("logger", "folder"),
    [
        ("TensorBoardLogger", "logs/lightning_logs/version_0"),
        ("CSVLogger", "logs/lightning_logs/version_0"),
        (None, "root"),
    ],
)
def test_lightning_default_folder(logger, folder):
    loggers = pytest.importorskip("pytorch_lightning.loggers")
    settings = {"logger": getattr(loggers, logger)("logs") if logger else False, "default_root_dir": "root"}
    diagnosed("lightning", Job(framework=settings))
    assert report_folders() == [f"{folder}/gpu_doctor"]


@pytest.mark.parametrize(("trackers", "folder"), [(["tensorboard"], "logs/project"), ([], "logs")])
def test_accelerate_default_folder(trackers, folder):
    job = Job(framework={"project_dir": "logs"})
    accelerator = accelerator_for(job, [*trackers, doctor_for("accelerate")])
    accelerator.init_trackers("project")
    train_with(accelerator, job)
    accelerator.end_training()
    assert report_folders() == [f"{folder}/gpu_doctor"]


@pytest.mark.parametrize("report_to", [[], ["tensorboard"]])
def test_trainer_default_folder(report_to):
    diagnosed("trainer", Job(framework={"output_dir": "out", "report_to": report_to}))
    own = [path.parent for path in Path("out").rglob("events.*") if "gpu_doctor" not in path.name]
    assert len(own) == len(report_to)
    assert report_folders() == [f"{own[0] if own else 'out'}/gpu_doctor"]


def test_plain_default_folder_is_that_of_an_open_summary_writer():
    writer = pytest.importorskip("torch.utils.tensorboard").SummaryWriter
    writer("runs/closed").close()
    with contextlib.closing(writer("runs/open")):
        diagnosed("plain", Job())
    diagnosed("plain", Job())
    assert report_folders() == ["gpu_doctor", "runs/open/gpu_doctor"]


@pytest.fixture
def quick_curves(monkeypatch):
    monkeypatch.setattr(publisher, "_FIRST_REPORTS_S", (0.1, 0.2, 0.4))
    return Job(40, delays_s={"forward": 0.02}, options={"to_loggers": True})


def test_scalars_reach_lightnings_loggers_in_step_order(quick_curves):
    logger = pytest.importorskip("pytorch_lightning.loggers").CSVLogger("logs")
    quick_curves.framework = {"logger": logger, "log_every_n_steps": 1}
    diagnosed("lightning", quick_curves)
    rows = list(csv.DictReader(Path(logger.log_dir, "metrics.csv").read_text().splitlines()))
    assert any(float(row["gpu_doctor/step_ms/forward"] or 0) >= 20 for row in rows)
    steps = [int(row["step"]) for row in rows]
    assert steps == sorted(steps)


@pytest.mark.parametrize("wanted", [False, True])
def test_scalars_ride_on_the_users_own_log_calls_under_accelerate(quick_curves, wanted):
    logged = []

    class Tracker(pytest.importorskip("accelerate.tracking").GeneralTracker):
        name, requires_logging_directory, tracker = "list", False, None

        def log(self, values, step=None):
            logged.append((step, values))

    accelerator = accelerator_for(Job(), [Tracker(), doctor_for("accelerate", to_loggers=wanted)])
    accelerator.init_trackers("project")
    for step in range(8):
        train_with(accelerator, Job(5, delays_s=quick_curves.delays_s))
        accelerator.log({"loss": 1.0}, step=step)
    accelerator.end_training()
    assert [step for step, _ in logged] == list(range(8))
    assert any("gpu_doctor/step_ms/forward" in values for _, values in logged) == wanted


def test_scalars_reach_the_trainers_log(quick_curves):
    quick_curves.framework = {"logging_steps": 2}
    trainer = hf_trainer(quick_curves, [doctor_for("trainer", to_loggers=True)])
    trainer.train()
    assert any("gpu_doctor/step_ms/forward" in entry for entry in trainer.state.log_history)

"""Advisories as text in the real W&B and MLflow clients, offline. And the axis of the curves."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import pytest
import small_jobs
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

from lightning_gpu_doctor import watch
from lightning_gpu_doctor._monitor import axis, publisher

SCRIPT = """
import mlflow
from job_parts import Job
from pytorch_lightning.loggers import MLFlowLogger, WandbLogger
from training_jobs import accelerator_for, diagnosed, doctor_for, train_with
import wandb

def starved(**fields):
    return Job(25, delays_s={"fetch": 0.04, "forward": 0.02}, **fields)

mlflow.set_tracking_uri("file:runs")
loggers = [MLFlowLogger("lightning", tracking_uri="file:runs"), WandbLogger(offline=True)]
diagnosed("lightning", starved(options={"to_loggers": True}, framework={"logger": loggers}))
wandb.finish()
for wanted in (True, False):
    accelerator = accelerator_for(Job(), ["mlflow", "wandb", doctor_for("accelerate", to_loggers=wanted)])
    accelerator.init_trackers(f"accelerate-{wanted}")
    train_with(accelerator, starved())
    accelerator.end_training()
for name in ("lightning", "accelerate-True", "accelerate-False"):
    (run,) = mlflow.search_runs(experiment_names=[name], output_format="list")
    print("TAG", "num_workers=0 starving" in run.data.tags.get("gpu_doctor/advisories", ""))
"""


def test_advisories_reach_wandb_and_mlflow_as_text():
    for name in ("wandb", "mlflow", "accelerate", "pytorch_lightning"):
        pytest.importorskip(name)
    offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_CONSOLE": "off"}
    offline |= {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_ALLOW_FILE_STORE": "true"}
    environment = os.environ | offline | {"PYTHONPATH": str(Path(__file__).parent)}
    job = subprocess.run([sys.executable, "-c", SCRIPT], env=environment, capture_output=True, text=True)
    assert [line for line in job.stdout.splitlines() if "TAG" in line] == ["TAG True"] * 2 + ["TAG False"], (
        job.stderr
    )
    assert ["starving" in file.read_text() for file in Path("runs").rglob("report.md")] == [True] * 2
    streams = [file.read_bytes() for file in Path("wandb").glob("offline-run-*/*.wandb")]
    assert sorted(b"num_workers=0 starving" in stream for stream in streams) == [False, True, True]


def curve_steps(step_at, monkeypatch):
    """Of our curve as TensorBoard reads it, in a run whose first points are due before its first log."""
    monkeypatch.setattr(publisher, "_FIRST_REPORTS_S", (0.1, 0.2, 0.4))
    writer, steps = pytest.importorskip("torch.utils.tensorboard").SummaryWriter("logs"), iter(range(1, 999))

    def each_step():
        small_jobs.time.sleep(0.02)
        writer.add_scalar("settings/seed", 1, 0)
        if (step := next(steps)) % 30 == 0:
            writer.add_scalar("train/loss", 1.0, step_at(step))

    with contextlib.closing(writer):
        small_jobs.plain(doctor := watch(), epochs=15, each_step=each_step)
    events = EventAccumulator("logs/gpu_doctor", size_guidance={"tensors": 0})
    found = [event.step for event in events.Reload().Tensors("gpu_doctor/step_ms/total")]
    assert found == sorted(found) and doctor.report.history[-1].step == found[-1]
    return found


@pytest.mark.parametrize(
    ("step_at", "first", "last"),
    [(lambda n: 5000 + n, 5002, 5090), (lambda n: 64 * n, 128, 5760), (lambda n: n // 30 - 1, 0, 2)],
    ids=["resumed", "by samples", "by epoch"],
)
def test_the_curves_are_on_the_losss_axis(step_at, first, last, monkeypatch):
    steps = curve_steps(step_at, monkeypatch)
    assert len(set(steps)) == len(steps)
    assert first <= steps[0] <= step_at(30) and steps[-1] == last


def test_points_written_before_a_long_first_epoch_ends_are_withdrawn(monkeypatch):
    monkeypatch.setattr(axis, "_PATIENCE_S", 0.0)
    assert set(curve_steps(lambda n: n // 30 - 1, monkeypatch)) <= {0, 1, 2}

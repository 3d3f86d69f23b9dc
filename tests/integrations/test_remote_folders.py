"""Log folders behind a URL: the real s3fs against a local S3 server, and stores that fail."""

import json
import os
import re
import subprocess
import sys
import threading
from pathlib import Path

import fsspec
import pytest
import small_jobs
from fsspec.implementations.memory import MemoryFileSystem

from lightning_gpu_doctor import load_report, watch
from lightning_gpu_doctor._monitor import publisher

SCRIPT = """
import random, pytorch_lightning as pl, torch
from lightning_gpu_doctor import GPUDoctor, GPUDoctorHook

loader = torch.utils.data.DataLoader(torch.ones(20, 2), num_workers=1)

class Module(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(2, 2)
    def training_step(self, batch, index):
        return self.net(batch).sum()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

before = random.getstate()
pl.Trainer(
    default_root_dir="s3://logs/team", max_epochs=1, logger=False, enable_checkpointing=False,
    accelerator="cpu", callbacks=[GPUDoctor()],
).fit(Module(), loader)
assert random.getstate() == before

from accelerate import Accelerator  # this run ends only as Python exits
accelerator = Accelerator(cpu=True, log_with=[GPUDoctorHook(log_dir="s3://logs/team")])
net, loader = accelerator.prepare(torch.nn.Linear(2, 2), loader)
for batch in loader:
    accelerator.backward(net(batch).sum())
"""


@pytest.fixture
def s3_environment():
    s3fs = pytest.importorskip("s3fs")
    server = pytest.importorskip("moto.server").ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    endpoint = f"http://localhost:{server.get_host_and_port()[1]}"
    s3fs.S3FileSystem(key="test", secret="testing", endpoint_url=endpoint).mkdir("logs")
    yield os.environ | {
        "AWS_ENDPOINT_URL": endpoint,
        "FSSPEC_S3_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": "not-a-real-key",
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    server.stop()


def test_two_runs_reach_s3_and_are_read_from_there(s3_environment):
    def python(*args):
        return subprocess.run([sys.executable, *args], env=s3_environment, capture_output=True, text=True)

    job = python("-c", SCRIPT)
    assert job.returncode == 0 and "failed" not in job.stderr, job.stderr
    assert "Full report: s3://logs/team/gpu_doctor/report.html" in job.stderr
    assert not list(Path().iterdir())
    rows = json.loads(python("-m", "lightning_gpu_doctor", "runs", "s3://logs", "--format", "json").stdout)
    assert [(row["state"], row["steps"]) for row in rows] == [("finished", 20)] * 2
    assert "20 steps" in python("-m", "lightning_gpu_doctor", "report", rows[0]["path"]).stdout
    missing = python("-m", "lightning_gpu_doctor", "report", "s3://logs/nothing")
    assert missing.stderr == "gpudoctor: s3://logs/nothing: no such file or folder\n"


def test_every_file_arrives(tmp_path):
    url = f"memory://{tmp_path.name}"
    small_jobs.plain(watch(log_dir=url))
    names = {Path(name).name.partition(".out.")[0] for name in fsspec.filesystem("memory").find(url)}
    assert names == {".run", "events", "report.json", "report.md", "report.html"}
    assert load_report(url).steps == 12


@pytest.mark.parametrize("hangs", [True, False])
def test_a_store_that_hangs_or_fails_stops_no_step_and_loses_nothing(monkeypatch, tmp_path, hangs):
    released = threading.Event()

    def broken(*args, **kwargs):
        released.wait(120 * hangs)
        raise RuntimeError("the store is down")

    monkeypatch.setattr(MemoryFileSystem, "pipe_file", broken)
    monkeypatch.setattr(publisher, "_LAST_UPLOAD_S", 0.5)
    with small_jobs.complaints() as said:
        weights = small_jobs.plain(watch(log_dir=f"memory://{tmp_path.name}"))
    released.set()
    assert weights == small_jobs.plain()
    assert load_report(re.search(r"kept in (\S+)\. ", said[0])[1]).state == "finished"

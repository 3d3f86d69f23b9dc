"""Real two-rank gloo jobs. Each rank has a folder of its own, so nothing can travel through files."""

import contextlib
import os
import shutil
import subprocess
import sys
import time
from importlib.util import find_spec

import pytest
import torch
from processes import HERE, ended, free_port, run, started
from training_jobs import events_in, sound, warnings_of

from lightning_gpu_doctor import load_report

STRAGGLERS = [
    *(
        "plain-loader-0",
        "plain-line-1",
        "plain-batches-1",
        "plain-gc-0",
        "plain-gc-1",
    ),
    *(
        "lightning-loader-1",
        "lightning-line-0",
        "lightning-line-1",
        "accelerate-loader-0",
        "accelerate-line-1",
    ),
    "fsdp-line-1",
]
BALANCED = ["plain-none-all", "lightning-none-all", "accelerate-none-all", "fsdp-none-all"]
OTHERS = [
    *(
        "plain-moving-all",
        "plain-link-all",
        "plain-accumulating-all",
        "plain-nosync-all",
        "plain-doctorless-1",
    ),
    *("accelerate-dispatched-all", "accelerate-duplicated-all"),
]
RUNNABLE = {
    "plain": torch.__version__ >= "2.0",
    "fsdp": torch.__version__ >= "2.6",
    "lightning": find_spec("pytorch_lightning"),
    "accelerate": find_spec("accelerate") and hasattr(torch.cpu, "device_count"),  # it needs that on CPUs
}


def two_ranks(folder, scenarios, prefixes=((), ()), **variables):
    variables = {"MASTER_PORT": free_port(), "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2, **variables}
    with contextlib.ExitStack() as stack:
        command = [sys.executable, HERE / "rank_jobs.py", *scenarios]
        ranks = [
            stack.enter_context(
                started([*prefix, *command], folder / str(rank), RANK=rank, LOCAL_RANK=rank, **variables)
            )
            for rank, prefix in enumerate(prefixes)
        ]
        return [ended(rank) for rank in ranks]


class Played:
    def __init__(self, folder):
        self.folder = folder
        names = [name for name in STRAGGLERS + BALANCED + OTHERS if RUNNABLE[name.split("-")[0]]]
        self.ranks = two_ranks(folder, names)
        assert [rank.returncode for rank in self.ranks] == [0, 0], [r.stderr[-2000:] for r in self.ranks]

    def report(self, name):
        if not RUNNABLE[name.split("-")[0]]:
            pytest.skip("not in this stack")
        return sound(load_report(self.folder / "0" / name))


def causes(report):
    """The job's usual work is a sleep, which is rightly called a cost."""
    usual = [a for a in report.advisories if a.locations and "the usual work" in a.locations[0].source]
    return [
        a.code
        for a in report.advisories
        if a.severity != "info" and (a.code != "host-bound" or a not in usual)
    ]


@pytest.fixture(scope="module")
def played(tmp_path_factory):
    return Played(tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize("name", STRAGGLERS)
def test_straggler_is_named_with_its_cause_and_line(played, name):
    _, fault, rank = name.split("-")
    report = played.report(name)
    assert causes(report) == ["straggler"]
    [advisory] = [advisory for advisory in report.advisories if advisory.code == "straggler"]
    assert (advisory.ranks, report.missing_ranks) == ([int(rank)], [])
    cause, line = {
        "loader": ("its loader", "the slow read"),
        "line": ("`forward`", "the slow line"),
        "batches": ("3.3 times as large", None),
        "gc": ("garbage collection", "gc.collect()"),
    }[fault]
    assert cause in advisory.evidence
    assert line is None or line in advisory.locations[0].source
    waiting = report.measurements.ranks[1 - int(rank)].step_ms
    assert waiting.communication > 0.4 * waiting.total


@pytest.mark.parametrize("name", BALANCED)
def test_balanced_job_gets_no_straggler_warning(played, name):
    report = played.report(name)
    assert [(summary.rank, summary.steps) for summary in report.measurements.ranks] == [(0, 24), (1, 24)]
    assert "straggler" not in warnings_of(report)


def test_only_rank_zero_writes_and_speaks(played):
    played.report("lightning-line-1")
    assert not list((played.folder / "1").rglob("gpu_doctor"))
    assert "GPU Doctor" not in played.ranks[1].stderr
    own = played.ranks[0].stderr.split("=== lightning-line-1")[1].split("===")[0]
    assert own.count("GPUDoctorWarning: Rank 1") == 1
    tags = events_in(played.folder / "0/lightning-line-1/gpu_doctor").Tags()["scalars"]
    assert [tag for tag in tags if tag.startswith("gpu_doctor/ranks/")]


def test_moving_straggler(played):
    advisory = played.report("plain-moving-all").advisories[0]
    assert (advisory.code, advisory.ranks) == ("straggler", [0, 1])
    assert "different rank" in advisory.title


def test_communication_bound(played):
    report = played.report("plain-link-all")
    assert (report.verdict, causes(report)) == ("communication-bound", ["communication-bound"])
    assert report.step_ms.communication >= 35 > 3 * report.step_ms.backward


def test_missing_no_sync_and_its_cure(played):
    before, after = played.report("plain-accumulating-all"), played.report("plain-nosync-all")
    assert causes(before) == ["missing-no-sync"]
    assert "missing-no-sync" not in warnings_of(after)
    gain = before.step_ms.total / after.step_ms.total
    assert before.advisories[0].speedup.expected == pytest.approx(gain, rel=0.3)


@pytest.mark.parametrize(
    ("fault", "title"), [("dispatched", "Rank 0 loads"), ("duplicated", "Every rank loads")]
)
def test_duplicated_loading(played, fault, title):
    report = played.report(f"accelerate-{fault}-all")
    [advisory] = [advisory for advisory in report.advisories if advisory.code == "duplicated-loading"]
    assert advisory.title.startswith(title) and advisory.severity != "info"
    assert "straggler" not in warnings_of(report)


def test_rank_without_a_doctor_is_reported_missing(played):
    report = played.report("plain-doctorless-1")
    assert (report.steps, report.missing_ranks) == (24, [1])


@pytest.mark.skipif(not RUNNABLE["plain"], reason="needs torch 2.0")
def test_killed_rank_hangs_nothing(tmp_path):
    survivor, killed = two_ranks(tmp_path, ["plain-killed-1"])
    assert (survivor.returncode, killed.returncode) == (1, -9)
    report = load_report(tmp_path / "0/plain-killed-1")
    assert (report.steps, report.missing_ranks, report.measurements.finished) == (12, [1], True)
    last_step_s = report.measurements.windows[-1].first_s + report.measurements.windows[-1].wall_s
    started_s = (tmp_path / "0/plain-killed-1").stat().st_mtime
    assert time.time() - started_s - last_step_s < 10


@pytest.fixture
def two_machines():
    """Two network namespaces, joined by a cable and to nothing else."""
    if not shutil.which("ip") or os.geteuid():
        pytest.skip("needs root and iproute2")
    names = [f"gpu-doctor-{os.getpid()}-{rank}" for rank in range(2)]

    def ip(command):
        result = subprocess.run(["ip", *command.split()], capture_output=True, text=True)
        if result.returncode:
            pytest.skip(f"can't make network namespaces here: {result.stderr.strip()}")

    with contextlib.ExitStack() as stack:
        for name in names:
            ip(f"netns add {name}")
            stack.callback(ip, f"netns delete {name}")
        ip(f"-n {names[0]} link add cable type veth peer name cable netns {names[1]}")
        for rank, name in enumerate(names):
            ip(f"-n {name} address add 192.0.2.{rank + 1}/24 dev cable")
            ip(f"-n {name} link set cable up")
            ip(f"-n {name} link set lo up")
        yield [("ip", "netns", "exec", name) for name in names]


@pytest.mark.skipif(not RUNNABLE["plain"], reason="needs torch 2.0")
def test_two_machines_give_one_whole_report(tmp_path, two_machines):
    # No name server can be reached from there, so the resolver must not wait for one.
    network = {"MASTER_ADDR": "192.0.2.1", "GLOO_SOCKET_IFNAME": "cable", "RES_OPTIONS": "attempts:0"}
    ranks = two_ranks(tmp_path, ["plain-line-1"], two_machines, **network)
    assert [rank.returncode for rank in ranks] == [0, 0], ranks[0].stderr
    report = sound(load_report(tmp_path / "0/plain-line-1"))
    assert (report.missing_ranks, report.advisories[0].code, report.advisories[0].ranks) == (
        [],
        "straggler",
        [1],
    )
    assert not list((tmp_path / "1").iterdir())


SPAWNING = """
import os, pytorch_lightning as pl, torch
from lightning_gpu_doctor import GPUDoctor
from rank_jobs import Clips, Net, Scenario

class Module(pl.LightningModule):
    def setup(self, stage=None):
        os.environ["RANK"] = str(self.global_rank)
        self.net.scenario = Scenario("lightning-line-1")
    def training_step(self, batch, index): return self.net(batch)
    def configure_optimizers(self): return torch.optim.SGD(self.parameters(), 0.01)

if __name__ == "__main__":
    os.environ["RANK"] = "0"
    module, doctor, scenario = Module(), GPUDoctor(), Scenario("lightning-none-all")
    module.net = Net(scenario)
    del os.environ["RANK"]
    trainer = pl.Trainer(accelerator="cpu", devices=2, strategy="ddp_spawn", max_epochs=1, callbacks=[doctor],
                         enable_progress_bar=False, enable_model_summary=False)
    trainer.fit(module, torch.utils.data.DataLoader(Clips(scenario)))
    print(doctor.report.steps, doctor.report.advisories[0].code, doctor.report.advisories[0].ranks)
"""


def test_ddp_spawn_brings_the_report_back_to_the_parent(tmp_path):
    pytest.importorskip("pytorch_lightning")
    (tmp_path / "train.py").write_text(SPAWNING)
    assert run([sys.executable, "train.py"], tmp_path).stdout.splitlines()[-1] == "24 straggler [1]"
    assert len(list(tmp_path.rglob("report.json"))) == 1

"""The figures of docs/predictions.md, and what the model takes from the user's machine."""

import cpu_records
import pytest
from cpu_records import STEPS_PER_WINDOW, Feed, Stretch, advisory, report_of, warned

from lightning_gpu_doctor._records import names
from lightning_gpu_doctor._records.advice import Speedup
from lightning_gpu_doctor._records.measurements import Load


def test_the_worked_example():
    report = report_of(Stretch({"fetch": 45.8}), [Feed(1, 4, 62)])
    gains = report.loaders[0].speedup_by_workers
    assert [gains[workers] for workers in (2, 3, 4, 5)] == [2.0, 3.0, 3.66, 3.66]
    assert report.advisories[0].change == {"dataloader": {"num_workers": 5}}
    assert report.advisories[0].speedup == Speedup(2.66, 3.66, 5.01)


def short_epochs(settings=None, gauges=None, **machine):
    feed = Feed(0, 0, 40, settings={"length": 8} | (settings or {}), totals={"passes": STEPS_PER_WINDOW // 8})
    report = report_of(Stretch({"fetch": 40}, gauges=gauges or {}), [feed], machine=machine)
    return report.loaders[0].speedup_by_workers[2]


def test_a_workers_start_is_priced_for_this_process():
    assert short_epochs(gauges={names.PROCESS_BYTES: 8e9}) < 0.7 * short_epochs()
    assert short_epochs({"worker_start_s": 0.2}) < 0.7 * short_epochs({"worker_start_s": 0.005})
    spawned = {"start_method": "spawn"}
    assert short_epochs(spawned, import_s=9.0) < 0.5 * short_epochs(spawned, import_s=1.5)


@pytest.mark.parametrize(("shares_cores", "code"), [(True, "cpu-limited"), (None, "too-few-workers")])
def test_ranks_that_share_a_jobs_cores_do_not_each_count_on_all(shares_cores, code):
    machine = {"allowed_cores": 32, "local_ranks": 4, "scheduler": "slurm", "shares_cores": shares_cores}
    report = report_of(Stretch({"fetch": 30}), [Feed(8, 400)], cores=128, machine=machine)
    assert warned(report) == [code]
    if shares_cores:
        assert "--cpus-per-task=84" in advisory(report, code).fix


def test_an_ignored_cure_gives_back_the_one_that_it_covered():
    totals = {"passes": 4, "opening_s": 4 * 0.3, "opening_load_s": 4 * 0.08}
    run = (Stretch({"fetch": 82}), [Feed(1, 4, 76, settings={"length": 10}, totals=totals)])
    assert warned(report_of(*run)) == ["too-few-workers"]
    assert warned(report_of(*run, ignore=["too-few-workers"])) == ["worker-restart"]


@pytest.mark.parametrize("in_order", [True, False])
def test_slow_batches_hold_others_up_only_in_order(in_order):
    recent = ([Load(0.01, 0.01)] * 15 + [Load(1.0, 1.0)]) * 4
    feed = Feed(2, 0, 72, settings={"recent": recent, "in_order": in_order})
    found = advisory(report_of(Stretch({"fetch": 55}), [feed]), "slow-samples")
    assert ("in order" in found.evidence) == ("in_order=False" in found.fix) == in_order


def test_cures_of_different_costs_add_up_in_the_reports_joint_gain():
    costs = {"checkpoint": 20.0, "other": 20.0}
    lines = [cpu_records.Line("other", 20, interpreter=1.0)]
    report = cpu_records.report_of(cpu_records.Stretch(costs, lines, {"checkpoints": 10}))
    assert [one.speedup.expected < 1.6 for one in report.advisories] == [True, True]
    assert 2.2 < report.warnings_speedup <= 3.0

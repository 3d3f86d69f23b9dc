"""Most batches of a loader that keeps up are only timed. The clocks here are the tests' own."""

from types import SimpleNamespace

import pytest
import torch
from torch.utils.data import DataLoader

from lightning_gpu_doctor import watch
from lightning_gpu_doctor._probes import loading


@pytest.fixture
def make(monkeypatch):
    """Makes batches, each given as seconds of computing, of sleep and without a core. Returns their costs."""
    clock = SimpleNamespace(wall_s=100.0, cpu_s=0.0, queued_s=0.0)
    times = SimpleNamespace(perf_counter=lambda: clock.wall_s, thread_time=lambda: clock.cpu_s)
    monkeypatch.setattr(loading, "time", times)

    def fetch(batch):
        clock.wall_s += sum(batch)
        clock.cpu_s += batch[0]
        clock.queued_s += batch[2]
        return batch

    def run(batches, idle_s):
        costs = []
        fetcher = SimpleNamespace(collate_fn=None, auto_collation=False, dataset=None)
        runqueue = SimpleNamespace(waited_s=lambda: clock.queued_s)
        meter = loading.BatchMeter(0, runqueue, lambda batch, cost: costs.append(cost))
        for batch in batches:
            meter.start((fetcher, batch), {}, looks_inside=True)
            meter.end(fetch(batch), None)
            clock.wall_s += idle_s
            clock.queued_s += idle_s / 2  # between batches, which is none of their time
        assert fetcher.collate_fn is None
        return costs

    return run


@pytest.mark.parametrize("batch", [(0.002, 0.0, 0.0), (0.001, 0.004, 0.0), (0.002, 0.0, 0.03)])
def test_few_batches_are_metered_and_all_keep_their_times(make, batch):
    costs = make([batch] * 2000, idle_s=0.02)
    times_s = [times for cost in costs for times in cost.times_s]
    assert len(costs) < 150
    assert len(times_s) >= 2000 - 31
    assert all(times == pytest.approx((sum(batch), batch[0], batch[2]), abs=1e-6) for times in times_s)


@pytest.mark.parametrize("length", [10, 16, 50, 100, 300])
def test_the_end_of_a_pass_loses_at_most_a_sixteenth(make, length):
    costs = make([(0.002, 0.0, 0.0)] * length, idle_s=0.02)
    assert sum(len(cost.times_s) for cost in costs) >= length * 15 / 16


def test_every_batch_of_a_loader_that_falls_behind_is_metered(make):
    assert len(make([(0.02, 0.0, 0.0)] * 500, idle_s=0.001)) == 500


def test_costs_of_slow_steps_are_not_held_back(make):
    assert len(make([(0.002, 0.0, 0.0)] * 500, idle_s=3.0)) == 500


def test_a_rare_slow_batch_is_kept_and_those_after_it_are_metered(make):
    usual = [(0.002, 0.0, 0.0)]
    costs = make([*usual * 1000, (0.002, 0.5, 0.0), *usual * 10], idle_s=0.02)
    assert sum(len(cost.times_s) for cost in costs) == 1011
    assert max(seconds for cost in costs for seconds, _, _ in cost.times_s) == pytest.approx(0.502)
    assert [len(cost.times_s) for cost in costs[-9:]] == [1] * 9


@pytest.mark.parametrize("workers", [0, 2])
def test_real_batches_arrive_unchanged_and_are_counted(workers):
    weight, seen = torch.zeros((), requires_grad=True), []
    with watch() as doctor:
        for batch in DataLoader(range(1600), batch_size=2, num_workers=workers):
            (weight * batch).sum().backward()
            seen += batch.tolist()
    assert seen == list(range(1600))
    (loader,) = doctor.report.loaders
    assert loader.batch_bytes == 16
    totals = [window.loaders["train"] for window in doctor.report.measurements.windows]
    assert 740 <= sum(part.loads for part in totals) <= 800

"""The doctor looks into every kind of DataLoader, and changes nothing that it gives."""

import contextlib
import os
import time

import psutil
import pytest
import torch
from job_parts import Job
from torch.utils.data import BatchSampler, DataLoader, Dataset, SequentialSampler, get_worker_info
from training_jobs import diagnosed, doctor_for, sound


class Numbers(Dataset):
    offset = 0

    def __len__(self):
        return 24

    def __getitem__(self, index):
        time.sleep(0.003)
        return torch.tensor(index, dtype=torch.float32) + self.offset


class NumbersInBulk(Numbers):
    def __getitems__(self, indices):
        assert type(indices) is list
        return [self[index] + 100 for index in indices]


class Broken(Numbers):
    def __getitem__(self, index):
        if index == 9:
            raise KeyError("sample 9")
        return super().__getitem__(index)


def set_offset(worker):
    get_worker_info().dataset.offset = 1000 * (worker + 1)


def doubled(samples):
    return 2 * torch.stack(samples)


def index_lists():
    return BatchSampler(SequentialSampler(range(24)), 3, drop_last=False)


KINDS = {
    "worker_init_fn": lambda: {"dataset": Numbers(), "batch_size": 3, "worker_init_fn": set_offset},
    "collate_fn": lambda: {"dataset": Numbers(), "batch_size": 3, "collate_fn": doubled},
    "__getitems__": lambda: {"dataset": NumbersInBulk(), "batch_size": 3},
    "batch_sampler": lambda: {"dataset": Numbers(), "batch_sampler": index_lists()},
    "batch_size=None": lambda: {"dataset": Numbers(), "batch_size": None, "sampler": index_lists()},
}


def train(loader, doctor, epochs=1):
    weight, seen = torch.ones(1, requires_grad=True), []
    with doctor or contextlib.nullcontext():
        for _ in range(epochs):
            for batch in loader:
                seen.append(batch.tolist())
                (batch * weight).sum().backward()
    return seen


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("kind", KINDS)
def test_batches_are_unchanged_and_timed(kind, workers):
    loader, doctor = DataLoader(**KINDS[kind](), num_workers=workers), doctor_for("plain")
    before = dict(vars(loader))
    assert train(loader, doctor) == train(loader, None)
    assert vars(loader) == before
    [activity] = sound(doctor.report).loaders
    assert doctor.report.steps == 8
    assert activity.load_ms >= (3 if kind == "batch_size=None" else 9)
    assert len(activity.workers) == workers


@pytest.mark.parametrize("workers", [0, 2])
def test_datasets_exception_arrives(workers):
    doctor, loader = (
        doctor_for("plain"),
        DataLoader(Broken(), 3, num_workers=workers, persistent_workers=workers > 0),
    )
    with pytest.raises(KeyError, match="sample 9"):
        train(loader, doctor)
    if workers:  # torch's traceback holds them in a cycle, and the collector would wait 5 s for each
        loader._iterator._shutdown_workers()
    assert sound(doctor.report).steps == 3


def test_persistent_workers_outlive_the_doctor_and_predate_the_next():
    loader = DataLoader(Numbers(), 3, num_workers=2, persistent_workers=True)
    doctors = [doctor_for("plain"), None, doctor_for("plain")]
    first, *later = [train(loader, doctor, epochs=2) for doctor in doctors]
    assert later == [first, first]
    for doctor in doctors[::2]:
        [activity] = sound(doctor.report).loaders
        assert doctor.report.steps == 16
        assert sum(worker.batches for worker in activity.workers) >= 12


def test_break_stops_the_workers_at_once():
    weight = torch.ones(1, requires_grad=True)
    with doctor_for("plain"):
        for pid in DataLoader(WorkerPids(), num_workers=1):
            (pid * weight).sum().backward()
            break
        assert not psutil.pid_exists(int(pid))


class WorkerPids(Dataset):
    def __len__(self):
        return 10

    def __getitem__(self, index):
        time.sleep(0.02)
        return float(os.getpid())


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_new_workers_are_followed_across_epochs(method):
    workers, doctor = 2 if method == "fork" else 1, doctor_for("plain")
    seen = train(
        DataLoader(WorkerPids(), num_workers=workers, multiprocessing_context=method), doctor, epochs=2
    )
    assert len({pid for [pid] in seen}) == 2 * workers
    [loader] = sound(doctor.report).measurements.loaders
    assert (loader.name, loader.start_method, len(loader.workers)) == ("train", method, workers)
    assert sum(worker.batches for worker in loader.workers) >= 16
    assert all(worker.blocked_s >= 0.015 * worker.batches for worker in loader.workers)


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("framework", ["lightning", "accelerate"])
def test_frameworks_workers_are_followed_across_epochs(framework, persistent):
    loader = {"num_workers": 2, "persistent_workers": persistent}
    job = Job(batches=8, epochs=3, delays_s={"fetch": 0.02, "validation": 0.001}, loader=loader)
    loaders = {activity.name: activity for activity in diagnosed(framework, job).loaders}
    assert sorted(loaders) == ["train", "validation"]
    assert len(loaders["train"].workers) == 2
    for worker in loaders["train"].workers:
        assert worker.batches >= 9 and worker.blocked > worker.computing

"""The folder, the system or a framework is not as the doctor expects."""

import builtins
import errno
import os
import shutil
import signal
import threading
import time
from pathlib import Path
from unittest import mock

import psutil
import pytest
import small_jobs
import torch
from torch.utils.data import DataLoader, dataloader

from lightning_gpu_doctor import GPUDoctor, load_report, watch
from lightning_gpu_doctor._monitor import publisher
from lightning_gpu_doctor._outputs.folder import RunFolder


def harmless(doctor, **options):
    """Returns the complaints, of which there may be one."""
    with small_jobs.complaints() as complaints:
        weights = small_jobs.plain(doctor, **options)
    assert weights == small_jobs.plain(workers=options.get("workers", 0))
    assert len(complaints) <= 1
    assert doctor.report.steps == 12
    return complaints


def test_folder_that_cannot_be_written_to(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    (tmp_path / "taken").touch()  # permissions would not stop root
    (complaint,) = harmless(watch(log_dir=tmp_path / "taken" / "logs"))
    assert "log folder" in complaint
    assert load_report(tmp_path).steps == 12
    assert str(tmp_path / "gpu_doctor_") in capsys.readouterr().err


def test_full_disk(monkeypatch):
    def full(*args):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(RunFolder, "write", full)
    (complaint,) = harmless(watch())
    assert "No space left" in complaint


def test_folder_that_hangs_holds_up_no_step(monkeypatch):
    release = threading.Event()
    monkeypatch.setattr(RunFolder, "write", lambda *args: release.wait(30))
    monkeypatch.setattr(publisher, "_LAST_WRITE_TIMEOUT_S", 0.2)
    try:
        (complaint,) = harmless(watch())
    finally:
        release.set()
    assert "slow" in complaint
    assert small_jobs.threads_end()


def test_folder_deleted_during_the_run():
    assert harmless(watch(log_dir="logs"), each_step=lambda: shutil.rmtree("logs", ignore_errors=True)) == []
    assert load_report("logs").steps == 12


def test_a_folder_that_the_script_made_and_deleted_stays_deleted(monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    Path("scratch").mkdir()

    def tidy():
        if Path("scratch/gpu_doctor").exists():
            Path("scratch").rename("bin")

    (complaint,) = harmless(watch(log_dir="scratch"), each_step=tidy)
    assert not Path("scratch").exists()
    (elsewhere,) = tmp_path.glob("gpu_doctor_*")
    assert str(elsewhere) in complaint
    assert load_report(elsewhere).steps == 12
    assert list(elsewhere.rglob("events.*"))


def test_a_script_that_replaces_the_clock_gets_no_calls_from_us():
    names = ("perf_counter", "thread_time", "process_time", "clock_gettime", "sleep")
    with mock.patch.multiple(time, **dict.fromkeys(names, mock.DEFAULT)) as clocks:
        assert harmless(watch()) == []
    assert [name for name, clock in clocks.items() if clock.called] == []


def test_folder_deleted_and_then_taken_by_another_run(capsys):
    def take_over():
        if not Path("logs/gpu_doctor/taken").exists():
            shutil.rmtree("logs", ignore_errors=True)
            RunFolder("logs", "other").write("taken", b"")

    doctor = watch(log_dir="logs")
    assert harmless(doctor, each_step=take_over) == []
    ours = Path("logs/gpu_doctor", doctor.report.run_id).absolute()
    assert {file.parent for file in Path("logs").absolute().rglob("[re]*.*")} == {ours}
    assert list(ours.glob("events.*"))
    assert str(ours / "report.html") in capsys.readouterr().err


def test_a_remote_folder_without_a_driver_gets_a_local_one():
    (complaint,) = harmless(watch(log_dir="nosuch://bucket/logs"))
    assert "nosuch://" in complaint
    assert load_report(".").steps == 12
    assert not Path("nosuch:").exists()


def test_system_without_proc(monkeypatch):
    def without_proc(function):
        def opener(path, *args, **kwargs):
            if str(path).startswith(("/proc", "/sys")):
                raise FileNotFoundError(errno.ENOENT, "No such file or directory", path)
            return function(path, *args, **kwargs)

        return opener

    monkeypatch.setattr(builtins, "open", without_proc(open))
    monkeypatch.setattr(os, "open", without_proc(os.open))
    monkeypatch.delattr(os, "sched_getaffinity")
    monkeypatch.delattr(time, "pthread_getcpuclockid")
    doctor = watch()
    harmless(doctor, workers=1, each_step=lambda: time.sleep(0.04))
    assert doctor.report.loaders[0].workers[0].waiting_for_core is None
    assert any("waits for a core" in note for note in doctor.report.notes)


def test_psutil_that_refuses_everything(monkeypatch):
    def refuse(*args, **kwargs):
        raise psutil.AccessDenied()

    for name in ("cpu_times", "virtual_memory", "disk_io_counters"):
        monkeypatch.setattr(psutil, name, refuse)
    monkeypatch.setattr(psutil.Process, "memory_full_info", refuse)
    doctor = watch()
    harmless(doctor, workers=1, each_step=lambda: time.sleep(0.04))
    assert not any("host/memory_gb" in point.values for point in doctor.report.history)


def test_torch_has_renamed_a_private_method_of_its_loader(monkeypatch):
    base, single = dataloader._BaseDataLoaderIter, dataloader._SingleProcessDataLoaderIter
    monkeypatch.setattr(single, "_next_index", base._next_index, raising=False)
    monkeypatch.delattr(base, "_next_index")
    (complaint,) = harmless(watch())
    assert "_next_index" in complaint


def test_lightning_has_moved_its_validation_loop(monkeypatch):
    import lightning.pytorch as pl
    from lightning.pytorch.demos.boring_classes import BoringModel

    class Moves(GPUDoctor):
        def setup(self, trainer, *args, **kwargs):
            with monkeypatch.context() as patch:
                patch.delattr(trainer.fit_loop.epoch_loop, "val_loop")
                super().setup(trainer, *args, **kwargs)

    doctor = Moves()
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    with small_jobs.complaints() as complaints:
        pl.Trainer(max_epochs=2, limit_train_batches=6, callbacks=[doctor], **quiet).fit(BoringModel())
    assert len(complaints) == 1
    assert doctor.report.steps == 12
    assert min(doctor.report.step_ms.validation, doctor.report.step_ms.backward) > 0


class Dies(torch.utils.data.Dataset):
    def __len__(self):
        return 100

    def __getitem__(self, index):
        if index == 20:
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(0.01)
        return index


def test_a_dead_workers_exception_arrives_unchanged():
    weight = torch.zeros((), requires_grad=True)
    with pytest.raises(RuntimeError, match=r"DataLoader worker \(pid"), watch():
        for number in DataLoader(Dies(), batch_size=None, collate_fn=int, num_workers=1):
            (weight * number).backward()
    assert "The run ended with RuntimeError." in load_report(".").notes


@pytest.mark.parametrize("code", [None, 0, 3])
def test_only_an_exit_that_fails_is_noted(code):
    weight = torch.zeros((), requires_grad=True)
    with pytest.raises(SystemExit), watch():
        for number in range(5):
            (weight * number).backward()
        raise SystemExit(code)
    assert ("The run ended with SystemExit." in load_report(".").notes) == bool(code)


def test_out_of_memory_leaves_a_whole_report_with_the_batchs_shapes():
    def run_out():
        raise torch.cuda.OutOfMemoryError("CUDA out of memory.")

    with pytest.raises(torch.cuda.OutOfMemoryError):
        small_jobs.plain(watch(), each_step=run_out)
    (advisory,) = load_report(".").advisories
    assert (advisory.code, advisory.severity) == ("memory-spikes", "critical")
    assert "[2, 4]" in advisory.evidence

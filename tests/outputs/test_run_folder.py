import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from lightning_gpu_doctor._outputs.folder import RunFolder


def test_the_first_run_takes_the_top_and_later_ones_their_own(tmp_path):
    paths = [RunFolder(tmp_path, run_id).path for run_id in ("a", "b", "b")]
    assert paths == [tmp_path / "gpu_doctor" / name for name in ("", "b", "b-2")]


def test_runs_that_start_together_share_no_folder(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        paths = set(pool.map(lambda n: RunFolder(tmp_path, str(n)).path, range(32)))
    assert len(paths) == 32 and tmp_path / "gpu_doctor" in paths


def test_a_report_copied_without_its_marker_is_kept(tmp_path):
    (tmp_path / "gpu_doctor").mkdir()
    (tmp_path / "gpu_doctor/report.json").write_bytes(b"old")
    RunFolder(tmp_path, "a").write("report.json", b"new")
    assert (tmp_path / "gpu_doctor/report.json").read_bytes() == b"old"


def test_a_deleted_folder_comes_back_claimed(tmp_path):
    folder = RunFolder(tmp_path / "logs", "a")
    shutil.rmtree(tmp_path / "logs")
    folder.write("report.md", b"a")
    assert (tmp_path / "logs/gpu_doctor/report.md").read_bytes() == b"a"
    assert RunFolder(tmp_path / "logs", "b").path.name == "b"


def test_a_folder_deleted_and_taken_by_another_run_is_left_to_it(tmp_path):
    first = RunFolder(tmp_path, "a")
    shutil.rmtree(first.path)
    RunFolder(tmp_path, "b").write("report.json", b"b")
    first.write("report.json", b"a")
    assert (tmp_path / "gpu_doctor/report.json").read_bytes() == b"b"
    assert (tmp_path / "gpu_doctor/a/report.json").read_bytes() == b"a"


def test_the_folder_stays_put_when_the_script_changes_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = RunFolder("logs", "a")
    monkeypatch.chdir(tmp_path / "logs")
    folder.write("report.md", b"a")
    assert (tmp_path / "logs/gpu_doctor/report.md").read_bytes() == b"a"


def test_files_get_the_usual_permissions(tmp_path):
    folder = RunFolder(tmp_path, "a")
    folder.write("report.md", b"a")
    (tmp_path / "usual").touch()
    assert (folder.path / "report.md").stat().st_mode == (tmp_path / "usual").stat().st_mode


def test_a_failed_write_keeps_the_old_file_and_leaves_no_other(tmp_path, monkeypatch):
    def full_disk(descriptor, data):
        raise OSError(28, "No space left on device")

    folder = RunFolder(tmp_path, "a")
    folder.write("report.json", b"old")
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(os, "write", full_disk)
        folder.write("report.json", b"new")
    assert sorted(os.listdir(folder.path)) == [".run", "report.json"]
    assert (folder.path / "report.json").read_bytes() == b"old"

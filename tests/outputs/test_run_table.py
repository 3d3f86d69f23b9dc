"""`gpudoctor runs`, and the states and gains in its table."""

import csv
import io
import itertools
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import samples
from msgspec.structs import replace

from lightning_gpu_doctor import load_report
from lightning_gpu_doctor._cli.main import main
from lightning_gpu_doctor._diagnosis.comparison import compare
from lightning_gpu_doctor._diagnosis.diagnose import diagnose
from lightning_gpu_doctor._outputs import state
from lightning_gpu_doctor._outputs.folder import RunFolder
from lightning_gpu_doctor._outputs.process import this_process
from lightning_gpu_doctor._outputs.report_file import encode
from lightning_gpu_doctor._records.job import Stall
from lightning_gpu_doctor._records.measurements import Process
from lightning_gpu_doctor._runs.brief import load_brief

FIXTURES = Path(__file__).parents[1] / "fixtures"


def save(log_dir, report, **job):
    folder = RunFolder(log_dir, "later")
    folder.write("report.json", encode(samples.of_job(report, **job)))
    return folder.path / "report.json"


@pytest.fixture
def listed(capsys):
    def rows(*options):
        assert main(["runs", "logs", "--format", "json", *options]) == 0
        return json.loads(capsys.readouterr().out)

    return rows


def paced(step_ms, **settings):
    return samples.timed(samples.times(forward=step_ms), **settings)


def test_the_run_with_most_gpu_hours_to_gain_comes_first(listed):
    long = replace(samples.on_gpu(), steps=1_000_002)
    save("logs/one card", long)
    save("logs/eight", long, world_size=8)
    save("logs/cpu", replace(samples.sick(), steps=10**7))
    save("logs/hung", replace(samples.on_gpu(), advisories=[]), stall=Stall(7200, []), finished=False)
    save("logs/well", samples.healthy())
    hours = 1e6 * 0.0673 / 3600 * (1 - 1 / 3.1)
    assert [(row["run"], row["gpu_hours_back"]) for row in listed()] == [
        ("eight", pytest.approx(8 * hours)),
        ("one card", pytest.approx(hours)),
        ("hung", 2.0),
        ("cpu", None),
        ("well", None),
    ]


def test_a_clearly_slower_run_says_so_with_what_differs(listed, capsys):
    save("logs/1", samples.healthy(), age_s=50)
    save("logs/another script", paced(1.0), age_s=40, script="other.py")
    save("logs/crashed at once", paced(1.0, points=1), age_s=30)
    save("logs/2", samples.sick(), age_s=20)
    rows = {row["run"]: row for row in listed()}
    assert [name for name, row in rows.items() if row["change"]] == ["2"]
    assert (rows["2"]["change"], rows["2"]["previous_path"]) == ("slower", rows["1"]["path"])
    assert rows["2"]["differences"] == ["train loader's num_workers: 4 -> 1"]
    assert main(["runs", "logs"]) == 0
    text = " ".join(capsys.readouterr().out.split())
    assert "2: 3.1x slower than the last run of this job. What differs: train loader's num_workers" in text


def test_a_copy_counts_once_and_takes_nothing_from_its_original(listed):
    save("logs/fast", samples.healthy(), age_s=50)
    os.utime(original := save("logs/slow", samples.on_gpu(), age_s=20), (1e9, 1e9))
    shutil.copytree("logs/slow", "logs/copy", copy_function=shutil.copy)
    slow, copy = (row for name in ("slow", "copy") for row in listed() if row["run"] == name)
    assert (slow["change"], slow["copy_of"]) == ("slower", None) and slow["gpu_hours_back"]
    assert (copy["change"], copy["gpu_hours_back"]) == ("slower", None) and original.samefile(copy["copy_of"])


@pytest.mark.parametrize(("step_ms", "noise"), [(10.6, 0.0), (11.5, 0.9)])
def test_a_small_or_noisy_fall_is_no_slowdown(listed, step_ms, noise):
    save("logs/1", paced(10.0, noise=noise, points=4), age_s=50)
    save("logs/2", paced(step_ms, noise=noise, points=4))
    assert listed("--sort", "started")[0]["change"] == "same"


def test_a_brief_report_compares_as_the_whole_one_does(tmp_path):
    golden = pytest.importorskip("clinic.golden")
    files = [save(tmp_path / str(n), diagnose(run)) for n, run in enumerate([*golden.runs().values()][::9])]
    for pair in itertools.pairwise(files):
        brief, whole = compare(*map(load_brief, pair)), compare(*map(load_report, pair))
        assert brief.speedup == pytest.approx(whole.speedup)
        assert (brief.outcome, brief.differences) == (whole.outcome, whole.differences)
    assert all(len(load_brief(file).measurements.windows) == 1 for file in files)


def test_old_copied_and_damaged_reports_are_all_listed(listed):
    for name in ("old", "wide", "cut"):
        Path("logs", name, "gpu_doctor").mkdir(parents=True)
    shutil.copy(FIXTURES / "report-schema-1.json", "logs/old/gpu_doctor/report.json")
    Path("logs/wide/gpu_doctor/report.json").write_text(encode(samples.sick()).decode(), encoding="utf-16")
    Path("logs/cut/gpu_doctor/report.json").write_bytes(encode(samples.sick())[:999])
    rows = {row["run"]: row for row in listed()}
    assert rows["old"]["steps"] == load_report("logs/old").steps
    assert rows["wide"]["advisory"] == "too-few-workers"
    assert (rows["cut"]["state"], rows["cut"]["error"]) == (
        "unreadable",
        "the file is cut short; copy it again",
    )


def test_names_stay_text_in_a_spreadsheet_and_a_terminal(capsys):
    save("logs/=SUM(1,2)\x1b[31m", samples.with_text(samples.HOSTILE))
    assert main(["runs", "logs", "--format", "csv"]) == 0
    (row,) = csv.DictReader(io.StringIO(capsys.readouterr().out))
    assert row["run"] == "'=SUM(1,2)\\x1b[31m"
    assert main(["runs", "logs"]) == 0
    assert not {"\x1b", "\u202e"} & set(capsys.readouterr().out)


@pytest.mark.parametrize(("folder", "cause"), [("nowhere", "no such file"), (".", "no GPU Doctor report")])
def test_a_folder_without_runs_is_refused(capsys, folder, cause):
    assert main(["runs", folder]) == 2
    assert cause in capsys.readouterr().err


def test_a_copied_folder_still_gives_its_newest_run():
    old = save("logs", samples.sick(), age_s=9999)
    os.utime(save("logs", samples.healthy()), (0, 0))
    assert old.stat().st_mtime > 0 and load_report("logs").verdict == "compute-bound"


@pytest.mark.parametrize(
    ("job", "expected"),
    [
        ({"error": "SIGTERM"}, "terminated"),
        ({"error": "ValueError"}, "failed"),
        ({"finished": False, "age_s": 100}, "running"),
        ({"finished": False, "age_s": 200}, "silent"),
        ({"finished": False, "age_s": 200, "report_gap_s": 120}, "running"),
        ({"finished": False, "process": Process("another machine", 2**22 - 1, 1)}, "running"),
    ],
)
def test_states(job, expected):
    assert state.of(samples.of_job(samples.sick(), **job)) == expected


@pytest.mark.skipif(this_process() is None, reason="needs /proc")
def test_a_killed_process_is_known_at_once():
    code = "from lightning_gpu_doctor._outputs.process import *; print(this_process(), flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as job:
        report = samples.of_job(samples.sick(), finished=False, process=eval(job.stdout.readline()))
        assert state.of(report) == "running"
        job.kill()
    assert state.of(report) == "killed"

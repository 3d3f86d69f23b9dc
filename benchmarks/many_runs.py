"""Times `gpudoctor runs` and the tab's first listing on a folder of many reports."""

import argparse
import itertools
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

from clinic import golden
from msgspec.structs import replace
from werkzeug.test import Client

from lightning_gpu_doctor._diagnosis.diagnose import diagnose
from lightning_gpu_doctor._outputs.report_file import encode
from lightning_gpu_doctor._runs.tab import DoctorPlugin

_WINDOWS = 64  # as many as a long run keeps


def long_reports():
    """The clinic's runs, each repeated to a long run's size."""
    for job, measured in list(golden.runs().items())[::6]:
        windows = list(itertools.islice(itertools.cycle(measured.windows), _WINDOWS))
        yield diagnose(replace(measured, windows=windows, script=f"{job}.py"))


def tab_s(folder, count):
    started_s = time.perf_counter()
    client = Client(DoctorPlugin(SimpleNamespace(logdir=folder, flags=None)).get_plugin_apps()["/runs"])
    while len(client.get("/").json["runs"]) < count:
        time.sleep(0.05)
    return time.perf_counter() - started_s


def command_s(folder):
    started_s = time.perf_counter()
    subprocess.run(
        [sys.executable, "-m", "lightning_gpu_doctor", "runs", folder], check=True, capture_output=True
    )
    return time.perf_counter() - started_s


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=1000)
    count, written = parser.parse_args().runs, 0
    with tempfile.TemporaryDirectory() as folder:
        for number, report in zip(range(count), itertools.cycle(long_reports())):
            (run := Path(folder, f"version_{number}", "gpu_doctor")).mkdir(parents=True)
            written += (run / "report.json").write_bytes(encode(replace(report, run_id=f"run-{number}")))
        print(f"{count:,} reports of {written / count / 1e3:.0f} kB on average. Three times each:")
        print("gpudoctor runs:", *(f"{command_s(folder):.2f} s" for _ in range(3)))
        print("The tab:", *(f"{tab_s(folder, count):.2f} s" for _ in range(3)))


main()

"""Runs one job twice at once, bare and with a tool, so that both meet the same drift of the machine.

Each is held to one core with all its threads and processes, so everything that a tool does anywhere
delays training. The two trade cores twice a second.
"""

import contextlib
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

_JOB = str(Path(__file__).with_name("job.py"))
_TURN_S = 0.5
# Otherwise glibc returns memory after each step in one process and not in the next, by luck.
_STEADY_MALLOC = {"MALLOC_TRIM_THRESHOLD_": str(1 << 30), "MALLOC_MMAP_THRESHOLD_": str(1 << 25)}


def _start(folder, **settings):
    folder.mkdir()
    text = json.dumps({**settings, "folder": str(folder)})
    command = [sys.executable, _JOB, text]
    if settings["tool"] == "TraceML":
        launcher = str(Path(sys.executable).with_name("traceml"))
        command = [launcher, "run", _JOB, "--logs-dir", str(folder), "--args", text]
    with open(folder / "output.log", "w") as log:
        return subprocess.Popen(command, stdout=log, stderr=log, cwd=folder, env=os.environ | _STEADY_MALLOC)


def _pin(pid, core):
    with contextlib.suppress(OSError):  # it may have ended
        for task in Path(f"/proc/{pid}/task").iterdir():
            os.sched_setaffinity(int(task.name), {core})
            for child in (task / "children").read_text().split():
                _pin(child, core)


def _figures(folder):
    if not (folder / "figures.json").exists():
        raise RuntimeError(f"The job failed:\n{(folder / 'output.log').read_text()[-3000:]}")
    return json.loads((folder / "figures.json").read_text())


def compare(framework, tool, size, seconds):
    """The figures of the bare job, and those of the job with the tool."""
    cores = sorted(os.sched_getaffinity(0))
    if len(cores) < 2:
        sys.exit("This benchmark needs two cores.")
    with tempfile.TemporaryDirectory() as parent:
        folders = [Path(parent, "bare"), Path(parent, "watched")]
        jobs = [
            _start(folder, framework=framework, tool=name, size=size, seconds=seconds)
            for folder, name in zip(folders, ("none", tool), strict=True)
        ]
        for turn in itertools.count():
            for job, core in zip(jobs, (cores[0], cores[-1])[:: 1 if turn % 2 else -1], strict=True):
                _pin(job.pid, core)
            codes = [job.poll() for job in jobs]
            if None not in codes:
                break
            if any(codes) or all((folder / "ready").exists() for folder in folders):
                Path(parent, "go").touch()
            time.sleep(_TURN_S)
        return [_figures(folder) for folder in folders]

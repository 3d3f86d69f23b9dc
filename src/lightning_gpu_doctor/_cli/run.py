"""`gpudoctor run`: becomes the script's own Python, so its arguments, signals and exit code stay its own."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from .._monitor.options import Options
from .unedited import SETTINGS_VARIABLE


def run(python_args: list[str], log_dir: str | None, steps: int | None, ignore: list[str]) -> int:
    try:
        options = Options.checked(log_dir, ignore, nvtx=False, to_loggers=False)
        if python_args[0] != "-m" and not os.path.exists(python_args[0]):
            raise ValueError(f"there is no script {python_args[0]!r}")
    except (TypeError, ValueError) as error:
        print(f"gpudoctor run: {error}", file=sys.stderr)
        return 2
    settings = {
        "log_dir": options.log_dir,
        "ignore": sorted(options.ignore),
        "steps": steps,
        "first_pid": os.getpid(),
        # Processes of the job leave word for each other in files that start with this.
        "signals": os.path.join(tempfile.gettempdir(), f"gpu_doctor_{os.urandom(8).hex()}"),
    }
    paths = [str(Path(__file__).with_name("bootstrap")), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = {
        **os.environ,
        SETTINGS_VARIABLE: json.dumps(settings),
        "PYTHONPATH": os.pathsep.join(paths),
    }
    command = [sys.executable, *python_args]
    if os.name == "posix":  # elsewhere, exec would return to the shell at once
        os.execve(sys.executable, command, environment)
    return subprocess.call(command, env=environment)

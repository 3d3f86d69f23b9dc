"""Starts the jobs that need processes of their own, on loopback, and leaves none behind."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import psutil

HERE = Path(__file__).parent
GPUDOCTOR = [sys.executable, "-m", "lightning_gpu_doctor"]
_MARK = "GPU_DOCTOR_TEST_JOB"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def survivors(folder):
    """Every process of a job inherits its mark, whoever has adopted it since."""
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.environ().get(_MARK) == str(folder) and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


@contextlib.contextmanager
def started(command, folder, **variables):
    environment = {
        **os.environ,
        _MARK: str(folder),
        "PYTHONPATH": str(HERE),
        "OMP_NUM_THREADS": "1",
        "MASTER_ADDR": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "HF_HUB_OFFLINE": "1",
        **{name: str(value) for name, value in variables.items()},
    }
    Path(folder).mkdir(exist_ok=True)
    pipe = subprocess.PIPE
    with subprocess.Popen(
        [*map(str, command)],
        cwd=folder,
        env=environment,
        stdout=pipe,
        stderr=pipe,
        text=True,
        # A shell makes its background jobs ignore Ctrl-C, and their children inherit that.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            yield process
        finally:
            for survivor in survivors(folder):
                with contextlib.suppress(psutil.Error):
                    survivor.kill()


def ended(process, timeout_s=180):
    out, err = process.communicate(timeout=timeout_s)
    return subprocess.CompletedProcess(process.args, process.returncode, out, err)


def run(command, folder, code=0, **variables):
    with started(command, folder, **variables) as process:
        result = ended(process)
        assert result.returncode == code, result.stderr[-3000:]
        assert not psutil.wait_procs(survivors(folder), timeout=3)[1]
    return result

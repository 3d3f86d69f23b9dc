"""Runs each program twice, in processes forked from this one so that the frameworks are imported once.

A child leaves through the interpreter's own exit, so its exit status is the one that a script would have.
"""

import contextlib
import gc
import os
import signal
import sys
from importlib import import_module
from pathlib import Path

import psutil

from . import faults, program
from .spec import draw

_MODULES = {
    "watch": "torch._dynamo",
    "fabric": "lightning.fabric",
    "lightning": "lightning.pytorch",
    "accelerate": "accelerate",
    "trainer": "transformers.trainer",
}


def _wait(child, limit_s):
    try:
        return str(int(psutil.Process(child).wait(limit_s)))
    except psutil.TimeoutExpired:
        return "hung"
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child, signal.SIGKILL)


def _become(spec, watched, folder, fault):
    os.setsid(), os.chdir(folder / "files")
    for descriptor, name in ((1, "stdout"), (2, "stderr")):
        os.dup2(os.open(folder / name, os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
    if spec.integration == "run":
        if spec.loop == "watch":  # the frameworks need the real one
            Path("statistics.py").write_text("print('the project has a module of this name')")
        doctor = ["-m", "lightning_gpu_doctor", "run"] * watched
        os.execv(
            sys.executable,
            [sys.executable, "-B", *spec.flags, *doctor, "-m", program.__name__, str(spec.seed)],
        )
    if watched and fault:
        getattr(faults, fault)()
    program.main(spec.seed, watched)


def main(root, limit_s, fault, *seeds):
    specs = [draw(int(seed)) for seed in seeds]
    for name in sorted({spec.integration for spec in specs} - {"run"}):
        import_module(_MODULES[name]), import_module("torch._dynamo")
    gc.freeze()
    for spec in specs:
        for side in ("bare", "watched"):
            folder = Path(root, str(spec.seed), "running")  # both get one path, since checkpoints hold it
            (folder / "files").mkdir(parents=True)
            if not (child := os.fork()):
                return _become(spec, side == "watched", folder, fault)
            (folder / "status").write_text(_wait(child, float(limit_s)))
            folder.rename(folder.with_name(side))
    return None


if __name__ == "__main__":
    main(*sys.argv[1:])

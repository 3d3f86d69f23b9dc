"""`gpudoctor run` puts this folder on PYTHONPATH, so that every Python that the job starts gets a doctor.

It must work in a Python without the package, and leave any other `sitecustomize` to run as before.
"""

import importlib.machinery
import importlib.util
import os
import sys


def _arm() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    try:
        from lightning_gpu_doctor._cli.unedited import arm
    except ImportError:
        pass
    else:
        arm()
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize")
    if spec is not None and spec.loader is not None:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


if __name__ == "sitecustomize":
    _arm()

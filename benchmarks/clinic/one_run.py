"""Runs one job, and writes a step's mean time by a clock of its own: `one_run.py SETTINGS_AS_JSON`."""

import json
import sys
import time
from pathlib import Path


def run(name, loop, folder, watched=False, cured=False, change=None, target=None):
    import torch

    from clinic import input_cases, loops, step_cases  # noqa: F401 (they register the cases)
    from clinic.job import CASES

    torch.manual_seed(0)
    job = CASES[name].build(cured)
    job.apply(change or {}, target)
    torch.set_num_threads(job.threads)
    ticks_s = []
    getattr(loops, loop)(job, Path(folder), watched, lambda: ticks_s.append(time.perf_counter()))
    (Path(folder) / "step_s").write_text(str((ticks_s[-1] - ticks_s[0]) / (len(ticks_s) - 1)))


if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).parents[1])
    run(**json.loads(sys.argv[1]))

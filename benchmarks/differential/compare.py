"""Runs programs, and tells how each differs with the doctor."""

import difflib
import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from .habits import SECRET
from .spec import Spec

_CHANGES_ANYWAY = re.compile(r"at 0x[0-9a-f]+|pid=\d+|(?m:^USDT:.*)|[\d-]{10} [\d:]{8} \d+:\d+")
_TROUBLE = re.compile(r"Traceback|Exception ignored|(?<!GPUDoctor)Warning:|Fatal")
_OWN_FAILURE = re.compile(r"Training is not affected|GPU Doctor could not")


class Outcome(NamedTuple):
    spec: Spec
    differences: list[str]
    status: str  # without the doctor
    watched: bool  # whether the doctor reported any steps


def outcomes(specs, root, jobs=1, fault="", limit_s=120):
    def serve(batch):
        seeds = [str(spec.seed) for spec in batch]
        command = [sys.executable, "-m", f"{__package__}.server", root, str(limit_s), fault, *seeds]
        subprocess.run(command, env=environment, check=True, stdin=subprocess.DEVNULL)
        return [_compare(spec, Path(root, str(spec.seed))) for spec in batch]

    paths = [str(Path(__file__).resolve().parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(paths), "PYTHONHASHSEED": "0"}
    environment.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", HF_HUB_OFFLINE="1")
    environment.pop("PYTHONUNBUFFERED", None)
    groups = [
        [spec for spec in specs if spec.integration == name] for name in {s.integration: 0 for s in specs}
    ]
    batches = [group[at : at + 50] for group in groups for at in range(0, len(group), 50)]
    with ThreadPoolExecutor(jobs) as pool:
        for batch in pool.map(serve, batches):
            yield from batch


def _files(folder, ours):
    files = (
        file
        for file in folder.rglob("*")
        if file.is_file() and ("gpu_doctor" in file.parts[len(folder.parts) :]) == ours
    )
    return {str(file.relative_to(folder)): file.read_bytes() for file in files}


def _compare(spec, folder):
    def both(name):
        return [_CHANGES_ANYWAY.sub("", (side / name).read_text()).splitlines() for side in sides]

    sides, found = [folder / "bare", folder / "watched"], []
    for name in ("status", "stdout"):
        lines = list(difflib.unified_diff(*both(name), n=0, lineterm=""))[3:]
        found += [f"{name}: {line[:200]}" for line in lines[:4]]
    # The doctor adds lines of its own to stderr, and frames to a traceback.
    bare, watched = both("stderr")
    rest = iter(watched)
    found += [f"stderr lacks: {line}" for line in bare if line[:1].strip() and line not in rest][:1]
    found += [f"stderr: {line}" for line in watched if _TROUBLE.search(line) and line not in bare][:1]
    found += [f"the doctor failed: {line}" for line in watched if _OWN_FAILURE.search(line)][:1]
    before, after = (_files(side / "files", ours=False) for side in sides)
    found += [f"file: {name}" for name in {*before, *after} if before.get(name) != after.get(name)]
    reports = _files(sides[1] / "files", ours=True)
    found += [f"secret: {name}" for name, content in reports.items() if SECRET.encode() in content]
    steps = [
        json.loads(content)["steps"] for name, content in reports.items() if name.endswith("report.json")
    ]
    return Outcome(spec, found, both("status")[0][0], any(steps))

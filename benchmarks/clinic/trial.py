"""Diagnoses one sick job, applies the cure, and times both."""

import importlib.util
import json
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from lightning_gpu_doctor import load_report

from . import one_run

_SCRIPT = one_run.__file__
_TIMEOUT_S = 180


@dataclass
class Result:
    case: str
    loop: str
    expected: str | None
    warnings: list[str]
    adds_workers_in_vain: bool = False
    line_found: bool | None = None
    predicted: list[float] | None = None  # low, expected, high
    measured: float | None = None
    pairs_s: list[tuple[float, float]] | None = None  # a step of each sick run, and of the cured one after it
    peer: str | None = None

    @property
    def is_right(self):
        return self.warnings[:1] == ([self.expected] if self.expected else [])

    @property
    def error(self):
        return abs(self.predicted[1] / self.measured - 1) if self.predicted and self.measured else None

    @property
    def trial_error(self):
        """The machine's noise: how well one timed pair foretells the medians of the others."""
        if len(self.pairs_s or ()) < 2:
            return None
        sick_s, cured_s = (statistics.median(times_s) for times_s in zip(*self.pairs_s[1:], strict=True))
        return abs(self.pairs_s[0][0] / self.pairs_s[0][1] * cured_s / sick_s - 1)


def _in_fork(settings, log):
    os.dup2(log.fileno(), 1)
    os.dup2(log.fileno(), 2)
    one_run.run(**settings)


def _run(case, loop, folder, **options):
    """Returns a step's time. Forking saves importing the frameworks for every run."""
    settings = {"name": case.name, "loop": loop, "folder": str(folder), **options}
    unedited = loop == "plain" and options.get("watched")
    with open(folder / "output.log", "w") as log:
        if case.own_process or unedited:
            doctor = ["-m", "lightning_gpu_doctor", "run", "--log-dir", str(folder)] if unedited else []
            env = os.environ | case.env | (options.get("change") or {}).get("env", {})
            command = [sys.executable, *doctor, _SCRIPT, json.dumps(settings)]
            failed = subprocess.run(command, env=env, stdout=log, stderr=log, timeout=_TIMEOUT_S).returncode
        else:
            process = multiprocessing.get_context("fork").Process(target=_in_fork, args=(settings, log))
            process.start()
            process.join(_TIMEOUT_S)
            failed = process.exitcode != 0
            process.kill()
    if failed:
        raise RuntimeError(f"{case.name} failed under {loop}:\n{(folder / 'output.log').read_text()[-3000:]}")
    return float((folder / "step_s").read_text())


def _timed(case, loop, **options):
    with tempfile.TemporaryDirectory() as folder:
        return _run(case, loop, Path(folder), **options)


def examine(case, loop, repeats, keep=None):
    with tempfile.TemporaryDirectory() as folder:
        _run(case, loop, Path(folder), watched=True)
        report = load_report(folder)
        if keep:
            (keep / f"{case.name}.{loop}.json").write_bytes(
                next(Path(folder).rglob("report.json")).read_bytes()
            )
    warnings = [advisory for advisory in report.advisories if advisory.severity != "info"]
    result = Result(case.name, loop, case.code, [advisory.code for advisory in warnings])
    result.adds_workers_in_vain = not case.workers_help and any(a.code == "too-few-workers" for a in warnings)
    if case.has_line:
        result.line_found = bool(warnings) and any(
            "# guilty" in place.source for place in warnings[0].locations[:3]
        )
    if not (case.code and result.is_right and warnings[0].speedup and repeats):
        return result
    first = warnings[0]
    cure = {"change": first.change, "target": first.target} if first.change else {"cured": True}
    result.pairs_s = pairs = [(_timed(case, loop), _timed(case, loop, **cure)) for _ in range(repeats)]
    sick_s, cured_s = (statistics.median(times_s) for times_s in zip(*pairs, strict=True))
    result.predicted = [first.speedup.low, first.speedup.expected, first.speedup.high]
    result.measured = round(sick_s / cured_s, 3)
    result.adds_workers_in_vain |= first.code == "too-few-workers" and result.measured < 1.05
    return result


def ask_peer(case):
    """TraceML's verdict on the job under Lightning, which it attaches to by itself."""
    if importlib.util.find_spec("traceml_ai") is None:
        return None
    with tempfile.TemporaryDirectory() as folder:
        settings = json.dumps({"name": case.name, "loop": "lightning", "folder": folder})
        launcher = str(Path(sys.executable).with_name("traceml"))
        command = [launcher, "run", _SCRIPT, "--logs-dir", folder, "--run-name", "peer", "--args", settings]
        subprocess.run(
            command, env=os.environ | case.env, capture_output=True, timeout=_TIMEOUT_S, cwd=folder
        )
        summary = Path(folder, "peer", "final_summary.json")
        return (
            json.loads(summary.read_text())["primary_diagnosis"]["kind"] if summary.exists() else "no verdict"
        )

"""Measures what the doctor costs, beside other tools: `python benchmarks/overhead [PART]`."""

import argparse
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

_JOB = str(Path(__file__).with_name("job.py"))
_FRAMEWORKS = ("lightning", "accelerate")


def tools_for(framework, options):
    if options.doctor_only:
        return ["none", "doctor"]
    peer = ["TraceML"] if importlib.util.find_spec("traceml_ai") else []
    return ["none", "doctor", *["SimpleProfiler"] * (framework == "lightning"), *peer]


def run(framework, tool, size, seconds, core=None):
    with tempfile.TemporaryDirectory() as folder:
        settings = json.dumps(
            {"framework": framework, "tool": tool, "size": size, "seconds": seconds, "folder": folder}
        )
        command = [sys.executable, _JOB, settings]
        if tool == "TraceML":
            launcher = str(Path(sys.executable).with_name("traceml"))
            command = [launcher, "run", _JOB, "--logs-dir", folder, "--args", settings]
        pin = [] if core is None else ["taskset", "-c", str(core)]
        ended = subprocess.run([*pin, *command], capture_output=True, text=True, cwd=folder)
        if not Path(folder, "figures.json").exists():
            raise RuntimeError(
                f"{tool} failed under {framework}:\n{ended.stdout[-2000:]}{ended.stderr[-2000:]}"
            )
        return json.loads(Path(folder, "figures.json").read_text())


def null_step(options):
    print("| Null step | Tool | µs a step | Added |\n| --- | --- | --- | --- |")
    for framework in _FRAMEWORKS:
        tools = tools_for(framework, options)
        rounds = [
            {tool: run(framework, tool, "null", 4)["quietest_s"] for tool in tools}
            for _ in range(options.rounds)
        ]
        best_us = {tool: 1e6 * min(times_s[tool] for times_s in rounds) for tool in tools}
        for tool, time_us in best_us.items():
            print(f"| {framework} | {tool} | {time_us:.0f} | {time_us - best_us['none']:.0f} |", flush=True)


def real_step(options):
    """Each job is held to one core with all its threads and workers, so that all of a tool's work counts.

    A shared machine's speed drifts by several percent, so a step's time is also given relative to
    the CPU time of the model's own arithmetic in the same steps.
    """

    def series(framework, core):
        return {
            tool: run(framework, tool, "real", options.seconds, core)
            for tool in tools_for(framework, options)
        }

    cores = sorted(os.sched_getaffinity(0))
    with ThreadPoolExecutor(min(2, len(cores))) as pool:
        results = list(pool.map(series, _FRAMEWORKS, (cores[0], cores[-1])))
    print(
        "| Real step | Tool | ms a step | Over the model's own time | Slowdown |\n| --- | --- | --- | --- "
        "| --- |"
    )
    for framework, figures in zip(_FRAMEWORKS, results, strict=True):
        ratios = {tool: found["mean_s"] / found["model_cpu_s"] for tool, found in figures.items()}
        for tool, ratio in ratios.items():
            cells = f"{1e3 * figures[tool]['mean_s']:.2f} | {ratio:.4f} | {ratio / ratios['none'] - 1:.2%}"
            print(f"| {framework} | {tool} | {cells} |", flush=True)


def main():
    parts = {
        "null": null_step,
        "real": real_step,
        "memory": lambda options: importlib.import_module("growth").long_run(options.steps),
        "workers": lambda options: importlib.import_module("growth").many_workers(options.seconds / 6),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=parts, help="by default all")
    parser.add_argument("--doctor-only", action="store_true", help="leave out the other tools")
    parser.add_argument("--rounds", type=int, default=4, help="runs of each tool on the null step")
    parser.add_argument("--seconds", type=float, default=120, help="length of each run of the real step")
    parser.add_argument("--steps", type=int, default=1_000_000, help="length of the run that measures memory")
    options = parser.parse_args()
    for name in [options.part] if options.part else parts:
        parts[name](options)
        print()


main()

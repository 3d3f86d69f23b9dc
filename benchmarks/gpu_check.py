"""Checks the doctor on one NVIDIA card. It needs no network and no installation.

    python benchmarks/gpu_check.py [--out DIR] [--seconds 10]

It prints a line for each check, and saves `results.json` and every report (`reports.zip`) after each.
The exit status is 0 if all passed, 1 if one failed, and 2 if the check can't run here.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import gc
import io
import json
import statistics
import sys
import tempfile
import time
import traceback
import zipfile
from collections.abc import Callable
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "src"))

# By the name that is imported. All imports of these come late, so that a missing one can be named.
_NEEDED = {
    "torch": "torch",
    "jinja2": "jinja2",
    "msgspec": "msgspec",
    "psutil": "psutil",
    "pynvml": "nvidia-ml-py",
    "tensorboard": "tensorboard",
}
_LAST_START_S = 400.0
_MOST_BUSY_ERROR = 0.05
_MOST_OVERHEAD = 0.02

Result = dict[str, Any]  # "problems" is empty for a check that passed


def obstacle() -> str | None:
    if missing := " ".join(package for module, package in _NEEDED.items() if find_spec(module) is None):
        return (
            f"These packages are missing: {missing}. Without a network, run `pip install --target vendor "
            f"{missing}` on a like machine that has one, bring that folder, and set PYTHONPATH=vendor."
        )
    import torch

    return None if torch.cuda.is_available() else f"torch {torch.__version__} sees no CUDA device."


def kernel_seconds(trace: dict[str, Any]) -> float:
    """The time in which any kernel of a profiler's trace ran."""
    kernels = [event for event in trace["traceEvents"] if str(event.get("cat")).lower() == "kernel"]
    busy_us, until_us = 0.0, float("-inf")
    for start_us, end_us in sorted((event["ts"], event["ts"] + event["dur"]) for event in kernels):
        busy_us += max(0.0, end_us - max(start_us, until_us))
        until_us = max(until_us, end_us)
    return busy_us / 1e6


class Check:
    def __init__(self, out: Path, scratch: Path, device: str, width: int, seconds: float) -> None:
        import gpu_faults

        self._out, self._scratch, self._seconds = out, scratch, seconds
        self._device, self._started_s = device, time.perf_counter()
        self._training = functools.partial(gpu_faults.Training, device=device)
        self._cases = gpu_faults.cases(device, width)
        self._reports: dict[str, Any] = {}
        self.results: dict[str, Result] = {}

    def run_all(self) -> None:
        for name in self._cases:
            self._run(name, self._fault, name)
        for name in ("saturated", "small-batch"):
            self._run(f"overhead/{name}", self._overhead, name)
        self._run("lightning", self._lightning)
        self._run("compiled", self._compiled)
        # The profiler comes last, because it can slow down all that follows it.
        for name in self._cases:
            self._run(f"profiler/{name}", self._against_profiler, name)

    def _run(self, name: str, check: Callable[..., Result], *args: str) -> None:
        import torch

        said = io.StringIO()
        try:
            if time.perf_counter() - self._started_s > _LAST_START_S:
                raise TimeoutError("no time was left for this check")
            gc.collect()
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
            with contextlib.redirect_stderr(said):
                result = check(*args)
        except Exception as error:
            result = {
                "problems": [f"{type(error).__name__}: {error}"[:300]],
                "output": traceback.format_exc(),
            }
        status = "FAIL" if result["problems"] else "skip" if "skipped" in result else "ok"
        shown = {key: value for key, value in result.items() if value != [] and key != "output"}
        print(f"{status:4} {name:22} {json.dumps(shown)}", flush=True)
        self.results[name] = {**result, "output": said.getvalue() + result.get("output", "")}
        self._save()

    def _save(self) -> None:
        import msgspec

        (self._out / "results.json").write_text(json.dumps(self.results, indent=1))
        with zipfile.ZipFile(self._out / "reports.zip", "w", zipfile.ZIP_DEFLATED) as archive:
            for name, report in self._reports.items():
                archive.writestr(f"{name}/report.json", msgspec.json.encode(report))

    def _watched(self, training: Any, seconds: float) -> tuple[Any, float]:
        from lightning_gpu_doctor import watch

        with watch(log_dir=self._scratch) as doctor:
            step_s, _ = training.run(seconds)
        return doctor.report, step_s

    def _judge(self, name: str, report: Any, case: Any) -> Result:
        self._reports[name] = report
        codes = [advisory.code for advisory in report.advisories]
        warned = [advisory.code for advisory in report.advisories if advisory.severity != "info"]
        problems = list(report.measurements.missing)
        if report.clock != "device":
            problems.append("no device times")
        if case.verdict not in (None, report.verdict):
            problems.append(f"expected {case.verdict}")
        if case.any_of and not set(case.any_of) & set(codes):
            problems.append(f"expected {' or '.join(case.any_of)}")
        if case.quiet and warned:
            problems.append("expected no warning")
        return {"verdict": report.verdict, "advisories": codes, "problems": problems}

    def _fault(self, name: str) -> Result:
        case = self._cases[name]
        report, step_s = self._watched(self._training(case.job), self._seconds)
        result = {**self._judge(name, report, case), "step_ms": round(1e3 * step_s, 3)}
        promised = next((a.speedup for a in report.advisories if a.code in case.any_of), None)
        if case.cured and promised:
            gain = step_s / self._training(case.cured).run(self._seconds / 2)[0]
            result |= {"promised": [promised.low, promised.high], "gained": round(gain, 2)}
            if not promised.low <= gain <= promised.high:
                result["problems"].append("the cure's gain is outside the promised range")
        return result

    def _overhead(self, name: str) -> Result:
        """Runs this short are sampled most densely, so it is the worst case."""
        training, seconds = self._training(self._cases[name].job), 0.3 * self._seconds
        pairs = [(training.run(seconds)[0], self._watched(training, seconds)[1]) for _ in range(3)]
        added_s = statistics.median(watched_s - bare_s for bare_s, watched_s in pairs)
        share = added_s / statistics.median(bare_s for bare_s, _ in pairs)
        too_much = name == "saturated" and share > _MOST_OVERHEAD
        problems = [f"over {_MOST_OVERHEAD:.0%}"] if too_much else []
        return {
            "added_us": round(1e6 * added_s),
            "added_percent": round(100 * share, 2),
            "problems": problems,
        }

    def _lightning(self) -> Result:
        if find_spec("lightning") is None:
            return {"skipped": "lightning is not installed", "problems": []}
        import lightning.pytorch as pl

        from lightning_gpu_doctor import GPUDoctor

        case = self._cases["starved"]
        training, doctor = self._training(case.job), GPUDoctor(log_dir=self._scratch)

        class Module(pl.LightningModule):
            def training_step(self, batch: Any, index: int) -> Any:
                return training.loss(batch)

            def configure_optimizers(self) -> Any:
                return training.optimizer

        module = Module()
        module.model = training.model
        off = dict.fromkeys(
            ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
        )
        steps = max(8, round(self._seconds / case.job.load_s))
        trainer = pl.Trainer(accelerator=self._device, devices=1, max_steps=steps, callbacks=[doctor], **off)
        trainer.fit(module, training.loader())
        return self._judge("lightning", doctor.report, case)

    def _compiled(self) -> Result:
        """Compiling and graph capture both happen under the doctor."""
        import gpu_faults
        from torch._dynamo.utils import counters

        job = replace(self._cases["small-batch"].job, layers=4, compiled=True)
        counters.clear()
        report, step_s = self._watched(self._training(job), self._seconds / 2)
        result = {
            **self._judge("compiled", report, gpu_faults.Case(job, None)),
            "step_ms": round(1e3 * step_s, 3),
        }
        result["problems"] += [f"graph break: {reason[:200]}" for reason in counters["graph_break"]]
        if counters["inductor"]["cudagraph_skips"]:
            result["problems"].append("CUDA graphs were skipped")
        return result

    def _against_profiler(self, name: str) -> Result:
        import torch

        report = self._reports.get(name)
        if report is None or report.gpu_idle_ms is None:
            return {"skipped": "the doctor had no utilization to split the step by", "problems": []}
        training, path = self._training(self._cases[name].job), self._scratch / "trace.json"
        training.run(0.0)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
            _, steps = training.run(self._seconds / 20)
        profiler.export_chrome_trace(str(path))
        kernels_ms = 1e3 * kernel_seconds(json.loads(path.read_text())) / steps
        if not kernels_ms:
            return {"skipped": "the profiler recorded no kernels", "problems": []}
        # The profiler slows the host and not the kernels, so they are set against the step without it.
        truth = min(1.0, kernels_ms / self.results[name]["step_ms"])
        found = report.gpu_split_ms.working / report.step_ms.total
        problems = [f"over {100 * _MOST_BUSY_ERROR:.0f} points apart"] * (
            abs(found - truth) > _MOST_BUSY_ERROR
        )
        return {"doctor_busy": round(found, 3), "profiler_busy": round(truth, 3), "problems": problems}


def run(out: Path, seconds: float, device: str = "cuda", width: int = 4096) -> dict[str, Result]:
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        check = Check(out, Path(scratch), device, width, seconds)
        check.run_all()
    return check.results


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description="Check the doctor on one NVIDIA card.")
    parser.add_argument("--out", type=Path, default=Path("gpu_check_results"), help="folder for the results")
    parser.add_argument("--seconds", type=float, default=10.0, help="how long each planted fault runs")
    options = parser.parse_args(arguments)
    if reason := obstacle():
        print(f"The GPU check can't run. {reason}", file=sys.stderr)
        return 2
    import torch

    print(f"{torch.cuda.get_device_properties(0).name}, torch {torch.__version__}", flush=True)
    results = run(options.out, options.seconds)
    failed = [name for name, result in results.items() if result["problems"]]
    print(f"{len(failed)} of {len(results)} checks failed. The results are in {options.out}.")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())

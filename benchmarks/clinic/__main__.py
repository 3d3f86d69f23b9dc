"""Scores the doctor on jobs with planted faults: `python benchmarks/clinic`."""

import argparse
import dataclasses
import importlib
import json
import os
import sys
from pathlib import Path

sys.path[0] = str(Path(__file__).parents[1])
# Before NumPy is imported. Only the cases that are about thread pools have any.
os.environ.update(OPENBLAS_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false")

from clinic import input_cases, step_cases, table, trial  # noqa: E402, F401 (they register the cases)
from clinic.job import CASES, LOOPS  # noqa: E402


def loops_for(number, case, wanted):
    """By default both frameworks, and in turn a plain loop or the Hugging Face Trainer."""
    if wanted:
        return [loop for loop in wanted if loop in case.loops]
    others = [loop for loop in case.loops if loop in LOOPS[2:]]
    return [*(loop for loop in LOOPS[:2] if loop in case.loops), others[number % len(others)]]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"by default all of: {', '.join(CASES)}")
    parser.add_argument("--loops", nargs="+", choices=LOOPS)
    parser.add_argument("--repeats", type=int, default=5, help="timed runs, sick and cured; 0 only diagnoses")
    parser.add_argument("--time-all", action="store_true", help="time each cure under every loop, not one")
    parser.add_argument("--no-peer", action="store_true", help="don't run TraceML, even if it is installed")
    parser.add_argument("--keep", type=Path, help="a folder for each job's report, and for results.json")
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"no such case: {', '.join(sorted(unknown))}")
    if options.keep:
        options.keep.mkdir(parents=True, exist_ok=True)
    for module in (
        "lightning.pytorch",
        "accelerate",
        "transformers.trainer",
        "transformers.models.bert.modeling_bert",
    ):
        importlib.import_module(module)  # once, for all the forked runs
    results = []
    for number, case in enumerate(CASES.values()):
        loops = loops_for(number, case, options.loops) if case.name in (options.cases or CASES) else []
        for turn, loop in enumerate(loops):
            timed = options.time_all or turn == number % len(loops)
            result = trial.examine(case, loop, options.repeats * timed, options.keep)
            if loop == "lightning" and not options.no_peer:
                result.peer = trial.ask_peer(case)
            results.append(result)
            print(
                f"{case.name:30} {loop:11} {table.cell(result)} {result.warnings}",
                file=sys.stderr,
                flush=True,
            )
            if options.keep:
                (options.keep / "results.json").write_text(
                    json.dumps([dataclasses.asdict(r) for r in results])
                )
    print(table.render(results))


main()

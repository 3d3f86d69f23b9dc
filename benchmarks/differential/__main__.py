"""Runs generated training programs with and without the doctor. Exits with 1 if any differs."""

import argparse
import itertools
import sys
import tempfile
from collections import Counter
from pathlib import Path

# The programs import these modules as a package, and so must this script.
sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from differential.compare import outcomes
from differential.faults import FAULTS
from differential.spec import INTEGRATIONS, draw


def compare(specs, options, folder):
    results = []
    for outcome in outcomes(specs, folder, options.jobs):
        results.append(outcome)
        if outcome.differences:
            print(outcome.spec, *outcome.differences, sep="\n    ", flush=True)
    differing = sum(bool(outcome.differences) for outcome in results)
    watched = sum(outcome.watched for outcome in results)
    print(f"{differing} of {len(results)} programs differ; {watched} left a report with steps")
    if options.only is None:
        print("Integrations:", dict(Counter(outcome.spec.integration for outcome in results)))
        print("Exit statuses:", dict(Counter(outcome.status for outcome in results)))
    return differing > 0


def plant_faults(specs, options, folder):
    missed = False
    for fault, can_show in FAULTS.items():
        chosen = [spec for spec in specs if can_show(spec) and spec.integration != "run"][:6]
        results = outcomes(chosen, f"{folder}/{fault.__name__}", options.jobs, fault.__name__, limit_s=15)
        differing = sum(bool(outcome.differences) for outcome in results)
        print(f"{fault.__name__}: {differing} of {len(chosen)} programs differ", flush=True)
        missed |= not differing
    return missed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--programs", type=int, default=1000)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--only", choices=INTEGRATIONS)
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--keep", metavar="FOLDER", help="leave the programs' output here")
    parser.add_argument(
        "--faults", action="store_true", help="take out each safeguard, and expect differences"
    )
    options = parser.parse_args()
    drawn = (
        spec
        for spec in map(draw, itertools.count(options.first_seed))
        if options.only in (None, spec.integration)
    )
    specs = list(itertools.islice(drawn, options.programs))
    with tempfile.TemporaryDirectory() as folder:
        folder = str(Path(options.keep or folder).resolve())
        return int((plant_faults if options.faults else compare)(specs, options, folder))


if __name__ == "__main__":
    raise SystemExit(main())

"""The `gpudoctor` command. Each subcommand imports what it needs, so that reading a report starts at once."""

from __future__ import annotations

import argparse
import math
import sys

_SCRIPT = "(script.py | -m module) [args ...]"
_RUN_USAGE = f"gpudoctor run [--log-dir D] [--steps N] [--deep] [--apply D] [--ignore CODE]... {_SCRIPT}"
_TUNE_USAGE = f"gpudoctor tune [--log-dir D] [--budget SECONDS] [--allow KIND]... {_SCRIPT}"
_RUN_OPTIONS = ("--log-dir", "--steps", "--ignore", "--apply", "--budget", "--allow")
_MIN_BUDGET_S = 5
_FORMATS = ("terminal", "markdown", "html", "json")
_PATH_HELP = "a report.json, or a log folder, whose newest report is read"


def main(argv: list[str] | None = None) -> int:
    own, python_args = _split(sys.argv[1:] if argv is None else list(argv))
    parser = _parser()
    args = parser.parse_args(own)
    if args.command == "demo":
        from .demo import demo

        return demo(args.log_dir)
    if args.command == "check":
        from .check.command import check

        return check(args.out, args.seconds, args.cases)
    if args.command in ("run", "tune") and python_args in ([], ["-m"]):
        args.refuse("name a script, or a module after -m")
    if args.command == "run":
        from .run import run

        return run(python_args, args.log_dir, args.steps, args.ignore, args.deep, args.apply)
    if args.command == "tune":
        from .tune import tune

        return tune(python_args, args.log_dir, args.budget, args.allow)

    from . import reading

    if args.version:
        return reading.version()
    if args.command == "report":
        return reading.report(args.path, args.format, args.rediagnose)
    if args.command == "trace":
        return reading.trace(args.paths, args.format)
    if args.command == "runs":
        return reading.runs(args.folder, args.format, args.sort)
    if args.command == "explain":
        return reading.explain(args.code)
    if args.command == "compare":
        return reading.compare(args.before, args.after, args.fail_if_slower)
    parser.print_help(sys.stderr)
    return 2


def _split(argv: list[str]) -> tuple[list[str], list[str]]:
    """Ours, and what goes to Python. argparse would take the script's options for its own."""
    if argv[:1] not in (["run"], ["tune"]):
        return argv, []
    at = 1
    while at < len(argv):
        word = argv[at]
        if word == "--":
            return argv[:at], argv[at + 1 :]
        if word.startswith("-m") and word != "-m":
            return argv[:at], ["-m", word[2:], *argv[at + 1 :]]
        if word == "-m" or not word.startswith("-"):
            break
        at += 2 if word in _RUN_OPTIONS else 1
    return argv[:at], argv[at:]


def _whole_number(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def _percentage(text: str) -> float:
    try:
        value = float(text.removesuffix("%"))
    except ValueError:
        value = math.nan
    if not 0 <= value < 100:
        raise argparse.ArgumentTypeError(f"{text!r} is not a percentage from 0 to under 100")
    return value


def _budget(text: str) -> float:
    if not text.replace(".", "", 1).isdecimal() or float(text) < _MIN_BUDGET_S:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds from {_MIN_BUDGET_S} on")
    return float(text)


def _local_folder(text: str) -> str:
    if "://" in text:
        raise argparse.ArgumentTypeError("this command needs a folder on a disk, not a URL")
    return text


def _kinds(text: str) -> list[str]:
    from .._records.tuning import KINDS

    kinds = [word.removeprefix("torch.") for word in text.lower().replace("-", "_").split(",")]
    if unknown := [kind for kind in kinds if kind not in (*KINDS, "all")]:
        raise argparse.ArgumentTypeError(f"{unknown[0]!r} is none of {', '.join(KINDS)} and all")
    return list(KINDS) if "all" in kinds else kinds


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="gpudoctor",
        description="Tells you why your PyTorch training leaves the GPU idle, and what to change.",
    )
    parser.add_argument("--version", action="store_true", help="print the version")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")

    demo = commands.add_parser("demo", help="diagnose and tune a small starved job, in a minute")
    demo.add_argument("--log-dir", metavar="D", type=_local_folder, help="where the reports go")

    check = commands.add_parser("check", help="plant faults on your own GPU, and see that they are found")
    check.add_argument("cases", metavar="CASE", nargs="*", help="run only these")
    check.add_argument("--out", metavar="D", default="gpudoctor-check", help="where the results go")
    check.add_argument(
        "--seconds", metavar="N", type=_whole_number, default=4, help="for each fault (default: 4)"
    )

    run = commands.add_parser(
        "run",
        help="diagnose a script without editing it",
        usage=_RUN_USAGE,
        description="Everything after the script or module goes to it untouched.",
        allow_abbrev=False,
    )
    run.add_argument("--log-dir", metavar="D", help="where the report goes")
    run.add_argument(
        "--steps", metavar="N", type=_whole_number, help="stop the script after N training steps"
    )
    run.add_argument("--ignore", metavar="CODE", action="append", default=[], help="leave out this advisory")
    run.add_argument("--deep", action="store_true", help="profile a few steps, to see operators and kernels")
    run.add_argument("--apply", metavar="D", help="make the changes that `tune` has kept in this folder")
    run.set_defaults(refuse=run.error)

    tune = commands.add_parser(
        "tune",
        help="try the cures on a script, and keep those that prove themselves",
        usage=_TUNE_USAGE,
        description="It runs short stretches of the script. Checkpoints and trackers are held back, and the "
        "script's other side effects do happen.",
        allow_abbrev=False,
    )
    tune.add_argument(
        "--log-dir", metavar="D", type=_local_folder, help="the answer goes to D/gpu_doctor/ (default: .)"
    )
    tune.add_argument("--budget", metavar="SECONDS", type=_budget, default=300.0, help="(default: 300)")
    tune.add_argument(
        "--allow",
        metavar="KIND",
        type=_kinds,
        action="extend",
        default=[],
        help="also try what changes results: tf32, bf16, channels_last, compile, batch_size or all",
    )
    tune.set_defaults(refuse=tune.error)

    report = commands.add_parser("report", help="show a saved report")
    report.add_argument("path", metavar="PATH", help=_PATH_HELP)
    report.add_argument("--format", choices=_FORMATS, default="terminal")
    report.add_argument("--rediagnose", action="store_true", help="apply today's rules to its measurements")

    runs = commands.add_parser("runs", help="list the runs in a folder, and what their cures would give back")
    runs.add_argument("folder", metavar="DIR", help="a log folder or its URL, searched to any depth")
    runs.add_argument("--format", choices=("terminal", "csv", "json"), default="terminal")
    runs.add_argument(
        "--sort",
        choices=("back", "started", "speed", "run"),
        default="back",
        help="by the GPU-hours that cures would give back (default), the latest, the slowest, or by name",
    )

    trace = commands.add_parser("trace", help="diagnose traces of PyTorch's profiler")
    trace.add_argument(
        "paths", metavar="PATH", nargs="+", help="a .json or .json.gz for each rank, or a folder"
    )
    trace.add_argument("--format", choices=_FORMATS, default="terminal")

    explain = commands.add_parser("explain", help="say what an advisory means and how to cure it")
    explain.add_argument("code", metavar="CODE", nargs="?", help="without one, all codes are listed")

    compare = commands.add_parser("compare", help="say what changed from one run to another")
    compare.add_argument("before", metavar="A", help=f"the earlier run: {_PATH_HELP}, or a trace")
    compare.add_argument("after", metavar="B", help="the later run")
    compare.add_argument(
        "--fail-if-slower",
        metavar="PERCENT",
        type=_percentage,
        help="exit with 1 if B's throughput is lower by more than this, and by more than noise",
    )
    return parser

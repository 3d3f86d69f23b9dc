"""Measures what the doctor costs, beside other tools: `python benchmarks/overhead [PART]`."""

import argparse
import importlib.util

from side_by_side import compare

_FRAMEWORKS = ("lightning", "accelerate")


def tools_for(framework, options):
    peer = ["TraceML"] if importlib.util.find_spec("traceml_ai") else []
    tools = ["doctor", *["SimpleProfiler"] * (framework == "lightning"), *peer, "none"]
    return [tool for tool in tools if tool in (options.tools or tools)]


def null_step(options):
    print("| Null step | Tool | Bare, µs | Added, quietest stretch | Added, whole run |")
    print("| --- | --- | --- | --- | --- |")
    for framework in _FRAMEWORKS:
        tools = tools_for(framework, options)
        rounds = [{t: compare(framework, t, "null", 5) for t in tools} for _ in range(options.rounds)]
        bare_s = min(pairs[tool][0]["quietest_s"] for pairs in rounds for tool in tools)
        for tool in tools:
            pairs = [found[tool] for found in rounds]
            quietest_s = min(watched["quietest_s"] for _, watched in pairs) - bare_s
            whole_s = sum(watched["mean_s"] - bare["mean_s"] for bare, watched in pairs) / len(pairs)
            cells = " | ".join(f"{1e6 * seconds:.0f}" for seconds in (bare_s, quietest_s, whole_s))
            print(f"| {framework} | {tool} | {cells} |", flush=True)


def real_step(options):
    """The model's own arithmetic runs a few percent faster in one process than in the next, by luck.

    So each step is divided by the CPU time of that arithmetic in the same run.
    """
    print("| Real step | Tool | Bare, ms | Slowdown | In the second half | By its own account |")
    print("| --- | --- | --- | --- | --- | --- |")
    for framework in _FRAMEWORKS:
        for tool in tools_for(framework, options):
            bare, watched = compare(framework, tool, "real", options.seconds)
            cells = [f"{watched[key] / bare[key] - 1:.2%}" for key in ("over_model", "late_over_model")]
            own = f"{watched['own_cost_share']:.2%}" if "own_cost_share" in watched else ""
            print(
                f"| {framework} | {tool} | {1e3 * bare['mean_s']:.1f} | {' | '.join(cells)} | {own} |",
                flush=True,
            )


def main():
    parts = {
        "null": null_step,
        "real": real_step,
        "memory": lambda options: importlib.import_module("growth").long_run(options.steps),
        "workers": lambda options: importlib.import_module("growth").many_workers(options.seconds / 6),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=parts, help="by default all")
    parser.add_argument(
        "--tools",
        nargs="+",
        choices=("doctor", "SimpleProfiler", "TraceML", "none"),
        help="by default all that are installed. none shows the noise",
    )
    parser.add_argument("--rounds", type=int, default=3, help="runs of each tool on the null step")
    parser.add_argument("--seconds", type=float, default=180, help="length of each run of the real step")
    parser.add_argument("--steps", type=int, default=1_000_000, help="length of the run that measures memory")
    options = parser.parse_args()
    for name in [options.part] if options.part else parts:
        parts[name](options)
        print()


main()

"""Scores the results, and lays them out in Markdown."""

import statistics

from .job import LOOPS


def _scores(results):
    sick = [result for result in results if result.expected]
    healthy = [result for result in results if not result.expected]
    lines = [result.line_found for result in sick if result.line_found is not None]
    priced = [result for result in sick if result.error is not None]
    errors = [result.error for result in priced]
    noise = [result.trial_error for result in priced if result.trial_error is not None]
    inside = sum(result.predicted[0] <= result.measured <= result.predicted[2] for result in priced)
    return {
        "Right first advisory": f"{sum(result.is_right for result in sick)} of {len(sick)}",
        "Told to add workers in vain": str(sum(result.adds_workers_in_vain for result in results)),
        "Healthy jobs with a warning": f"{sum(not result.is_right for result in healthy)} of {len(healthy)}",
        "Guilty line among the first three": f"{sum(lines)} of {len(lines)}",
        "Prediction error, median": f"{statistics.median(errors):.0%}" if errors else "",
        "Prediction error, worst": f"{max(errors):.0%}" if errors else "",
        "Predictions off by over 30%": f"{sum(error > 0.3 for error in errors)} of {len(errors)}",
        "Measured gain inside the range": f"{inside} of {len(priced)}",
        "Error of trying the cure once, median": f"{statistics.median(noise):.0%}" if noise else "",
        "Error of trying the cure once, worst": f"{max(noise):.0%}" if noise else "",
    }


def _markdown(header, rows):
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def cell(result):
    if not result.is_right:
        return f"**wrong: {result.warnings[0] if result.warnings else 'no warning'}**"
    text = f"{result.predicted[1]:.2f} / {result.measured:.2f}" if result.measured else "right"
    return text + (" (line missed)" if result.line_found is False else "")


def render(results):
    loops = [loop for loop in LOOPS if any(result.loop == loop for result in results)]
    columns = [_scores(results), *(_scores([r for r in results if r.loop == loop]) for loop in loops)]
    scores = _markdown(
        ["", "all", *loops], [[name, *(column[name] for column in columns)] for name in columns[0]]
    )
    with_peer = any(result.peer for result in results)
    rows = []
    for name in dict.fromkeys(result.case for result in results):
        by_loop = {result.loop: result for result in results if result.case == name}
        expected = next(iter(by_loop.values())).expected
        peer = [next((result.peer for result in by_loop.values() if result.peer), "")] * with_peer
        cells = [cell(by_loop[loop]) if loop in by_loop else "" for loop in loops]
        rows.append([name, f"`{expected}`" if expected else "none", *cells, *peer])
    cases = _markdown(["Job", "Right advisory", *loops, *["TraceML"] * with_peer], rows)
    return f"{scores}\n\nEach pair is the predicted / the measured speed-up.\n\n{cases}"

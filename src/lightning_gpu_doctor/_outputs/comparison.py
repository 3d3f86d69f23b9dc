"""A comparison of two runs, as plain text, and its parts for the tab."""

from __future__ import annotations

from .._records.advice import Advisory
from .._records.comparison import Comparison
from .._records.names import STEPS, TOKENS
from .._records.units import factor
from .escaping import plain
from .terminal import cut, joined, section, wrapped
from .wording import gain, milliseconds, rate

_MAX_KERNELS = 15
_UNITS = {TOKENS: "tokens or frames", STEPS: "batches"}


def _unit(name: str) -> str:
    return f"{plain(_UNITS.get(name, name))}/s"


def render(comparison: Comparison, width: int = 100) -> str:
    runs = zip("AB", comparison.run_ids, comparison.verdicts, strict=True)
    return joined(
        wrapped(conclusion(comparison), width)
        + [
            line
            for label, run, verdict in runs
            for line in wrapped(f"{label}: {run}, {verdict}", width, "  ")
        ],
        _table(comparison),
        _kernels(comparison, width),
        *(section(title, items, width) for title, items in sections(comparison).items()),
    )


def differences(comparison: Comparison) -> list[str]:
    return [f"{d.name}: {d.before or 'none'} -> {d.after or 'none'}" for d in comparison.differences]


def sections(comparison: Comparison) -> dict[str, list[str]]:
    return {
        "What differs": differences(comparison)
        or ["Nothing in the hardware, versions and settings recorded."],
        "Predicted and measured": _predictions(comparison),
        "Advisories that went away": _named(comparison.gone),
        "Advisories that remain": _named(comparison.remaining),
        "New advisories": _named(comparison.new),
    }


def conclusion(comparison: Comparison) -> str:
    speedup, noise_factor = comparison.speedup, comparison.noise_factor
    if speedup is None:
        hint = ' Say what counts, with `count("tokens", n)` in the step.' * (
            "FLOPs" not in comparison.obstacle and "work" in comparison.obstacle
        )
        return f"The speeds can't be compared: {comparison.obstacle}.{hint}"
    if comparison.run_ids[0] == comparison.run_ids[1] and speedup == 1:
        return (
            "A and B are the same run. A folder gives its newest report; name a report.json to pick another."
        )
    change = f"{speedup - 1:+.1%} in {_unit(comparison.rates_per_s[0].name)}"
    if comparison.outcome == "faster":
        opening = f"B is {factor(speedup)} faster than A ({change})."
    elif comparison.outcome == "slower":
        opening = f"B is slower than A ({change})."
    else:
        opening = f"No clear change in speed from A to B ({change})."
    if noise_factor is None:
        return f"{opening} A run this short can't show how much of that is noise."
    return f"{opening} Noise explains up to {noise_factor - 1:.1%}."


def figure_rows(comparison: Comparison) -> list[tuple[str, str, str, str]]:
    rows = [
        (_unit(r.name), rate(r.before), rate(r.after), factor(r.after / r.before))
        for r in comparison.rates_per_s
    ]
    for phase in comparison.phases_ms:
        change_ms = phase.after - phase.before
        change = "" if abs(change_ms) < 0.005 else "-+"[change_ms > 0] + milliseconds(abs(change_ms))
        name = "whole step" if phase.name == "total" else phase.name
        rows.append((name, milliseconds(phase.before), milliseconds(phase.after), change))
    return rows


def kernel_rows(comparison: Comparison) -> list[tuple[str, str, str, str]]:
    """Each one's name, its times in A and in B, and its calls."""
    rows = []
    for kernel in (comparison.kernels or [])[:_MAX_KERNELS]:
        a, b = (milliseconds(ms) if calls else "-" for ms, calls in zip(kernel.ms, kernel.calls, strict=True))
        rows.append(
            (kernel.name, a, b, " -> ".join(dict.fromkeys(f"{calls:,.0f}" for calls in kernel.calls)))
        )
    return rows


def _table(comparison: Comparison) -> list[str]:
    if not (rows := figure_rows(comparison)):
        return []
    lines = [
        f"  {n:<18} {a:>11} {b:>11} {c:>11}".rstrip() for n, a, b, c in [("", "A", "B", "Change"), *rows]
    ]
    lines.insert(1 + len(comparison.rates_per_s), "")
    return lines


def _kernels(comparison: Comparison, width: int) -> list[str]:
    if not comparison.kernels:
        return ["No kernel's time changed by more than a tenth."] * (comparison.kernels is not None)
    lines = [f"Kernels that changed, per step\n  {'A':>9} {'B':>9} {'Calls':>13}"]
    lines += [
        cut(f"  {a:>9} {b:>9} {calls:>13}  {name}", width) for name, a, b, calls in kernel_rows(comparison)
    ]
    more = len(comparison.kernels) - _MAX_KERNELS
    return lines + [f"  and {more:,} more"] * (more > 0)


def _predictions(comparison: Comparison) -> list[str]:
    lines = [f"Predicted for {p.subject}: {gain(p.speedup)}" for p in comparison.predictions]
    if lines and comparison.speedup is not None:
        lines.append(
            f"Measured{' for all changes together' if len(lines) > 1 else ''}: {factor(comparison.speedup)}"
        )
    return lines


def _named(advisories: list[Advisory]) -> list[str]:
    return [f"{advisory.title} [{advisory.code}, {advisory.severity}]" for advisory in advisories]

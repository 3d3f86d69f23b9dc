"""The answer of `gpudoctor tune`, as people read it."""

from __future__ import annotations

from .._records.advice import Speedup
from .._records.tuning import Cure, Tuning
from .._records.units import count, duration, factor
from . import terminal, wording
from .escaping import plain
from .markdown import Inline

REMAINING = "What remains, for you to change"
_STATES = {
    "running": "Tuning had not ended when this was written.",
    "interrupted": "Tuning was interrupted, so more may be possible.",
    "out-of-time": "The budget ran out, so more may be possible.",
}


def headline(tuning: Tuning) -> str:
    if kept := tuning.kept:
        return f"{wording.gain(tuning.speedup)}, with {count(len(kept), 'change')}."
    return "No cure proved itself." if tuning.cures else "The diagnosis suggests no setting to try."


def circumstances(tuning: Tuning) -> str:
    step = f"A step took {wording.milliseconds(tuning.step_ms)} before. " if tuning.step_ms else ""
    step += "The gain leaves out start-up. " * bool(tuning.kept)
    return f"{step}Tuning took {duration(tuning.seconds)}. {_STATES.get(tuning.state, '')}".strip()


def trial_rows(tuning: Tuning) -> list[list[str]]:
    rows = [["Tried", "Predicted", "Measured", "Result"]]
    for cure in tuning.cures:
        predicted = factor(cure.predicted.expected) if cure.predicted else "-"
        rows.append([cure.title, predicted, _interval(cure.speedup), "kept" if cure.kept else cure.outcome])
    return rows


def _interval(gain: Speedup | None) -> str:
    if gain is None:
        return "-"
    return factor(gain.expected) + (f" ({factor(gain.low)} to {factor(gain.high)})" * (gain.low != gain.high))


def remarks(cure: Cure) -> list[str]:
    """All but its fix."""
    at = cure.set_at
    found = [f"Set at {wording.where_set(at)}{f': `{at.source}`' * bool(at.source)}"] if at else []
    if cure.once_s:
        repaid = f", which {count(cure.repaid_after_steps, 'step')} repay" if cure.repaid_after_steps else ""
        found.append(f"It costs {duration(cure.once_s)} once{repaid}.")
    return [*found, *filter(None, [cure.numbers])]


def loss_rows(cure: Cure) -> list[list[str]]:
    if not cure.losses:
        return []
    steps, without, with_it = zip(*cure.losses, strict=True)

    def shown(losses: tuple[float | None, ...]) -> list[str]:
        return ["not finite" if loss is None else f"{loss:.6g}" for loss in losses]

    return [["Loss at step", *map(str, steps)], ["without it", *shown(without)], ["with it", *shown(with_it)]]


def explained(tuning: Tuning) -> dict[str, list[Cure]]:
    """By heading."""
    by_losses = [cure for cure in tuning.cures if not cure.kept and cure.losses and not cure.pairs]
    return {
        title: c for title, c in (("To keep it", tuning.kept), ("Rejected for its losses", by_losses)) if c
    }


def as_text(tuning: Tuning, width: int) -> str:
    blocks = [terminal.wrapped(f"GPU Doctor: {headline(tuning)} {circumstances(tuning)}", width)]
    if tuning.cures:
        blocks.append(_columns(trial_rows(tuning), "  ", width))
    for title, cures in explained(tuning).items():
        lines = [f"{title}:"]
        for number, cure in enumerate(cures, 1):
            lines += terminal.wrapped(cure.fix if cure.kept else cure.title, width, f"{number}. ", "   ")
            lines += [line for text in remarks(cure) for line in terminal.wrapped(text, width, "   ", "   ")]
            lines += _columns(loss_rows(cure), "     ", width)
        blocks.append(lines)
    if tuning.remaining:
        blocks.append([f"{REMAINING}:"])
        for advisory in tuning.remaining:
            title, *rest = terminal.warning_text(advisory).split("\n")[:-1]
            blocks[-1] += terminal.wrapped(title, width, "- ", "  ")
            blocks[-1] += [
                line for text in rest for line in terminal.wrapped(text.strip(), width, "  ", "    ")
            ]
    return terminal.joined(*blocks, terminal.section("Notes", tuning.notes, width))


def _columns(rows: list[list[str]], indent: str, width: int) -> list[str]:
    widths = [max(len(plain(cell)) for cell in column) for column in zip(*rows, strict=True)]
    lines = []
    for *cells, last in rows:
        start = indent + "".join(plain(c).ljust(size + 2) for c, size in zip(cells, widths, strict=False))
        fits = len(start) + len(last) <= width
        lines += (
            [start + plain(last)] if fits else [start, *terminal.wrapped(last, width, indent * 3, indent * 3)]
        )
    return [line.rstrip() for line in lines]


def as_markdown(tuning: Tuning) -> str:
    inline = Inline()

    def table(rows: list[list[str]]) -> str:
        cells = [[inline.prose(cell).replace("|", "&#124;") for cell in row] for row in rows]
        return "\n".join(f"| {' | '.join(row)} |" for row in [cells[0], ["---"] * len(cells[0]), *cells[1:]])

    blocks = [f"## GPU Doctor: {inline.prose(headline(tuning))}", inline.prose(circumstances(tuning))]
    if tuning.cures:
        blocks.append(table(trial_rows(tuning)))
    for title, cures in explained(tuning).items():
        blocks.append(f"### {title}")
        for cure in cures:
            blocks += [f"#### {inline.prose(cure.title)}", *map(inline.prose, [cure.fix] * cure.kept)]
            blocks += [*map(inline.prose, remarks(cure)), table(loss_rows(cure)) if cure.losses else ""]
    if tuning.remaining:
        blocks.append(f"### {REMAINING}")
        for advisory in tuning.remaining:
            title, *rest = terminal.warning_text(advisory).split("\n")[:-1]
            blocks += [f"#### {inline.prose(title)}", "\n".join(f"- {inline.prose(text)}" for text in rest)]
    if tuning.notes:
        blocks += ["### Notes", "\n".join(f"- {inline.prose(note)}" for note in tuning.notes)]
    return "\n\n".join(filter(None, blocks)) + "\n"

"""Plain text, which reads the same in a terminal, a notebook and a cluster's log file."""

from __future__ import annotations

import textwrap
from pathlib import Path

from .._records.advice import Advisory, Location
from .._records.report import LoaderActivity, Report, WorkerActivity
from .._records.units import count, duration, factor, listing, size
from . import account, environment, profile, state, wording
from .edits import edits
from .escaping import plain
from .wording import milliseconds, percent

_SCREEN_LINES = 30
_MIN_WIDTH = 40
_BAR_WIDTH = 24
_MIN_SHOWN_SHARE = 0.01


def summary(report: Report, folder: str | Path | None = None, width: int = 100) -> str:
    """The closing summary: as much as fits one screen, the costliest findings first."""
    where = [f"Full report: {plain(folder)}/report.html"] if folder else []  # unbroken, to click
    for detailed, brief in ((3, False), (2, False), (2, True), (1, False), (1, True)):
        text = joined(*_summary_blocks(report, width, detailed, brief, where))
        if text.count("\n") < _SCREEN_LINES:
            break
    return text


def full(report: Report, width: int = 100) -> str:
    warnings, smaller = wording.by_weight(report)
    stands = wrapped(f"State: {state.of(report)}. {state.sentence(report)}", width)
    blocks = [_opening(report, width) + stands * (not report.measurements.traces), _times(report, width)]
    blocks += [_advisory(a, report, f"{n}. ", width) for n, a in enumerate(warnings, 1)]
    blocks.append(_all_clear(report) + wrapped(report.next_step or "", width))
    if smaller:
        blocks.append([", ".join(filter(None, ["Smaller findings", wording.info_gain(report)]))])
        blocks += [_advisory(advisory, report, " - ", width) for advisory in smaller]
    blocks += [_tree(title, rows, width) for title, rows in profile.tables(report).items()]
    blocks.append(
        _tree(
            f"{wording.thread(report)}'s time per step{wording.on_rank(report)}",
            account.step_rows(report),
            width,
        )
    )
    blocks.append(_tree("The GPU's time per captured step", account.gpu_rows(report), width))
    for loader in report.loaders:
        blocks.append(
            _tree(
                f"One batch of the {plain(loader.name)} loader{wording.on_rank(report)}",
                account.batch_rows(loader.account),
                width,
            )
        )
    blocks.append(_tree("Start-up", account.start_up_rows(report), width))
    stages = [
        f"from step {s.first_step:,}: {milliseconds(s.step_ms.total)} per step. {s.change}"
        for s in report.stages
    ]
    sections = {
        "Regions, per step": _costs(report.regions_ms),
        "Callbacks and loggers, per step": _costs(report.callbacks_ms),
        **{f"Loader {plain(one.name)}{wording.on_rank(report)}": _loader(one) for one in report.loaders},
        "Ranks": _ranks(report),
        "Stages": stages if len(stages) > 1 else [],
        wording.ruled_out(report): [f"{entry.code}: {entry.evidence}" for entry in report.ruled_out],
        "Notes": report.notes,
        "Environment": [
            f"{k}: {text}" for k, text in [*environment.describe(report), ("Run", report.run_id)]
        ],
    }
    blocks.append(wrapped(wording.hardware_outlook(report), width))
    return joined(*blocks, *(section(title, items, width) for title, items in sections.items()))


def warning_text(advisory: Advisory) -> str:
    """Lines are left unwrapped, since a warning may land in a log of any width."""
    lines = [advisory.evidence, *map(_location, advisory.locations[:2]), f"Fix: {advisory.fix}"]
    lines += _set_at(advisory)
    if advisory.speedup:
        lines.append(f"Expected gain: {wording.gain(advisory.speedup)}")
    lines.append(f"More: gpudoctor explain {advisory.code}")
    return "\n  ".join(map(plain, [advisory.title, *lines]))


def advisories_text(report: Report) -> str:
    """For a tracker's field of plain text."""
    opening = [plain(f"{report.verdict}. {wording.headline(report)} {state.sentence(report)}")]
    return joined(opening, *([warning_text(one)] for one in wording.by_weight(report)[0]), _all_clear(report))


def withdrawal_text(title: str) -> str:
    return plain(f'GPU Doctor withdraws "{title}": the run so far no longer bears it out.')


def stall_end_text(seconds: float) -> str:
    return f"GPU Doctor withdraws its stall: the job went on after {duration(seconds)}."


def held_gil_text(seconds: float) -> str:
    return (
        f"GPU Doctor: a native call kept the GIL for {duration(seconds)}. The last stack above shows where."
    )


def wrapped(text: str, width: int, first: str = "", rest: str = "", limit: int | None = None) -> list[str]:
    return textwrap.wrap(
        plain(text),
        max(width, _MIN_WIDTH),
        initial_indent=first,
        subsequent_indent=rest,
        break_on_hyphens=False,
        break_long_words=limit is not None,  # a path stays whole where there is room
        max_lines=limit,
        placeholder=" ...",
    )


def section(title: str, items: list[str], width: int) -> list[str]:
    return [title, *(line for item in items for line in wrapped(item, width, "  ", "    "))] if items else []


def joined(*blocks: list[str]) -> str:
    return "\n\n".join("\n".join(block) for block in blocks if block)


def _summary_blocks(
    report: Report, width: int, detailed: int, brief: bool, where: list[str]
) -> list[list[str]]:
    warnings, smaller = wording.by_weight(report)
    limit = 1 if brief else 2
    blocks = [
        _opening(report, width, 2),
        _times_in_brief(report, width) if brief else _times(report, width, 5),
    ]
    # A warning names its own lines, and needs the room.
    blocks.append(_largest_lines(report, width, (0 if brief else 2) if warnings else detailed))
    blocks[-1] += wrapped(profile.operators_sentence(report), width, "", "  ", 2)
    blocks += [_advisory(a, report, f"{n}. ", width, limit) for n, a in enumerate(warnings[:detailed], 1)]
    rest = []
    if others := warnings[detailed:]:
        rest += wrapped(f"{count(len(others), 'more warning')}: {_titles(others)}", width, "", "  ", 2)
    rest += _all_clear(report)
    if smaller:
        title = ", ".join(filter(None, [count(len(smaller), "smaller finding"), wording.info_gain(report)]))
        if warnings:
            rest += wrapped(f"{title}: {_titles(smaller)}", width, "", "  ", limit)
            # It ranks below another cure for the same cost, and may still be the one that the user can make.
            if other := next(filter(wording.stands_out, smaller), None):
                at = f"At {wording.place(other.locations[0])}: " if other.locations else f"{other.code}: "
                rest += wrapped(at + other.fix, width, "  - ", "    ", limit)
        else:  # they are all there is to do, so they get the room
            rest.append(f"{title}:")
            for advisory in smaller[:detailed]:
                rest += wrapped(f"{_titles([advisory])}. {advisory.fix}", width, "  - ", "    ", limit)
    rest += _ruled_out(report, width, 0 if brief else 2 if warnings else 4)
    rest += wrapped(wording.hardware_outlook(report), width, limit=limit)
    rest += wrapped(report.next_step or "", width)
    if notes := report.notes:
        rest += wrapped(f"Note: {' '.join(notes)}", width, "", "  ", limit + 1 if report.steps else 8)
    return [*blocks, rest + where]


def _all_clear(report: Report) -> list[str]:
    ignored = f" (ignoring {plain(listing(report.measurements.ignore, 3))})" * bool(
        report.measurements.ignore
    )
    loss = ": no cure was found that should gain much" * (wording.has_uncured_loss(report) and not ignored)
    return [f"No warnings{ignored}{loss}."] if wording.is_all_clear(report) else []


def _largest_lines(report: Report, width: int, limit: int) -> list[str]:
    lines = []
    for row in account.largest_lines(report, limit):
        at = (
            f"{wording.place(row.location)} ({row.label}): {row.location.source}"
            if row.location
            else row.label
        )
        lines.append(cut(f"  {percent(row.share):>4}  {at.removesuffix(': ')}", width))
    clock = ", in the host's time, with its waits for the GPU" * (report.clock == "device")
    return [f"Largest lines{wording.on_rank(report)}{clock}:", *lines] if lines else []


def _tree(title: str, rows: list[account.Row], width: int) -> list[str]:
    lines = []
    for row in account.flattened(rows, _MIN_SHOWN_SHARE):
        source = f": {row.location.source}" if row.location and row.location.source else ""
        figures = f"  {milliseconds(row.time_ms):>9} {percent(row.share):>4}  "
        lines.append(cut(f"{figures}{'  ' * row.depth}{row.label}{source}", width))
    return [title, *lines] if lines else []


def cut(text: str, width: int) -> str:
    line, width = plain(text), max(width, _MIN_WIDTH)
    return line if len(line) <= width else f"{line[: width - 3]}..."


def _ruled_out(report: Report, width: int, with_evidence: int) -> list[str]:
    first, others = report.ruled_out[:with_evidence], report.ruled_out[with_evidence:]
    codes = listing(list(dict.fromkeys(entry.code for entry in others)), 4)
    if not first:
        return wrapped(codes and f"{wording.ruled_out(report)}: {codes}", width, limit=1)
    lines = [line for e in first for line in wrapped(f"{e.code}: {e.evidence}", width, "  ", "    ", 2)]
    return [
        f"{wording.ruled_out(report)}:",
        *lines,
        *wrapped(codes and f"also {codes}", width, "  ", limit=1),
    ]


def _titles(advisories: list[Advisory]) -> str:
    return "; ".join(a.title + (f" ({factor(a.speedup.expected)})" if a.speedup else "") for a in advisories)


def _opening(report: Report, width: int, limit: int | None = None) -> list[str]:
    if not report.steps and not report.measurements.stall:
        return wrapped("GPU Doctor saw no training steps.", width, limit=limit and limit + 2)
    verdict = wrapped(f"GPU Doctor: {report.verdict}. {report.headline}", width, limit=limit)
    pace = wrapped(f"{wording.pace(report)}.", width, limit=limit) if report.steps else []
    return verdict + pace + wrapped(wording.job_sentence(report), width, limit=limit)


def _times(report: Report, width: int, limit: int | None = None) -> list[str]:
    rows = wording.phase_rows(report)
    if limit:
        kept = sorted(rows, key=lambda row: -row.share)[:limit]
        rows = [row for row in rows if row in kept]
    lines = [f"Per step{whose}:"] if rows and (whose := wording.on_rank(report)) else []
    for row in rows:
        line = f"  {row.name:<13} {milliseconds(row.time_ms):>9} {percent(row.share):>4}"
        bar = "#" * round(min(row.share, 1) * _BAR_WIDTH)
        remark = wording.meaning(row.name, report)
        if row.gpu_idle_ms is not None and row.gpu_idle_ms >= 0.05:
            remark = f"GPU idle for {milliseconds(row.gpu_idle_ms)}"
        line += f"  {bar:<{_BAR_WIDTH}}" if width >= 56 else ""
        lines.append((line + (f"  {remark}" if width >= 86 else "")).rstrip())
    return lines + wrapped(wording.gpu_sentence(report), width, "  ", "  ", limit and 2)


def _times_in_brief(report: Report, width: int) -> list[str]:
    rows = sorted(wording.phase_rows(report), key=lambda row: -row.share)
    shares = ", ".join(f"{row.name} {percent(row.share)}" for row in rows if row.share >= 0.01)
    return wrapped(shares and f"Time{wording.on_rank(report)}: {shares}.", width, "", "  ", 2)


def _advisory(
    advisory: Advisory, report: Report, label: str, width: int, limit: int | None = None
) -> list[str]:
    """`limit` bounds the source lines shown, and with them each paragraph."""
    indent = " " * len(label)
    about = ", ".join(filter(None, [advisory.code, wording.scope(advisory, report)]))
    lines = wrapped(
        f"{advisory.severity.upper()}: {advisory.title} [{about}]", width, label, indent, limit and 2
    )
    lines += wrapped(advisory.evidence, width, indent, indent, limit and limit + 2)
    for location in advisory.locations[:limit]:
        lines += wrapped(_location(location), width, indent, indent + "  ", limit and 2)
    lines += wrapped(f"Fix: {advisory.fix}", width, indent, indent, limit and limit + 2)
    for text in _set_at(advisory):
        lines += wrapped(text, width, indent, indent + "  ", limit and 2)
    if limit is None:
        lines += [
            f"{indent}    {edit}" for edit in edits(advisory.change, report.measurements.setup.framework)
        ]
    if advisory.speedup:
        lines += wrapped(f"Expected gain: {wording.gain(advisory.speedup)}", width, indent, indent)
    return lines


def _set_at(advisory: Advisory) -> list[str]:
    at = advisory.set_at
    return [f"Set at {wording.where_set(at)}" + (f": {at.source}" if at.source else "")] if at else []


def _location(location: Location) -> str:
    share = f" ({percent(location.share)})" if location.share else ""
    return f"At {location}{share}" + (f": {location.source}" if location.source else "")


def _costs(costs_ms: dict[str, float]) -> list[str]:
    return [f"{name}: {milliseconds(ms)}" for name, ms in sorted(costs_ms.items(), key=lambda e: -e[1])]


def _loader(loader: LoaderActivity) -> list[str]:
    lines = [wording.loader_sentence(loader)]
    lines += [f"worker {number}: {_worker(worker)}" for number, worker in enumerate(loader.workers)]
    if curve := sorted(loader.speedup_by_workers.items()):
        lines.append("Predicted speed by num_workers: " + ", ".join(f"{n}: {factor(s)}" for n, s in curve))
    return lines


def _worker(worker: WorkerActivity) -> str:
    parts = [f"{name} {percent(share)}" for name, share in wording.worker_shares(worker).items()]
    memory = [] if worker.memory_bytes is None else [size(worker.memory_bytes)]
    return ", ".join([*parts, count(worker.batches, "batch"), *memory])


def _ranks(report: Report) -> list[str]:
    ranks = sorted(report.measurements.ranks, key=lambda rank: (-rank.work_ms, rank.step_ms.communication))
    if len(ranks) < 2:
        return []
    lines = [
        f"rank {rank.rank}: {milliseconds(rank.step_ms.total)} per step, "
        f"fetch {milliseconds(rank.step_ms.fetch)}, "
        f"communication {milliseconds(rank.step_ms.communication)}"
        + (f"; {rank.advisory.title}" if rank.advisory else "")
        for rank in ranks[:8]
    ]
    more = [f"and {count(len(ranks) - 8, 'faster rank')}"] if len(ranks) > 8 else []
    return [wording.rank_sentence(report), *lines, *more]

"""Markdown that reads the same on GitHub and in TensorBoard's text tab."""

from __future__ import annotations

import re
from collections.abc import Callable

from .._records.advice import Advisory, SetAt
from .._records.report import Report
from . import account, environment, escaping, profile, state, wording
from .edits import edits
from .escaping import plain
from .privacy import scrubber
from .wording import milliseconds, percent

# An underscore inside a word is no markup, and titles such as "num_workers=1" must stay searchable.
_MARKUP = re.compile(r"[\\`*<>|~$]|\](?=[(\[:])|^\[|&(?=#?\w+;)|(?<![^\W_])_|_(?![^\W_])|^[#+=-]|#$")
_MIN_SHOWN_SHARE = 0.02
_NUMBERED = re.compile(r"^(\d+)([.)] )")
_ENTITIES = {"<": "&lt;", ">": "&gt;", "&": "&amp;"}


def render(report: Report) -> str:
    """report.md, to paste into an issue."""
    writer = _Writer(report, scrubber())
    return _joined(*writer.diagnosis(), *writer.environment())


def advisories_text(report: Report) -> str:
    """All that is known so far, since TensorBoard drops earlier texts."""
    return _joined(*_Writer(report, str).diagnosis())


def _joined(*blocks: str) -> str:
    return "\n\n".join(filter(None, blocks)) + "\n"


def _escaped(text: str) -> str:
    # Entities, because the two dialects disagree on what a backslash can escape.
    text = _MARKUP.sub(lambda found: _ENTITIES.get(found[0], f"&#{ord(found[0])};"), text)
    return _NUMBERED.sub(lambda found: f"{found[1]}&#{ord(found[2][0])}; ", text)


def _fence(text: str, min_length: int) -> str:
    return "`" * max([min_length, *(len(run) + 1 for run in re.findall("`+", text))])


def _span(code: str) -> str:
    fence, space = _fence(code, 1), " " if "`" in code or code.endswith("\\") else ""
    return f"{fence}{space}{code}{space}{fence}"


def _section(title: str, items: list[str]) -> list[str]:
    return [f"### {title}", "\n".join(f"- {item}" for item in items)] if items else []


class Inline:
    def __init__(self, scrub: Callable[[str], str] | None = None) -> None:
        self._scrub = scrub or scrubber()

    def prose(self, text: str) -> str:
        parts = escaping.split_code(self._scrub(text).strip())
        # Two spans side by side would read as one with a longer fence.
        between = " " if "" in parts[2:-1:2] else ""
        return "".join(_span(p) if i % 2 else _escaped(p) or between for i, p in enumerate(parts)).strip()

    def code(self, text: str) -> str:
        return _span(plain(self._scrub(text)).strip() or "?")


class _Writer(Inline):
    def __init__(self, report: Report, scrub: Callable[[str], str]) -> None:
        super().__init__(scrub)
        self._report = report

    def diagnosis(self) -> list[str]:
        report = self._report
        warnings, smaller = wording.by_weight(report)
        blocks = [f"## GPU Doctor: {self.prose(report.verdict)}", self.prose(wording.headline(report))]
        blocks.append(self.prose("" if report.measurements.traces else state.sentence(report)))
        blocks.append(self.prose(report.next_step or ""))
        for advisory in warnings:
            blocks += self._advisory(advisory, "###")
        if smaller:
            blocks.append("### " + ", ".join(filter(None, ["Smaller findings", wording.info_gain(report)])))
        for advisory in smaller:
            blocks += self._advisory(advisory, "####")
        ruled_out = [f"{self.code(r.code)}: {self.prose(r.evidence)}" for r in report.ruled_out]
        return [
            *blocks,
            *self._times(),
            *(block for title, rows in profile.tables(report).items() for block in self._tree(title, rows)),
            *self._tree(
                f"{wording.thread(report)}'s time per step{wording.on_rank(report)}",
                account.step_rows(report),
            ),
            *self._tree("The GPU's time per captured step", account.gpu_rows(report)),
            *(
                block
                for loader in report.loaders
                for block in self._tree(
                    f"One batch of the {loader.name} loader{wording.on_rank(report)}",
                    account.batch_rows(loader.account),
                )
            ),
            *self._tree("Start-up", account.start_up_rows(report)),
            *_section(wording.ruled_out(report), ruled_out),
            *_section("Notes", [self.prose(note) for note in report.notes]),
        ]

    def environment(self) -> list[str]:
        facts = [
            *environment.describe(self._report),
            ("Run", self._report.run_id),
            ("State", state.of(self._report)),
        ]
        return _section("Environment", [f"{self.prose(label)}: {self.prose(t)}" for label, t in facts])

    def _set_at(self, at: SetAt) -> str:
        setting = f", from {self.code(at.setting)}" if at.setting else ""
        source = f": {self.code(at.source)}" if at.source else ""
        return f"Set at {self.code(f'{at.file}:{at.line}')}{setting}{source}"

    def _advisory(self, advisory: Advisory, level: str) -> list[str]:
        about = [self.prose(advisory.severity), self.code(advisory.code)]
        about.append(self.prose(wording.scope(advisory, self._report)))
        if advisory.speedup:
            about.append(f"expected gain **{wording.gain(advisory.speedup)}**")
        lines = [
            f"- {self.code(wording.place(at))}, in {self.code(at.function)}"
            + (f" ({_escaped(percent(at.share))})" if at.share else "")
            + (f": {self.code(at.source)}" if at.source else "")
            for at in advisory.locations
        ]
        scrubbed = {  # before quoting, which would hide a secret's form
            group: {name: self._scrub(v) if isinstance(v, str) else v for name, v in settings.items()}
            for group, settings in advisory.change.items()
        }
        change = "\n".join(
            self._scrub(str(edit)) for edit in edits(scrubbed, self._report.measurements.setup.framework)
        )
        return [
            f"{level} {self.prose(advisory.title)}",
            ", ".join(filter(None, about)),
            self.prose(advisory.evidence),
            "\n".join(lines),
            f"**Fix:** {self.prose(advisory.fix)}",
            self._set_at(advisory.set_at) if advisory.set_at else "",
            change and f"{_fence(change, 3)}\n{change}\n{_fence(change, 3)}",
        ]

    def _times(self) -> list[str]:
        report = self._report
        if not (rows := wording.phase_rows(report)):
            return []
        header = ["Phase", "Per step", "Share", *(["GPU idle"] if report.gpu_idle_ms else [])]
        table = [header, ["---", *["---:"] * (len(header) - 1)]]
        for row in rows:
            idle = [] if row.gpu_idle_ms is None else [milliseconds(row.gpu_idle_ms)]
            table.append([row.name, milliseconds(row.time_ms), _escaped(percent(row.share)), *idle])
        regions = sorted(report.regions_ms.items(), key=lambda entry: -entry[1])[:8]
        named = ", ".join(f"{self.code(name)} {milliseconds(time_ms)}" for name, time_ms in regions)
        sentences = (
            wording.job_sentence(report),
            wording.gpu_sentence(report),
            wording.rank_sentence(report),
            wording.hardware_outlook(report),
        )
        return [
            f"### Where the time goes{wording.on_rank(report)}",
            f"{wording.pace(report)}.",
            "\n".join(f"| {' | '.join(cells)} |" for cells in table),
            named and f"Regions: {named}.",
            self.prose(" ".join(filter(None, sentences))),
        ]

    def _tree(self, title: str, rows: list[account.Row]) -> list[str]:
        """In a fence: the two dialects indent nested lists differently."""
        lines = [
            f"{milliseconds(row.time_ms):>9} {percent(row.share):>4}  {'  ' * row.depth}"
            + plain(self._scrub(row.label + (f": {at.source}" if (at := row.location) and at.source else "")))
            for row in account.flattened(rows, _MIN_SHOWN_SHARE)
        ]
        text = "\n".join(lines)
        return [f"### {self.prose(title)}", f"{_fence(text, 3)}\n{text}\n{_fence(text, 3)}"] if lines else []

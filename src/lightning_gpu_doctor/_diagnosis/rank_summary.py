"""The little that one rank tells rank 0."""

from __future__ import annotations

import statistics

from msgspec.structs import replace

from .._records import names
from .._records.measurements import RankSummary
from .._records.names import COMMUNICATION, FETCH
from .._records.report import Report
from .._records.window import total
from .lines import locations, step_lines

_DETAILED_RANKS = 8


def summarize(report: Report) -> RankSummary | None:
    measured = report.measurements
    if report.step_ms is None:
        return None
    whole = total(measured.windows)
    work_ms = [1e3 * work_s for work_s, _ in measured.recent_exchanges_s] or [0.0]
    lines = [line for line in step_lines(whole, measured.sites) if line.phase not in (COMMUNICATION, FETCH)]
    busy_share = whole.mean(names.GPU_BUSY_SHARE)
    return RankSummary(
        rank=measured.rank,
        steps=report.steps,
        step_ms=report.step_ms,
        work_ms=round(statistics.fmean(work_ms), 3),
        work_spread_ms=round(statistics.pstdev(work_ms), 3),
        elements=round(whole.elements / whole.steps),
        gc_ms=round(1e3 * whole.gc_s / whole.steps, 3),
        busy_share=busy_share and round(busy_share, 3),
        advisory=report.advisories[0] if report.advisories else None,
        locations=locations(lines, whole.wall_s / whole.steps, most=6),
    )


def usual_place(ranks: int) -> int:
    """Counted from the quickest, the rank to compare with. Not the median: most machines may be slow."""
    return ranks // 4


def shortened(summaries: list[RankSummary]) -> list[RankSummary]:
    """Only the slowest ranks and the usual ones keep their lines and their advisory's text."""
    order = sorted(
        summaries,
        key=lambda s: s.step_ms.total - s.step_ms.communication - s.step_ms.validation - s.step_ms.checkpoint,
    )
    usual = max(0, usual_place(len(order)) - 2)
    detailed = {summary.rank for summary in (*order[-_DETAILED_RANKS:], *order[usual : usual + 4])}

    def brief(summary: RankSummary) -> RankSummary:
        advisory = summary.advisory and replace(
            summary.advisory, title="", evidence="", fix="", change={}, speedup=None, locations=[]
        )
        return replace(summary, advisory=advisory, locations=[])

    return [summary if summary.rank in detailed else brief(summary) for summary in summaries]

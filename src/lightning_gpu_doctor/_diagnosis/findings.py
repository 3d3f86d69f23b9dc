"""What a rule returns, and how that becomes an advisory."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Literal

from .._records.advice import Advisory, Change, Location, RuledOut, Severity, Speedup
from . import what_if
from .case import Case
from .what_if import Cure

Area = Literal["input", "host", "overhead", "communication", "compute"]

WARNING_GAIN = 1.1
_CRITICAL_GAIN = 1.5
_INFO_GAIN = 1.03
# Every loop has a millisecond or two of glue, which no cure removes, and a short run has noise.
_LEAST_SAVED_S = 0.002
_LEAST_SAVED_IN_RUN_S = 0.1


@dataclass(frozen=True)
class Finding:
    code: str
    area: Area | None
    title: str
    evidence: str
    fix: str
    cure: Cure | None = None
    change: Change = field(default_factory=dict)
    target: str | None = None
    locations: list[Location] = field(default_factory=list)
    ranks: list[int] | None = None
    speedup: Speedup | None = None  # where no cure of this rank's describes it
    severity: Severity | None = None  # where the gain doesn't decide it
    may_warn: bool = True
    sites: frozenset[str] = frozenset()  # that it accounts for, so that no later rule blames them again
    replaces: frozenset[str] = frozenset()  # codes of findings that have the same cause


Rule = Callable[[Case, list[Finding]], Iterable[Finding | RuledOut]]


def claimed_sites(found: list[Finding]) -> frozenset[str]:
    return frozenset().union(*(finding.sites for finding in found))


def has(found: list[Finding], *codes: str) -> bool:
    return any(finding.code in codes for finding in found)


def is_worth_a_warning(case: Case, gain: float) -> bool:
    saved_s = case.total_s * (1 - 1 / gain)
    least_s = _LEAST_SAVED_S / (2 if gain >= 3 else 1)
    return gain >= WARNING_GAIN and saved_s >= least_s and saved_s * case.steps >= _LEAST_SAVED_IN_RUN_S


def as_advisory(case: Case, finding: Finding) -> Advisory | None:
    """None for a finding that is too small to mention."""
    cure, fix, severity = finding.cure, finding.fix, finding.severity
    speedup = what_if.speedup(case, cure) if cure else finding.speedup
    if severity is None and speedup is not None:
        gain = speedup.expected
        if finding.may_warn and is_worth_a_warning(case, gain):
            severity = "critical" if gain >= _CRITICAL_GAIN else "warning"
        elif cure and gain < WARNING_GAIN and _hides_behind_loader(case, cure):
            fix += " Most of the gain comes only once the loader is faster too."
        elif gain < _INFO_GAIN or case.total_s * (1 - 1 / gain) < _LEAST_SAVED_S / 4:
            return None
    return Advisory(
        code=finding.code,
        severity=severity or "info",
        title=finding.title,
        evidence=finding.evidence,
        fix=fix,
        target=finding.target,
        change=finding.change,
        speedup=speedup,
        locations=finding.locations,
        ranks=finding.ranks or [case.measured.rank],
    )


def _hides_behind_loader(case: Case, cure: Cure) -> bool:
    cost_s = sum(cure.host_s.values())
    feed = case.train_feed
    starved = feed is not None and feed.workers > 0 and feed.wait_s > 0.1 * case.total_s
    return starved and cost_s >= max(_LEAST_SAVED_S, 0.1 * case.total_s)

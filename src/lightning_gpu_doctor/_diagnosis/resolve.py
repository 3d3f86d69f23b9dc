"""The resolver: runs the rules, and settles prices, severity, rival findings, `ignore` and order."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

from msgspec.structs import replace

from .._records.advice import SEVERITIES, Advisory, RuledOut
from .._records.names import FETCH
from . import calibration, what_if
from .gpu_time import HOST_PHASES
from .late_ranks import lateness
from .lines import locations
from .rule import CRITICAL_GAIN, WARNING_GAIN, Cleared, Finding, Rule, Turn
from .run import Run
from .saving import Saving, together

_INFO_GAIN = 1.03
# Every loop has a millisecond or two of glue, which no cure removes, and a short run has noise.
_MIN_SAVED_S = 0.002
_MIN_SAVED_IN_RUN_S = 0.1
# For the order only. A warning without a figure stands for a crash, or for an unused GPU.
_UNPRICED_GAINS = {"critical": 100.0, "warning": CRITICAL_GAIN, "info": 1.0}

# Calls a part of the diagnosis by name. In a job, one that raises gives None and is not called again.
Attempt = Callable[[str, Callable[[], Any]], Any]


class _Priced(NamedTuple):
    finding: Finding
    saving: Saving | None
    advisory: Advisory


class Resolution(NamedTuple):
    advisories: list[Advisory]
    warnings_speedup: float | None
    info_speedup: float | None
    ruled_out: list[RuledOut]


def resolve(run: Run, rules: Iterable[Rule], attempt: Attempt) -> Resolution:
    """The order of `rules` has no effect."""
    rules = sorted((rule for rule in rules if rule.applies_to(run)), key=_place_in_manual)
    found: list[_Priced] = []
    cleared: list[RuledOut] = []
    for turn in Turn:
        seen = _after(run, _standing(found)) if found else run
        for rule in (rule for rule in rules if rule.turn is turn):
            for result in attempt(f"the rule {rule.code}", partial(_apply, rule, seen)) or ():
                (cleared if isinstance(result, RuledOut) else found).append(result)
            run.pause()
    standing = _while_waiting(run, _standing(found))
    wanted = [one for one in standing if one.advisory.code not in run.measured.ignore]
    shown = [one for one in wanted if not any(_covers(other, one) for other in wanted)]
    small = [
        one.saving for one in shown if one.advisory.severity == "info" and one.advisory.speedup and one.saving
    ]
    shown = [_in_its_place(one, standing) for one in shown]
    ranked = [(_place(one, shown), _with_ranks(run, one)) for one in shown]
    ranked += [(_order(theirs), theirs) for theirs in _of_other_ranks(run, [own for _, own in ranked])]
    advisories = [advisory for _, advisory in sorted(ranked, key=lambda pair: pair[0])]
    codes = {advisory.code for advisory in (*advisories, *(one.advisory for one in found))}
    codes |= {summary.advisory.code for summary in run.measured.ranks if summary.advisory}
    return Resolution(
        advisories,
        _warnings_speedup(run, shown),
        what_if.speedup(run, together(small)).expected if small else None,
        [
            entry
            for code in dict.fromkeys(rule.code for rule in rules)
            for entry in cleared
            if entry.code == code and code not in codes
        ],
    )


def _warnings_speedup(run: Run, shown: list[_Priced]) -> float | None:
    """Two cures of one phase or loader may be for the same cost, so only the better one counts."""
    warnings = [
        one
        for one in sorted(shown, key=lambda one: _order(one.advisory))
        if one.advisory.severity != "info" and one.advisory.speedup and not one.finding.is_paid_once
    ]
    if not warnings:
        return None
    savings, taken = [], set[str]()
    for saving in filter(None, (one.saving for one in warnings)):
        if taken.isdisjoint(parts := {*saving.host_s, *saving.step_s, *saving.pipelines}):
            savings.append(saving)
            taken |= parts
    joint = what_if.gain(run, together(savings)) if len(savings) > 1 else 1.0
    return round(max(min(joint, calibration.MAX_SPEEDUP), _gain(warnings[0].advisory)), 2)


def _place_in_manual(rule: Rule) -> tuple[str, int]:
    return rule.check.__module__, rule.check.__code__.co_firstlineno


def _apply(rule: Rule, run: Run) -> list[_Priced | RuledOut]:
    results = [
        RuledOut(rule.code, result.evidence)
        if isinstance(result, Cleared)
        else _price(run, rule.code, result)
        for result in rule.check(run)
    ]
    return [result for result in results if result is not None]


def _after(run: Run, found: list[_Priced]) -> Run:
    """The run as the next turn sees it."""
    rest = copy.copy(run)
    rest.claimed = frozenset(line.entry for one in found for line in one.finding.lines)
    rest.explained = together(one.saving for one in found if one.saving)
    # A saving on the device's timeline is the host's if it is at the host's lines.
    at_lines = (one.saving.step_s for one in found if one.saving and one.finding.lines)
    rest.explained_host_s = sum(rest.explained.host_s.values())
    rest.explained_host_s += sum(step_s.get(phase, 0.0) for step_s in at_lines for phase in HOST_PHASES)
    return rest


def _price(run: Run, code: str, finding: Finding) -> _Priced | None:
    """None for a finding that is too small to mention."""
    action = finding.action
    saving = finding.saving or (action.saving(run) if action and not finding.speedup else None)
    speedup = what_if.speedup(run, saving, is_rewrite=action is None) if saving else finding.speedup
    if speedup and finding.best_saving:
        speedup = replace(speedup, high=max(speedup.high, what_if.speedup(run, finding.best_saving).high))
    words, change = action.spell(run) if action else ("", {})
    fix, severity = [words, finding.fix, action.risk(run) if action else ""], finding.min_severity or "info"
    if speedup is not None:
        gain = speedup.expected
        if finding.is_paid_once:
            pass  # its rule knows how much it matters
        elif gain >= min(finding.warning_gain, CRITICAL_GAIN) and _saves_enough(run, gain):
            severity = max(severity, "critical" if gain >= CRITICAL_GAIN else "warning", key=SEVERITIES.index)
        elif saving and gain < WARNING_GAIN and _hides_behind_loader(run, saving):
            fix.append("Most of the gain comes only once the loader is faster too.")
        elif not finding.min_severity and (
            gain < _INFO_GAIN or run.total_s * (1 - 1 / gain) < _MIN_SAVED_S / 4
        ):
            return None
        elif gain >= CRITICAL_GAIN:
            fix.append("The step or the run is too short to predict a gain.")
            speedup = None
    advisory = Advisory(
        code=code,
        severity=severity,
        title=finding.title,
        evidence=finding.evidence,
        fix=" ".join(filter(None, fix)),
        target=finding.target,
        change=change,
        speedup=speedup,
        locations=locations(finding.lines) if finding.locations is None else finding.locations,
        ranks=finding.ranks or [run.measured.rank],
        changes_results=action.changes_results(run) if action and change else None,
        set_at=action.set_at() if action else finding.set_at,
    )
    return _Priced(finding, saving, advisory)


def _saves_enough(run: Run, gain: float) -> bool:
    saved_s = run.total_s * (1 - 1 / gain)
    is_long_enough = run.from_trace or saved_s * run.steps >= _MIN_SAVED_IN_RUN_S  # a trace is never long
    return saved_s >= _MIN_SAVED_S / (2 if gain >= 3 else 1) and is_long_enough


def _hides_behind_loader(run: Run, saving: Saving) -> bool:
    loader = run.train_loader
    starved = loader is not None and loader.workers > 0 and loader.wait_s > 0.1 * run.total_s
    return starved and sum(saving.host_s.values()) >= max(_MIN_SAVED_S, 0.1 * run.total_s)


def _standing(found: list[_Priced]) -> list[_Priced]:
    return [one for one in found if not any(_names(other, one, other.finding.rules_out) for other in found)]


def _while_waiting(run: Run, found: list[_Priced]) -> list[_Priced]:
    """What this rank saves is lost in its wait for a late one, unless that rank would save it too."""
    late = lateness(run)
    if late is None or not late.is_late or run.measured.rank in late.late_ranks:
        return found
    theirs = late.slow.advisory.code if late.slow.advisory else None

    def settled(one: _Priced) -> _Priced:
        # A late rank that waits for its loader gains nothing from a quicker step either.
        is_lost = late.phase == FETCH or one.advisory.target is not None
        if not (is_lost and one.saving) or one.finding.min_severity or one.advisory.code == theirs:
            return one
        fix = f"{one.advisory.fix} It gains nothing until rank {late.slow.rank} keeps up."
        return _Priced(one.finding, None, replace(one.advisory, severity="info", speedup=None, fix=fix))

    return [settled(one) for one in found]


def _covers(one: _Priced, other: _Priced) -> bool:
    """A small finding never takes a warning's place."""
    is_outranked = one.advisory.severity == "info" and other.advisory.severity != "info"
    return _names(one, other, one.finding.covers) and not is_outranked


def _names(one: _Priced, other: _Priced, codes: Iterable[str]) -> bool:
    ours, theirs = one.advisory, other.advisory
    same_subject = ours.target is None or theirs.target in (None, ours.target)
    return theirs.code in codes and one is not other and same_subject


def _rivals(one: _Priced, shown: list[_Priced]) -> list[_Priced]:
    """The other warnings about its loader, but for last resorts."""
    warnings = (other for other in shown if other.advisory.severity != "info" and other.advisory.speedup)
    same = (other for other in warnings if other is not one and other.advisory.target == one.advisory.target)
    return [other for other in same if not other.finding.is_last_resort]


def _in_its_place(one: _Priced, shown: list[_Priced]) -> _Priced:
    share = one.finding.yields_at
    if share is None or all(_gain(o.advisory) < share * _gain(one.advisory) for o in _rivals(one, shown)):
        return one
    return one._replace(advisory=replace(one.advisory, severity="info"))


def _place(one: _Priced, shown: list[_Priced]) -> tuple[bool, float, bool]:
    ahead = _rivals(one, shown) if one.finding.is_last_resort else []
    is_info, rank, _ = max(_order(other.advisory) for other in (one, *ahead))
    if one.finding.is_paid_once:
        return is_info, 0.0, True
    return is_info, (rank - 1) / 2 if one.finding.needs_tuning else rank, one.finding.is_last_resort


def _gain(advisory: Advisory) -> float:
    return advisory.speedup.expected if advisory.speedup else _UNPRICED_GAINS[advisory.severity]


def _order(advisory: Advisory) -> tuple[bool, float, bool]:
    """By recoverable time."""
    return advisory.severity == "info", -math.inf if advisory.code == "stalled" else -_gain(advisory), False


def _with_ranks(run: Run, one: _Priced) -> Advisory:
    advisory = one.advisory
    if one.finding.ranks is not None:
        return advisory
    alike = [s.rank for s in run.measured.ranks if s.advisory and s.advisory.code == advisory.code]
    return replace(advisory, ranks=sorted({*advisory.ranks, *alike}))


def _of_other_ranks(run: Run, own: list[Advisory]) -> list[Advisory]:
    """Warnings that only other ranks have, unless an advisory here passes their cure on."""
    found: dict[str, list[tuple[int, Advisory]]] = {}
    for summary in run.measured.ranks:
        theirs = summary.advisory
        if theirs and theirs.severity != "info" and summary.rank != run.measured.rank:
            found.setdefault(theirs.code, []).append((summary.rank, theirs))
    shown = []
    for code, pairs in found.items():
        theirs = max((a for _, a in pairs), key=lambda a: (bool(a.title), a.severity == "critical"))
        as_grave = (theirs.severity, "critical")
        is_told = any((a.code == code and a.severity in as_grave) or a.fix == theirs.fix for a in own)
        if not is_told and code not in run.measured.ignore:
            shown.append(replace(theirs, ranks=sorted(rank for rank, _ in pairs)))
    return shown

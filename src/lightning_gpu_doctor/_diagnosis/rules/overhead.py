"""What a loop does besides training: logging, validating and saving."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator

from ..._records.advice import Change
from ..._records.names import CHECKPOINT, OTHER, VALIDATION
from ..._records.units import duration
from .. import what_if, wording
from ..case import Case
from ..findings import Finding, claimed_sites
from ..lines import Line, by_phase, locations, seconds_of
from ..what_if import Cure
from .host_lines import unclaimed_lines

_LOGGING_LIBRARY = re.compile(r"(tqdm|tensorboardX?|wandb|mlflow|comet_ml|neptune|clearml|rich)/")
_LOGGING_CALL = re.compile(
    r"\.add_(scalars?|histogram|images?|audio|figure|text)\(|\b(wandb|mlflow)\.log|\.set_(postfix|description)\("
    r"|^print\(|^log(ger|ging)\.(info|debug)\("
)
_CHEAP_SHARE = 0.05
# Validation is part of the job, so it takes more than other costs to be worth a warning.
_VALIDATION_WARNING_SHARES = {"epoch": 0.3, "steps": 0.2}


def _logging_name(line: Line) -> str | None:
    if line.site.library and (library := _LOGGING_LIBRARY.match(line.site.library.file)):
        return library[1]
    call = line.site.user and _LOGGING_CALL.search(line.site.user.source)
    return call[0].strip(".(") if call else None


def slow_callbacks(case: Case, found: list[Finding]) -> Iterator[Finding]:
    claimed = claimed_sites(found)
    for name in case.whole.spans_s:
        lines = [line for line in case.lines if line.group == name]
        cost_s = case.recurring_s(lambda window, name=name: window.spans_s.get(name, 0.0))  # type: ignore[misc]
        cost_s -= seconds_of(line for line in lines if line.key in claimed)
        if cost_s >= 0.03 * case.total_s:
            yield _overhead(case, name, [line for line in lines if line.key not in claimed], {OTHER: cost_s})


def slow_logging_calls(case: Case, found: list[Finding]) -> Iterator[Finding]:
    calls: dict[str, list[Line]] = {}
    for line in unclaimed_lines(case, found):
        if logging_name := _logging_name(line):
            calls.setdefault(logging_name, []).append(line)
    for name, lines in calls.items():
        if sum(line.samples for line in lines) >= 4:
            yield _overhead(case, name, lines, by_phase(lines))


def _overhead(case: Case, name: str, lines: list[Line], saved_s: dict[str, float]) -> Finding:
    framework = case.setup.framework
    fix = "Have it do its work only every 50 steps or so, or remove it."
    if "Progress" in name and framework == "lightning":
        fix = "Give the progress bar `refresh_rate=50`, or pass `enable_progress_bar=False` to the Trainer."
    elif name.endswith("Logger") and framework == "lightning":
        fix = "Raise the Trainer's `log_every_n_steps`, or log to a faster disk."
    elif framework == "transformers":
        fix = "Have it do its work less often (for a logger, raise `logging_steps`), or remove it."
    return Finding(
        "loop-overhead",
        "overhead",
        f"`{name}` {case.held_up}",
        f"It takes {wording.share_of_step(case, sum(saved_s.values()))}.",
        fix,
        Cure(host_s=saved_s),
        locations=locations(lines),
        sites=frozenset(line.key for line in lines),
    )


def _rarer_by(case: Case, phase: str) -> int:
    """The factor that brings a phase down to a small share of the run."""
    cost_s = case.step_s[phase]
    return max(2, math.ceil(cost_s / (_CHEAP_SHARE * max(case.total_s - cost_s, 1e-9))))


def _rounded(steps: float) -> int:
    unit = 10 ** max(0, len(str(int(steps))) - 2)
    return int(math.ceil(steps / unit) * unit)


def _in_updates(case: Case, steps: float) -> int:
    return _rounded(steps * max(1, case.whole.updates) / case.steps)


def _validation_setting(case: Case, steps: float) -> tuple[str, Change]:
    setup = case.setup
    if setup.framework == "transformers":
        updates = _in_updates(case, steps)
        text = f'Set `eval_strategy="steps"` and `eval_steps={updates}` in TrainingArguments'
        return text, {"training_args": {"eval_strategy": "steps", "eval_steps": updates}}
    if setup.framework != "lightning":
        return f"Validate every {_rounded(steps):,} steps", {}
    settings: dict[str, bool | int | float | str] = {"val_check_interval": _rounded(steps)}
    if setup.batches_an_epoch and _rounded(steps) >= setup.batches_an_epoch:
        settings = {} if setup.validates_each_epoch else {"val_check_interval": 1.0}
        settings["check_val_every_n_epoch"] = math.ceil(steps / setup.batches_an_epoch)
    named = " and ".join(f"`{name}={value}`" for name, value in settings.items())
    return f"Set {named} in the Trainer", {"trainer": settings}


def validation_overhead(case: Case, found: list[Finding]) -> Iterator[Finding]:
    cost_s, times = case.step_s[VALIDATION], case.whole.validations
    if times < 2 or cost_s < 2 * _CHEAP_SHARE * case.total_s:
        return
    cures = [f.cure for f in found if f.cure and f.target and f.target.startswith(VALIDATION)]
    if what_if.saved_s(case, what_if.together(cures)) >= 0.4 * cost_s:
        return  # its loader is the cause
    factor, every = _rarer_by(case, VALIDATION), case.steps / times
    setting, change = _validation_setting(case, factor * every)
    lines = [line for line in case.lines if line.group == VALIDATION]
    places = locations(lines)
    feed = case.train_feed
    each_epoch = feed is not None and feed.totals.passes >= times - 1
    yield Finding(
        "validation-overhead",
        "overhead",
        f"Validation takes {cost_s / case.total_s:.0%} of the run",
        f"It takes {duration(cost_s * every)}, every {every:,.0f} steps."
        + (f" Most of that is in `{places[0].function}`." if places and places[0].share > 0.5 else ""),
        f"{setting}, or validate on fewer batches. Early stopping and the choice of the best checkpoint "
        "then see fewer results.",
        Cure(step_s={VALIDATION: cost_s * (1 - 1 / factor)}),
        change,
        locations=places,
        may_warn=cost_s >= _VALIDATION_WARNING_SHARES["epoch" if each_epoch else "steps"] * case.total_s,
    )


def checkpoint_overhead(case: Case, found: list[Finding]) -> Iterator[Finding]:
    cost_s, times = case.step_s[CHECKPOINT], case.whole.checkpoints
    if times < 2 or cost_s < _CHEAP_SHARE * case.total_s:
        return
    factor, every = _rarer_by(case, CHECKPOINT), case.steps / times
    updates, change = _in_updates(case, factor * every), Change()
    setting = f"Save every {_rounded(factor * every):,} steps"
    if case.setup.framework == "lightning":
        setting = f"Use `ModelCheckpoint(every_n_train_steps={updates})`"
        change = {"checkpoint": {"every_n_train_steps": updates}}
    elif case.setup.framework == "transformers":
        setting = f'Set `save_strategy="steps"` and `save_steps={updates}` in TrainingArguments'
        change = {"training_args": {"save_strategy": "steps", "save_steps": updates}}
    yield Finding(
        "checkpoint-overhead",
        "overhead",
        f"Saving checkpoints takes {cost_s / case.total_s:.0%} of the run",
        f"It takes {duration(cost_s * every)}, every {every:,.0f} steps.",
        f"{setting}, or save to a faster disk. A crash would then lose up to "
        f"{duration(factor * every * (case.total_s - cost_s))} of training.",
        Cure(step_s={CHECKPOINT: cost_s * (1 - 1 / factor)}),
        change,
        locations=locations([line for line in case.lines if line.group == CHECKPOINT]),
        may_warn=times >= 3 or cost_s >= 0.2 * case.total_s,
    )

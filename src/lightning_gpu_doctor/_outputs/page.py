"""The report as a web page: one view for report.html, notebooks and the TensorBoard tab."""

from __future__ import annotations

import contextlib
import functools
from pathlib import Path

import jinja2
from markupsafe import Markup, escape

from .._records import units
from .._records.comparison import Comparison
from .._records.report import Report
from .._records.tuning import Tuning
from . import account, charts, comparison, environment, escaping, profile, state, tuning, wording
from .edits import edits

_WEB_FOLDER = Path(__file__).with_name("web")
_DOCUMENT = Markup("""<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<title>GPU Doctor: {verdict}</title>
<style>body{{margin:0}} body>.gpu-doctor{{min-height:100vh}}</style></head>
<body class="gd-copies">{view}<script>{script}</script></body></html>
""")


def render(report: Report) -> str:
    """One file that needs nothing else."""
    view, script = Markup(render_embedded(report)), Markup(asset("copy.js"))
    return str(_DOCUMENT.format(verdict=escaping.plain(report.verdict), view=view, script=script))


def render_embedded(report: Report, is_live: bool = False) -> str:
    """Only a page that is kept up to date may say that its run is running."""
    return _view("view.html", report=report, is_live=is_live)


def render_tuning(result: Tuning) -> str:
    return _view("tuning.html", result=result, tuning=tuning)


def render_comparison(result: Comparison) -> str:
    return _view("comparison.html", result=result, comparison=comparison)


def _view(template: str, **values: object) -> str:
    """One element without scripts, whose styles reach nothing outside it."""
    return f"<style>{asset('view.css')}</style>{_templates().get_template(template).render(**values)}"


@functools.cache
def asset(name: str) -> str:
    return (_WEB_FOLDER / name).read_text(encoding="utf-8")


def _prose(text: str) -> Markup:
    parts = map(escape, escaping.split_code(text))
    return Markup("".join(f"<code>{part}</code>" if n % 2 else part for n, part in enumerate(parts)))


def _shown(value: object) -> object:
    """Autoescaping stops markup; this stops control characters, in every value that a template prints."""
    if isinstance(value, float):
        return f"{value:.2f}"
    return escaping.plain(value) if type(value) is str else value


@functools.cache
def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.FunctionLoader(asset),
        autoescape=True,
        finalize=_shown,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.globals.update(
        account=account,
        charts=charts,
        profile=profile,
        state=state,
        wording=wording,
        edits=edits,
        units=units,
        describe=environment.describe,
    )
    templates.filters.update(prose=_prose, ms=wording.milliseconds, percent=wording.percent)
    return templates


# Compiling holds the GIL for about 50 ms, which is better spent now than in a training step.
with contextlib.suppress(OSError):
    for _name in ("view.html", "parts.html"):
        _templates().get_template(_name)

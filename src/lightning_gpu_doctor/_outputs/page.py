"""The report as a web page."""

from __future__ import annotations

from html import escape

from .._records.report import Report
from . import terminal


def render(report: Report) -> str:
    return f'<!doctype html><meta charset="utf-8"><title>GPU Doctor</title>{render_embedded(report)}'


def render_embedded(report: Report) -> str:
    return f"<pre>{escape(terminal.full(report))}</pre>"

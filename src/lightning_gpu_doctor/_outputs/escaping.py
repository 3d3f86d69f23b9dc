"""Keeps users' text from acting on a terminal or a page."""

from __future__ import annotations

import re

_BREAKS = re.compile(r"[\t\n\r]+")
# Terminal controls, invisible and direction-changing marks, and halves of surrogate pairs.
_UNSAFE = re.compile(
    r"[\x00-\x1f\x7f-\x9f\u061c\u200b\u200e\u200f\u2028-\u202e\u2060-\u2069\ud800-\udfff\ufeff]"
)
_CODE = re.compile(r"`([^`]+)`")


def plain(text: object) -> str:
    """One line in which every character shows as itself or as a written-out escape."""
    line = str(text)
    if line.isprintable():
        return line
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], _BREAKS.sub(" ", line))


def split_code(text: str) -> list[str]:
    """Prose and `code` by turns, prose first."""
    return _CODE.split(plain(text))

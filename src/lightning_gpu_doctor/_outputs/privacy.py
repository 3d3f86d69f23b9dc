"""Takes what identifies a person or a machine, or opens a door, out of text that is meant to be shared."""

from __future__ import annotations

import contextlib
import getpass
import os
import re
import socket
from collections.abc import Callable

from .._records import secrets

# A report may be read on another machine than the one that wrote it, so this goes by form alone.
_ANY_HOME = re.compile(r"(?:/home\d*|/Users|\b[A-Za-z]:[\\/]+Users)[\\/]+[^\\/\s`'\":,;)]+")
# These tell nothing about anyone, and are ordinary words in a report.
_COMMON_WORDS = "root user admin ubuntu localhost main master worker node rank host gpu cpu data train torch"


def scrubber() -> Callable[[str], str]:
    """A function that cleans one text. It knows this process's user, host and environment."""
    host = socket.gethostname()
    names = dict.fromkeys((host, host.partition(".")[0]), "<host>")
    with contextlib.suppress(OSError, KeyError, ImportError):  # a container's user may have no name
        names[getpass.getuser()] = "<user>"
    own = []
    if len(home := os.path.expanduser("~").rstrip("/\\")) > 1:
        own.append((rf"{re.escape(home)}(?![\w-])", "~"))
    words = [
        (rf"(?<![^\W_]){re.escape(name)}(?![^\W_])", label)
        for name, label in names.items()
        if len(name) > 1 and name not in _COMMON_WORDS.split()
    ]
    rules = [
        *((re.compile(p), new) for p, new in own),
        (_ANY_HOME, "~"),
        *((re.compile(p), new) for p, new in words),
    ]

    values = secrets.secret_values()

    def scrub(text: str) -> str:
        text = secrets.scrub(text, values)  # a report of an earlier release has its lines as they were
        for pattern, replacement in rules:
            text = pattern.sub(replacement, text)
        return text

    return scrub

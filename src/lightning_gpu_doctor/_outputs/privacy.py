"""Takes what identifies a person or a machine, or opens a door, out of text that is meant to be shared."""

from __future__ import annotations

import contextlib
import getpass
import os
import re
import socket
from collections.abc import Callable

_SECRET_NAME = r"(?:secret|passw(?:or)?d|credentials?|token|(?:api|access|private)[_-]?key)"
_SECRET_VARIABLE = re.compile(rf"(?i){_SECRET_NAME}(?![a-z])|(?:^|_)(?:key|pass|auth)(?:$|_)")
# A report may be read on another machine than the one that wrote it, so these go by form alone.
_FORMS = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"(?:/home\d*|/Users|\b[A-Za-z]:[\\/]+Users)[\\/]+[^\\/\s`'\":,;)]+", "~"),
        (r"(?<=://)[^/\s@`'\"]+@", "<secret>@"),
        (r"\b(?:hf_|gh[pousr]_|github_pat_|glpat-|sk-|xox[abp]-)(?=[\w-]*[A-Z\d])[\w-]{16,}", "<secret>"),
        (r"\b(?:AKIA|ASIA)[A-Z\d]{16}\b", "<secret>"),
        (r"(?i)(\bBearer +)[\w.~+/=-]{8,}", r"\1<secret>"),
        (rf"(?i)({_SECRET_NAME}['\"\]]*\s*[=:]\s*[bfr]?(['\"]))(?:(?!\2).)+", r"\1<secret>"),
        (r"(?i)(\bkey\s*=\s*['\"])[\w+/=-]{20,}", r"\1<secret>"),
        (rf"(?i)([?&][\w-]{{0,30}}(?:{_SECRET_NAME}|key|sig|signature)=)[^&\s`'\"]+", r"\1<secret>"),
    )
]
# These tell nothing about anyone, and are ordinary words in a report.
_COMMON_WORDS = "root user admin ubuntu localhost main master worker node rank host gpu cpu data train torch"


def scrubber() -> Callable[[str], str]:
    """A function that cleans one text. It knows this process's user, host and environment."""
    secrets = [v for name, v in os.environ.copy().items() if len(v) >= 6 and _SECRET_VARIABLE.search(name)]
    host = socket.gethostname()
    names = dict.fromkeys((host, host.partition(".")[0]), "<host>")
    with contextlib.suppress(OSError, KeyError, ImportError):  # a container's user may have no name
        names[getpass.getuser()] = "<user>"
    own = [(re.escape(secret), "<secret>") for secret in sorted(secrets, key=len, reverse=True)]
    if len(home := os.path.expanduser("~").rstrip("/\\")) > 1:
        own.append((rf"{re.escape(home)}(?![\w-])", "~"))
    words = [
        (rf"(?<![^\W_]){re.escape(name)}(?![^\W_])", label)
        for name, label in names.items()
        if len(name) > 1 and name not in _COMMON_WORDS.split()
    ]
    rules = [*((re.compile(p), new) for p, new in own), *_FORMS, *((re.compile(p), new) for p, new in words)]

    def scrub(text: str) -> str:
        for pattern, replacement in rules:
            text = pattern.sub(replacement, text)
        return text

    return scrub

"""Takes keys, tokens and passwords out of a line of text, in time that is linear in its length."""

from __future__ import annotations

import os
import re

_HIDDEN = "<secret>"
_MAX_LINE = 10_000
_WORDS = r"secret|passw(?:or)?d|pwd|passphrase|credentials?|token|(?:api|access|private|secret)[_-]?key"
_SECRET_VARIABLE = re.compile(rf"(?i)(?:{_WORDS})(?![a-z])|(?:^|_)(?:key|pass|auth)(?:$|_)")
# In code the word has to end the name: `token_ids` and `tokenizer` hold no secret, nor does `pad_token`.
_SECRET_NAME = re.compile(rf"(?i)(?:{_WORDS}|(?<![a-z])(?:auth|authorization|pass))(?:_?(?:str|value|\d+))?$")
_TOKEN_OF_TEXT = re.compile(r"(?i)(?<![a-z])(?:pad|eos|bos|unk|sep|cls|mask|next|start|end)_token$")
_KEY_NAME = re.compile(r"(?i)(?<![a-z])key$")  # most keys are a dict's, so the value has to look the part
_KEY_VALUE = re.compile(r"(?=.*\d)[\w+/=.:-]{16,}")
_NAME = re.compile(r"[\w.-]{1,80}")
# A string, which may not end on this line, a word, or a character that is no space.
_PIECE = re.compile(r"""("{3}|'{3}|["'])((?:\\.?|(?!\1)[^\\])*)(\1?)|\w+|\S""", re.DOTALL)
_KNOWN_PREFIX = re.compile(r"\b(?:hf_|gh[pousr]_|github_pat_|glpat-|sk-|xox[abp]-|AIza|eyJ)([\w.-]{16,})")
_LONG_RUN = re.compile(r"[A-Za-z\d]{32,}")
_FORMS = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"(?<=://)[^/\s@`'\"]+@", f"{_HIDDEN}@"),
        (r"\b(?:AKIA|ASIA)[A-Z\d]{16}\b", _HIDDEN),
        (r"(\b(?:[Bb]earer|Basic) +)(?![a-z]+\b)[\w.~+/=-]{8,}", rf"\1{_HIDDEN}"),
        (rf"(?i)((?:{_WORDS}) (?:is|was):? )(?=\S{{0,80}}\d)\S{{6,}}", rf"\1{_HIDDEN}"),
        # Commands whose flag for a password doesn't say so.
        (r"(\b(?:mysql\w{0,8}|sshpass|docker login) (?:\S{1,80} ){0,8}?-p ?)[^\s`'\"]+", rf"\1{_HIDDEN}"),
        (r"(\s(?:-u|--user) ?[\w.@-]{1,80}:)[^\s`'\"]+", rf"\1{_HIDDEN}"),
        (rf"(?i)([?&][\w-]{{0,30}}(?:{_WORDS}|key|sig|signature)=)[^&\s`'\"]+", rf"\1{_HIDDEN}"),
    )
]
# In a sentence, or inside a longer string, quotes don't pair up.
_ASSIGNED = re.compile(r"""(\b(\w{1,80}) ?= ?(["']))(?:(?!\3)[^\\])+(?=\3)""")
# Inside a string or a comment a value has no quotes: a command line, a header, a connection string.
_SETTING = re.compile(rf"(?i)((?:{_WORDS})(?:\\?[\"'])?(?: ?= ?|: ?)|--[\w-]{{0,30}}(?:{_WORDS}) )[^\s;&,]+")


def excerpt(text: str, most_characters: int) -> str:
    """The start of a line, fit to be stored. It is cut last, since half a secret can't be recognized."""
    if len(text) > _MAX_LINE:  # generated code, which nobody wants quoted
        return ""
    return scrub(text)[:most_characters].encode(errors="replace").decode()


def scrub(text: str, values: list[str] | None = None) -> str:
    """`values` spares the search of the environment, for a caller with many texts."""
    for value in secret_values() if values is None else values:
        text = text.replace(value, _HIDDEN)
    text = _KNOWN_PREFIX.sub(lambda found: _HIDDEN if re.search(r"[A-Z\d]", found[1]) else found[0], text)
    for pattern, replacement in _FORMS:
        text = pattern.sub(replacement, text)
    text = _ASSIGNED.sub(lambda found: found[1] + _HIDDEN if _names_secret(found[2]) else found[0], text)
    return _scrub_strings(text)


def secret_values() -> list[str]:
    """Those in the environment, the longest first."""
    # Not `items()`, which raises if the training thread deletes a variable meanwhile.
    names = (name for name in list(os.environ) if name not in ("PWD", "OLDPWD"))  # the shell's folders
    values = (os.environ.get(name, "") for name in names if _SECRET_VARIABLE.search(name))
    return sorted((value for value in values if len(value) >= 6), key=len, reverse=True)


def _scrub_strings(line: str) -> str:
    """Hides each string between a secret's name and the end of that name's argument or statement.

    That covers annotations, defaults and fallbacks, as in `key: str = getenv("API_KEY", "...")`.
    """
    parts: list[str] = []
    brackets: list[str] = []
    copied_to, previous = 0, ""
    named_at: int | None = None  # the depth of brackets at which a secret was named
    any_value = past_commas = in_comment = after_operator = False
    for piece in _PIECE.finditer(line):
        text, is_string = (piece[2], True) if piece[1] else (piece[0], False)
        hides = named_at is not None and after_operator and (any_value or _KEY_VALUE.fullmatch(text))
        if is_string:
            parts += [line[copied_to : piece.start(2)], _HIDDEN if hides and text else _scrub_prose(text)]
            copied_to = piece.end(2)
        elif text in "([{":
            brackets.append(text)
        elif text in ")]}" and brackets:
            brackets.pop()
        elif text == "#":
            in_comment = True
            break
        if named_at is not None and not is_string:
            after_operator |= text in "=:,("
            ends_here = text == ";" or (text == "," and not past_commas)
            if len(brackets) < named_at or (ends_here and len(brackets) == named_at):
                named_at = None
        if (named_at is None or not any_value) and (is_secret := _names_secret(text)) is not None:
            in_subscript = is_string and previous == "[" and not line.startswith(",", piece.end())
            named_at, any_value, after_operator = len(brackets) - in_subscript, is_secret, False
            # `user, password = ...`, and a name that is an argument: `getenv("TOKEN", default)`.
            past_commas = not named_at or (is_string and previous != "=" and text.startswith("--"))
            past_commas |= is_string and previous == "("
        previous = "" if is_string else text
    rest = line[copied_to:]
    if in_comment:
        at = piece.end() - copied_to
        rest = rest[:at] + _scrub_prose(rest[at:])
    return "".join(parts) + rest


def _names_secret(text: str) -> bool | None:
    """True if any value under this name is secret, False if only one that looks like a key is."""
    if not _NAME.fullmatch(text):
        return None
    if _SECRET_NAME.search(text) and not _TOKEN_OF_TEXT.search(text):
        return True
    return False if _KEY_NAME.search(text) else None


def _scrub_prose(text: str) -> str:
    text = _SETTING.sub(rf"\1{_HIDDEN}", text)
    return _LONG_RUN.sub(lambda run: run[0] if run[0].isalpha() or run[0].isdigit() else _HIDDEN, text)

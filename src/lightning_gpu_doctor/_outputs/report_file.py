"""report.json: writing it, finding it, and reading it back."""

from __future__ import annotations

import contextlib
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from .._records.measurements import VERSION
from .._records.report import SCHEMA, Report, html_renderers
from . import remote, state
from .escaping import plain

FILE_NAME = "report.json"
FOLDER_NAME = "gpu_doctor"
MARKER = ".run"  # the file that marks a folder as taken
GUEST = b" guest\n"  # its end, for a run without training
MAX_BYTES = 64_000_000
_TOTALS = ("startup", "windows", "sites", "periods", "open_step", "start_up", "stall", "recent_exchanges_s")
_FENCED = re.compile(r"```\w*\s(.*)```", re.DOTALL)  # as copied from an issue
_BEYOND_FLOATS = re.compile(r'":\s*-?\d{300}')


class ReportError(ValueError):
    """A report can't be read. The message is one line that names the file and the cause."""


class _Header(msgspec.Struct):
    schema: Any = None
    run_id: Any = None
    written_at: Any = None


class _Versioned(msgspec.Struct):
    version: int = 1


def encode(report: Report) -> bytes:
    try:
        return msgspec.json.encode(report)
    except UnicodeEncodeError:  # a name made of bytes that are no text
        text = json.dumps(msgspec.to_builtins(report), ensure_ascii=False, separators=(",", ":"))
        return text.encode("utf-8", "replace")


def load_report(path: str | os.PathLike[str]) -> Report:
    """Reads a report.json, or the newest one beneath a log folder. Raises `ReportError`."""
    if remote.is_url(path):
        return _load_remote(str(path))
    file = Path(os.path.expanduser(path))
    try:
        if file.is_dir():
            file = _newest(file)
        return _decode(_read(file))
    except (OSError, ValueError) as error:
        raise refusal(file, error) from None


def refusal(path: object, error: Exception) -> ReportError:
    cause = f"can't be read ({error.strerror})" if isinstance(error, OSError) else str(error)
    return ReportError(
        plain(f"{path}: {'no such file or folder' if type(error) is FileNotFoundError else cause}")
    )


def _load_remote(url: str) -> Report:
    with contextlib.closing(remote.Mirror(url, (FILE_NAME, MARKER), MAX_BYTES)) as mirror:
        try:
            mirror.update()
            return load_report(mirror.path)
        except OSError as error:
            raise refusal(url, error) from None
        except ReportError as error:
            raise ReportError(mirror.url_of(error)) from None


def find_reports(folder: Path) -> Iterator[Path]:
    seen = set()
    for parent, children, files in os.walk(folder, followlinks=True):
        try:
            status = os.stat(parent)
            if (identity := (status.st_dev, status.st_ino)) in seen:  # a link back to a folder above
                children.clear()
                continue
            seen.add(identity)
            children.sort()
            file = Path(parent, FILE_NAME)
            if FILE_NAME in files and _is_ours(file):
                yield file
        except OSError:
            continue


def _is_ours(file: Path) -> bool:
    """Other tools write a report.json too."""
    if FOLDER_NAME in file.absolute().parts[-3:-1]:
        return True
    try:
        _check_header(_read(file))
    except ValueError:
        return False
    return True


def is_guests(folder: Path) -> bool:
    with contextlib.suppress(OSError):
        return (folder / MARKER).read_bytes().endswith(GUEST)
    return False


def _newest(folder: Path) -> Path:
    """A test after training doesn't hide the training run that shares its folder."""
    found = list(find_reports(folder))
    if len(found) > 1:
        found.sort(key=_written, reverse=True)
    if found and is_guests(found[0].parent):
        top = found[0].parent.parent
        hosts = (file for file in found if top.name == FOLDER_NAME and top in file.parents)
        return next((file for file in hosts if not is_guests(file.parent)), found[0])
    if found:
        return found[0]
    if (folder / FILE_NAME).exists():  # reading it will say what is wrong with it
        return folder / FILE_NAME
    raise ReportError(f"no GPU Doctor {FILE_NAME} in this folder or beneath it")


def _written(file: Path) -> tuple[float, float, Path]:
    """By the report's own word, since a copy has a new date. That has only whole seconds."""
    changed_s, written_s = 0.0, None
    with contextlib.suppress(OSError, ValueError, RecursionError):
        changed_s = file.stat().st_mtime
        written_s = state.timestamp_s(msgspec.json.decode(_read(file), type=_Header).written_at)
    return written_s or changed_s // 1, changed_s, file


def _read(file: Path) -> str:
    too_large = ReportError(f"too large for a report (over {MAX_BYTES // 1_000_000} MB)")
    if file.stat().st_size > MAX_BYTES:
        raise too_large
    with file.open("rb") as stream:
        data = stream.read(MAX_BYTES + 1)  # a pipe tells no size
    if len(data) > MAX_BYTES:
        raise too_large
    try:
        text = data.decode(json.detect_encoding(data)).lstrip("\ufeff").strip()
    except UnicodeDecodeError as error:
        if "truncated" in error.reason or "end of data" in error.reason:
            raise ReportError("the file is cut short; copy it again") from None
        raise ReportError("not a GPU Doctor report (not UTF-8 or UTF-16 text)") from None
    return fenced[1].strip() if (fenced := _FENCED.fullmatch(text)) else text


def _check_header(text: str) -> None:
    if not text:
        raise ReportError("the file is empty")
    if not text.startswith("{"):
        raise ReportError(f"not a GPU Doctor report; give a {FILE_NAME} or a log folder")
    try:
        header = msgspec.json.decode(text, type=_Header)
    except RecursionError:
        raise ReportError("not a GPU Doctor report (nested too deeply)") from None
    except msgspec.DecodeError as error:
        if "truncated" in str(error):
            raise ReportError("the file is cut short; copy it again") from None
        no_number = re.search(r'":\s*(NaN|-?Infinity)', text)
        cause = f"{no_number[1]} in place of a number" if no_number else error
        raise ReportError(f"damaged report ({cause})") from None
    if header.schema is None or not isinstance(header.run_id, str):
        raise ReportError("not a GPU Doctor report (it has no schema or no run_id)")
    if type(header.schema) is not int or header.schema < 1:
        raise ReportError(f"damaged report (its schema is {header.schema!r:.40}, not a plain whole number)")
    if header.schema > SCHEMA:
        raise ReportError(
            f"written with schema {header.schema}, and this version reads up to {SCHEMA}; "
            "upgrade lightning-gpu-doctor"
        )


def _decode(text: str) -> Report:
    _check_header(text)
    if _BEYOND_FLOATS.search(text):
        raise ReportError("damaged report (a number is out of range)")
    try:
        fields = msgspec.json.decode(text, type=dict[str, msgspec.Raw])
        if "measurements" in fields:
            fields["measurements"] = _readable(fields["measurements"])
        return msgspec.json.decode(msgspec.json.encode(fields), type=Report)
    except (msgspec.DecodeError, RecursionError) as error:
        raise ReportError(f"damaged report ({str(error)[:200]})") from None


def _readable(measurements: msgspec.Raw) -> msgspec.Raw:
    """Of a later release's measurements, only what describes the run. Its conclusions need no more."""
    if msgspec.json.decode(measurements, type=_Versioned).version <= VERSION:
        return measurements
    fields = msgspec.json.decode(measurements, type=dict[str, msgspec.Raw])
    return msgspec.Raw(
        msgspec.json.encode({name: raw for name, raw in fields.items() if name not in _TOTALS})
    )


def _as_html(report: Report) -> str:
    from . import page  # its templates take a while to load, and only notebooks need them here

    return page.render_embedded(report)


html_renderers.append(_as_html)

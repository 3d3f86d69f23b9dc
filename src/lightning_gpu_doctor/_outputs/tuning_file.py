"""tuning.json: writing it, and reading it back."""

from __future__ import annotations

import os
from pathlib import Path

import msgspec

from .._records.tuning import SCHEMA, Tuning
from .escaping import plain
from .report_file import FOLDER_NAME, ReportError

FILE_NAME = "tuning.json"
_MAX_BYTES = 4_000_000


class _Header(msgspec.Struct):
    schema: int = SCHEMA


def replace_file(file: Path, data: bytes) -> None:
    temporary = file.with_name(f".{file.name}.{os.getpid()}.tmp")
    temporary.write_bytes(data)
    temporary.replace(file)


def encode(tuning: Tuning) -> bytes:
    return msgspec.json.format(msgspec.json.encode(tuning)) + b"\n"


def load_tuning(path: str | Path) -> Tuning:
    """From the file, or from the folder that `tune` was given. Raises `ReportError`."""
    file = Path(path).expanduser()
    if os.path.isdir(file):
        file = file / FILE_NAME if os.path.exists(file / FILE_NAME) else file / FOLDER_NAME / FILE_NAME
    try:
        if file.stat().st_size > _MAX_BYTES:
            raise ValueError(f"over {_MAX_BYTES // 10**6} MB")
        text = file.read_text(encoding="utf-8-sig")
        if msgspec.json.decode(text, type=_Header).schema <= SCHEMA:
            return msgspec.json.decode(text, type=Tuning)
        cause = "written by a later release; upgrade lightning-gpu-doctor"
    except FileNotFoundError:
        cause = "no such file; `gpudoctor tune` writes it"
    except OSError as error:
        cause = f"can't be read ({error.strerror})"
    except (ValueError, RecursionError) as error:
        cause = f"damaged, or not written by `gpudoctor tune` ({str(error)[:120]})"
    raise ReportError(plain(f"{file}: {cause}"))

"""Log folders behind a URL, such as s3://, through fsspec."""

from __future__ import annotations

import os
import re
import tempfile
from pathlib import Path, PurePosixPath
from typing import Any

_URL = re.compile(r"([a-zA-Z][\w+.-]+)://")
_FILES_PER_REQUEST = 64


def is_url(path: object) -> bool:
    return isinstance(path, str) and _URL.match(path) is not None


def import_driver(url: str) -> None:
    """Raises ImportError or ValueError, which say what to install."""
    import fsspec

    fsspec.get_filesystem_class(url.partition("://")[0])


def connect(url: str) -> tuple[Any, str]:
    """The file system, and the path in it."""
    import fsspec

    system, path = fsspec.core.url_to_fs(url)
    return system, path.rstrip("/")


class Mirror:
    """A local copy of the files of a few names beneath a URL, so that readers need know only paths."""

    def __init__(self, url: str, names: tuple[str, ...], max_bytes: int) -> None:
        self.url = url.rstrip("/")
        self._temporary = tempfile.TemporaryDirectory(prefix="gpu_doctor_")
        # It keeps the last names, by which a folder is known for ours.
        self.path = Path(self._temporary.name, *_safe_parts(self.url)[-3:])
        self._names, self._max_bytes = names, max_bytes
        self._copied: dict[Path, object] = {}

    def url_of(self, text: object) -> str:
        return str(text).replace(str(self.path), self.url)

    def update(self) -> None:
        """Raises OSError, whatever the driver raises."""
        try:
            self._update(*connect(self.url))
        except FileNotFoundError:
            raise
        except Exception as error:
            raise OSError(None, f"{type(error).__name__}: {error}".partition("\n")[0][:300]) from error

    def close(self) -> None:
        self._temporary.cleanup()

    def _update(self, system: Any, root: str) -> None:
        system.invalidate_cache()
        listed = system.find(root, detail=True)
        if not listed and not system.exists(root):
            raise FileNotFoundError(self.url)
        found = {
            self.path.joinpath(*_safe_parts(name.removeprefix(root))): (name, details)
            for name, details in listed.items()
            if name == root or PurePosixPath(name).name in self._names
        }
        for file in self._copied.keys() - found.keys():
            del self._copied[file]
            file.unlink()
        if self.path not in found:
            self.path.mkdir(parents=True, exist_ok=True)
        changed = [file for file in found if self._copied.get(file) != found[file]]
        for start in range(0, len(changed), _FILES_PER_REQUEST):
            batch = {file: found[file] for file in changed[start : start + _FILES_PER_REQUEST]}
            names = [name for name, details in batch.values() if details["size"] <= self._max_bytes]
            contents = system.cat_ranges(names, [None] * len(names), [None] * len(names))
            by_name = dict(zip(names, contents, strict=True))
            for file, (name, details) in batch.items():
                self._keep(file, by_name.get(name))
                self._copied[file] = name, details

    def _keep(self, file: Path, content: bytes | Exception | None) -> None:
        if isinstance(content, Exception):
            raise content
        file.parent.mkdir(parents=True, exist_ok=True)
        (partial := file.with_name(".partial")).write_bytes(content or b"")
        if content is None:  # a reader refuses it by its size
            os.truncate(partial, self._max_bytes + 1)
        partial.replace(file)


def _safe_parts(path: str) -> list[str]:
    """A store takes ".." for a name."""
    return ["__" if part == ".." else part for part in path.split("/") if part]

"""Speaks to the user. Only the training thread prints, so no fork can catch a stream's lock held."""

from __future__ import annotations

import contextlib
import shutil
import sys
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from typing import TextIO


class GPUDoctorWarning(UserWarning):
    """An advisory, or a failure inside the doctor. Only a filter that names this class hides it."""


GPUDoctorWarning.__module__ = "lightning_gpu_doctor"


def _stream() -> TextIO:
    # A notebook paints stderr red. Elsewhere stdout belongs to the script.
    return sys.stdout if "ipykernel" in sys.modules else sys.stderr


@contextlib.contextmanager
def _beside_progress_bars() -> Iterator[None]:
    tqdm = getattr(sys.modules.get("tqdm.std"), "tqdm", None)
    bars = tqdm is not None and len(tqdm._instances) > 0
    with tqdm.external_write_mode(file=sys.stderr) if tqdm and bars else contextlib.nullcontext():
        if bars and not _stream().isatty():
            _stream().write("\n")  # in a log file, a bar's line has no end
        yield


def width() -> int:
    return max(60, min(110, shutil.get_terminal_size((100, 24)).columns))


def say(text: str) -> None:
    with contextlib.suppress(Exception), _beside_progress_bars():  # the stream may be closed or absent
        stream = _stream()
        encoding = getattr(stream, "encoding", None) or "utf-8"
        stream.write(text.encode(encoding, errors="replace").decode(encoding) + "\n")
        stream.flush()


def warn(text: str) -> None:
    """Show a warning past blanket filters, which would either hide it or turn it into a crash."""
    for action, message, category, _, _ in warnings.filters:
        if category is GPUDoctorWarning and action == "ignore" and (message is None or message.match(text)):
            return
    with contextlib.suppress(Exception), _beside_progress_bars():  # the user's showwarning may raise
        warnings.showwarning(GPUDoctorWarning(text), GPUDoctorWarning, "gpu_doctor", 0)


class Outbox:
    """Holds what other threads want done until the training thread comes by."""

    def __init__(self) -> None:
        self.waiting: deque[tuple[Callable[[str], None], str]] = deque()
        self.muted = False

    def say(self, text: str) -> None:
        self.waiting.append((say, text))

    def warn(self, text: str) -> None:
        self.waiting.append((warn, text))

    def deliver(self) -> None:
        while self.waiting:
            show, text = self.waiting.popleft()
            if not self.muted:
                show(text)

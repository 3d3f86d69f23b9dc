"""Keeps the doctor's own failures away from training."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")


def cause_of(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"[:300].encode(errors="replace").decode()


class Guard:
    """Runs the doctor's parts by name. A part that raises is off for the rest of the run."""

    def __init__(self, on_first_failure: Callable[[str], None]) -> None:
        self.failures: dict[str, str] = {}
        self._on_first_failure = on_first_failure

    def run(self, part: str, function: Callable[..., T], *args: Any) -> T | None:
        if part in self.failures:
            return None
        try:
            return function(*args)
        except Exception as error:
            self.fail(part, error)
            return None

    def fail(self, part: str, error: BaseException) -> None:
        self.complain(
            part, f"{part[0].upper()}{part[1:]} failed and is off for this run ({cause_of(error)})."
        )

    def complain(self, part: str, message: str) -> None:
        if not self.failures:
            self._on_first_failure(f"{message} Training is not affected.")
        self.failures.setdefault(part, message)

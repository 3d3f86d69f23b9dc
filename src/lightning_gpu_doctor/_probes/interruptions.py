"""Tells the job's exceptions from the doctor's own, where both surface in the doctor's code.

A signal handler runs wherever the main thread happens to be, and another thread can plant an
exception anywhere. Pre-emption and time limits work like that, so these must always get through.
"""

from __future__ import annotations

import dis
import functools
import inspect
import itertools
import signal
from types import FrameType, TracebackType

_RAISE = dis.opmap["RAISE_VARARGS"]


def is_interruption(error: BaseException) -> bool:
    if not isinstance(error, Exception):
        return True
    handlers = {id(_code_of(signal.getsignal(number))) for number in signal.valid_signals()}
    entry = error.__traceback__
    while entry is not None:
        if id(entry.tb_frame.f_code) in handlers or _was_called_as_handler(entry.tb_frame):
            return True
        if entry.tb_next is None:
            return _was_planted(error, entry)
        entry = entry.tb_next
    return False


def _code_of(handler: object) -> object:
    while isinstance(handler, functools.partial):
        handler = handler.func
    if not inspect.isroutine(handler) and callable(handler):
        handler = type(handler).__call__
    return getattr(handler, "__code__", None)


def _was_called_as_handler(frame: FrameType) -> bool:
    """With a signal's number and a frame. This finds a handler that has since taken itself off."""
    names, rest, _, values = inspect.getargvalues(frame)
    extra = values.get(rest or "")
    arguments = [*map(values.get, names), *(extra if type(extra) is tuple else ())]
    return any(
        type(a) in (int, signal.Signals) and type(b) is FrameType for a, b in itertools.pairwise(arguments)
    )


def _was_planted(error: Exception, origin: TracebackType) -> bool:
    """`PyThreadState_SetAsyncExc` takes a bare class, so its exception has no message and no `raise`."""
    if error.args or isinstance(error, (StopIteration, MemoryError)):
        return False
    return origin.tb_frame.f_code.co_code[origin.tb_lasti] != _RAISE


class tolerating:
    """As `contextlib.suppress`, but an interruption passes. Even `OSError` covers one: `TimeoutError`."""

    def __init__(self, *kinds: type[Exception]) -> None:
        self._kinds = kinds

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        return isinstance(error, self._kinds) and not is_interruption(error)

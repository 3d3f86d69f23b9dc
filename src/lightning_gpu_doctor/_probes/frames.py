"""Copies a thread's stack without ever holding one of its frames."""

from __future__ import annotations

import gc
import sys
from collections.abc import Callable, Iterator
from itertools import accumulate, chain, compress, repeat, starmap, takewhile
from operator import attrgetter
from types import CodeType
from typing import Any

# From the innermost frame outwards: its code, its line and its instruction.
Stack = list[tuple[CodeType, int | None, int]]

_position = attrgetter("f_code", "f_lineno", "f_lasti")


def _call(function: Callable[[], Any]) -> Iterator[Any]:
    return starmap(function, [()])


def stack_of(thread_id: int) -> Stack:
    """Empty if there is no such thread.

    A frame that we held while its function returned would keep that function's locals alive. So all
    is done in one chain of C iterators: no bytecode runs, and so the other thread can't get the GIL.
    Garbage collection is off for the length of the chain, which no other thread can see either. It
    would run bytecode, and inside `sys._current_frames` it can deadlock Python 3.11 (CPython gh-106883).
    """
    was_on: list[bool] = []
    innermost = map(dict.get, _call(sys._current_frames), [thread_id])
    path: Iterator[Any] = chain(innermost, repeat("f_back"))
    frames = takewhile(bool, accumulate(path, getattr))
    steps = chain(
        map(was_on.append, _call(gc.isenabled)),
        _call(gc.disable),
        map(_position, frames),
        starmap(gc.enable, compress([()], was_on)),
    )
    try:
        return list(filter(None, steps))
    except BaseException:
        if any(was_on):
            gc.enable()
        raise

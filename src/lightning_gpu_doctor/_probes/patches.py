"""Temporary changes to other people's classes and modules."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

Function = Callable[..., Any]


def _never() -> bool:
    return False


# torch.compile replaces a call to this function by True in the code that it traces.
is_tracing: Callable[[], bool] = getattr(getattr(torch, "compiler", None), "is_dynamo_compiling", _never)


def hide_from_compiler(*functions: Function) -> None:
    """Keep torch.compile from making graphs of our frames when compiled code falls back to Python."""
    skip_code = getattr(sys.modules.get("torch._dynamo.eval_frame"), "skip_code", None)
    if skip_code:
        for function in functions:
            skip_code(function.__code__)


class Patches:
    """Applies patches and takes them all back."""

    def __init__(self) -> None:
        self.live = True
        self._undo: list[Callable[[], object]] = []
        self._wrapped: set[tuple[int, str]] = set()
        self._functions: list[Function] = []

    def wrap(self, owner: Any, name: str, around: Function) -> None:
        """Have `owner.name(*args)` call `around(original, *args)`. A second call for it does nothing."""
        if (id(owner), name) in self._wrapped:
            return
        original = getattr(owner, name)
        inherited = name not in vars(owner)

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            # A reference to the wrapper can outlive the run, and forked workers inherit it.
            if is_tracing() or not self.live:
                return original(*args, **kwargs)
            return around(original, *args, **kwargs)

        if isinstance(owner, ModuleType):  # so that pickle finds the wrapper under its own name
            wrapper.__module__, wrapper.__qualname__ = owner.__name__, name

        def undo() -> None:
            if vars(owner).get(name) is not wrapper:
                return  # somebody has wrapped ours, which now only passes calls through
            if inherited:
                delattr(owner, name)
            else:
                setattr(owner, name, original)

        setattr(owner, name, wrapper)
        self._wrapped.add((id(owner), name))
        self.on_undo(undo)
        self.hide(wrapper, getattr(around, "func", around))

    def wrap_if_present(self, owner: Any, name: str, around: Function) -> None:
        if callable(getattr(owner, name, None)):
            self.wrap(owner, name, around)

    def hide(self, *functions: Function) -> None:
        """Hide functions from the compiler. Call it without any once the compiler may have loaded."""
        self._functions += functions
        hide_from_compiler(*(functions or self._functions))

    def on_undo(self, undo: Callable[[], object]) -> None:
        self._undo.append(undo)

    def undo(self) -> None:
        self.live = False
        self._functions.clear()
        while self._undo:
            self._undo.pop()()

"""Temporary changes to other people's classes and modules."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch

Function = Callable[..., Any]


def _never() -> bool:
    return False


# torch.compile replaces a call to this function by True in the code that it traces.
is_tracing: Callable[[], bool] = getattr(
    getattr(torch, "compiler", None), "is_dynamo_compiling", None
) or getattr(torch._utils, "is_compiling", _never)

_PACKAGE = __name__.partition(".")[0]
_ON_TRAINING_THREAD = tuple(f"{_PACKAGE}.{floor}." for floor in ("_integrations", "_monitor", "_probes"))
_hidden_modules: set[str] = set()


def _codes_in(thing: object, module: str) -> Iterator[CodeType]:
    parts: list[object] = []
    if isinstance(thing, CodeType):
        yield thing
        parts = list(thing.co_consts)
    elif isinstance(thing, FunctionType) and thing.__globals__.get("__name__") == module:
        parts = [thing.__code__]
    elif isinstance(thing, (staticmethod, classmethod, property)):
        parts = [thing.fget if isinstance(thing, property) else thing.__func__]
    elif isinstance(thing, type) and thing.__module__ == module:
        parts = list(vars(thing).values())
    for part in parts:
        yield from _codes_in(part, module)


def hide_from_compiler() -> None:
    """When compiled code falls back to Python, torch.compile takes on every frame that it calls.

    This asks its C part to leave ours alone, which spares the seconds that importing the rest takes.
    """
    frames: Any = getattr(getattr(torch._C, "_dynamo", None), "eval_frame", None)
    if frames is None:
        return
    for name, module in list(sys.modules.items()):
        if name.startswith(_ON_TRAINING_THREAD) and name not in _hidden_modules:
            _hidden_modules.add(name)
            for code in [code for thing in vars(module).values() for code in _codes_in(thing, name)]:
                if hasattr(frames, "skip_code"):
                    frames.skip_code(code)
                else:
                    actions = frames._FrameAction
                    frames.set_code_exec_strategy(
                        code, frames._FrameExecStrategy(actions.SKIP, actions.DEFAULT)
                    )


def _takes_self(member: object) -> bool:
    return hasattr(type(member), "__get__") and not isinstance(member, (staticmethod, classmethod))


class Patches:
    """Applies patches and takes them all back."""

    def __init__(self) -> None:
        self.live = True
        self._undo: list[Callable[[], object]] = []
        self._wrapped: set[tuple[int, str]] = set()

    def wrap(self, owner: Any, name: str, around: Function) -> None:
        """Have `owner.name(*args)` call `around(original, *args)`. A second call for it does nothing."""

        def make(original: Function) -> Function:
            def wrapper(*args: Any, **kwargs: Any) -> Any:
                if is_tracing() or not self.live:
                    return original(*args, **kwargs)
                return around(original, *args, **kwargs)

            return wrapper

        self.decorate(owner, name, make)

    def decorate(self, owner: Any, name: str, make: Callable[[Function], Function]) -> None:
        """As `wrap`, with a call less for what runs in every step.

        What `make(original)` returns must itself pass calls through while tracing, and once `live` is
        false: a reference to it can outlive the run, and forked workers inherit it.
        """
        if (id(owner), name) in self._wrapped:
            return
        original = getattr(owner, name)
        if isinstance(owner, type) and not _takes_self(inspect.getattr_static(owner, name)):
            return  # a function in its place would be called with one argument more
        wrapper = functools.wraps(original)(make(original))
        if isinstance(owner, ModuleType):  # so that pickle finds the wrapper under its own name
            wrapper.__module__, wrapper.__qualname__ = owner.__name__, name
        self.put(owner, name, wrapper)
        self._wrapped.add((id(owner), name))

    def put(self, owner: Any, name: str, function: Function) -> None:
        """Replace `owner.name` by a function that knows to pass calls through once `live` is false."""
        inherited, original = name not in vars(owner), vars(owner).get(name)

        def undo() -> None:
            if vars(owner).get(name) is not function:
                return  # somebody has wrapped ours
            if inherited:
                delattr(owner, name)
            else:
                setattr(owner, name, original)

        setattr(owner, name, function)
        self.on_undo(undo)

    def wrap_if_present(self, owner: Any, name: str, around: Function) -> None:
        if callable(getattr(owner, name, None)):
            self.wrap(owner, name, around)

    def on_undo(self, undo: Callable[[], object]) -> None:
        self._undo.append(undo)

    def undo(self) -> None:
        self.live = False
        while self._undo:
            self._undo.pop()()

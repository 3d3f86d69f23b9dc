"""The one wrapper behind every patch. It makes the original call itself, once, even if its observer fails.

The file's name matters. `warnings` and `logging` pass over frames whose file name holds "importlib"
and "_bootstrap", so a warning from a wrapped function still names the line that called it.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from threading import get_ident
from types import MethodType
from typing import Any, NamedTuple

from msgspec import Struct

from .._clock import time
from .compiler import is_tracing

Function = Callable[..., Any]
Args = tuple[Any, ...]
Kwargs = dict[str, Any]


class Observer(NamedTuple):
    """`before(args, kwargs)` returns None to hear no more of a call, or else a token.

    `after(token, result, error)` returns None, or what the caller gets in place of the result.
    """

    before: Callable[[Args, Kwargs], Any]
    after: Callable[[Any, Any, BaseException | None], Any] = lambda token, result, error: None


class Instead(NamedTuple):
    """A token that has the call made with other arguments."""

    token: Any
    args: Args
    kwargs: Kwargs


class Answer(Struct):
    """A token that spares a call which is known to do nothing but tell the doctor."""

    result: Any


class Hook:
    """Ties a wrapper to its observer. Once cut, the wrapper passes calls through and keeps nothing alive."""

    __slots__ = ("observer", "on_failure", "thread_id")

    def __init__(self, observer: Observer, thread_id: int | None, on_failure: Function) -> None:
        self.observer: Observer | None = observer
        self.thread_id = thread_id  # the only one that is observed, or None for all
        self.on_failure: Function | None = on_failure

    def cut(self) -> None:
        self.observer = self.on_failure = None

    def fail(self, error: Exception) -> None:
        if self.on_failure is not None:
            self.on_failure(error)  # raises what is the job's own
        self.cut()


def wrapper_of(original: Function, hook: Hook, is_method: bool) -> Function:
    thread_id = hook.thread_id

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        observer = None if is_tracing() else hook.observer
        if observer is None or (thread_id and thread_id != get_ident()) or (is_method and not args):
            return original(*args, **kwargs)
        try:
            token = observer.before(args, kwargs)
        except Exception as failure:
            hook.fail(failure)
            token = None
        if token is None:
            return original(*args, **kwargs)
        if type(token) is Answer:
            return token.result
        if type(token) is Instead:
            token, args, kwargs = token
        try:
            result = original(*args, **kwargs)
        except BaseException as error:
            try:
                observer.after(token, None, error)
            except Exception as failure:
                hook.fail(failure)
            raise
        try:
            replacement = observer.after(token, result, None)
        except Exception as failure:
            hook.fail(failure)
            return result
        return result if replacement is None else replacement

    return wrapper


def timed(function: Function, seconds: list[float]) -> Function:
    """A function that notes in `seconds` how long each call took."""

    def call(*args: Any, **kwargs: Any) -> Any:
        started_s = time.perf_counter()
        result = function(*args, **kwargs)
        seconds.append(time.perf_counter() - started_s)
        return result

    return call


class UsersMethod:
    """Holds a wrapper in a class of the user's, which cloudpickle and dill copy whole, with its methods.

    Only instances see the wrapper. The class gives the original, and so does any copy or pickle.
    """

    def __init__(self, member: Any, wrapper: Function) -> None:
        self.__wrapped__, self.__doc__, self.__module__ = member, wrapper.__doc__, wrapper.__module__
        self._wrapper = wrapper

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self.__wrapped__.__get__(None, owner) if instance is None else MethodType(self, instance)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._wrapper(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ((self.__wrapped__,), 0)

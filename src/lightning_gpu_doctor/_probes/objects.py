"""Reads the user's objects without running their code: no property, `__getattr__` or `__class__`."""

from __future__ import annotations

import functools
import inspect
import weakref
from types import GetSetDescriptorType, MemberDescriptorType
from typing import Any

from .interruptions import tolerating


def is_a(thing: object, kind: type) -> bool:
    """`isinstance` would ask a proxy for its `__class__`, and an abstract class for its hook."""
    return type.__subclasscheck__(kind, type(thing))


def stored(thing: object, name: str) -> Any:
    """An attribute as it is stored, or None. A property is given as itself."""
    value = inspect.getattr_static(thing, name, None)
    if type(value) is not MemberDescriptorType:
        return value
    with tolerating(AttributeError):  # a slot that was never set
        return value.__get__(thing)
    return None


def attributes(thing: object) -> dict[str, Any]:
    """An instance's own `__dict__`, unless its class has put something else under that name."""
    for base in type(thing).__mro__:
        if (descriptor := vars(base).get("__dict__")) is not None:
            found = descriptor.__get__(thing) if type(descriptor) is GetSetDescriptorType else None
            return found if type(found) is dict else {}
    return {}


def forgetting(subject: object, table: dict[int, Any], key: int) -> weakref.ref[Any]:
    """While this reference is kept, the subject's death takes an entry out of the table.

    Its callback is C, since Python drops what a signal handler raises inside a callback.
    """
    return weakref.ref(subject, functools.partial(table.pop, key))  # the reference is `pop`'s default

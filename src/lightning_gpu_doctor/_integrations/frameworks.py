"""Base classes from frameworks that may not be installed."""

from __future__ import annotations

from importlib import import_module


def base_classes(name: str, extra: str, *modules: str) -> tuple[type, ...]:
    """The class `name` of each module that imports. Without any, a base that refuses to be built.

    So `from lightning_gpu_doctor import ...` can name every integration, with any framework missing.
    """
    found: list[type] = []
    problem = ""
    for module in modules:
        try:
            base = getattr(import_module(module), name)
        except Exception as error:  # a broken install of one namespace must not take the other down
            problem = problem or str(error)
        else:
            found += [base] if base not in found else []

    class Missing:
        def __new__(cls, *args: object, **kwargs: object) -> Missing:
            raise ImportError(f"{cls.__name__} needs {extra} ({problem}). Install it: pip install {extra}")

    return tuple(found) or (Missing,)

"""Base classes from frameworks that may not be installed."""

from __future__ import annotations

import sys
from importlib import import_module

from .._probes.interruptions import is_interruption


def imported_classes(name: str, *modules: str) -> tuple[type, ...]:
    """The class `name` of each module that the script has imported."""
    found = (getattr(sys.modules.get(module), name, None) for module in modules)
    return tuple(dict.fromkeys(base for base in found if isinstance(base, type)))


def base_classes(name: str, extra: str, *modules: str) -> tuple[type, ...]:
    """Those classes, or else those of all modules that import, or else one that refuses to be built.

    So `from lightning_gpu_doctor import ...` can name every integration, with any framework missing.
    """
    problem = ""
    if not imported_classes(name, *modules):  # there is no telling yet which one the script will use
        for module in modules:
            try:
                import_module(module)
            except Exception as error:  # a broken install of one namespace must not take the other down
                if is_interruption(error):
                    raise
                problem = problem or str(error)

    class Missing:
        def __new__(cls, *args: object, **kwargs: object) -> Missing:
            raise ImportError(f"{cls.__name__} needs {extra} ({problem}). Install it: pip install {extra}")

    return imported_classes(name, *modules) or (Missing,)

"""Waits, in a process under `gpudoctor run`, for the script to import torch or a framework.

It imports none of them itself: a script may set variables that they read when they are imported.
"""

from __future__ import annotations

import atexit
import contextlib
import json
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

SETTINGS_VARIABLE = "GPU_DOCTOR_RUN"
_WATCHED = frozenset(
    {
        "torch",
        "accelerate.accelerator",
        "lightning.pytorch.trainer.trainer",
        "pytorch_lightning.trainer.trainer",
        "transformers.trainer",
    }
)


class _AfterImport:
    def __init__(self, settings: dict[str, Any]) -> None:
        self._settings = settings
        self._attachment: Any = None

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _WATCHED:
            return None
        finders = [finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec")]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        loader: Any = spec and spec.loader
        if loader is None or isinstance(loader, type):
            return spec
        execute = loader.exec_module

        def exec_module(module: ModuleType) -> None:
            del loader.exec_module
            execute(module)
            self._attach(module)

        loader.exec_module = exec_module
        return spec

    def _attach(self, module: ModuleType) -> None:
        try:
            if self._attachment is None:
                automatic = import_module("lightning_gpu_doctor._integrations.automatic")
                self._attachment = automatic.Attachment(**self._settings)
            self._attachment.imported(module)
        except Exception as error:  # the script's import must succeed all the same
            print(f"GPU Doctor could not attach to {module.__name__} ({error!r}).", file=sys.stderr)


def _at_exit(settings: dict[str, Any]) -> None:
    if os.getpid() != settings["first_pid"]:
        return
    if not os.path.exists(settings["signals"] + ".trained"):
        print("GPU Doctor saw no training steps: the script ran no backward pass.", file=sys.stderr)
    for suffix in (".trained", ".stopped"):
        with contextlib.suppress(OSError):
            os.remove(settings["signals"] + suffix)


def arm() -> None:
    if SETTINGS_VARIABLE in os.environ:
        settings = json.loads(os.environ[SETTINGS_VARIABLE])
        sys.meta_path.insert(0, _AfterImport(settings))
        atexit.register(_at_exit, settings)

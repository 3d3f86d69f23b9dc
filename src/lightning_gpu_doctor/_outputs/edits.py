"""An advisory's change, as lines of code to paste."""

from __future__ import annotations

import shlex
from typing import NamedTuple

from .._records.advice import Change
from .escaping import plain

_CALLS = {
    "dataloader": "DataLoader",
    "trainer": "Trainer",
    "training_args": "TrainingArguments",
    "accelerator": "Accelerator",
    "checkpoint": "ModelCheckpoint",
}


class Edit(NamedTuple):
    """One line of a change. `text` is the part to paste."""

    before: str
    text: str
    after: str

    def __str__(self) -> str:
        return "".join(self)


def edits(change: Change, framework: str) -> list[Edit]:
    found = []
    for group, settings in change.items():
        if group == "dataloader" and framework == "transformers":  # the Trainer builds its loaders
            group, settings = "training_args", {_in_training_arguments(n): v for n, v in settings.items()}
        for_python = [plain(f"{name}={_literal(value)}") for name, value in settings.items()]
        if group == "env":
            found += [Edit("", plain(f"export {n}={shlex.quote(str(v))}"), "") for n, v in settings.items()]
        elif group in ("torch", "gc"):
            found += [Edit("", plain(_statement(group, name, value)), "") for name, value in settings.items()]
        elif settings:
            found.append(Edit(f"{_CALLS.get(group, plain(group))}(..., ", ", ".join(for_python), ")"))
    return found


def _literal(value: object) -> str:
    return f'"{value}"' if isinstance(value, str) and not {'"', "\\"} & set(value) else repr(value)


def _in_training_arguments(name: str) -> str:
    return "per_device_train_batch_size" if name == "batch_size" else f"dataloader_{name}"


def _statement(module: str, name: str, value: object) -> str:
    """A dotted name is an attribute. A bare one has a setter, or is itself a call if its value is True."""
    if "." in name:
        return f"{module}.{name} = {_literal(value)}"
    return f"{module}.{name}()" if value is True else f"{module}.set_{name}({_literal(value)})"

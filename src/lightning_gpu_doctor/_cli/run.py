"""`gpudoctor run`: becomes the script's own Python, so its arguments, signals and exit code stay its own."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from .._monitor.options import Options

_BOOTSTRAP = Path(__file__).with_name("bootstrap")
_FLAGS_WITH_VALUE = "WX"
_IN_PLACE_OF = {
    "python": "leave that word out",
    "torchrun": "write -m torch.distributed.run",
    "accelerate": "write -m accelerate.commands.launch in place of `accelerate launch`",
}


def _python_flags() -> list[str]:
    """Those that this Python was started with. torchrun, for one, adds -u."""
    flags: list[str] = []
    words = iter(sys.orig_argv[1:])
    for word in words:
        if word in ("-", "--") or not word.startswith("-"):
            break
        if word.startswith("--"):
            flags += [word, next(words)]  # --check-hash-based-pycs is the only one that lets Python go on
            continue
        for at, letter in enumerate(word[1:], 2):
            if letter in "mc":
                return flags
            if letter in _FLAGS_WITH_VALUE:
                flags += [f"-{letter}", word[at:] or next(words)]
                break
            flags += [f"-{letter}"] * (letter != "x")  # -x was about our own script's first line
    return flags


def _environment(settings: dict[str, object], pinned: dict[str, str]) -> dict[str, str]:
    paths = [str(_BOOTSTRAP), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = {**os.environ, "GPU_DOCTOR_RUN": json.dumps(settings), "PYTHONPATH": os.pathsep.join(paths)}
    if pinned:
        environment |= pinned | {"GPU_DOCTOR_PINNED": " ".join(f"{k}={v}" for k, v in pinned.items())}
    # Python set this itself, on finding the C locale. The script's Python has to find that too.
    found_c_locale = sys.flags.utf8_mode and "utf8" not in sys._xoptions and not os.environ.get("PYTHONUTF8")
    if found_c_locale and environment.get("LC_CTYPE") in ("C.UTF-8", "C.utf8", "UTF-8"):
        del environment["LC_CTYPE"]
    return environment


def check_script(python_args: list[str]) -> None:
    if python_args[0] != "-m" and not os.path.exists(python_args[0]):
        hint = _IN_PLACE_OF.get(python_args[0].rstrip("0123456789."))
        raise ValueError(f"there is no script {python_args[0]!r}{f'; {hint}' * bool(hint)}")


def launching(
    python_args: list[str], settings: dict[str, object], pinned: dict[str, str], signals: str
) -> tuple[list[str], dict[str, str]]:
    """The script's command and environment. It can't change the `pinned` variables.

    Processes of the job leave word for each other in files that start with `signals`.
    """
    defaults: dict[str, object] = {"log_dir": None, "ignore": [], "steps": None, "first_pid": 0}
    # These flags keep Python from reading PYTHONPATH or `sitecustomize`.
    launcher = [str(_BOOTSTRAP / "launch.py")] if sys.flags.ignore_environment or sys.flags.no_site else []
    command = [sys.executable, *_python_flags(), *launcher, *python_args]
    return command, _environment(defaults | settings | {"signals": signals}, pinned)


def _applying(folder: str, python_args: list[str]) -> tuple[dict[str, object], dict[str, str]]:
    """Says what it will change, and gives the settings and the variables for that."""
    import msgspec

    from .._diagnosis.candidates import unknown_settings
    from .._outputs.escaping import plain
    from .._outputs.tuning_file import load_tuning
    from .._records.tuning import Cure
    from .._tuning import origin

    tuning = load_tuning(folder)
    if unknown := [name for cure in tuning.kept for name in unknown_settings(cure.change)]:
        raise ValueError(plain(f"{folder}: its tuning.json sets {unknown[0]}, which can't be applied"))
    titles = "; ".join(cure.title or str(cure.change) for cure in tuning.kept)
    lines = [f"GPU Doctor applies {titles}." if titles else "GPU Doctor applies nothing: no cure was kept."]
    if differences := origin.differences(tuning.origin, origin.of(python_args)):
        lines.append(f"Warning: the gain may differ, since {', and '.join(differences)}. Tune again.")
    if os.environ.get("RANK", "0") == "0":
        print(*map(plain, lines), sep="\n", file=sys.stderr, flush=True)
    cures = [Cure(cure.change, cure.title, loader=cure.loader) for cure in tuning.kept]
    pinned = {name: str(value) for cure in cures for name, value in cure.change.get("env", {}).items()}
    return {"cures": msgspec.to_builtins(cures)}, pinned


def run(
    python_args: list[str],
    log_dir: str | None,
    steps: int | None,
    ignore: list[str],
    deep: bool,
    apply: str | None,
) -> int:
    try:
        options = Options.checked(log_dir, ignore, nvtx=False, to_loggers=False)
        check_script(python_args)
        settings, pinned = ({}, {}) if apply is None else _applying(apply, python_args)
    except (TypeError, ValueError) as error:
        print(f"gpudoctor run: {error}", file=sys.stderr)
        return 2
    settings |= {"log_dir": options.log_dir, "ignore": sorted(options.ignore), "steps": steps, "deep": deep}
    signals = os.path.join(tempfile.gettempdir(), f"gpu_doctor_{os.urandom(8).hex()}")
    command, environment = launching(python_args, settings | {"first_pid": os.getpid()}, pinned, signals)
    if os.name == "posix":  # elsewhere, exec would return to the shell at once
        os.execve(sys.executable, command, environment)
    return subprocess.call(command, env=environment)

"""`gpudoctor tune`. It imports no torch."""

from __future__ import annotations

import contextlib
import datetime
import functools
import os
import shlex
import signal
import sys
import tempfile
import time
from collections.abc import Collection, Iterator
from pathlib import Path

from msgspec.structs import replace

from .._monitor.options import Options
from .._outputs import tuning as output
from .._outputs import tuning_file
from .._outputs.escaping import plain
from .._outputs.report_file import FOLDER_NAME
from .._records.tuning import Tuning
from .._tuning import origin
from .._tuning.scratch import Scratch
from .._tuning.tuner import Tuner
from .._tuning.turns import OutOfTime, TurnFailed, Turns
from . import reading, run

_CLOSING_S = 1.5  # of the budget, to end the processes and write the answer
_SHOWN_LINES = 15
_INTERRUPTED = 130
_ENDINGS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]


def _refuse(reason: object) -> int:
    print(f"gpudoctor tune: {plain(reason)}", file=sys.stderr)
    return 2


@contextlib.contextmanager
def turns_of(python_args: list[str], deadline_s: float) -> Iterator[Turns]:
    """The first Ctrl-C or SIGTERM ends tuning. No further one may cut the tidying short."""

    def interrupt(*signal_and_frame: object) -> None:
        for number in before:
            signal.signal(number, signal.SIG_IGN)
        raise KeyboardInterrupt

    heeded = [number for number in _ENDINGS if signal.getsignal(number) != signal.SIG_IGN]
    before = {number: signal.signal(number, interrupt) for number in heeded}
    try:
        with tempfile.TemporaryDirectory(prefix="gpudoctor", ignore_cleanup_errors=True) as folder:
            launch = functools.partial(run.launching, python_args, signals=os.path.join(folder, "signals"))
            turns = Turns(Scratch(folder), launch, deadline_s)
            try:
                yield turns
            finally:
                for number in before:
                    signal.signal(number, signal.SIG_IGN)
                turns.close()
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def tune(python_args: list[str], log_dir: str | None, budget_s: float, allowed: Collection[str]) -> int:
    began_s = time.monotonic()
    if "TORCHELASTIC_RUN_ID" in os.environ:
        return _refuse("put the launcher after it: gpudoctor tune -m torch.distributed.run ... train.py")
    try:
        run.check_script(python_args)
        folder = Path(Options.checked(log_dir or ".", (), False, False).log_dir or "", FOLDER_NAME)
        tuned = origin.of(python_args)
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except (OSError, ValueError) as error:
        return _refuse(error)

    has_earlier = (folder / tuning_file.FILE_NAME).exists()
    saved: list[Tuning] = []

    def say(text: str) -> None:
        with contextlib.suppress(OSError):  # a closed terminal must not lose the result
            print(f"[{time.monotonic() - began_s:3.0f} s] {plain(text)}", file=sys.stderr, flush=True)

    def save(result: Tuning) -> Tuning:
        now = datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds")
        result = replace(result, origin=tuned, written_at=now)
        # An unfinished search that has proved nothing leaves an earlier answer alone.
        if result.kept or result.state == "finished" or not has_earlier:
            saved.append(result)
            folder.mkdir(parents=True, exist_ok=True)
            tuning_file.replace_file(folder / tuning_file.FILE_NAME, tuning_file.encode(result))
            tuning_file.replace_file(folder / "tuning.md", output.as_markdown(result).encode())
        return result

    state = "finished"
    with turns_of(python_args, began_s + budget_s - _CLOSING_S) as turns:
        tuner = Tuner(turns, budget_s, allowed, say, save)
        try:
            tuner.run()
        except OutOfTime:
            state = "out-of-time"
        except KeyboardInterrupt:
            state = "interrupted"
        except TurnFailed as failure:
            print(*map(plain, failure.output.splitlines()[-_SHOWN_LINES:]), sep="\n", file=sys.stderr)
            return _refuse(f"the script can't be tuned, since {failure}")
    if tuner.first is None:
        late = f"the script had not trained enough steps within {budget_s:g} s; raise --budget"
        return _INTERRUPTED if state == "interrupted" else _refuse(late)
    result = save(tuner.result(state))
    command = shlex.join(["gpudoctor", "run", "--apply", log_dir or ".", *tuned.command])
    applying = f"\n\nOr, with no edit: {plain(command)}" if result.kept else "\n"
    where = f"Written to {plain(folder / tuning_file.FILE_NAME)} and tuning.md."
    closing = where if saved else "The earlier tuning.json is left as it was."
    reading.show(f"\n{output.as_text(result, reading.width())}{applying}\n{closing}")
    return _INTERRUPTED if state == "interrupted" else 0

"""A script can't tell that `gpudoctor run` started it."""

import sys
from pathlib import Path

import processes
import pytest

from lightning_gpu_doctor import load_report

TRAINS = """
import torch
weight = torch.zeros((), requires_grad=True)
for batch in torch.utils.data.DataLoader(range(5)):
    (weight * batch).sum().backward()
"""
DESCRIBES = """
import os, signal, sys
print(sys.flags, sys.warnoptions, sys._xoptions, sys.stdout.write_through, sys.argv, __name__, sys.path)
print(sorted(name for name in ("json", "torch", "sitecustomize", "statistics") if name in sys.modules))
print(signal.getsignal(signal.SIGPIPE), signal.getsignal(signal.SIGINT), os.environ.get("LC_CTYPE"))
"""


def both_ways(flags=(), script="train.py", **variables):
    python = [sys.executable, *flags]
    bare = processes.run([*python, script, "--flag"], ".", **variables)
    watched = processes.run(
        [*python, "-m", "lightning_gpu_doctor", "run", script, "--flag"], ".", **variables
    )
    assert watched.stdout == bare.stdout
    return watched


@pytest.mark.parametrize(
    "flags", ["", "-u", "-OO -Werror::BytesWarning -X faulthandler", "-uBs -W ignore", "-I"]
)
def test_flags_arguments_and_path(flags):
    Path("train.py").write_text(DESCRIBES + TRAINS)
    both_ways(flags.split())
    assert load_report(".").steps == 5


def test_the_projects_modules_under_standard_names_are_its_own():
    for name in ("statistics", "html", "psutil"):
        Path(f"{name}.py").write_text(f"print('imported {name}')\nOWN = True")
    Path("train.py").write_text(
        TRAINS + "print('trained')\nimport statistics, psutil\nprint(statistics.OWN, psutil.OWN)"
    )
    assert both_ways().stdout == "trained\nimported statistics\nimported psutil\nTrue True\n"
    assert load_report(".").steps == 5


def test_another_sitecustomize_runs_once_in_each_process():
    Path("site_folder").mkdir()
    Path("site_folder/sitecustomize.py").write_text("import sys\nsys.runs = getattr(sys, 'runs', 0) + 1")
    shows = "import sys; print(sys.runs, sys.modules['sitecustomize'].__file__, flush=True)"
    Path("train.py").write_text(
        f"{shows}\nimport subprocess\nsubprocess.run([sys.executable, '-c', {shows!r}])"
    )
    folder = Path("site_folder").absolute()
    assert both_ways(PYTHONPATH=folder).stdout == f"1 {folder / 'sitecustomize.py'}\n" * 2


def test_the_scripts_patches_run_once():
    patches = """
import torch
from torch.utils.data import DataLoader
def count(owner, name):
    original = getattr(owner, name)
    setattr(owner, name, lambda *args, **kwargs: (print(name), original(*args, **kwargs))[1])
count(DataLoader, "__iter__"), count(torch.autograd, "backward"), count(torch.Tensor, "backward")
"""
    Path("train.py").write_text(patches + TRAINS)
    assert both_ways().stdout.split() == ["__iter__", *["backward"] * 10]
    assert load_report(".").steps == 5

"""In a real IPython shell, in a process of its own."""

import sys

import pytest
from processes import run

from lightning_gpu_doctor import load_report

_SETUP = """
import torch
from accelerate import Accelerator
from lightning_gpu_doctor import GPUDoctorHook
hook, model = GPUDoctorHook(), torch.nn.Linear(4, 4)
accelerator = Accelerator(cpu=True, log_with=[hook])
loader = accelerator.prepare(torch.utils.data.DataLoader(torch.ones(30, 4)))
"""
_TRAIN = """
import time
for batch in loader:
    time.sleep(0.03)
    accelerator.backward(model(batch).sum())
"""
_SHELL = f"""
from IPython.core.interactiveshell import InteractiveShell
shell = InteractiveShell.instance()
for cell in {[_SETUP, _TRAIN]!r}:
    shell.run_cell(cell, store_history=True).raise_error()
report = shell.user_ns["hook"].report
print(report.measurements.finished, "host-bound" in shell.display_formatter.format(report)[0]["text/html"])
"""


def test_a_run_ends_with_its_cell_names_the_cells_line_and_displays_itself(tmp_path):
    pytest.importorskip("IPython")
    pytest.importorskip("accelerate")
    result = run([sys.executable, "-c", _SHELL], tmp_path, IPYTHONDIR=tmp_path / "ipython")
    assert result.stdout.split()[-2:] == ["True", "True"]
    place = load_report(tmp_path).advisories[0].locations[0]
    assert (place.file, place.source) == ("Cell In[2]", "time.sleep(0.03)")

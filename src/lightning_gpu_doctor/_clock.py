"""The `time` module as it was when the doctor was imported.

A script that replaces its functions, as tests and freezegun do, gets no calls from us and changes no figure.
"""

import time as _time
from types import SimpleNamespace
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import time
else:
    time = SimpleNamespace(**vars(_time))

__all__ = ["time"]

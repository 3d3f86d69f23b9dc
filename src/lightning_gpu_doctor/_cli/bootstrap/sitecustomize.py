"""`gpudoctor run` puts this folder on PYTHONPATH, so that every Python that the job starts gets a doctor.

That may be any Python, with or without the package. This file then gives way to the real `sitecustomize`.
"""

import os
import sys

if __name__ == "sitecustomize":
    if sys.version_info >= (3, 10):  # noqa: UP036
        __import__("_gpu_doctor_hook").arm()
    _here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _here]
    _ours = sys.modules.pop("sitecustomize")  # Python 2 would empty a module that nobody holds
    __import__("sitecustomize")  # `site` expects the ImportError, if there is none

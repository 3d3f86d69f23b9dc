"""Runs the script for a Python whose flags (-E, -I, -S) keep it from finding our `sitecustomize`."""

import os
import runpy
import sys

if __name__ == "__main__":
    _here = os.path.dirname(os.path.abspath(__file__))
    _has_own_folder = sys.path[0] == _here  # and so the script would have had its own
    sys.path[:_has_own_folder] = [_here]
    __import__("_gpu_doctor_hook").arm()
    del sys.path[0], sys.argv[0]
    if sys.argv[0] == "-m":
        del sys.argv[0]
        sys.path[:0] = [os.getcwd()] * _has_own_folder
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        sys.path[:0] = [os.path.dirname(os.path.realpath(sys.argv[0]))] * _has_own_folder
        runpy.run_path(sys.argv[0], run_name="__main__")

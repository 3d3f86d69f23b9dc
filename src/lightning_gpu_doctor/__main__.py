"""`python -m lightning_gpu_doctor` is the `gpudoctor` command."""

import os
import sys

if __name__ == "__main__":
    # `-m` puts the working folder first, where a project may have a `random.py` of its own.
    if sys.path[0] == os.getcwd():
        del sys.path[0]
    from ._cli.main import main

    raise SystemExit(main())

"""`python -m lightning_gpu_doctor` is the `gpudoctor` command."""

from ._cli.main import main

if __name__ == "__main__":
    raise SystemExit(main())

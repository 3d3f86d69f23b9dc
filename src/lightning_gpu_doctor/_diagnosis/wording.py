"""Words a cure for the user's framework and machine."""

from __future__ import annotations

from .._records.advice import Change
from .._records.units import duration
from .case import Case
from .feeds import Feed

_TRAINER_ARGUMENTS = {"num_workers", "persistent_workers", "prefetch_factor", "pin_memory"}
CHANGES_RESULTS = "This can change your results."


def loader_setting(case: Case, **settings: int | bool) -> str:
    prefix = "dataloader_" if case.setup.framework == "transformers" else ""
    return " and ".join(
        f"`{prefix * (name in _TRAINER_ARGUMENTS)}{name}={value}`" for name, value in settings.items()
    )


def loader_place(case: Case, feed: Feed) -> str:
    if case.setup.framework == "transformers":
        return "in TrainingArguments"
    role = "training" if feed.trains else "validation"
    several = sum(other.trains == feed.trains for other in case.feeds) > 1
    return f"on the {role} DataLoader" + (f" of `{feed.loader.dataset}`" if several else "")


def loader_change(**settings: int | bool) -> Change:
    return {"dataloader": dict(settings)}


def waiting(case: Case, feed: Feed) -> str:
    wait, step = duration(feed.wait_s), duration(case.total_s)
    if not feed.trains:
        return f"Validation waits for batches, which costs {wait} of every {step} step."
    return f"{'The GPU' if case.gpu else 'Training'} waits {wait} of every {step} for a batch."


def loading(feed: Feed) -> str:
    who = {0: "Loading in the training process takes", 1: "The worker needs"}.get(
        feed.workers, "A worker needs"
    )
    blocked = feed.blocked_share
    kind = f"{blocked:.0%} of it waiting on I/O" if blocked >= 0.5 else f"{1 - blocked:.0%} of it on the CPU"
    return f"{who} {duration(feed.load_s)} a batch, {kind}."


def share_of_step(case: Case, seconds: float) -> str:
    return f"{duration(seconds)} of every {duration(case.total_s)} step"


def more_cores(case: Case, cores: int) -> str:
    machine = case.machine
    if machine.scheduler == "slurm":
        return f"ask SLURM for `--cpus-per-task={cores}`"
    if machine.quota_cores:
        return f"raise the container's CPU limit to {cores * machine.local_ranks}"
    if machine.allowed_cores < machine.cores:
        return "widen the process's CPU affinity (`taskset`, `numactl`, `OMP_PROC_BIND`, `KMP_AFFINITY`)"
    return f"use a machine with {cores * machine.local_ranks} cores"

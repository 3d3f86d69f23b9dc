"""More threads or workers than the machine has use for."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from ..._records import names
from ..._records.names import COMPUTE_PHASES
from ..._records.units import count, duration, size
from .. import what_if, wording, worker_count
from ..case import Case
from ..findings import WARNING_GAIN, Finding
from ..lines import loader_lines, locations
from ..what_if import Cure
from .loader_stalls import waited_for

_ONE_THREAD = {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
_WORTH_FREEING_BYTES = 1e9
# Spare workers are insurance against slower data later, so it takes a clear gain to warn of them.
_WORTH_GIVING_UP_WORKERS = 1.4


def worker_threads(case: Case, found: list[Finding]) -> Iterator[Finding]:
    for feed in waited_for(case):
        totals = feed.totals
        pool_s = totals.pool_cpu_s - totals.pack_s - totals.receive_s  # sending is such a thread's work too
        queued_share = totals.runqueue_s / totals.load_s
        if not feed.workers or pool_s < 0.4 * totals.cpu_s or queued_share < 0.2:
            continue
        # Crowded pools spin or sleep while they wait for each other, so little of their time is work.
        pipeline = feed.pipeline
        cured = replace(pipeline, loads_s=pipeline.scaled(0.6, 0.0), side_cpu_s=feed.per_load(totals.pack_s))
        yield Finding(
            "thread-oversubscription",
            "input",
            "Thread pools in the workers fight over the cores",
            f"{wording.waiting(case, feed)} Each of {count(feed.workers, 'worker')} runs a pool of threads, "
            f"on {case.cores:.3g} cores in all. Workers spend {queued_share:.0%} of their time waiting for "
            "a core.",
            "Give each worker one thread: set `OMP_NUM_THREADS=1`, `MKL_NUM_THREADS=1` and "
            "`OPENBLAS_NUM_THREADS=1` before Python starts, and call `cv2.setNumThreads(0)` if you use "
            "OpenCV. More workers won't help.",
            Cure(pipelines={feed.name: cured}, doubt=3.0),
            {"env": dict(_ONE_THREAD)},
            feed.name,
            locations(loader_lines(totals.lines, case.measured.sites), 1.0),
        )


def training_threads(case: Case, found: list[Finding]) -> Iterator[Finding]:
    threads, machine = case.setup.torch_threads, case.machine
    cores = min(
        machine.allowed_cores / case.sharing_ranks, (machine.quota_cores or 1e9) / machine.local_ranks
    )
    queued_s = (case.cpu_rate("runqueue_s") + case.cpu_rate("throttled_s") / threads) * case.total_s
    if not case.on_cpu or threads < 2 or threads < 1.5 * cores or queued_s < 0.15 * case.total_s:
        return
    fitting = max(1, int(cores))
    ranks = f" in each of {machine.local_ranks} ranks" if machine.local_ranks > 1 else ""
    share = min(0.9, queued_s / max(case.compute_s, 1e-9))
    yield Finding(
        "thread-oversubscription",
        "host",
        f"{threads} torch threads fight over {cores:.3g} cores",
        f"torch runs {threads} threads{ranks}. The training thread waits for a core "
        f"{wording.share_of_step(case, queued_s)}.",
        f"Call `torch.set_num_threads({fitting})`, or set `OMP_NUM_THREADS={fitting}` before Python starts.",
        Cure(host_s={phase: share * case.step_s[phase] for phase in COMPUTE_PHASES}, doubt=3.0),
        {"torch": {"num_threads": fitting}},
    )


def too_many_workers(case: Case, found: list[Finding]) -> Iterator[Finding]:
    feed = case.train_feed
    if feed is None or not feed.workers or not feed.seen_inside or feed.idle_share < 0.5:
        return
    if any(f.target == feed.name and f.code != "worker-restart" for f in found):
        return
    gains = worker_count.gains(case, feed, feed.workers, headroom=1.5)
    enough = min(workers for workers, gain in gains.items() if gain * 1.01 >= max(gains.values()))
    if enough >= feed.workers:
        return
    cure = Cure(pipelines={feed.name: feed.with_workers(enough)})
    gain = what_if.speedup(case, cure).expected
    held_bytes = (case.whole.mean(names.WORKERS_BYTES) or 0.0) * (1 - enough / feed.workers)
    available = case.windows[-1].mean(names.AVAILABLE_BYTES)
    short_of_memory = available is not None and held_bytes * case.machine.local_ranks > max(
        2 * available, 2e8
    )
    crowd = feed.workers >= max(4, 3 * enough) and (
        feed.workers > 2 * case.cores or held_bytes > _WORTH_FREEING_BYTES
    )
    restarts = any(f.code == "worker-restart" and f.target == feed.name for f in found) and feed.totals.passes
    if not (crowd or short_of_memory or (gain >= WARNING_GAIN and not restarts)):
        return
    settings: dict[str, int | bool] = {"num_workers": enough}
    if not enough and feed.loader.persistent_workers:
        settings["persistent_workers"] = False
    evidence = (
        f"They are idle {feed.idle_share:.0%} of the time: a batch takes {duration(feed.load_s)} to make."
    )
    if held_bytes > 1e8:
        evidence += f" The spare ones hold {size(held_bytes)}"
        evidence += f", and {size(available)} is free." if available is not None else "."
    if not enough:
        evidence += f" Receiving one from a worker takes {duration(feed.pipeline.receive_s)}."
    yield Finding(
        "too-many-workers",
        "input",
        f"num_workers={feed.workers} is more than this job needs",
        evidence,
        f"Set {wording.loader_setting(case, **settings)} {wording.loader_place(case, feed)}.",
        cure,
        wording.loader_change(**settings),
        feed.name,
        severity="warning"
        if short_of_memory
        else "info"
        if gain < _WORTH_GIVING_UP_WORKERS or restarts
        else None,
    )

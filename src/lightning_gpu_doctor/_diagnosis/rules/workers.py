"""Workers that can't keep up: whether more would help, and if not, why not."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from ..._records import names
from ..._records.advice import Location, RuledOut
from ..._records.units import count, duration, size
from .. import what_if, wording, worker_count
from ..case import Case
from ..feeds import Feed
from ..findings import WARNING_GAIN, Finding
from ..lines import Line, loader_lines, locations, seconds_of
from ..what_if import Cure
from .loader_stalls import waited_for

# A loader has to do some work, so removing all of it is worth a warning only above this share.
_LEAST_WAIT_SHARE = 0.2


def _lines(case: Case, feed: Feed) -> list[Line]:
    return loader_lines(feed.totals.lines, case.measured.sites)


def _locations(case: Case, feed: Feed) -> list[Location]:
    return locations(_lines(case, feed), 1.0, least_share=0.05)


def supply(case: Case, found: list[Finding]) -> Iterator[Finding]:
    """One finding a loader at most: the causes below exclude each other."""
    for feed in waited_for(case):
        explained = {finding.code for finding in found if finding.target == feed.name}
        if explained & {"slow-samples", "thread-oversubscription", "duplicated-loading"}:
            continue
        most, limit = worker_count.most_workers(case, feed)
        finding = _idle_workers(case, feed, most) or _saturated_storage(case, feed)
        finding = finding or _too_few_workers(case, feed, most, limit)
        if finding is None and not explained & {"slow-sampler", "slow-handover"}:
            finding = _beyond_workers(case, feed, limit if feed.workers >= most else None)
        if finding is not None:
            yield replace(finding, area="input" if feed.trains else "overhead", target=feed.name)


def _idle_workers(case: Case, feed: Feed, most: int) -> Finding | None:
    shards = feed.loader.shards
    if feed.fed_workers < feed.workers:
        workers, title = (
            feed.workers,
            f"{feed.workers - feed.fed_workers} of {feed.workers} workers get no data",
        )
        batches = ", ".join(str(worker.batches) for worker in feed.loader.workers[:8])
        evidence = f"The workers have made {batches} batches: there are too few shards, or uneven ones."
    elif shards and shards <= feed.workers:
        workers, title = worker_count.best(case, feed, most).workers, "More workers would get no data"
        evidence = f"The dataset has {count(shards, 'shard')}, and each feeds one worker."
    else:
        return None
    cure = Cure(pipelines={feed.name: feed.with_workers(workers)})
    if what_if.gain(case, cure) < WARNING_GAIN:
        return None
    fix = f"Split the data into at least {workers} shards of like size. More workers alone won't help."
    return Finding("idle-workers", None, title, f"{wording.waiting(case, feed)} {evidence}", fix, cure)


def _saturated_storage(case: Case, feed: Feed) -> Finding | None:
    if feed.blocked_share < 0.5 or feed.workers < 2:
        return None
    unqueued, disk_share = feed.loader.unqueued_share, case.whole.mean(names.DISK_BUSY_SHARE) or 0.0
    in_locks = seconds_of(line for line in _lines(case, feed) if line.site.call == "lock")
    queued_share = 1 - 1 / feed.workers  # if only one can read at a time
    if unqueued is not None and 1 - unqueued >= 0.7 * min(queued_share, 0.7):
        sign = f"A read takes {1 / max(unqueued, 0.01):.1f} times as long once all workers are reading"
    elif in_locks >= 0.6 * min(queued_share, 0.7):
        sign = f"They spend {in_locks:.0%} of that time queueing for a lock"
    elif disk_share >= 0.9 and feed.workers >= 4:
        sign = f"A disk is busy {disk_share:.0%} of the time"
    else:
        return None
    return _slow_storage(case, feed, f"{sign}, so more of them would only queue longer.")


def _slow_storage(case: Case, feed: Feed, reason: str) -> Finding:
    return Finding(
        "slow-storage",
        None,
        f"Slow storage is starving {case.trainee}",
        f"{wording.waiting(case, feed)} {wording.loading(feed)} {reason}",
        "Copy the data to a local SSD or into memory, or pack small files into large shards that are "
        "read in order. More workers won't help.",
        Cure(pipelines={feed.name: replace(feed.pipeline, loads_s=feed.pipeline.scaled(1, 0))}),
        locations=_locations(case, feed),
    )


def _too_few_workers(case: Case, feed: Feed, most: int, limit: str) -> Finding | None:
    loader = feed.loader
    choice = worker_count.best(case, feed, min(most, loader.shards or most))
    without = Cure(pipelines={feed.name: feed.with_workers(feed.workers, choice.persistent)})
    gain_by_workers = choice.gain / what_if.gain(case, without)
    cheap = choice.gain >= 1.03 and feed.wait_s < _LEAST_WAIT_SHARE * case.total_s
    if choice.workers <= feed.workers or gain_by_workers < (1.03 if cheap else WARNING_GAIN):
        return None
    settings: dict[str, int | bool] = {"num_workers": choice.workers}
    if choice.persistent:
        settings["persistent_workers"] = True
    fix = f"{wording.loader_setting(case, **settings)} {wording.loader_place(case, feed)}."
    change = wording.loader_change(**settings)
    if loader.unpicklable:
        change, fix = (
            {},
            (
                f"First make `{loader.unpicklable}` a top-level function or class: workers start by "
                f"{loader.start_method} here, and would crash on a lambda or a local one. Then set {fix}"
            ),
        )
    elif not loader.splits_by_worker and choice.workers > 1:
        change, fix = (
            {},
            (
                f"First make `{loader.dataset}` give each worker its own part, with "
                f"`torch.utils.data.get_worker_info()`, or each will repeat all of the data. Then set {fix}"
            ),
        )
    else:
        fix = f"Set {fix}"
    left_s = feed.wait_s - case.total_s * (1 - 1 / choice.gain)
    if choice.workers >= most:
        fix += f" The machine can't carry more, because of {limit}."
    elif left_s > _LEAST_WAIT_SHARE * case.total_s / choice.gain and feed.blocked_share < 0.5:
        fix += f" More than {choice.workers} gains nothing, because the cores are then full."
    else:
        fix += f" More than {choice.workers} gains nothing."
    # Nothing in this run shows how storage takes more readers.
    doubt = 1.5 if feed.blocked_share >= 0.5 else 1.0
    return Finding(
        "too-few-workers",
        None,
        f"num_workers={feed.workers} starving {case.trainee if feed.trains else 'validation'}",
        f"{wording.waiting(case, feed)} {wording.loading(feed)}",
        fix,
        replace(choice.cure, doubt=doubt),
        change,
        locations=_locations(case, feed),
        replaces=frozenset(
            {"worker-restart"} if choice.persistent and gain_by_workers**2 > choice.gain else ()
        ),
    )


def _beyond_workers(case: Case, feed: Feed, limit: str | None) -> Finding | None:
    pipeline = feed.pipeline
    free = Cure(pipelines={feed.name: replace(pipeline, loads_s=pipeline.scaled(0, 0))})
    if what_if.saved_s(case, free) < 0.5 * feed.wait_s:
        return None  # the wait has another cause
    if feed.blocked_share >= 0.5:
        return (
            _slow_storage(case, feed, f"The machine can't carry more workers, because of {limit}.")
            if limit
            else None
        )
    if feed.totals.collate_s >= 0.6 * feed.totals.load_s:
        finding = _slow_collate(case, feed)
    elif _cores_are_full(case, feed) or limit:
        finding = _cpu_limited(case, feed, None if _cores_are_full(case, feed) else limit)
    else:
        return None
    # Workers that take training's core cost it time without making it wait for a batch.
    crowded_out = case.cpu_rate("runqueue_s") >= 2 * _LEAST_WAIT_SHARE and not case.foreign_cores
    if feed.wait_s < _LEAST_WAIT_SHARE / 2 * case.total_s and not crowded_out:
        return None
    return replace(finding, may_warn=feed.wait_s >= _LEAST_WAIT_SHARE * case.total_s or crowded_out)


def _cores_are_full(case: Case, feed: Feed) -> bool:
    """Now, or as soon as workers were added."""
    queueing = feed.totals.runqueue_s >= 0.15 * feed.totals.load_s
    return queueing or case.cores - case.cores_used < 0.6 or (not feed.workers and case.cores < 1.5)


def _slow_collate(case: Case, feed: Feed) -> Finding:
    left = 1 - feed.totals.collate_s / feed.totals.load_s
    return Finding(
        "slow-handover",
        None,
        f"Collating is starving {case.trainee}",
        f"{wording.waiting(case, feed)} Collating takes {duration(feed.per_load(feed.totals.collate_s))} of "
        f"the {duration(feed.load_s)} that a batch of {size(feed.per_load(feed.totals.batch_bytes))} needs.",
        "Make `collate_fn` cheaper: have the dataset return tensors, and join them with one `torch.stack` or "
        "`pad_sequence`. More workers won't help.",
        Cure(pipelines={feed.name: replace(feed.pipeline, loads_s=feed.pipeline.scaled(left, left))}),
        locations=_locations(case, feed),
    )


def _cpu_limited(case: Case, feed: Feed, limit: str | None) -> Finding:
    machine, pipeline, worker_cores = case.machine, feed.pipeline, feed.loader.worker_cores
    busy_s = max(case.total_s - feed.wait_s, 1e-6)
    wanted = max(math.ceil(pipeline.cpu_s * feed.batches_a_step / busy_s + 1), math.ceil(case.cores) + 1)
    cure = Cure(pipelines={feed.name: replace(pipeline, loads_s=pipeline.scaled(0, 1))})
    fix = (
        "Do less for each sample (decode, resize or tokenize once, and cache it), or "
        f"{wording.more_cores(case, wanted)}."
    )
    if limit:
        cause = f"The machine can't carry more workers, because of {limit}"
    elif worker_cores and worker_cores < min(machine.allowed_cores, feed.workers):
        cause = f"The workers' affinity confines them to {worker_cores} of {machine.allowed_cores} cores"
        fix = "Remove what narrows the workers' affinity: look in `worker_init_fn`, and at `KMP_AFFINITY`."
        widened = Cure(pipelines={feed.name: replace(pipeline, cores=case.cores)})
        cure = widened if what_if.gain(case, widened) >= WARNING_GAIN else cure
    elif machine.quota_cores and machine.quota_cores < machine.allowed_cores:
        cause = f"A CPU quota of {machine.quota_cores:g} cores is used up"
    elif machine.allowed_cores < machine.cores:
        cause = f"The process's affinity confines it to {machine.allowed_cores} of {machine.cores} cores"
        widened = Cure(pipelines={feed.name: replace(pipeline, cores=machine.cores)}, cores=machine.cores)
        if (
            machine.scheduler != "slurm"
            and machine.local_ranks == 1
            and what_if.gain(case, widened) >= WARNING_GAIN
        ):
            cure, fix = widened, f"Let it use all cores: {wording.more_cores(case, wanted)}."
    elif case.foreign_cores:
        cause = f"Other processes take {case.foreign_cores:.1f} of the {machine.allowed_cores} cores"
    else:
        shared = f", shared by {machine.local_ranks} ranks" if machine.local_ranks > 1 else ""
        cause = f"The machine has only {count(machine.allowed_cores, 'core')}{shared}"
    return Finding(
        "cpu-limited",
        None,
        "No core is left for loading",
        f"{wording.waiting(case, feed)} {wording.loading(feed)} {cause}.",
        f"{fix} More workers won't help.",
        cure,
        locations=_locations(case, feed),
    )


def innocent_loader(case: Case, found: list[Finding]) -> Iterator[RuledOut]:
    feed = case.train_feed
    if feed is None or not feed.seen_inside:
        if case.step_s[names.FETCH] < 0.03 * case.total_s and case.host_s[names.FETCH]:
            wait = wording.share_of_step(case, case.step_s[names.FETCH])
            yield RuledOut("slow-loader", f"waiting for data takes only {wait}")
        return
    draining = feed.workers and feed.idle_share < 0.05  # batches made during start-up still hide the wait
    if (feed.wait_s < 0.1 * case.total_s and not draining) or (feed.workers and feed.idle_share >= 0.5):
        workers = "your worker is" if feed.workers == 1 else f"your {feed.workers} workers are"
        evidence = f"{workers} idle {feed.idle_share:.0%} of the time; more won't help"
        if not feed.workers or feed.idle_share < 0.2:
            wait = wording.share_of_step(case, feed.wait_s)
            evidence = f"waiting for data takes only {wait}; more workers won't help"
        yield RuledOut("too-few-workers", evidence)
    if case.whole.cpu and case.cores - case.cores_used >= 0.6:
        yield RuledOut("cpu-limited", f"{case.cores_used:.1f} of {round(case.cores, 1):g} cores in use")
    if feed.blocked_share < 0.2:
        yield RuledOut("slow-storage", f"{feed.blocked_share:.0%} of loading is spent waiting on I/O")

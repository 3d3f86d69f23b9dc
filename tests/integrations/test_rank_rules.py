"""The rules about ranks, on records: each fires on its cause, and not on a near miss."""

import pytest
from msgspec.structs import replace

from lightning_gpu_doctor._diagnosis.diagnose import diagnose
from lightning_gpu_doctor._diagnosis.rank_summary import shortened, summarize
from lightning_gpu_doctor._records.advice import Advisory, Location, StepTimes
from lightning_gpu_doctor._records.measurements import Load, Loader, Machine, Measurements, RankSummary, Setup
from lightning_gpu_doctor._records.window import LoaderTotals, Window

STEPS = 100
USUAL_MS = {"forward": 30.0, "backward": 60.0}


def rank(number, communication=2.0, fields=None, **extra_ms):
    phases = {name: USUAL_MS.get(name, 0) + extra_ms.get(name, 0) for name in {*USUAL_MS, *extra_ms}}
    work_ms = sum(phases.values())
    step_ms = StepTimes(work_ms + communication, communication=communication, **phases)
    return replace(RankSummary(number, STEPS, step_ms, work_ms, elements=1000), **fields or {})


def report_of(ranks, waits_ms=None, window=None, **fields):
    own = ranks[0].step_ms
    host_s = {name: own[name] * STEPS / 1e3 for name in own.__struct_fields__[1:]}
    whole = Window(
        1, steps=STEPS, wall_s=sum(host_s.values()), host_s=host_s, updates=STEPS, reductions=STEPS
    )
    exchanges_s = [(0.09, wait_ms / 1e3) for wait_ms in waits_ms or [own.communication] * 8]
    windows = [replace(whole, **window or {})]
    measured = Measurements(
        "run", windows=windows, world_size=len(ranks), ranks=ranks, recent_exchanges_s=exchanges_s
    )
    return diagnose(replace(measured, **fields))


def warning(report, code):
    return next((a for a in report.advisories if a.code == code and a.severity != "info"), None)


LINE = Location("train.py", 7, "log_images", 0.35)
HOT = Advisory("throttled", "warning", "The GPU is slowed by heat", "", "Check its fans.")
STARVED = Advisory(
    "too-few-workers",
    "critical",
    "num_workers=1 starving GPU",
    "",
    "Set num_workers=3.",
    "train",
    {"dataloader": {"num_workers": 3}},
)


@pytest.mark.parametrize(
    ("late", "why", "fix"),
    [
        ({"fetch": 50, "fields": {"advisory": STARVED}}, "its loader", "num_workers=3"),
        ({"other": 50, "fields": {"locations": [LINE]}}, "`log_images`", "these lines"),
        ({"backward": 50, "fields": {"elements": 1600}}, "1.6 times as large", "by length"),
        ({"backward": 50, "fields": {"advisory": HOT}}, "slowed by heat", "fans"),
        ({"forward": 50, "fields": {"gc_ms": 48}}, "garbage collection", "gc.freeze"),
        ({"backward": 50}, "50 ms more in `backward`", "slower card"),
    ],
)
def test_straggler_and_its_cause(late, why, fix):
    report = report_of([rank(0, 52), rank(1, 52), rank(2, **late), rank(3, 52)])
    advisory = warning(report, "straggler")
    assert advisory.ranks == [2] and why in advisory.evidence and fix in advisory.fix
    assert advisory.speedup.expected == pytest.approx(142 / 92, rel=0.02)
    assert not warning(report, "communication-bound")


def test_a_slow_loader_on_another_rank_makes_one_story():
    seconds = 20 * STEPS / 1e3
    totals = LoaderTotals(fetches=STEPS, wait_s=seconds, loads=STEPS, load_s=seconds, cpu_s=seconds)
    own = {
        "window": {"loaders": {"train": totals}},
        "loaders": [Loader("train", recent=[Load(0.02, 0)] * 16)],
    }
    own["machine"] = Machine(16, 16)
    stuck = replace(STARVED, code="slow-storage")
    alone = report_of([rank(n, fetch=20) for n in range(3)], **own)
    assert warning(alone, "too-few-workers") and alone.loaders[0].speedup_by_workers
    report = report_of(
        [rank(0, 82, fetch=20), rank(1, 102), rank(2, fetch=100, fields={"advisory": stuck})], **own
    )
    assert [(one.code, one.ranks) for one in report.advisories if one.speedup] == [("straggler", [2])]
    assert "gains nothing until rank 2 keeps up" in report.advisories[1].fix
    assert not report.loaders[0].speedup_by_workers


def test_several_stragglers_are_all_named():
    ranks = [rank(n, backward=50) if n in (3, 5) else rank(n, 52) for n in range(8)]
    assert warning(report_of(ranks), "straggler").ranks == [3, 5]


def test_stragglers_are_named_when_they_are_most_of_the_ranks():
    ranks = [rank(0, 52), rank(1, 52), *(rank(n, backward=50) for n in range(2, 6))]
    assert warning(report_of(ranks), "straggler").ranks == [2, 3, 4, 5]


def test_small_gap_is_ruled_out():
    report = report_of([rank(0, 8), rank(1, backward=6)])
    assert "straggler" in [entry.code for entry in report.ruled_out]


def test_slow_rank_that_nobody_waits_for_is_no_straggler():
    assert not warning(report_of([rank(0), rank(1, backward=50)]), "straggler")


@pytest.mark.parametrize(
    ("spread_ms", "waits_ms", "code"), [(45, [2, 88] * 4, "straggler"), (2, [45] * 8, "communication-bound")]
)
def test_moving_straggler_is_told_from_a_slow_network(spread_ms, waits_ms, code):
    report = report_of([rank(n, 45, {"work_spread_ms": spread_ms}) for n in range(2)], waits_ms)
    assert [advisory.code for advisory in report.advisories if advisory.severity != "info"] == [code]
    assert report.advisories[0].ranks == [0, 1]


def test_brief_exchange_is_ruled_out():
    report = report_of([rank(0, 8), rank(1, 8)])
    assert "communication-bound" in [entry.code for entry in report.ruled_out]


def test_without_the_other_ranks_waiting_is_not_called_communication_bound():
    report = report_of([rank(0, 90)], world_size=2)
    assert not warning(report, "communication-bound") and report.missing_ranks == [1]


@pytest.mark.parametrize(
    ("framework", "fix"), [("torch", "no_sync()"), ("accelerate", "accelerator.accumulate")]
)
def test_missing_no_sync(framework, fix):
    ranks, setup = [rank(0, 60), rank(1, 60)], Setup(framework)
    report = report_of(ranks, window={"updates": STEPS // 4}, setup=setup)
    advisory = warning(report, "missing-no-sync")
    assert fix in advisory.fix and advisory.speedup.expected == pytest.approx(150 / 105, rel=0.02)
    assert not warning(report, "communication-bound")
    cured = report_of(ranks, window={"updates": STEPS // 4, "reductions": STEPS // 4}, setup=setup)
    assert not warning(cured, "missing-no-sync")


def loading(fetch_ms, framework="accelerate", **settings):
    seconds = fetch_ms * STEPS / 1e3
    totals = LoaderTotals(fetches=STEPS, wait_s=seconds, loads=STEPS, load_s=seconds, cpu_s=seconds)
    loader = Loader("train", recent=[Load(fetch_ms / 1e3, 0.0)] * 16, **settings)
    ranks = [rank(n, fetch=fetch_ms) for n in range(4)]
    return report_of(ranks, window={"loaders": {"train": totals}}, loaders=[loader], setup=Setup(framework))


@pytest.mark.parametrize("distribution", ["dispatched", "sharded-after-loading"])
def test_duplicated_loading_needs_a_wait(distribution):
    advisory = warning(loading(80, iterable=True, distribution=distribution), "duplicated-loading")
    assert advisory.speedup.expected == pytest.approx(172 / 112, rel=0.1)
    assert not warning(loading(1, iterable=True, distribution=distribution), "duplicated-loading")
    assert not warning(loading(80, iterable=True), "duplicated-loading")


@pytest.mark.parametrize(("sampler", "found"), [("RandomSampler", ["info"]), ("DistributedSampler", [])])
def test_sampler_that_knows_no_ranks_is_mentioned(sampler, found):
    advisories = loading(1, "torch", sampler=sampler).advisories
    assert [advisory.severity for advisory in advisories if advisory.code == "duplicated-loading"] == found


def test_among_many_ranks_the_straggler_keeps_its_line():
    ranks = [rank(n, 52, {"locations": [replace(LINE, line=1)]}) for n in range(1024)]
    ranks[700] = rank(700, other=50, fields={"locations": [LINE]})
    brief = shortened(ranks)
    assert sum(bool(summary.locations) for summary in brief) < 20
    advisory = warning(report_of(brief), "straggler")
    assert (advisory.ranks, [place.line for place in advisory.locations]) == ([700], [LINE.line])


LEAKING = Advisory("memory-growth", "critical", "GPU memory will run out in about 5 minutes", "", "Detach.")


def test_a_critical_finding_on_any_rank_is_shown():
    ranks = [rank(n) for n in range(64)]
    ranks[37] = rank(37, fields={"advisory": LEAKING})
    assert report_of(shortened(ranks)).advisories == [replace(LEAKING, ranks=[37])]
    assert report_of(ranks, ignore=["memory-growth"]).advisories == []


def test_a_rank_that_ran_out_of_memory_before_any_step_is_heard():
    own = summarize(diagnose(Measurements("run", rank=1, world_size=2, out_of_memory_shapes="[8, 4096]")))
    (advisory,) = report_of([rank(0), own]).advisories
    assert (advisory.title, advisory.ranks) == ("The run ran out of memory", [1])


def test_a_late_ranks_cure_is_told_once():
    report = report_of([rank(0, 52), rank(1, fetch=50, fields={"advisory": STARVED})])
    assert (report.verdict, [advisory.code for advisory in report.advisories]) == (
        "input-bound",
        ["straggler"],
    )

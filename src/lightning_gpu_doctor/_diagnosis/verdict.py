"""Names what bounds the run, in a word and in a sentence."""

from __future__ import annotations

from .._records.names import COMMUNICATION, FETCH, FORWARD, OTHER, TRANSFER
from .._records.report import Verdict
from .case import Case
from .findings import Area, Finding

_BOUND_SHARE = 0.2
_BOUND_SHARE_WITH_WARNING = 0.13
_LEAST_WORKING_SHARE = 0.6
_VERDICTS: dict[Area, Verdict] = {
    "input": "input-bound",
    "host": "host-bound",
    "overhead": "overhead-bound",
    "communication": "communication-bound",
    "compute": "compute-bound",
}
_LOSSES: dict[Area, str] = {
    "input": "waiting for data",
    "host": "to Python and other work on the host",
    "overhead": "to validation, checkpoints and logging",
    "communication": "communicating with other ranks",
}


def _shares(case: Case, found: list[Finding]) -> dict[Area, float]:
    def cost_s(area: Area) -> float:
        cures = [finding.cure for finding in found if finding.area == area and finding.cure]
        return sum(sum(cure.host_s.values()) + sum(cure.step_s.values()) * (area == "host") for cure in cures)

    gpu = case.gpu
    logging_s = cost_s("overhead") if gpu is None else min(cost_s("overhead"), gpu.idle_s[OTHER])
    host_s = gpu.host_idle_s - logging_s if gpu and gpu.has_utilization else cost_s("host")
    # A script's own copy to the GPU is timed as a part of forward.
    copies = [f.cure for f in found if f.code == "slow-transfer" and f.cure]
    copying_s = sum(cure.host_s.get(FORWARD, 0.0) for cure in copies)
    seconds: dict[Area, float] = {
        "input": case.step_s[FETCH] + case.step_s[TRANSFER] + copying_s,
        "host": host_s - copying_s,
        "overhead": case.between_s + logging_s,
        "communication": case.step_s[COMMUNICATION],
    }
    return {area: min(1.0, cost / case.total_s) for area, cost in seconds.items()}


def judge(case: Case, found: list[Finding], warned: list[Finding]) -> tuple[Verdict, str]:
    """`warned` holds the findings that became warnings, best first."""
    if warned and warned[0].code == "straggler" and warned[0].area:
        return _VERDICTS[warned[0].area], f"{warned[0].title}."
    shares, gpu = _shares(case, found), case.gpu
    area = max(shares, key=lambda name: shares[name])
    least = _BOUND_SHARE_WITH_WARNING if any(finding.area == area for finding in warned) else _BOUND_SHARE
    if gpu and gpu.has_utilization and gpu.working_s < _LEAST_WORKING_SHARE * case.total_s:
        least = 0.0  # several small losses don't make a GPU busy
    # Tiny steps have a fixed cost everywhere. On a CPU, the model itself may still be the larger part.
    if shares[area] >= least and (gpu or warned or shares[area] > case.compute_s / case.total_s):
        subject = "The GPU" if gpu else "Training"
        return _VERDICTS[area], f"{subject} loses {shares[area]:.0%} of its time {_LOSSES[area]}."
    if gpu is None and not case.on_cpu:
        return (
            "inconclusive",
            "Data and overhead are not the limit. Host times can't tell the device's work from the host's.",
        )
    if gpu is None:
        return (
            "compute-bound",
            f"Forward, backward and the optimizer take {case.compute_s / case.total_s:.0%} of the time.",
        )
    working = gpu.working_s / case.total_s
    if gpu.has_utilization or working >= _LEAST_WORKING_SHARE:
        return (
            "compute-bound",
            f"The GPU computes {'' if gpu.has_utilization else 'at least '}{working:.0%} of the time.",
        )
    if gpu.keeps_up_with_host:
        return "host-bound", "The GPU finishes its work as fast as the host can launch it."
    return (
        "inconclusive",
        "Data is not the limit. Without NVML's utilization, events can't tell work from idling here.",
    )

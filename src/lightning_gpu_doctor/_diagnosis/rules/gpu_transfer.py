"""Batches that take long to reach the GPU."""

from __future__ import annotations

from collections.abc import Iterator

from ..._records import names
from ..._records.advice import Change, RuledOut
from ..._records.measurements import Card
from ..._records.names import FETCH, FORWARD, OTHER, TRANSFER
from ..._records.units import size
from .. import wording
from ..case import Case
from ..findings import Finding
from ..gpu_time import GpuTime
from ..lines import Line, locations, seconds_of
from ..what_if import Cure

# Pinned copies reach about this share of a link. Without NVML, PCIe 3.0 x16 is assumed.
_LINK_EFFICIENCY = 0.75
_USUAL_LINK_BYTES_PER_S = 15.75e9
# Below this the time goes to the calls and not to the bytes, and pinning would not help.
_SLOWEST_UNPINNED_BYTES_PER_S = 0.5e9


def _own_copies(case: Case, gpu: GpuTime) -> tuple[list[Line], float]:
    """A script's own `.to(device)` is inside forward, where only samples see it."""
    lines = [line for line in case.lines if line.site.call == "copy" and line.group in (FORWARD, OTHER)]
    # A blocking copy first waits for whatever was still queued when the batch arrived.
    lag = case.whole.device.lag_s.get(FETCH) if case.whole.device else None
    copying_s = seconds_of(lines) - (lag.mean if lag else 0.0)
    return lines, max(0.0, min(copying_s, gpu.step_s[FORWARD] - gpu.busy_s[FORWARD]))


def _transfer_cure(case: Case, batch_bytes: int, copy_s: float) -> tuple[str, str, float, Change]:
    """A title, a fix, the time that a copy would then take, and the change."""
    card, feed = case.measured.cards[0] if case.measured.cards else Card(""), case.train_feed
    link, widest = card.link_bytes_per_s, card.max_link_bytes_per_s
    best_s = batch_bytes / (_LINK_EFFICIENCY * (link or _USUAL_LINK_BYTES_PER_S))
    if link and widest and link < 0.6 * widest and best_s >= 0.8 * copy_s:
        fix = (
            f"The link carries {size(link)}/s, and the card could take {size(widest)}/s. "
            "Move the card to a full-width slot, or send fewer bytes."
        )
        return "A narrow PCIe link is holding up the GPU", fix, copy_s * link / widest, {}
    if best_s >= 0.6 * copy_s:
        fix = (
            "Send less: keep images as `uint8` and convert them on the GPU, and leave out what the model "
            "doesn't use."
        )
        return "Large batches take long to reach the GPU", fix, 0.0, {}
    if feed and not feed.loader.pin_memory and batch_bytes / copy_s >= _SLOWEST_UNPINNED_BYTES_PER_S:
        fix = f"Set {wording.loader_setting(case, pin_memory=True)} {wording.loader_place(case, feed)}."
        return "Unpinned copies are holding up the GPU", fix, best_s, wording.loader_change(pin_memory=True)
    fix = "Copy a few large tensors in place of many small ones, and make constants on the GPU once."
    if feed and feed.loader.pin_memory:
        fix += " A custom batch class is pinned only if it has a `pin_memory` method."
    return "Copies to the GPU are slow for their size", fix, best_s, {}


def slow_transfer(case: Case, found: list[Finding]) -> Iterator[Finding | RuledOut]:
    gpu, batch_bytes, feed = case.gpu, case.measured.batch_bytes, case.train_feed
    if gpu is None or not batch_bytes:
        return
    lines, own_s = _own_copies(case, gpu)
    copy_s = gpu.step_s[TRANSFER] + own_s
    if copy_s < 0.03 * case.total_s:
        seen = case.host_s[TRANSFER] > 0 or sum(line.samples for line in case.lines) >= 50
        evidence = ["copies to the GPU take under 3% of the step"] if seen else []
        if case.measured.cards and (link := case.measured.cards[0].link_bytes_per_s):
            traffic = case.whole.mean(names.PCIE_BYTES_PER_S) or batch_bytes / case.total_s
            evidence.append(f"PCIe is {traffic / link:.0%} used")
        if evidence:
            yield RuledOut("slow-transfer", ", and ".join(evidence))
        return
    title, fix, left_s, change = _transfer_cure(case, batch_bytes, copy_s)
    if case.setup.non_blocking is False:
        fix += (
            " Pass `DataLoaderConfiguration(non_blocking=True)` to the Accelerator, so that the host "
            "needn't wait."
        )
        change = {**change, "accelerator": {"non_blocking": True}} if change else {}
    elif own_s:
        fix += " Copy with `non_blocking=True`, so that the host needn't wait."
    share = 1 - left_s / copy_s
    own, timed = {FORWARD: share * own_s}, {TRANSFER: share * gpu.step_s[TRANSFER]}
    yield Finding(
        "slow-transfer",
        "input",
        title,
        f"Copying {size(batch_bytes)} to the GPU takes {wording.share_of_step(case, copy_s)}, "
        f"which is {size(batch_bytes / copy_s)}/s.",
        fix,
        Cure(own, timed, doubt=2.0) if gpu.has_utilization else Cure(step_s=own | timed, doubt=2.0),
        change,
        feed.name if feed else None,
        locations(lines),
        sites=frozenset(line.key for line in lines),
    )

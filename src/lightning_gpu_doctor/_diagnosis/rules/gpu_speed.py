"""A GPU that works, but more slowly than it could, or not at all."""

from __future__ import annotations

from collections.abc import Iterator

from ..._records import names
from ..._records.advice import Change, RuledOut
from ..._records.names import COMPUTE_PHASES, FORWARD, OPTIMIZER, OTHER, TRANSFER
from ..._records.units import duration, listing, size
from .. import wording
from ..case import Case
from ..findings import Finding
from ..lines import locations, seconds_of
from ..what_if import Cure

# Pinned copies reach about this share of a link. Without NVML, PCIe 3.0 x16 is assumed.
_LINK_EFFICIENCY = 0.75
_USUAL_LINK_BYTES_PER_S = 15.75e9
_SUSTAINED_SHARE = 0.5
# Under load, a healthy card holds about this share of its top clock.
_USUAL_CLOCK_SHARE = 0.9
_FUSING_SAVES = {"foreach": 0.5, "loop": 0.75}
_CONTEXT_BYTES = 1e9


def slow_transfer(case: Case, found: list[Finding]) -> Iterator[Finding | RuledOut]:
    gpu, batch_bytes = case.gpu, case.measured.batch_bytes
    if gpu is None or not batch_bytes:
        return
    # A script's own `.to(device)` is inside forward, where only samples see it. They also see its wait.
    lines = [line for line in case.lines if line.site.call == "copy" and line.group in (FORWARD, OTHER)]
    own_s = min(seconds_of(lines), gpu.idle_s[FORWARD])
    copy_s = gpu.step_s[TRANSFER] + own_s
    card = case.measured.cards[0] if case.measured.cards else None
    link = (card and card.link_bytes_per_s) or _USUAL_LINK_BYTES_PER_S
    if copy_s < 0.03 * case.total_s:
        traffic = case.whole.mean(names.PCIE_BYTES_PER_S) or batch_bytes / case.total_s
        used = f", and PCIe is {traffic / link:.0%} used" if card and card.link_bytes_per_s else ""
        yield RuledOut("slow-transfer", f"copying a batch takes {duration(copy_s)}{used}")
        return
    feed, best_s = case.train_feed, batch_bytes / (_LINK_EFFICIENCY * link)
    unpinned = feed is not None and not feed.loader.pin_memory
    change: Change = {}
    if (
        best_s >= 0.8 * copy_s
        and card
        and card.link_bytes_per_s
        and link < 0.6 * (card.max_link_bytes_per_s or 0)
    ):
        title, left_s = (
            "A narrow PCIe link is starving GPU",
            copy_s * link / (card.max_link_bytes_per_s or link),
        )
        fix = (
            f"The link carries {size(link)}/s, and the card could take "
            f"{size(card.max_link_bytes_per_s or 0)}/s. "
        )
        fix += "Move the card to a full-width slot, or send smaller batches."
    elif best_s >= 0.6 * copy_s:
        title, left_s = "Large batches take long to reach the GPU", 0.0
        fix = (
            "Send less: keep images as `uint8` and convert them on the GPU, and leave out what the model "
            "doesn't use."
        )
    elif feed is not None and unpinned:
        title, left_s, change = (
            "Unpinned copies are starving GPU",
            best_s,
            wording.loader_change(pin_memory=True),
        )
        fix = f"Set {wording.loader_setting(case, pin_memory=True)} {wording.loader_place(case, feed)}."
    else:
        title, left_s = "Many small copies are starving GPU", best_s
        fix = (
            "Copy a few large tensors in place of many small ones. A custom batch class needs a "
            "`pin_memory` method."
        )
    if case.setup.non_blocking is False and (unpinned or not change):
        fix += (
            " Pass `DataLoaderConfiguration(non_blocking=True)` to the Accelerator, so that the host "
            "needn't wait."
        )
        change = {**change, "accelerator": {"non_blocking": True}} if change else {}
    elif own_s:
        fix += " Copy with `non_blocking=True`, so that the host needn't wait."
    share = 1 - left_s / copy_s
    yield Finding(
        "slow-transfer",
        "input",
        title,
        f"Copying {size(batch_bytes)} to the GPU takes {wording.share_of_step(case, copy_s)}, "
        f"which is {size(batch_bytes / copy_s)}/s.",
        fix,
        Cure(host_s={FORWARD: share * own_s}, step_s={TRANSFER: share * gpu.step_s[TRANSFER]}, doubt=2.0),
        change,
        feed.name if feed else None,
        locations(lines, case.total_s),
        sites=frozenset(line.key for line in lines),
    )


def full_precision(case: Case, found: list[Finding]) -> Iterator[Finding]:
    cards, gpu = case.measured.cards, case.gpu
    capability = cards[0].capability if cards else None
    if gpu is None or case.setup.precision != "fp32" or not capability or capability < (7, 0):
        return
    if gpu.working_s < 0.7 * case.total_s:
        return
    half = "bf16" if capability >= (8, 0) else "fp16"
    mixed = "bf16-mixed" if half == "bf16" else "16-mixed"
    autocast = f'`torch.autocast("cuda", torch.{"bfloat16" if half == "bf16" else "float16"})`'
    cures: dict[str, tuple[str, Change]] = {
        "lightning": (f'Set `precision="{mixed}"` in the Trainer', {"trainer": {"precision": mixed}}),
        "accelerate": (
            f'Pass `mixed_precision="{half}"` to the Accelerator',
            {"accelerator": {"mixed_precision": half}},
        ),
        "transformers": (f"Set `{half}=True` in TrainingArguments", {"training_args": {half: True}}),
        "torch": (f"Run forward under {autocast}{', with a `GradScaler`' * (half == 'fp16')}", {}),
    }
    setting, change = cures[case.setup.framework]
    yield Finding(
        "full-precision",
        "compute",
        "Training in fp32 leaves the tensor cores unused",
        f"The GPU computes {wording.share_of_step(case, gpu.working_s)}, in fp32. "
        "What half precision gains depends on the model, and this run can't show it.",
        f"{setting}. {wording.CHANGES_RESULTS}",
        change=change,
    )


def unfused_optimizer(case: Case, found: list[Finding]) -> Iterator[Finding]:
    saves, cost_s = _FUSING_SAVES.get(case.setup.optimizer_mode or ""), case.step_s[OPTIMIZER]
    if case.gpu is None or saves is None or cost_s < 0.06 * case.total_s:
        return
    fix = f"Pass `fused=True` to `{case.setup.optimizer}`."
    change: Change = {"optimizer": {"fused": True}}
    if case.setup.framework == "transformers":
        fix, change = (
            'Set `optim="adamw_torch_fused"` in TrainingArguments.',
            {"training_args": {"optim": "adamw_torch_fused"}},
        )
    yield Finding(
        "unfused-optimizer",
        "compute",
        f"`{case.setup.optimizer}` is not fused",
        f"The update takes {wording.share_of_step(case, cost_s)}, in many passes over the weights.",
        f"{fix} Rounding may differ slightly.",
        Cure(step_s={OPTIMIZER: saves * cost_s}, doubt=2.5),
        change,
    )


def throttled(case: Case, found: list[Finding]) -> Iterator[Finding | RuledOut]:
    whole, gpu, cards = case.whole, case.gpu, case.measured.cards
    heat, power = whole.mean(names.GPU_HEAT_SLOWDOWN), whole.mean(names.GPU_POWER_SLOWDOWN)
    if heat is None or power is None or not cards:
        return
    clock, top = whole.mean(names.GPU_CLOCK_MHZ), cards[0].max_clock_mhz
    celsius, watts, limit = (
        whole.mean(names.GPU_TEMPERATURE_C),
        whole.mean(names.GPU_POWER_W),
        cards[0].power_limit_w,
    )
    readings = [f"{celsius:.0f} C"] if celsius else []
    readings += [f"{watts:.0f} of {limit:.0f} W"] if watts and limit else []
    readings += [f"{clock:.0f} of {top:.0f} MHz"] if clock and top else []
    # Running at the power cap is normal, unless the cap is so low that the clock collapses.
    if clock and top and clock < 0.6 * top:
        power = max(power, whole.mean(names.GPU_POWER_CAPPED) or 0.0)
    if max(heat, power) < _SUSTAINED_SHARE or whole.gauges[names.GPU_HEAT_SLOWDOWN].count < 4:
        if max(heat, power) < 0.1:
            yield RuledOut(
                "throttled", f"no slowdown for heat or power{' at ' * bool(readings)}{', '.join(readings)}"
            )
        return
    cure = None
    if gpu and clock and top:
        share = max(0.0, 1 - clock / (_USUAL_CLOCK_SHARE * top)) * max(
            0.0, 1 - gpu.host_idle_s / max(gpu.working_s, 1e-9)
        )
        cure = Cure(step_s={phase: share * gpu.busy_s[phase] for phase in COMPUTE_PHASES}, doubt=2.0)
    yield Finding(
        "throttled",
        "compute",
        f"The GPU is slowed down by {'heat' if heat >= power else 'its power supply or limit'}",
        f"The driver has cut its clock {max(heat, power):.0%} of the time. It runs at {', '.join(readings)}.",
        "Improve its cooling: fans, dust, and room between cards."
        if heat >= power
        else "Check its power cables and supply, and its limit in `nvidia-smi -q -d POWER`.",
        cure,
        replaces=frozenset({"slowing-down"}),
    )


def shared_gpu(case: Case, found: list[Finding]) -> Iterator[Finding]:
    whole = case.whole
    processes, used, own = (
        whole.mean(n) for n in (names.GPU_PROCESSES, names.GPU_USED_BYTES, names.RESERVED_BYTES)
    )
    if not processes or used is None or own is None or processes < 1.5:
        return
    # Other ranks of this job may each have left a context on the card.
    foreign_bytes = used - own - _CONTEXT_BYTES
    if processes < case.machine.local_ranks + 0.5 and foreign_bytes < _CONTEXT_BYTES * (processes - 1):
        return
    if foreign_bytes > 0:
        yield Finding(
            "shared-gpu",
            None,
            "Another process is using this GPU",
            f"{processes:.0f} processes are on the card, and the others hold about {size(foreign_bytes)}. "
            "Their work counts in its utilization, so the GPU figures here may flatter this run.",
            "Find them with `nvidia-smi`. Stop them, or pick a free card with `CUDA_VISIBLE_DEVICES`.",
        )


def gpu_unused(case: Case, found: list[Finding]) -> Iterator[Finding]:
    cards = case.measured.unused_cards
    if not case.on_cpu or not cards:
        return
    fixes = {
        "lightning": 'Set `accelerator="gpu"` in the Trainer.',
        "accelerate": "Remove `cpu=True` from the Accelerator, and `use_cpu` from `accelerate config`.",
        "transformers": "Remove `use_cpu=True` from TrainingArguments.",
        "torch": 'Move the model and each batch to the GPU with `.to("cuda")`.',
    }
    has_cuda = "cuda" in case.setup.versions
    heavy = case.compute_s >= max(0.005, 0.3 * case.total_s)
    yield Finding(
        "gpu-unused",
        "compute",
        "Training runs on the CPU while a GPU sits unused",
        f"This machine has {listing(sorted(set(cards)))}. Computing takes "
        f"{wording.share_of_step(case, case.compute_s)} on the CPU.",
        fixes[case.setup.framework] if has_cuda else "This build of torch has no CUDA. Install one that has.",
        change={"trainer": {"accelerator": "gpu"}}
        if has_cuda and case.setup.framework == "lightning"
        else {},
        severity="warning" if heavy else "info",
    )


def data_parallel(case: Case, found: list[Finding]) -> Iterator[Finding]:
    if not case.setup.data_parallel_cards:
        return
    shares = [f"{card.busy_share:.0%}" for card in case.measured.cards if card.busy_share is not None]
    yield Finding(
        "data-parallel",
        None,
        f"`nn.DataParallel` drives {case.setup.data_parallel_cards} GPUs from one process",
        "It copies the model to each card in every step, and its threads take turns at Python."
        + (f" The cards are busy {listing(shares)} of the time." if shares else ""),
        "Use `DistributedDataParallel`, with one process a card: `torchrun`, `accelerate launch`, or "
        'Lightning\'s `strategy="ddp"`.',
    )

"""A GPU that works, but more slowly than it could, or not at all."""

from __future__ import annotations

import re
from collections.abc import Iterator

from ..._records import names
from ..._records.advice import Change, RuledOut
from ..._records.measurements import Card
from ..._records.names import COMPUTE_PHASES, OPTIMIZER
from ..._records.units import listing, size
from ..._records.window import Window, total
from .. import wording
from ..case import Case
from ..findings import Finding
from ..what_if import Cure

_SUSTAINED_SHARE = 0.5
# Under load, a healthy card holds about this share of its top clock.
_USUAL_CLOCK_SHARE = 0.9
_FUSING_SAVES = {"foreach": 0.5, "loop": 0.75}
_CONTEXT_BYTES = 1e9
# These have the compute capability of cards with tensor cores, and none of those cores.
_WITHOUT_TENSOR_CORES = re.compile(r"GTX 16|\bMX\d|\bT\d{3,4}\b")


def full_precision(case: Case, found: list[Finding]) -> Iterator[Finding]:
    cards, gpu = case.measured.cards, case.gpu
    capability = cards[0].capability if cards else None
    if gpu is None or case.setup.precision != "fp32" or not capability or capability < (7, 0):
        return
    if gpu.working_s < 0.7 * case.total_s or _WITHOUT_TENSOR_CORES.search(cards[0].name):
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
        "The GPU computes in fp32, and is faster in half precision",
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
    elif case.setup.framework == "lightning" and case.setup.precision in ("fp16", "bf16"):
        fix += (
            " Under mixed precision, Lightning refuses a fused optimizer together with `gradient_clip_val`."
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


def _slowdowns(window: Window, card: Card) -> tuple[float, float]:
    """The shares of the time in which heat, and power, held the clock down."""
    heat, power, capped, clock_mhz = (
        window.mean(name) or 0.0
        for name in (
            names.GPU_HEAT_SLOWDOWN,
            names.GPU_POWER_SLOWDOWN,
            names.GPU_POWER_CAPPED,
            names.GPU_CLOCK_MHZ,
        )
    )
    # A lowered power limit is cheap, unless it is so low that the clock collapses.
    return heat, max(power, capped) if 0 < clock_mhz < 0.6 * (card.max_clock_mhz or 0) else power


def _readings(window: Window, card: Card) -> str:
    celsius, watts, clock_mhz = map(
        window.mean, (names.GPU_TEMPERATURE_C, names.GPU_POWER_W, names.GPU_CLOCK_MHZ)
    )
    readings = [f"{celsius:.0f} C"] if celsius else []
    readings += [f"{watts:.0f} of {card.power_limit_w:.0f} W"] if watts and card.power_limit_w else []
    readings += (
        [f"{clock_mhz:.0f} of {card.max_clock_mhz:.0f} MHz"] if clock_mhz and card.max_clock_mhz else []
    )
    return f" ({', '.join(readings)})" if readings else ""


def throttled(case: Case, found: list[Finding]) -> Iterator[Finding | RuledOut]:
    windows = [window for window in case.windows if names.GPU_HEAT_SLOWDOWN in window.gauges]
    if not windows or not case.measured.cards:
        return
    gpu, card, part = case.gpu, case.measured.cards[0], max(1, len(windows) // 3)
    early, late = total(windows[:part], case.pause), total(windows[-part:], case.pause)
    # A card takes a while to heat up, so the last third of the run can be enough.
    seen = case.whole if max(_slowdowns(case.whole, card)) >= _SUSTAINED_SHARE else late
    heat, power = _slowdowns(seen, card)
    if max(heat, power) < _SUSTAINED_SHARE or seen.gauges[names.GPU_HEAT_SLOWDOWN].count < 4:
        if max(heat, power, *_slowdowns(case.whole, card)) < 0.1:
            yield RuledOut("throttled", f"no slowdown for heat or power{_readings(case.whole, card)}")
        return
    first_mhz, last_mhz, mean_mhz = (w.mean(names.GPU_CLOCK_MHZ) or 0.0 for w in (early, late, case.whole))
    cure = None
    if gpu and mean_mhz and card.max_clock_mhz:
        lost = max(0.0, 1 - mean_mhz / (_USUAL_CLOCK_SHARE * card.max_clock_mhz))
        # Faster kernels gain little on a GPU that waits for each launch.
        lost *= max(0.0, 1 - gpu.host_idle_s / max(gpu.working_s, 1e-9))
        cure = Cure(step_s={phase: lost * gpu.busy_s[phase] for phase in COMPUTE_PHASES}, doubt=2.0)
    since = "" if seen is case.whole else f" since step {late.first_step:,}"
    yield Finding(
        "throttled",
        "compute",
        f"The GPU is slowed down by {'heat' if heat >= power else 'its power supply or limit'}",
        f"The driver has cut its clock {max(heat, power):.0%} of the time{since}{_readings(seen, card)}.",
        "Improve its cooling: fans, dust, and room between cards."
        if heat >= power
        else "Check its power cables and supply, and its limit in `nvidia-smi -q -d POWER`.",
        cure,
        replaces=frozenset({"slowing-down"} if last_mhz < 0.85 * first_mhz else ()),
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

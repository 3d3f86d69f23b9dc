"""GPU memory that is unused, wasted or about to run out."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator

from ..._records import names
from ..._records.advice import RuledOut
from ..._records.measurements import Measurements, MemoryMark
from ..._records.units import count, duration, size
from ..._records.window import Gauge
from .. import what_if, wording
from ..case import Case
from ..findings import Finding, has
from ..gpu_time import HOST_PHASES
from .host_lines import GPU_HOST_BOUND_SHARE

_USABLE_SHARE = 0.85
_NEARLY_FULL_SHARE = 0.9
_SPIKE_RATIO = 1.5
# A lower peak stands in the way of no batch size.
_LEAST_PEAK_SHARE = 1 / 3
_OFTEN_RETRIES_A_STEP = 0.02


def small_batch(case: Case, found: list[Finding]) -> Iterator[Finding | RuledOut]:
    gpu, memory, whole = case.gpu, case.measured.gpu_memory, case.whole
    resting = whole.mean(names.RESTING_BYTES)
    if (
        gpu is None
        or memory is None
        or resting is None
        or gpu.host_idle_s < GPU_HOST_BOUND_SHARE * case.total_s
    ):
        return
    peak = memory.peak.allocated_bytes
    foreign = max(
        0.0, (whole.mean(names.GPU_USED_BYTES) or 0.0) - (whole.mean(names.RESERVED_BYTES) or math.inf)
    )
    room = (_USABLE_SHARE * memory.total_bytes - foreign - resting) / max(peak - resting, 0.02 * peak)
    usage = f"{size(peak)} of {size(memory.total_bytes)}"
    if room < 1.5:
        yield RuledOut("small-batch", f"memory peaks at {usage}, so the batch can't grow much")
        return
    filling = math.ceil(case.total_s / max(gpu.working_s, case.total_s / 16))
    factor = min(1.5 if room < 2 else int(room), filling)
    # Launches cost the same for any batch. Kernels, loading and per-sample Python grow with it.
    growing_s = sum(sum(f.cure.host_s.values()) for f in found if f.cure and f.sites)
    launching_s = max(0.0, gpu.host_idle_s - growing_s)
    after_s = case.total_s - launching_s * (1 - 1 / factor)
    after_s = max(gpu.working_s, after_s - min(gpu.working_s, launching_s) * (1 - 1 / factor))
    phases = gpu.idle_s
    cure = what_if.Cure(
        host_s={p: (case.total_s - after_s) * phases[p] / gpu.host_idle_s for p in HOST_PHASES}, doubt=2
    )
    general = next((f for f in found if f.code == "host-bound" and not f.sites), None)
    # Where a larger batch cures most of it, it takes the place of the general advice, and passes that on.
    cures = general is not None and case.total_s - after_s >= 0.7 * launching_s
    instead = ' To keep the batch, try `torch.compile(model, mode="reduce-overhead")`.' if cures else ""
    feed = case.train_feed
    batch_size = feed.loader.batch_size if feed else None
    larger = int(batch_size * factor) if batch_size else None
    argument = "per_device_train_batch_size" if case.setup.framework == "transformers" else "batch_size"
    yield Finding(
        "small-batch",
        "host",
        f"The batch could be {factor:g} times as large",
        f"The GPU waits for the host {wording.share_of_step(case, gpu.host_idle_s)}, and memory peaks at "
        f"{usage}. Launching a larger batch takes the host no longer. The gain is in samples a second.",
        (f"Set `{argument}={larger}`" if larger else f"Make batches {factor:g} times as large")
        + f", and tune the learning rate again. {wording.CHANGES_RESULTS}{instead}",
        cure,
        wording.loader_change(batch_size=larger) if larger else {},
        feed.name if feed else None,
        general.locations if general else [],
        may_warn=cures,
        replaces=frozenset({"host-bound"} if cures and "small-batch" not in case.measured.ignore else ()),
    )


def out_of_memory(measured: Measurements) -> Finding | None:
    """Needs no steady steps: the very first batch can be the one that fails."""
    if measured.out_of_memory_shapes is None:
        return None
    memory = measured.gpu_memory
    peak = (
        f" Memory had peaked at {size(memory.peak.allocated_bytes)} of {size(memory.total_bytes)}."
        if memory
        else ""
    )
    step = measured.startup.steps + sum(window.steps for window in measured.windows)
    shapes = (
        f"had the shapes `{measured.out_of_memory_shapes}`" if measured.out_of_memory_shapes else "is unknown"
    )
    return Finding(
        "memory-spikes",
        None,
        "The run ran out of memory",
        f"The last batch, near step {step:,}, {shapes}.{peak}",
        "If that batch is unusually large, cap the length of samples or batch by total length. "
        f"Otherwise halve the batch, and accumulate gradients over two. {wording.CHANGES_RESULTS}",
        severity="critical",
    )


def _peaks_at_startup(case: Case, peak: MemoryMark, working: Gauge) -> bool:
    """The peak can't be reset, so one that every step reaches looks the same. It is just not as high."""
    if peak.step >= case.measured.startup.steps + 10:
        return False
    resting, reserved = (case.whole.gauges.get(n) for n in (names.RESTING_BYTES, names.RESERVED_BYTES))
    if resting is None or reserved is None or peak.allocated_bytes < _SPIKE_RATIO * working.peak:
        return False
    # Gradients and the optimizer's temporaries come on top of what is held when backward starts.
    margin = 1.2 if case.setup.cudnn_benchmark else 2.0
    return peak.allocated_bytes >= min(1.2 * reserved.peak, margin * (working.peak + resting.peak))


def _has_outliers(case: Case, found: list[Finding], working: Gauge) -> bool:
    resting = case.whole.gauges.get(names.RESTING_BYTES)
    growing = resting is not None and resting.peak - resting.mean > 0.5 * (working.peak - working.mean)
    return working.peak >= _SPIKE_RATIO * working.mean and not growing and not has(found, "memory-growth")


def memory_spikes(case: Case, found: list[Finding]) -> Iterator[Finding]:
    memory, working = case.measured.gpu_memory, case.whole.gauges.get(names.WORKING_BYTES)
    if memory is None or working is None or working.count < 10:
        return
    peak = memory.peak
    if peak.allocated_bytes < _LEAST_PEAK_SHARE * memory.total_bytes or out_of_memory(case.measured):
        return
    if _peaks_at_startup(case, peak, working):
        title, source = "Start-up sets the peak of GPU memory", f"The peak came in step {peak.step:,}."
        fix = 'Free what start-up leaves on the GPU, and load checkpoints with `map_location="cpu"`.'
        if case.setup.cudnn_benchmark:
            fix = "Set `torch.backends.cudnn.benchmark = False`: its trials of algorithms take that memory."
    elif _has_outliers(case, found, working):
        batches = [f"step {m.step:,}" + (f" with `{m.shapes}`" if m.shapes else "") for m in memory.largest]
        title = "A few outlier batches set the peak of GPU memory"
        source = f"The largest were {'; '.join(batches)}."
        fix = f"Cap the length of samples, or batch by total length. {wording.CHANGES_RESULTS}"
    else:
        return
    yield Finding(
        "memory-spikes",
        None,
        title,
        f"A usual step holds {size(working.mean)}, but the peak is {size(peak.allocated_bytes)} of "
        f"{size(memory.total_bytes)}. {source}",
        f"{fix} The usual batch can then be larger.",
        severity="warning" if working.peak >= _NEARLY_FULL_SHARE * memory.total_bytes else "info",
    )


def _allocator_setting(case: Case) -> str:
    """Before torch 2.1 `expandable_segments` is an error, and on Windows it does nothing."""
    old = re.match(r"1\.|2\.0\.", case.setup.versions.get("torch", ""))
    return "max_split_size_mb:128" if old or "Windows" in case.machine.system else "expandable_segments:True"


def memory_pressure(case: Case, found: list[Finding]) -> Iterator[Finding]:
    memory, reserved = case.measured.gpu_memory, case.whole.gauges.get(names.RESERVED_BYTES)
    if memory is None or reserved is None:
        return
    retries = case.whole.allocator_retries
    retrying = sum(window.allocator_retries > 0 for window in case.windows) >= 2 and retries >= 3
    # With room to spare, a cache that fills the card and is emptied now and then does no harm.
    peak_share = memory.peak.allocated_bytes / max(1, memory.total_bytes)
    urgent = retrying and (peak_share >= _NEARLY_FULL_SHARE or retries >= _OFTEN_RETRIES_A_STEP * case.steps)
    fragmented = (
        memory.fragmented_bytes >= 0.2 * reserved.peak and reserved.peak >= _USABLE_SHARE * memory.total_bytes
    )
    if reserved.peak > 1.02 * memory.total_bytes:
        yield Finding(
            "memory-pressure",
            "compute",
            "GPU memory is spilling into system memory",
            f"torch holds {size(reserved.peak)} on a card of {size(memory.total_bytes)}. The rest is "
            "reached over PCIe, which is many times slower, while utilization still reads high.",
            f"Make the batch smaller, and accumulate gradients to make up for it. {wording.CHANGES_RESULTS}",
            severity="critical",
        )
    elif urgent or (peak_share >= 0.6 and (retrying or fragmented)):
        evidence = f"torch holds {size(reserved.peak)} of {size(memory.total_bytes)}, and "
        evidence += f"{size(memory.fragmented_bytes)} of that is in gaps between tensors."
        if retrying:
            evidence += (
                f" It ran out {count(retries, 'time')} in {duration(case.whole.wall_s)}, and each time "
            )
            evidence += "stopped the GPU to empty its cache and try again."
        setting = _allocator_setting(case)
        tried = any(setting in value for value in case.setup.variables.values())
        fix = f"Set `PYTORCH_CUDA_ALLOC_CONF={setting}` before Python starts."
        yield Finding(
            "memory-pressure",
            None,
            "GPU memory is close to running out",
            evidence,
            f"Make the batch a little smaller. {wording.CHANGES_RESULTS}" if tried else fix,
            change={} if tried else {"env": {"PYTORCH_CUDA_ALLOC_CONF": setting}},
            severity="warning" if urgent else "info",
        )

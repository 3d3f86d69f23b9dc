"""Work that Python or torch does behind the script's back."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from ..._records.advice import Change, RuledOut
from ..._records.names import BACKWARD, COMPUTE_PHASES, FORWARD, OTHER
from ..._records.units import count, duration
from ..._records.window import total
from .. import wording
from ..case import Case
from ..findings import Finding, claimed_sites, has
from ..gpu_time import HOST_PHASES
from ..lines import Line, by_phase, locations, seconds_of, step_lines
from ..what_if import Cure

# Anomaly detection checks each gradient for NaN, which samples can't see inside backward.
_NAN_CHECK_S = 45e-6
_LEAST_PAIRS = 5
_LEAST_PADDING_SHARE = 0.2
_PADDING_WARNING_SHARE = 0.4
_PADDING_LEFT_BY_BUCKETS = 0.08
# Launching an operation and its backward takes this long, whatever its size.
_FIXED_A_NODE_S = 30e-6


def _in_call(case: Case, call: str) -> list[Line]:
    return [line for line in case.lines if line.site.call == call]


def _spread_like(lines: list[Line], seconds: float, default_phase: str) -> dict[str, float]:
    """An exactly timed cost, divided among phases as its samples are."""
    sampled_s = seconds_of(lines)
    return (
        {p: s * seconds / sampled_s for p, s in by_phase(lines).items()}
        if sampled_s
        else {default_phase: seconds}
    )


def _over_compute(case: Case, seconds: float) -> dict[str, float]:
    phases = (FORWARD, BACKWARD)
    whole_s = max(sum(case.step_s[phase] for phase in phases), 1e-12)
    return {phase: seconds * case.step_s[phase] / whole_s for phase in phases}


def gc_pauses(case: Case, found: list[Finding]) -> Iterator[Finding | RuledOut]:
    cost_s = case.recurring_s(lambda window: window.gc_s)
    if cost_s < 0.03 * case.total_s:
        yield RuledOut("gc-pauses", f"garbage collection takes {wording.share_of_step(case, cost_s)}")
        return
    lines, manual = _in_call(case, "gc"), case.whole.manual_gc_s > 0.5 * case.whole.gc_s
    # A loop that makes thousands of tensors sets the collector off, and is then the one cause.
    claimed = claimed_sites(found)
    unclaimed = [line for line in lines if line.key not in claimed]
    cost_s, lines = cost_s * (seconds_of(unclaimed) / seconds_of(lines) if lines else 1), unclaimed
    # Time in a loader or in validation is only sampled, and a cure counts it as the step's.
    saved_s = _spread_like([line for line in lines if line.phase in HOST_PHASES], cost_s, OTHER)
    yield Finding(
        "gc-pauses",
        "host",
        f"`gc.collect()` {case.held_up}" if manual else f"Garbage collection {case.held_up}",
        f"Python's garbage collector stops everything for {wording.share_of_step(case, cost_s)}.",
        "Remove the call, or make it once an epoch. Tensors are freed without it."
        if manual
        else "Call `gc.freeze()` once the model and the data are built, and `gc.set_threshold(50_000)`. "
        "The collector then skips what lives for the whole run, and runs less often.",
        Cure(host_s=saved_s),
        locations=locations(lines),
        sites=frozenset(line.key for line in lines),
    )


def debug_mode(case: Case, found: list[Finding]) -> Iterator[Finding]:
    modes, gpu = case.setup.debug_modes, case.gpu
    if "anomaly" in modes:
        lines, nodes = _in_call(case, "anomaly"), case.whole.graph_nodes / case.steps
        # Keeping each stack is C code that holds the GIL, which the line's own operations don't.
        places = {line.place for line in lines}
        rest = [line for line in case.lines if line.place in places and line.site.call is None]
        lines += [replace(line, seconds=line.seconds * min(1.0, 1.25 * line.interpreter)) for line in rest]
        saved_s = by_phase(lines)
        saved_s[BACKWARD] = min(nodes * _NAN_CHECK_S, 0.7 * case.host_s[BACKWARD])
        lightning = case.setup.framework == "lightning"
        yield Finding(
            "debug-mode",
            "host",
            "Anomaly detection is on",
            "It notes the Python stack behind every operation and checks every gradient, which takes about "
            f"{wording.share_of_step(case, sum(saved_s.values()))}.",
            f"Remove {'`detect_anomaly=True` from the Trainer, and any ' * lightning}"
            "`torch.autograd.set_detect_anomaly(True)`.",
            Cure(host_s=saved_s, doubt=2.0),
            {"trainer": {"detect_anomaly": False}} if lightning else {},
            severity=None if sum(saved_s.values()) > 0.05 * case.total_s else "info",
            sites=frozenset(line.key for line in lines),
        )
    if "launch-blocking" in modes and gpu:
        # Without it, the host and the GPU work at the same time.
        share = min(1.0, gpu.working_s / max(gpu.host_idle_s, 1e-12))
        yield Finding(
            "debug-mode",
            "host",
            "`CUDA_LAUNCH_BLOCKING=1` is set",
            "The host waits for every operation to end before it starts the next, so the two never overlap.",
            "Unset `CUDA_LAUNCH_BLOCKING`.",
            Cure(host_s={p: share * gpu.idle_s[p] for p in HOST_PHASES}) if gpu.has_utilization else None,
            {"env": {"CUDA_LAUNCH_BLOCKING": "0"}},
        )
    if "profiler" in modes:
        yield Finding(
            "debug-mode",
            "host",
            "A profiler has been on all along",
            "torch's profiler records every operation, which takes time and ever more memory. "
            "No step ran without it, so its cost can't be measured.",
            "Remove the profiler, or give it a `schedule` of a few steps.",
        )


def recompilation(case: Case, found: list[Finding]) -> Iterator[Finding]:
    # A second compilation for dynamic shapes, and another for validation, are normal.
    if sum(window.compiles > 0 for window in case.windows) < 3:
        return
    lines, cost_s = _in_call(case, "compile"), case.whole.compile_s / case.steps
    last = max(window.first_step for window in case.windows if window.compiles)
    yield Finding(
        "recompilation",
        "host",
        "`torch.compile` keeps compiling",
        f"It has compiled {count(case.whole.compiles, 'time')} since start-up, last near step {last:,}, "
        f"for {duration(case.whole.compile_s)} in all.",
        "Run once with `TORCH_LOGS=recompiles` to see what changes. For changing shapes, pass "
        "`dynamic=True` or pad to a few sizes. For a changing Python number, pass a tensor.",
        Cure(host_s=_spread_like(lines, cost_s, FORWARD)),
        locations=locations(lines),
        sites=frozenset(line.key for line in lines),
    )


def _lines_of_new_shapes(case: Case, cost_s: float) -> list[Line]:
    """Those that cost far less where no shape is new. Without such a stretch, the one nearest the cost."""
    lines = [line for line in case.lines if line.group == FORWARD]
    calm = total([w for w in case.windows if not (w.shapes and w.shapes.new_steps)], case.pause)
    if calm.steps < _LEAST_PAIRS:
        return sorted(lines, key=lambda line: abs(line.seconds - cost_s))[:1]
    calm_s = {
        line.key: line.seconds for line in step_lines(calm, case.measured.sites) if line.group == FORWARD
    }
    return [line for line in lines if calm_s.get(line.key, 0.0) < 0.5 * line.seconds and line.samples > 2]


def varying_shapes(case: Case, found: list[Finding]) -> Iterator[Finding | RuledOut]:
    shapes = case.whole.shapes
    if shapes is None or shapes.new_steps < _LEAST_PAIRS or has(found, "recompilation"):
        return
    tuning = case.setup.cudnn_benchmark and not case.on_cpu
    change: Change = {"torch": {"backends.cudnn.benchmark": False}} if tuning else {}
    fix = "Pad each batch to one of a few lengths, such as multiples of 64."
    fix = (
        f"Set `torch.backends.cudnn.benchmark = False`, which stops tuning for each new shape. Or: {fix}"
        if tuning
        else fix
    )
    if shapes.pairs < _LEAST_PAIRS:
        if tuning and shapes.new_steps > 0.5 * case.steps:
            evidence = (
                f"{shapes.new_steps:,} of {case.steps:,} steps had a new input shape, and cuDNN tunes itself "
            )
            evidence += "for each. Too few shapes came back to measure the cost."
            yield Finding(
                "varying-shapes",
                "host",
                "cuDNN tunes itself for ever new shapes",
                evidence,
                fix,
                None,
                change,
            )
        return
    new_s, repeat_s = shapes.new_s / shapes.pairs, shapes.repeat_s / shapes.pairs
    comparison = (
        f"{duration(new_s)} with a new input shape, and {duration(repeat_s)} when that shape comes again"
    )
    if shapes.slower_pairs < 0.7 * shapes.pairs or new_s < 1.3 * repeat_s:
        if new_s < 1.15 * repeat_s:
            yield RuledOut("varying-shapes", f"a step computes for {comparison}")
        return
    cost_s = min((new_s - repeat_s) * shapes.new_steps / case.steps, 0.95 * case.compute_s)
    lines = _lines_of_new_shapes(case, cost_s)
    yield Finding(
        "varying-shapes",
        "host",
        f"Steps with a new input shape take {new_s / repeat_s:.1f} times as long",
        f"A step computes for {comparison}. {shapes.new_steps:,} of {case.steps:,} steps had a new shape, "
        "which is why the first epoch is the slowest.",
        fix,
        Cure(step_s=_over_compute(case, cost_s), doubt=1.5),
        change,
        locations=locations(lines, most=3),
        sites=frozenset(line.key for line in lines),
    )


def padding_waste(case: Case, found: list[Finding]) -> Iterator[Finding | RuledOut]:
    feed = case.train_feed
    padding = feed.totals.padding if feed else None
    if feed is None or padding is None or padding.count < 3:
        return
    if padding.mean < _LEAST_PADDING_SHARE:
        yield RuledOut("padding-waste", f"{padding.mean:.0%} of a batch is padding")
        return
    work_s = (
        case.step_s[FORWARD]
        + case.step_s[BACKWARD]
        - sum(sum(f.cure.host_s.values()) for f in found if f.cure)
    )
    work_s -= _FIXED_A_NODE_S * case.whole.graph_nodes / case.steps
    if case.gpu:  # smaller kernels don't help a GPU that waits for each launch
        work_s = sum(case.gpu.busy_s[phase] for phase in COMPUTE_PHASES) - case.gpu.host_idle_s
    saved_s = max(0.0, work_s) * (1 - (1 - padding.mean) / (1 - _PADDING_LEFT_BY_BUCKETS))
    yield Finding(
        "padding-waste",
        "compute",
        f"{padding.mean:.0%} of each batch is padding",
        f"By the batches' own masks or lengths, about {wording.share_of_step(case, saved_s)} is spent on "
        "padding.",
        "Batch samples of like length together with a bucketing sampler, and pad only to the batch's "
        f"longest. {wording.CHANGES_RESULTS}",
        Cure(step_s=_over_compute(case, saved_s), doubt=2.0),
        target=feed.name,
        may_warn=padding.mean >= _PADDING_WARNING_SHARE,
    )

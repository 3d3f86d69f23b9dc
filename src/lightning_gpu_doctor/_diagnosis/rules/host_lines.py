"""Lines in the step that keep the training thread from launching work."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace

from ..._records.advice import RuledOut
from ..._records.measurements import Site
from ..._records.names import BACKWARD, FORWARD, OTHER, PHASES, TRANSFER
from ..._records.units import duration
from .. import wording
from ..case import Case
from ..findings import Finding, claimed_sites, has
from ..gpu_time import HOST_PHASES
from ..lines import Line, by_phase, locations, seconds_of
from ..what_if import Cure

_NUMERIC_SOURCE = re.compile(r"\b(np|numpy|scipy|sklearn|librosa|cv2|pd)\.")
_NUMERIC_LIBRARY = re.compile(r"(numpy|scipy|sklearn|librosa|pandas|numba|PIL|matplotlib)/")
_DRIVES_TORCH = re.compile(r"backward\(|\.step\(|zero_grad\(|clip_grad")
_PLAINLY_BLOCKS = re.compile(r"sleep\(|open\(|\.(read|write|get|post|recv|join|wait|result)\(|subprocess")
# Pure Python holds the GIL in nearly every sample. Loops of tiny operations hold it in 20 to 70%.
_PURE_PYTHON_SHARE = 0.85
_BLOCKED_SHARE = 0.7
_LEAST_SAMPLES = 4
_LEAST_NODES = 300
_MOST_A_SMALL_OPERATION_S = 60e-6
_MOST_BACKWARD_OVER_FORWARD = 2.5
GPU_HOST_BOUND_SHARE = 0.2


def unclaimed_lines(case: Case, found: list[Finding]) -> list[Line]:
    """The lines in a step that no rule has accounted for."""
    claimed = claimed_sites(found)
    return [line for line in case.lines if line.group in HOST_PHASES and line.key not in claimed]


def _mean(lines: list[Line], share: Callable[[Line], float]) -> float:
    return sum(line.seconds * share(line) for line in lines) / max(seconds_of(lines), 1e-12)


def _grouped(lines: list[Line], key: Callable[[Line], object]) -> list[list[Line]]:
    groups = defaultdict(list)
    for line in lines:
        groups[key(line)].append(line)
    return list(groups.values())


def _keys(lines: list[Line]) -> frozenset[str]:
    return frozenset(line.key for line in lines)


def frequent_sync(case: Case, found: list[Finding]) -> Iterator[Finding | RuledOut]:
    claimed = claimed_sites(found)
    lines = [line for line in case.lines if line.phase in HOST_PHASES and line.key not in claimed]
    emptying = [line for line in lines if line.site.call == "empty_cache"]
    reads = [line for line in lines if line.site.call == "read"]
    if case.on_cpu:  # nothing is waited for here, so a line that only computes before it reads is innocent
        reads = [line for line in reads if line.group in PHASES and line.interpreter + line.brief >= 0.5]
    loops = {line.place for line in reads if line.site.loop}
    reads += [line for line in lines if line.place in loops and line not in reads]
    cost_s = seconds_of(reads + emptying)
    if case.gpu:
        if not case.gpu.has_utilization and min(cost_s, case.gpu.unknown_s) >= 0.03 * case.total_s:
            return  # events alone can't tell whether the GPU idles after them
        # While the host waits in a read, the GPU works. The loss is the idling that follows.
        cost_s = min(cost_s, case.gpu.host_idle_s)
    elif not case.on_cpu:
        return
    if cost_s < 0.03 * case.total_s or sum(line.samples for line in reads + emptying) < _LEAST_SAMPLES:
        if sum(line.samples for line in case.lines) >= 50:
            cost = (
                f"{cost_s / case.total_s:.0%} of the step"
                if cost_s >= 0.01 * case.total_s
                else "under 1% of the step"
            )
            yield RuledOut("frequent-sync", f"`.item()` and other host reads cost {cost}")
        return
    if seconds_of(emptying) > seconds_of(reads):
        title, fix = (
            "`empty_cache()` runs in the step",
            "Remove the call. torch reuses cached memory by itself.",
        )
    else:
        title = (
            "Reading values back stalls the GPU" if case.gpu else "Reading values one by one slows the step"
        )
        fix = (
            "Keep values as tensors, and read them all at once when you log, every 50 steps or so. "
            "Take `.item()`, `.cpu()` and `.tolist()` out of loops."
        )
    evidence = f"These lines take {wording.share_of_step(case, seconds_of(reads + emptying))}."
    saved_s = by_phase(reads + emptying)
    if case.gpu:
        evidence += f" Each waits until the GPU has finished, which then idles for {duration(cost_s)} in all."
        idle_s = case.gpu.idle_s
        saved_s = {phase: cost_s * idle_s[phase] / case.gpu.host_idle_s for phase in HOST_PHASES}
    yield Finding(
        "frequent-sync",
        "host",
        title,
        evidence,
        fix,
        Cure(host_s=saved_s, doubt=1.5),
        locations=locations(reads + emptying),
        sites=_keys(reads + emptying),
    )


def _is_small_operations(case: Case, loop: list[Line]) -> bool:
    loop = [line for line in loop if line.site.call != "gc"]
    held, samples = _mean(loop, lambda line: line.interpreter), sum(line.samples for line in loop)
    quick = held + _mean(loop, lambda line: line.brief)
    numeric = seconds_of(filter(_is_numeric, loop)) > 0.5 * seconds_of(loop)
    if held >= _PURE_PYTHON_SHARE or samples < 2 * _LEAST_SAMPLES or numeric:
        return False
    nodes = case.whole.graph_nodes / case.steps
    if nodes >= _LEAST_NODES and seconds_of(loop) / nodes <= _MOST_A_SMALL_OPERATION_S:
        return quick >= 0.5
    return samples >= 3 * _LEAST_SAMPLES and quick >= 0.7  # they make no graph, or can't be counted


def tiny_ops(case: Case, found: list[Finding]) -> Iterator[Finding]:
    lines = [
        line for line in unclaimed_lines(case, found) if line.group in (FORWARD, OTHER) and line.site.loop
    ]
    lines = [line for line in lines if not (line.place and "gc.collect" in line.place.source)]
    loops = _grouped(lines, lambda line: line.site.loop and (line.site.loop.file, line.site.loop.function))
    guilty = [line for loop in loops if _is_small_operations(case, loop) for line in loop]
    if not guilty:
        return
    saved_s, nodes, claimed = by_phase(guilty), case.whole.graph_nodes / case.steps, claimed_sites(found)
    forward_s, operations = saved_s.get(FORWARD, 0.0), "Small operations in a loop"
    if nodes >= _LEAST_NODES and forward_s:
        # Samples in backward see only `loss.backward()`, so its time is divided as forward's is.
        others_s = seconds_of(line for line in case.lines if line.group == FORWARD and line.key in claimed)
        ratio = case.host_s[BACKWARD] / max(case.host_s[FORWARD] - others_s, forward_s)
        backward_s = forward_s * min(_MOST_BACKWARD_OVER_FORWARD, 1.15 * ratio)
        saved_s[BACKWARD] = min(backward_s, 0.95 * case.host_s[BACKWARD])
        operations = f"About {round(nodes, -2):,.0f} small operations a step"
    backward = f", counting {duration(saved_s[BACKWARD])} of backward" if BACKWARD in saved_s else ""
    in_loops = [replace(line, site=_at_loop(line)) for line in guilty]
    places = locations(in_loops)
    yield Finding(
        "tiny-ops",
        "host",
        f"A loop of tiny operations in `{places[0].function}`",
        f"{operations} cost {wording.share_of_step(case, sum(saved_s.values()))}{backward}. "
        "Starting each takes longer than its arithmetic.",
        "Replace the loop by operations on the whole batch or sequence (such as `nn.GRU` for a loop over "
        "`nn.GRUCell`), or compile it with `torch.compile`.",
        Cure(host_s=saved_s, doubt=2.0),
        locations=places,
        sites=_keys(guilty),
    )


def _at_loop(line: Line) -> Site:
    """The line in the loop is the one to change, not a layer's `forward` that it calls."""
    site = line.site
    in_library = site.library is not None and site.loop is not None and site.loop.file == site.library.file
    return Site(site.user, site.loop) if in_library else Site(site.loop)


def _is_numeric(line: Line) -> bool:
    user, library = line.site.user, line.site.library
    return bool(
        (user and _NUMERIC_SOURCE.search(user.source)) or (library and _NUMERIC_LIBRARY.match(library.file))
    )


def _sure(lines: list[Line], share: Callable[[Line], float], least: float) -> list[Line]:
    """Lines that are nearly always in one state. A few samples prove that only beside a line with many."""
    sure = []
    for function in _grouped(lines, lambda line: line.place and (line.place.file, line.place.function)):
        places = _grouped(function, lambda line: line.place)
        likely = [place for place in places if _mean(place, share) >= least - 0.1]
        counts = [sum(line.samples for line in place) for place in likely if _mean(place, share) >= least]
        if max(counts, default=0) >= _LEAST_SAMPLES or sum(counts) >= 3 * _LEAST_SAMPLES:
            sure += [line for place in likely for line in place]
    return sure


def _wasteful_lines(case: Case, found: list[Finding]) -> dict[str, list[Line]]:
    lines = [
        line
        for line in unclaimed_lines(case, found)
        if line.place and line.site.call in (None, "lock") and not _DRIVES_TORCH.search(line.place.source)
        if line.site.user
        or not line.place.file.startswith(("lightning", "pytorch_l", "accelerate", "transformers/trainer"))
    ]
    numeric = [line for line in lines if _is_numeric(line)]
    numeric = numeric if sum(line.samples for line in numeric) >= _LEAST_SAMPLES else []
    lines = [line for line in lines if not _is_numeric(line)]
    python = _sure(lines, lambda line: line.interpreter, _PURE_PYTHON_SHARE)
    blocking = _sure(
        [line for line in lines if line not in python], lambda line: line.blocked, _BLOCKED_SHARE
    )
    if case.cpu_rate("runqueue_s") > 0.1 or case.setup.data_parallel_cards or not (case.on_cpu or case.gpu):
        # A torch call then sleeps too, waiting for its other threads or for the device.
        blocking = [line for line in blocking if line.place and _PLAINLY_BLOCKS.search(line.place.source)]
    return {"Python code": python, "NumPy code": numeric, "blocking calls": blocking}


_FIXES = {
    "Python code": "Rewrite it as a few tensor operations, or move it into the dataset, for workers to run.",
    "NumPy code": "Do it with torch on the training device, or in the dataset, where workers run it.",
    "blocking calls": "Take the call out of the step: make it rarer, or hand it to a background thread.",
}


def host_bound(case: Case, found: list[Finding]) -> Iterator[Finding | RuledOut]:
    kinds = _wasteful_lines(case, found)
    guilty = [line for lines in kinds.values() for line in lines]
    gpu, claimed_s = case.gpu, sum(sum(f.cure.host_s.values()) for f in found if f.cure)
    claimed_s += sum(sum(f.cure.step_s.values()) for f in found if f.cure and f.area == "host")
    unexplained_s = gpu.host_idle_s - claimed_s if gpu else 0.0
    if gpu and has(found, "frequent-sync") and unexplained_s < 0.05 * case.total_s:
        return  # without the reads, the GPU would work through these lines
    if (
        gpu
        and unexplained_s >= GPU_HOST_BOUND_SHARE * case.total_s
        and seconds_of(guilty) < 0.5 * unexplained_s
    ):
        yield _launch_bound(case, found, unexplained_s)
    elif guilty:
        kind = max(kinds, key=lambda name: seconds_of(kinds[name]))
        places = locations(guilty)
        parts = [f"{duration(seconds_of(lines))} in {name}" for name, lines in kinds.items() if lines]
        yield Finding(
            "host-bound",
            "host",
            f"{kind[0].upper()}{kind[1:]} in `{places[0].function}` {case.held_up}",
            f"Of every {duration(case.total_s)} step, the training thread spends {' and '.join(parts)}, "
            "at these lines.",
            _FIXES[kind],
            Cure(host_s=by_phase(guilty), doubt=1.5),
            locations=places,
            sites=_keys(guilty),
        )
    elif (
        gpu
        and not gpu.has_utilization
        and gpu.keeps_up_with_host
        and not has(found, "tiny-ops", "debug-mode")
    ):
        yield _launch_bound(case, found, None)
    elif gpu and gpu.has_utilization and gpu.host_idle_s < GPU_HOST_BOUND_SHARE * case.total_s:
        yield RuledOut(
            "host-bound", f"the GPU waits for Python only {wording.share_of_step(case, gpu.host_idle_s)}"
        )


def _launch_bound(case: Case, found: list[Finding], idle_s: float | None) -> Finding:
    """The host is slow all over, at no line in particular."""
    assert case.gpu is not None
    gpu, nodes = case.gpu, case.whole.graph_nodes / case.steps
    cure = None
    evidence = "The GPU finishes each phase as soon as the host has launched it. Without NVML's utilization, "
    evidence += "its idle time can't be measured."
    if idle_s is not None:
        cure = Cure(host_s={phase: gpu.idle_s[phase] * idle_s / gpu.host_idle_s for phase in HOST_PHASES})
        evidence = f"The GPU computes {duration(gpu.working_s)} and waits for the training thread "
        evidence += f"{wording.share_of_step(case, idle_s)}."
    if nodes:
        evidence += (
            f" One CPU core launches about {float(format(nodes, '.2g')):,.0f} operations a step, and their "
            "backward."
        )
    lines = [line for line in unclaimed_lines(case, found) if line.group not in (BACKWARD, TRANSFER)]
    return Finding(
        "host-bound",
        "host",
        "The GPU waits for one CPU core",
        evidence,
        'Launch fewer and larger operations: try `torch.compile(model, mode="reduce-overhead")`, a fused '
        "optimizer and fused attention. A faster CPU would help too, and a faster GPU would not.",
        cure,
        locations=locations(lines),
    )

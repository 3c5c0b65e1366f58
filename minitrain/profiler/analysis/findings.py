"""What is wrong with a run: each finding has a verdict, its evidence and the next move.

A false alarm costs more than a miss, so each rule asks for a clear margin.
"""

import itertools
import os.path
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from minitrain.profiler.analysis.growth import TensorGrowth, TensorTrend, process_growth
from minitrain.profiler.analysis.peak import Peak, curve, phase_at, total_by
from minitrain.profiler.run.records import Block, Kept, Rank, Step
from minitrain.sizes import format_size

_NOTABLE_SHARE = 0.1  # of the peak
_NOTABLE_BYTES = 2**16
_OWN_PHASES = ("data", "forward", "backward", "optimizer", "other")


@dataclass(frozen=True, slots=True)
class Finding:
    kind: str
    bytes: int | None
    source: str | None
    message: str


def peak_phase(step: Step) -> str | None:
    """The first phase to reach the step's peak: the next one inherits what it left live."""
    return next(
        (n for n, sizes in step.phases.items() if sizes and sizes[0] == step.peak_bytes), None
    )


def steady_steps(steps: Sequence[Step], mode: str) -> list[Step]:
    """The steps since the latest warm-up: a resumed process starts its memory afresh."""
    own = reversed([step for step in steps if step.mode == mode])
    return list(itertools.takewhile(lambda step: not step.warmup, own))[::-1]


def find_all(rank: Rank, peaks: list[Peak]) -> list[Finding]:
    """Growth first, since it ends a run, then what raises the peak."""
    highest = max(peaks, key=lambda peak: (peak.bytes, peak.trace.step), default=None)
    upcasts = {f.source: f for peak in sorted(peaks, key=lambda p: p.bytes) for f in _upcasts(peak)}
    return [
        *_growth(rank),
        *sorted(upcasts.values(), key=lambda finding: -(finding.bytes or 0))[:3],
        *_spike(rank, peaks),
        *_eval_with_grad(rank),
        *(_optimizer_peak(highest) if highest else ()),
        *_fragmentation(rank),
    ]


def short_source(source: str) -> str:
    return os.path.basename(source) if os.path.isabs(source) else source


def _at(source: str | None) -> str:
    return f" at {short_source(source)}" if source else ""


def _notable(size: float, whole: float) -> bool:
    return size >= max(_NOTABLE_BYTES, _NOTABLE_SHARE * whole)


def _growth(rank: Rank) -> Iterator[Finding]:
    train = steady_steps(rank.steps, "train")
    growing, mode = _trend(train), "train"
    if growing is None and rank.steps and rank.steps[-1].mode == "test":
        # An evaluation may gather its outputs, if it lets go of them afterwards.
        test = steady_steps(rank.steps, "test")
        left = rank.end.end_bytes if rank.end and not rank.end.failure else None
        if test and (left is None or left >= (test[-1].end_bytes or 0)):
            growing, mode = _trend(test), "test"
    kept = [trace.kept for trace in reversed(rank.traces) if trace.mode == mode and trace.kept]
    cycle = next((item for items in kept for item in items if item.how == "cycle"), None)
    collected = [step.collected_bytes for step in train if step.collected_bytes]
    if cycle or len(collected) > 1:
        size = cycle.bytes if cycle else sum(collected) // len(train)
        if size >= _NOTABLE_BYTES:
            yield _cycle(cycle, size, max(collected, default=0))
    culprits = next(iter(kept), [])
    leaked = growing and leak(growing, mode, culprits)
    if leaked and (not collected or any(item.entries for item in culprits) or not cycle):
        yield leaked
    elif not growing and (found := process_growth(train, rank.start.device == "cpu")):
        counted = train[-1].end_bytes is not None
        yield Finding(
            "process_growth",
            round(found[1]),
            None,
            f"Process growth: {format_size(found[1])} a step since step {found[0]} or before"
            + (", and it is not tensors" if counted else "")
            + ". Look for NumPy arrays or Python objects that are kept each step, in hooks and "
            "the data set; tracemalloc or memray will name the line.",
        )


def _trend(steps: list[Step]) -> TensorGrowth | None:
    trend = TensorTrend()
    for step in steps:
        trend.add(step)
    return trend.growth()


_LEAK_ADVICE = {
    "view": "Each entry is a view that keeps its whole storage alive: store a .clone() of it.",
    "graph": "Each entry keeps its autograd graph: store .item(), or use torch.no_grad().",
    None: "Store .item() or a summary in place of the tensor, or bound what is kept.",
}


def leak(growth: TensorGrowth, mode: str, kept: Sequence[Kept]) -> Finding | None:
    """The finding for a growth, or None if what was `kept` shows it to be no lasting leak."""
    culprit = next((item for item in kept if item.how != "cycle" and not item.bounded), None)
    if kept and culprit is None:
        return None
    timing, size = growth.timing, growth.bytes_per_step
    if size is None and culprit is not None:
        size = culprit.bytes / timing.interval
    amounts = [format_size(size)] * (size is not None)
    if blocks := growth.blocks_per_step:
        amounts.append(f"{blocks:.3g} block{'s' * (blocks != 1)}")
    message = f"Leak: {' in '.join(amounts)} a step since {'test ' * (mode == 'test')}step "
    message += str(timing.since)
    if culprit is None:
        message += f". No trace caught it: rerun with profiler.trace=[{timing.latest}]."
    else:
        message += f", allocated{_at(culprit.source)}" if culprit.source else ""
        if culprit.holder:
            message += f"{' and' if culprit.source else ','} held by {culprit.holder}"
        if culprit.via and culprit.via != culprit.source:
            message += f", through the result of {short_source(culprit.via)}"
        message += f". {_LEAK_ADVICE[culprit.how]}"
    source = culprit.source if culprit else None
    return Finding("leak", None if size is None else round(size), source, message)


def _cycle(kept: Kept | None, size: int, most: int) -> Finding:
    message = f"Reference cycle: {format_size(size)} a step"
    if kept is not None:
        message += f", allocated{_at(kept.source)}" if kept.source else ""
        message += f" and held by {kept.holder}," if kept.holder else ","
    message += " is freed late, only when the garbage collector runs"
    message += f" (up to {format_size(most)} at once)" if most else ""
    message += ". It is not a lasting leak. Break the cycle with weakref, or del the tensor."
    return Finding("reference_cycle", size, kept.source if kept else None, message)


def _upcasts(peak: Peak) -> Iterator[Finding]:
    """fp32 copies of half-precision tensors, by the line and phase that made them."""
    groups: dict[tuple[str | None, str], list[Block]] = {}
    for block in peak.trace.blocks:
        if block.cast_from and block.start and block.category in _COPIES:
            groups.setdefault((block.source, phase_at(peak.trace, block.start)), []).append(block)
    weights = peak.categories["parameters"]
    for (source, phase), blocks in groups.items():
        if phase == "backward" or not _notable(sum(b.bytes for b in blocks), peak.bytes):
            continue
        size = max(curve(blocks, len(peak.curve)))
        largest = max(blocks, key=lambda block: block.bytes)
        # The copy may be gone by the peak, while the fp32 results that it led to are there.
        heirs = (b for b in peak.blocks if b.dtype == "float32" and b.start >= largest.start)
        at_peak = any(b.bytes == largest.bytes and b.category in _COPIES for b in heirs)
        if not _notable(size, peak.bytes) or not (at_peak or size >= weights):
            continue
        where = f" in {phase}" if phase not in _OWN_PHASES else ""
        advice = (
            "Keep it in half precision, or compute the loss in chunks."
            if phase == "forward"
            else "Cast and reduce one tensor at a time; minitrain.engine.total_norm does for norms."
        )
        yield Finding(
            "upcast",
            size,
            source,
            f"Upcast: {format_size(size)} of fp32 copies of {largest.cast_from} tensors, made"
            f"{_at(source) or f' by {largest.op}'}{where}; that is {size / peak.bytes:.0%} of the "
            f"peak of step {peak.trace.step}. {advice}",
        )


_COPIES = ("activations", "temporaries", "retained")


def _spike(rank: Rank, peaks: list[Peak]) -> Iterator[Finding]:
    steps = [s for s in rank.steps if s.mode == "train" and not s.warmup and s.peak_bytes]
    if len(steps) < 4:
        return
    # Measured over each step's own end, so that a leak does not make the last step a spike.
    rises = [(step.peak_bytes or 0) - (step.end_bytes or 0) for step in steps]
    usual, top = sorted(rises)[int(0.75 * (len(rises) - 1))], max(rises)
    worst = steps[rises.index(top)]
    usual_peak = statistics.median_low(step.peak_bytes or 0 for step in steps)
    excess = (worst.peak_bytes or 0) - usual_peak
    if top < 1.75 * usual or not _notable(min(excess, top - usual), usual_peak):
        return
    alike = [s.step for s, rise in zip(steps, rises, strict=True) if rise > (top + usual) / 2]
    gaps = {after - before for before, after in itertools.pairwise(alike)}
    message = f"Spike: step {worst.step} peaks {format_size(excess)} above the usual "
    message += f"{format_size(usual_peak)}, in {peak_phase(worst)}"
    message += f", and it recurs every {min(gaps)} steps" if len(gaps) == 1 < len(alike) - 1 else ""
    typical = sorted(steps, key=lambda step: step.batch_bytes or 0)[len(steps) // 2]
    traced = next((p for p in peaks if p.trace.step in alike and p.trace.mode == "train"), None)
    made = total_by((b for b in traced.blocks if b.start), lambda b: b.source) if traced else {}
    source = next((line for line in made if line), None)
    if (worst.batch_bytes or 0) > (typical.batch_bytes or 0):
        message += f". Its batch has shape {worst.batch_shape}, against {typical.batch_shape}. "
        message += "Cap the length, or batch by tokens."
    else:
        message += f". Its batch has the usual shape, {worst.batch_shape}. "
        message += (
            f"Most of it is allocated{_at(source)}."
            if source
            else f"Rerun with profiler.trace=[{worst.step}] to see what it is."
        )
    yield Finding("spike", excess, source, message)


def _eval_with_grad(rank: Rank) -> Iterator[Finding]:
    graphs = [step.eval_graph for step in rank.steps if step.eval_graph]
    if graphs:
        source, size = max(graphs, key=lambda graph: graph[1] or 0)
        yield Finding(
            "eval_with_grad",
            size,
            source,
            f"Evaluation with gradients on: the model is called{_at(source)} in eval mode, and "
            f"keeps {format_size(size) if size else 'its activations'} for a backward that never "
            "comes. Run it under torch.no_grad().",
        )


def _optimizer_peak(peak: Peak) -> Iterator[Finding]:
    scratch = [
        block
        for block in peak.blocks
        if block.category == "temporaries" and phase_at(peak.trace, block.start) == "optimizer"
    ]
    size = sum(block.bytes for block in scratch)
    if peak.phase == "optimizer" and _notable(size, peak.bytes):
        foreach = any("_foreach" in (block.op or "") for block in scratch)
        yield Finding(
            "optimizer_peak",
            size,
            scratch[0].source,
            f"The optimizer sets the peak: {format_size(size)} of temporaries, apart from its "
            f"{format_size(peak.categories['optimizer_state'])} of state. Give it fused=True"
            + (", or foreach=False." if foreach else ", if it has that option."),
        )


def _fragmentation(rank: Rank) -> Iterator[Finding]:
    failure = rank.end and rank.end.failure
    allocated = [step.peak_bytes or 0 for step in rank.steps]
    reserved = [step.reserved_bytes or 0 for step in rank.steps]
    if failure:
        allocated.append(failure.live_bytes or 0)
        reserved.append(failure.reserved_bytes or 0)
    held, used = max(reserved, default=0), max(allocated, default=0)
    if held - used > max(256 * 2**20, used / 3):
        yield Finding(
            "fragmentation",
            held - used,
            None,
            f"Fragmentation: CUDA reserved {format_size(held)}, but tensors never took more than "
            f"{format_size(used)}. Set PYTORCH_ALLOC_CONF=expandable_segments:True, or pad "
            "batches to a few fixed shapes.",
        )

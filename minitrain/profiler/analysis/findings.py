"""What is wrong with a run: each finding has a verdict, its evidence and the next move.

A false alarm costs more than a miss, so each rule asks for a clear margin.
"""

import itertools
import operator
import statistics
from collections.abc import Iterator

from minitrain.profiler.analysis.buildup import find_buildup
from minitrain.profiler.analysis.finding import OWN_PHASES, Finding, at, notable, step_name
from minitrain.profiler.analysis.leaks import find_growth
from minitrain.profiler.analysis.peak import Peak, curve, module_label, phase_at, run_peak, total_by
from minitrain.profiler.run.records import Block, Rank, Step, peak_phase
from minitrain.sizes import format_size

_COPIES = ("activations", "temporaries", "retained")
_SPIKE = 1.75  # times the usual rise
_LEAST_STEPS = 3  # to tell what is usual
_LEVEL = 0.75  # share of the steps since a rise that must have it; a short batch may not
_LONGER = 1.15  # a batch that is less far above the usual cannot make a spike, even squared


def find_all(rank: Rank, peaks: list[Peak]) -> list[Finding]:
    """Growth first, since it ends a run, then what raises the peak."""
    highest = max(peaks, key=lambda peak: (peak.bytes, peak.trace.step), default=None)
    copies = _copies(sorted(_worth_lowering(rank, peaks), key=lambda peak: peak.bytes))
    upcasts = {finding.source: finding for peak, own in copies for finding in _upcasts(peak, own)}
    growth = list(find_growth(rank))
    in_cycles = any(finding.kind == "reference_cycle" for finding in growth)
    leaks = {finding.source for finding in growth if finding.kind == "leak"}
    buildups = [] if in_cycles else [f for f in find_buildup(rank) if f.source not in leaks]
    return [
        *growth,
        *buildups,
        *sorted(upcasts.values(), key=lambda finding: -(finding.bytes or 0))[:3],
        *_spike(rank, peaks),
        *_eval_with_grad(rank),
        *_unused_gradients(rank, highest),
        *(_optimizer_peak(rank, highest) if highest else ()),
        *_fragmentation(rank),
    ]


def _worth_lowering(rank: Rank, peaks: list[Peak]) -> list[Peak]:
    """Nothing is gained in an evaluation that stays well below training."""
    train = [peak for peak in peaks if peak.trace.mode == "train"]
    training = max((peak.bytes for peak in train), default=0)
    tests = [step.peak_bytes or 0 for step in rank.steps if step.mode == "test"]
    tests += [peak.bytes for peak in peaks if peak.trace.mode == "test"]
    lower = notable(training - max(tests, default=0), training)
    return train if lower and rank.status != "out_of_memory" else peaks


def _copies(peaks: list[Peak]) -> Iterator[tuple[Peak, list[Block]]]:
    """Each trace's fp32 copies of half-precision tensors.

    One that lasts, from a line that casts no more, is left out: it is state, such as an average.
    """
    found = [
        (peak, [b for b in peak.trace.blocks if b.cast_from and b.start and b.category in _COPIES])
        for peak in peaks
    ]
    for peak, copies in found:
        mode, step = peak.trace.mode, peak.trace.step
        later = [own for p, own in found if p.trace.mode == mode and p.trace.step > step]
        again = {block.source for own in later for block in own}
        yield peak, [b for b in copies if b.end is not None or not later or b.source in again]


def _upcasts(peak: Peak, copies: list[Block]) -> Iterator[Finding]:
    """The notable `copies`, by the line and phase that made them."""
    groups: dict[tuple[str | None, str], list[Block]] = {}
    for block in copies:
        groups.setdefault((block.source, phase_at(peak.trace, block.start)), []).append(block)
    weights = peak.categories["parameters"]
    largest_weight = next((b.bytes for b in peak.blocks if b.category == "parameters"), 0)
    for (source, phase), blocks in groups.items():
        if phase == "backward" or not notable(sum(b.bytes for b in blocks), peak.bytes):
            continue
        size = max(curve(blocks, len(peak.curve)))
        largest = max(blocks, key=lambda block: block.bytes)
        # The copy may be gone by the peak, while the fp32 results that it led to are there.
        heirs = [b for b in peak.blocks if b.dtype == "float32" and b.start >= largest.start]
        if not any(b.op == "ToCopyBackward0" and b.source == source for b in peak.trace.blocks):
            # No gradient passes through it, as when Accelerate casts logits after their loss.
            heirs = [b for b in heirs if phase_at(peak.trace, b.start) != "backward"]
        left = {b.bytes for b in heirs if b.category in _COPIES}
        of_weights = size >= weights and (phase != "forward" or max(left, default=0) >= size)
        if not notable(size, peak.bytes) or not (largest.bytes in left or of_weights):
            continue
        single = size == largest.bytes
        if phase == "optimizer" and single and size <= 2 * largest_weight:
            continue  # its own arithmetic on one weight at a time, as in Muon
        where = f" in {phase}" if phase not in OWN_PHASES else ""
        later = [name for start, name in peak.trace.phases if start > largest.start]
        chunk = phase == "other" and later[:1] == ["backward"]  # of a loss, between two backwards
        advice = (
            "If it is for the loss, compute that in chunks; if not, checkpoint that layer, or stay "
            "in half precision where accuracy allows."
            if phase == "forward" or chunk
            else f"Cast and reduce one {'chunk' if single else 'tensor'} at a time; "
            "minitrain.engine.total_norm does for norms."
        )
        yield Finding(
            "upcast",
            size,
            source,
            f"Upcast: {format_size(size)} of fp32 copies of {largest.cast_from} tensors, made"
            f"{at(source) or f' by {largest.op}'}{where}; that is {size / peak.bytes:.0%} of the "
            f"peak of {step_name(peak.trace.step, peak.trace.mode)}. {advice}",
        )


def _spike(rank: Rank, peaks: list[Peak]) -> list[Finding]:
    train = [step for step in rank.steps if step.mode == "train" and step.peak_bytes]
    found = list(_spike_among([step for step in train if not step.warmup], rank, peaks))
    if found and rank.start.resumed_at:  # with other settings, perhaps
        stretches = itertools.groupby(train, key=lambda step: step.warmup)
        steady = [list(steps) for warmup, steps in stretches if not warmup]
        if len(steady[-1]) < _LEAST_STEPS:  # too few to be judged by themselves
            steady[-2:] = [[*itertools.chain(*steady[-2:])]]
        found = [finding for steps in steady for finding in _spike_among(steps, rank, peaks)]
    return sorted(found, key=lambda finding: finding.bytes or 0)[-1:]


def _spike_among(steps: list[Step], rank: Rank, peaks: list[Peak]) -> Iterator[Finding]:
    if len(steps) < _LEAST_STEPS:
        return
    # Measured over a step's start and end, so that neither a leak nor a late free is a spike.
    ends = [step.end_bytes or 0 for step in (steps[0], *steps)]
    sizes = [step.peak_bytes or 0 for step in steps]
    # An evaluation may still hold its outputs when the train step after it begins.
    tested = {s.after_steps: s.end_bytes or 0 for s in rank.steps if s.mode == "test"}
    starts = (tested.get(step.step, 0) for step in steps)
    rises = list(map(operator.sub, sizes, map(max, ends, ends[1:], starts)))
    usual, top = sorted(rises)[int(0.75 * (len(rises) - 1))], max(rises)
    worst = steps[rises.index(top)]
    phase = peak_phase(worst.phases, worst.peak_bytes)
    usual_peak = statistics.median_low(sizes)
    excess = (worst.peak_bytes or 0) - usual_peak
    if top < _SPIKE * usual or not notable(min(excess, top - usual), usual_peak):
        return
    alike = [s.step for s, rise in zip(steps, rises, strict=True) if rise > (top + usual) / 2]
    calm = [step for step, rise in zip(steps, rises, strict=True) if rise <= usual]
    typical = sorted(calm, key=lambda step: step.batch_bytes or 0)[len(calm) // 2]
    shape, usual_shape = worst.batch_shape or [], typical.batch_shape or []
    longer = any(size > _LONGER * other for size, other in zip(shape, usual_shape, strict=False))
    larger = (worst.batch_bytes or 0) / (typical.batch_bytes or 1)
    by_batch = longer and (phase in OWN_PHASES or larger >= _SPIKE)  # a region may hold it all
    several = len(alike) >= _LEAST_STEPS
    to_the_end = several and len(alike) >= _LEVEL * sum(step.step >= alike[0] for step in steps)
    if to_the_end and not by_batch and rank.status != "out_of_memory":
        return  # a new level, as when layers are unfrozen for the last epoch
    gaps = {after - before for before, after in itertools.pairwise(alike)}
    message = f"Spike: step {worst.step} peaks {format_size(excess)} above the usual "
    message += f"{format_size(usual_peak)}, in {phase}"
    if several and len(gaps) == 1:
        lasts = f"lasts for {len(alike)}" if gaps == {1} else f"recurs every {min(gaps)}"
        message += f", and it {lasts} steps"
    traced = next((p for p in peaks if p.trace.step in alike and p.trace.mode == "train"), None)
    made = total_by((b for b in traced.blocks if b.start), lambda b: b.source) if traced else {}
    source = next((line for line in made if line), None)
    message += ". "
    if shape and shape == usual_shape:
        message += f"Its batch has the usual shape, {shape}. "
    elif shape and usual_shape:
        message += f"Its batch has shape {shape}, against {usual_shape}. "
    if by_batch:
        by_tokens = ", or batch by tokens" * (larger > _LONGER)
        message += (
            "Cap its size." if shape[1:] == usual_shape[1:] else f"Cap the length{by_tokens}."
        )
    elif source:
        message += f"Most of it is allocated{at(source)}."
        if phase == "other" or phase not in OWN_PHASES:
            message += " If a model runs there with no backward, use torch.no_grad()."
    elif traced:
        message += f"To see what it is, add --step {traced.trace.step} to minitrain show."
    else:
        message += f"Rerun with profiler.trace=[{worst.step}] to see what it is."
    yield Finding("spike", excess, source, message)


def _eval_with_grad(rank: Rank) -> Iterator[Finding]:
    made = {n: r.eval_graph for n, r in enumerate((*rank.steps, rank.end)) if r and r.eval_graph}
    late = [(n, back) for n, step in enumerate(rank.steps) for back in step.used_graphs or ()]
    lines = {made.pop(n - back)[0] for n, back in late if n - back in made}
    # The run may have ended in the middle of a rollout.
    tail = len(rank.steps) - max((back for _, back in late), default=0)
    graphs = [graph for n, graph in made.items() if n < tail or graph[0] not in lines]
    if graphs:
        source, size = max(graphs, key=lambda graph: graph[1] or 0)
        yield Finding(
            "eval_with_grad",
            size,
            source,
            f"Evaluation with gradients on: the model is called{at(source)} in eval mode, and "
            f"keeps {format_size(size) if size else 'its activations'} for a backward "
            "that never comes. Run it under torch.no_grad().",
        )


def _unused_gradients(rank: Rank, traced: Peak | None) -> Iterator[Finding]:
    module, size = (rank.end and rank.end.unused_gradients) or ("", 0)
    if notable(size, run_peak(rank) or (traced.bytes if traced else 0)):
        owner = "a second model" if module is None else f"module {module_label(module)}"
        yield Finding(
            "unused_gradients",
            size,
            None,
            f"Unused gradients: {format_size(size)} belong to weights that no optimizer has, such "
            f"as those of {owner}. If nothing else updates them, freeze them with "
            "requires_grad_(False), which saves activations too.",
        )


def _optimizer_peak(rank: Rank, peak: Peak) -> Iterator[Finding]:
    scratch = [
        block
        for block in peak.blocks
        if block.category == "temporaries" and phase_at(peak.trace, block.start) == "optimizer"
    ]
    size = sum(block.bytes for block in scratch)
    if peak.phase == "optimizer" and notable(size, peak.bytes):
        # A step that was not traced may have peaked far higher, in another phase.
        phases = [own.phases for own in rank.steps] + [rank.end_phases]
        reached = ((own.get("optimizer") or (0, 0))[0] for own in phases)
        if notable((run_peak(rank) or 0) - max([peak.bytes, *reached]), peak.bytes):
            return
        foreach = any("_foreach" in (block.op or "") for block in scratch)
        yield Finding(
            "optimizer_peak",
            size,
            scratch[0].source,
            f"The optimizer sets the peak: {format_size(size)} of temporaries"
            f"{at(scratch[0].source)}, apart from its "
            f"{format_size(peak.categories['optimizer_state'])} of state. Give it fused=True, "
            f"if it has that option{', or foreach=False' * foreach}.",
        )


def _fragmentation(rank: Rank) -> Iterator[Finding]:
    failure = rank.end and rank.end.failure
    held = max((step.reserved_bytes or 0 for step in rank.steps), default=0)
    used = run_peak(rank) or 0
    if failure:
        held, used = max(held, failure.reserved_bytes or 0), max(used, failure.live_bytes or 0)
    if held - used > max(256 * 2**20, used / 3):
        yield Finding(
            "fragmentation",
            held - used,
            None,
            f"Fragmentation: CUDA reserved {format_size(held)}, but tensors never took more than "
            f"{format_size(used)}. Set PYTORCH_ALLOC_CONF=expandable_segments:True, or pad "
            "batches to a few fixed shapes.",
        )

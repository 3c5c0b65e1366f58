"""What is wrong with a run: each finding has a verdict, its evidence and the next move.

A false alarm costs more than a miss, so each rule asks for a clear margin.
"""

from collections.abc import Container, Iterator

from minitrain.profiler.analysis.buildup import find_buildup
from minitrain.profiler.analysis.finding import Finding, at, notable
from minitrain.profiler.analysis.leaks import find_growth
from minitrain.profiler.analysis.peak import Peak, highest_peak, module_label, phase_at
from minitrain.profiler.analysis.process import process_buildup
from minitrain.profiler.analysis.run_peak import run_peak
from minitrain.profiler.analysis.spikes import find_spike
from minitrain.profiler.analysis.stretches import last_evaluation
from minitrain.profiler.analysis.upcasts import find_upcasts
from minitrain.profiler.run.records import Block, Rank
from minitrain.sizes import format_size

_SPARSE_OPS = ("aten::coalesce", "aten::sparse_mask")
_PER_TENSOR = 3  # the temporaries of one weight's size that Adam has at once, without foreach


def find_all(rank: Rank, peaks: list[Peak]) -> list[Finding]:
    """Growth first, since it ends a run, then what raises the peak."""
    highest = highest_peak(peaks)
    growth = list(find_growth(rank))
    in_cycles = any(finding.kind == "reference_cycle" for finding in growth)
    leaks = {finding.source for finding in growth if finding.kind == "leak"}
    buildups = [] if in_cycles else [f for f in find_buildup(rank) if f.source not in leaks]
    if not (growth or buildups):  # tensors that pile up leave holes in the heap too
        buildups = [*process_buildup(last_evaluation(rank), rank.start.device)]
    return [
        *growth,
        *buildups,
        *find_upcasts(rank, peaks),
        *find_spike(rank, peaks),
        *_eval_with_grad(rank),
        *_unused_gradients(rank, highest),
        *(_optimizer_peak(rank, highest) if highest else ()),
        *_fragmentation(rank),
    ]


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
            "that never comes. Unless that was only skipped, run it under torch.no_grad().",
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
            f"as those of {owner}. If they should train, give them to the optimizer. If nothing "
            "else updates them, freeze them with requires_grad_(False), which saves activations "
            "too; a checkpoint after them then needs use_reentrant=False.",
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
        yield Finding(
            "optimizer_peak",
            size,
            scratch[0].source,
            f"The optimizer sets the peak: {format_size(size)} of temporaries"
            f"{at(scratch[0].source)}, apart from its "
            f"{format_size(peak.categories['optimizer_state'])} of state. "
            + _less_scratch(scratch, "fused" in rank.start.savings),
        )


def _less_scratch(scratch: list[Block], is_fused: bool) -> str:
    def mostly(ops: Container[str | None]) -> bool:
        return 2 * sum(b.bytes for b in scratch if b.op in ops) > sum(b.bytes for b in scratch)

    if mostly(_SPARSE_OPS):
        return "With sparse gradients, they follow the rows that a step looks up: shrink the batch."
    # Only on a sparse tensor does arithmetic in place make indices.
    indexed = {b.op or "" for b in scratch if b.dtype == "int64"}
    if mostly({op for op in indexed if op.endswith(("add_", "mul_"))}):
        return "They are copies of its sparse state: use SGD without momentum."
    if is_fused:
        return "It is fused already, so look for a step hook, or a second optimizer."
    foreach = any("_foreach" in (block.op or "") for block in scratch)
    fused = f"Give it fused=True{' in place of foreach' * foreach}, if it has that option"
    few = sum(b.bytes for b in scratch) <= _PER_TENSOR * max(b.bytes for b in scratch)
    if foreach and not few:
        return f"{fused}, or else foreach=False."
    return (
        f"{fused}. If not, they follow the size of its largest weights: freeze those, or give them "
        f"to an optimizer that has it.{' foreach=False may save some, or take more.' * foreach}"
    )


def _fragmentation(rank: Rank) -> Iterator[Finding]:
    failure = rank.failure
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

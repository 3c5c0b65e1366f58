"""What a run does already, so that advice can leave it out."""

from minitrain.profiler.run.records import Failure, Rank

_SHARE = 1 / 3  # of the activations: autocast keeps some in fp32, and checkpointing keeps some


def has_no_graph(rank: Rank, failure: Failure) -> bool:
    """One from before the latest backward may live on, as a GAN's generator's does."""
    phases = rank.end_phases
    _, before = ("backward" in phases and phases.get("other")) or (0, 0)
    since = (failure.live_bytes or 0) - before
    activations = failure.categories.get("activations", 0)
    return bool(rank.end and rank.end.no_graph and 2 * since > activations)


def savings_of(rank: Rank, failure: Failure) -> set[str]:
    """Those that it declared, and those that its steps of the failure's mode show."""
    mode = failure.mode
    blocks = [block for trace in rank.traces if trace.mode == mode for block in trace.blocks]
    activations = [block for block in blocks if block.category == "activations"]
    enough = _SHARE * sum(block.bytes for block in activations)
    steps = [step for step in rank.steps if step.mode == mode]
    inputs = [block for block in blocks if block.category == "inputs"]
    shapes = [step.batch_shape for step in steps] + [block.shape for block in inputs]
    # Without a trace, only the size of the failing step's batch is known.
    known = max([sum(block.bytes for block in inputs), *(step.batch_bytes or 0 for step in steps)])
    usual = failure.categories.get("inputs", 0) <= known
    seen = {
        "half": sum(b.bytes for b in activations if b.dtype in ("bfloat16", "float16")) > enough,
        "checkpointing": sum(b.bytes for b in activations if b.recomputed) > enough,
        "batch": usual and {shape[0] for shape in shapes if shape} == {1},
    }
    return {*rank.start.savings, *filter(seen.get, seen)}

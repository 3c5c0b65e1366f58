"""What to change after running out of memory."""

import math

from minitrain.profiler.analysis.finding import OWN_PHASES, notable
from minitrain.profiler.analysis.savings import has_no_graph, savings_of
from minitrain.profiler.run.records import Failure, Rank

# Each change in the words of a config, and in those of a loop that has no engine.
_CHANGES = {
    "checkpointing": ("set engine.activation_checkpointing", "checkpoint activations"),
    "half": ("set engine.precision=bf16", "train in bf16"),
    "batch": (
        "lower data.batch_size and raise engine.gradient_accumulation",
        "accumulate gradients over smaller batches",
    ),
    "test_batch": (" (data.batch_size sets those too)", ""),
    "fsdp": (" with torchrun and engine.parallel=fsdp", " with FSDP"),
    "estimate": ("; minitrain estimate has the settings, and what each saves", ""),
}
_LOADED = "engine.gradient_accumulation, since a step loads all its micro-batches first"
_UNDER_FSDP = {  # what it adds to the activations, by phase
    "forward": "Under FSDP, these include the buffers of gathered weights, which no batch size "
    "changes: keep each sharded item small.",
    "backward": "Under FSDP, these include whole gradients and the buffers that reduce them, which "
    "no batch size changes: keep each sharded item small{sync}.",
}
_LOSS = (
    "If that large request is for the loss, checkpointing cannot shrink it: compute the loss in "
    "chunks, or on fewer samples."
)
_GATHERED = (
    "If Hugging Face's Trainer is joining the outputs for compute_metrics there, smaller batches "
    "cannot help: reduce them with preprocess_logits_for_metrics. Otherwise, try smaller ones."
)


def _words(rank: Rank, savings: set[str]) -> dict[str, str]:
    """For each change, or none for one that the run has already."""
    return {
        name: "" if name in savings else in_config if rank.start.has_engine else in_loop
        for name, (in_config, in_loop) in _CHANGES.items()
    }


def _fixes(failure: Failure, rank: Rank, savings: set[str]) -> dict[str, str]:
    """By category."""
    words = _words(rank, savings)
    less_kept = "".join(f"{words[name]}, " for name in ("checkpointing", "half") if words[name])
    smaller = f"{words['batch']}, or use smaller samples"
    if not words["batch"]:
        smaller = "use smaller samples, or pack fewer into a row"
    spread = f"or spread it over more devices{words['fsdp']}"
    sizes = failure.categories
    stateless = (failure.step or "stateless" in savings) and not sizes.get("optimizer_state")
    state = f"freeze layers, {'take an optimizer with less state, ' * (not stateless)}{spread}"
    blocks = [trace.blocks for trace in rank.traces if trace.mode == "train"] or [[]]
    gradients = sum(block.bytes for block in blocks[-1] if block.category == "gradients")
    trained = max(gradients, sizes.get("gradients", 0)) + sizes.get("optimizer_state", 0)
    weights = f"{state}; frozen weights can be quantized"
    # The first step may not have made its gradients yet.
    known = failure.step or failure.mode == "test" or "frozen" in savings
    if known and not notable(trained, sizes.get("parameters", 0)):
        weights = f"keep frozen weights in fewer bits, as bf16 or quantized, {spread}"
    elif sizes.get("parameters", 0) > (rank.start.limit_bytes or math.inf):
        weights = f"they alone are over the limit, so keep them in fewer bits, {spread}"
    loaded = smaller
    if rank.start.has_engine and rank.start.device == "cpu":  # a GPU's wait on the host
        product = "data.batch_size times " * bool(words["batch"])
        loaded = f"lower {product}{_LOADED}, or use smaller samples"
    fixes = {
        "activations": less_kept + smaller + words["estimate"],
        "request": smaller,  # one that grows with the batch
        "inputs": loaded,
        "temporaries": "look at the line that failed, and run any model that needs no backward "
        "under torch.no_grad()",
        "retained": "look for what your code keeps from set-up or from earlier steps; an earlier "
        "model may be freed only by gc.collect()",
        "fsdp_gathered": "FSDP gathers the items of an outermost ModuleList in turn and all the "
        "rest at once, so put the large layers in one, and keep each item small",
        "parameters": weights,
        **dict.fromkeys(("gradients", "optimizer_state", "ddp_buckets"), state),
    }
    if has_no_graph(rank, failure):
        ways = f"{words['half']}, " * bool(words["half"]) + smaller
        fixes["activations"] = (
            "no graph keeps them, so checkpointing cannot help. Run that part on fewer samples at "
            f"a time, gather fewer of its outputs, {ways}"
        )
    if failure.phase not in OWN_PHASES:
        fixes["activations"] += ". If no backward follows there, use torch.no_grad()"
    if failure.mode == "test":  # nothing is kept for backward, and nothing accumulates
        if words["batch"]:
            smaller = f"evaluate in smaller batches{words['test_batch']}"
        fixes |= dict.fromkeys(("request", "inputs"), smaller)
        fixes["activations"] = f"{smaller}, or gather fewer outputs"
        fixes["retained"] = f"gather fewer outputs, or {fixes['retained']}"
    return fixes


def failure_advice(failure: Failure, rank: Rank) -> str | None:
    sizes = failure.categories
    if not any(sizes.values()):
        return None
    if failure.mode == "test" and "trainer_pt_utils.py" in (failure.source or ""):
        return _GATHERED
    largest = max(sizes, key=sizes.__getitem__)
    savings = savings_of(rank, failure)
    fixes = _fixes(failure, rank, savings)
    fix = f"The largest part is {largest}: {fixes[largest]}." if largest in fixes else None
    requested = failure.requested_bytes or 0
    scratch = sizes.get("temporaries", 0) + requested
    in_data = failure.phase == "data"  # a teacher may run there
    if failure.phase not in ("forward", "backward", "optimizer") and scratch > sizes[largest]:
        ways = fixes["temporaries"] + f"; or {fixes['inputs']}" * in_data
        fix = f"With that request, the largest part is temporaries: {ways}."
    if requested > sizes[largest]:
        of_batch = failure.phase in ("data", "forward", "backward")
        way = f"split it, or {fixes['request']}" if of_batch else "do that work in smaller pieces"
        fix = f"That one request outweighs any part that was live: {way}."
    unnamed = failure.mode == "train" and any(not block.category for block in failure.tensors)
    unnamed &= largest != "retained"  # which earlier steps made, so this one's trace cannot tell
    traced = any((own.mode, own.step) == (failure.mode, failure.step) for own in rank.traces)
    unnamed &= rank.start.traceable and not traced  # as by a trace that was cut short
    trace = f"A trace of the step names every tensor: profiler.trace=[{failure.step}]."
    sharded = largest == "activations" and "fsdp" in savings
    sharded &= failure.phase == "backward" or not traced  # a trace tells gathered weights apart
    sync = "" if rank.start.has_engine else ", and sync every micro-batch"  # an engine does
    under_fsdp = _UNDER_FSDP.get(failure.phase, "").format(sync=sync) * sharded
    fused = "If the optimizer has fused=True, that saves its temporaries."
    if not failure.step and sizes.get("temporaries") and not sizes.get("optimizer_state"):
        fused += " But these may be state that it has yet to store, such as SGD's first momentum."
    unfused = failure.phase == "optimizer" and "fused" not in savings
    more = _on_activations(failure, rank, savings, largest)
    parts = fused * unfused, fix, more, under_fsdp, trace * unnamed
    return " ".join(filter(None, parts)) or None


def _on_activations(failure: Failure, rank: Rank, savings: set[str], largest: str) -> str | None:
    """What the advice for the largest part leaves out, where a train step's forward failed."""
    size, requested = failure.categories.get("activations", 0), failure.requested_bytes or 0
    if (failure.mode, failure.phase) != ("train", "forward") or has_no_graph(rank, failure):
        return None
    if largest == "activations":
        return _LOSS if not failure.module and 4 * requested > size else None
    if 2 * size < failure.categories[largest]:
        return None
    # Not bf16 or accumulation, whose copies of the weights or gradients may take more.
    words = _words(rank, savings)
    ways = filter(None, (words["checkpointing"], words["batch"] and "use smaller batches"))
    return f"Activations were still growing: {', or '.join(ways) or 'use smaller samples'}."

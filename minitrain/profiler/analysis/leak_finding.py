"""Word a growth and its suspects as a finding: the rate, the holder and the next move."""

from collections.abc import Container, Sequence
from dataclasses import replace

from minitrain.profiler.analysis.climbs import FIRM_RISES
from minitrain.profiler.analysis.finding import NOTABLE_BYTES, Finding, at, short_source, step_name
from minitrain.profiler.analysis.series import TensorGrowth
from minitrain.profiler.analysis.suspects import confirms
from minitrain.profiler.run.records import Kept
from minitrain.sizes import format_size

_LEAK_ADVICE = {
    "sparse": "Its sparse state gains rows at each step: use SparseAdam, or SGD without momentum.",
    "gradient": "It gains rows at each backward: call zero_grad() on it, or freeze its weight.",
    "weights": "The model gains weights as it trains: make its layers once, or bound their size.",
    "hook": "A tensor's hook refers back to that tensor, so neither is ever freed: remove the hook "
    "after backward, or let it use a .detach().",
    "view": "Each entry is a view that keeps its whole storage alive: store a .clone() of it.",
    "graph": "Each entry keeps its autograd graph: store .item() or a detached summary, or if no "
    "backward follows, use torch.no_grad(). If a backward needs the entries, drop them after it.",
    None: "Store .item() or a summary in place of the tensor, or bound what is kept.",
}
_IN_LIBRARIES = {  # by a word in the holder's name, or the line's package
    "torchmetrics": "A metric keeps what it is given until its reset(): call that after each "
    "compute().",
    "itertools.cycle": "It keeps every batch, to repeat it: start the loader again in a loop.",
    "EvalLoopContainer": "Hugging Face's Trainer keeps every output for compute_metrics: reduce "
    "them with preprocess_logits_for_metrics.",
}


def _advice(culprit: Kept, kept: Sequence[Kept]) -> str:
    if culprit.how == "graph" and not culprit.entries:
        return (
            "It keeps each step's autograd graph: give it .item() or a .detach(), or if nothing "
            "trains through it, update it under torch.no_grad()."
        )
    for word, advice in _IN_LIBRARIES.items():
        if word in (culprit.holder or "") or (culprit.source or "").startswith(word):
            return advice
    graphs = [item for item in kept if item.how == "graph" and item.entries and not item.bounded]
    if culprit.holder is None and graphs:  # even a used graph keeps its leaves and their gradients
        return f"It may be held through {graphs[0].holder}. {_LEAK_ADVICE['graph']}"
    return _LEAK_ADVICE[culprit.how]


def leak(
    growth: TensorGrowth,
    mode: str,
    kept: Sequence[Kept],
    traced: Container[int] = (),
    title: str = "Leak",
) -> Finding | None:
    """The finding for a growth, or None if what was `kept` shows it to be no lasting leak."""
    culprit = next((item for item in kept if item.how != "cycle" and not item.bounded), None)
    if (kept and culprit is None) or not confirms(growth, kept):
        return None
    share = _share_of(culprit, kept, growth) if culprit else (growth, 0.0)
    if share is None:
        return None
    rough = culprit is not None and growth.bytes_per_step is None
    growth, rest = share
    timing, size = growth.timing, growth.bytes_per_step
    message = f"{title}: {_rate(growth, rough)} since {step_name(timing.since, mode)}"
    if culprit is None:
        message += ". No trace caught it"
        again = mode == "train" and timing.latest not in traced
        steps = f"{timing.latest - 1}," * (timing.interval > 1) + str(timing.latest)
        steps += f",{timing.latest + 1}" * growth.in_climbs
        message += f": rerun with profiler.trace=[{steps}]." if again else "."
    else:
        message += f", allocated{at(culprit.source)}" if culprit.source else ""
        if culprit.holder:
            message += f"{' and' if culprit.source else ','} held by {culprit.holder}"
        if culprit.via and culprit.via != culprit.source:
            message += f", through the result of {short_source(culprit.via)}"
        message += f". {_advice(culprit, kept)}"
        if rest >= NOTABLE_BYTES:
            message += f" Steps that no trace caught added another {format_size(rest)}."
    source = culprit.source if culprit else None
    return Finding("leak", None if size is None else max(1, round(size)), source, message)


def _share_of(
    culprit: Kept, kept: Sequence[Kept], growth: TensorGrowth
) -> tuple[TensorGrowth, float] | None:
    """The growth at the rate that is theirs, and the other bytes; None if theirs do not last."""
    rate, timing = growth.bytes_per_step, growth.timing
    if rate is None:
        return replace(growth, bytes_per_step=_traced_rate(growth, culprit, kept)), 0
    if growth.tentative and growth.in_climbs:  # most of the rate may have come only once
        traced = sum(item.bytes for item in kept)
        return replace(growth, bytes_per_step=traced if 2 * traced < rate else rate), 0
    # A list of losses is not charged with one copy of the model, or with a window that is filling.
    own = [item for item in kept if not item.bounded]
    size, blocks = sum(item.bytes for item in own), sum(item.blocks for item in own)
    whole = timing.interval == 1 and all(k.entries and k.how != "graph" for k in own)
    others = growth.uneven or len(own) < len(kept)
    if not (whole and others and 16 * size < rate):
        return growth, 0
    if growth.blocks_per_step < sum(item.blocks for item in kept if item.bounded) + 0.5:
        return None
    rest = (rate - size) * (timing.latest - timing.since - 1) * growth.uneven
    return replace(growth, bytes_per_step=size, blocks_per_step=blocks), rest


def _rate(growth: TensorGrowth, rough: bool) -> str:
    size = growth.bytes_per_step
    steps = growth.timing.interval if size is not None and size < 1 else 1
    amounts = [] if size is None else [format_size(size * steps)]
    if blocks := growth.blocks_per_step * steps:
        count = f"{blocks:.3g}" if blocks < 100 else f"{blocks:,.0f}"
        amounts.append(f"{count} block{'s' * (count != '1')}")
    rough |= growth.in_climbs and growth.timing.rises < FIRM_RISES
    unit = "a step" if steps == 1 else f"every {steps} steps"
    return f"{'about ' * rough}{' in '.join(amounts)} {unit}"


def _traced_rate(growth: TensorGrowth, culprit: Kept, kept: Sequence[Kept]) -> float:
    """Bytes a step by one trace: the culprit's, and other collections' while blocks are left."""
    size, blocks, interval = culprit.bytes, culprit.blocks, growth.timing.interval
    for item in kept:
        fits = blocks + item.blocks <= round(growth.blocks_per_step * interval)
        if fits and item is not culprit and item.entries and not item.bounded:
            size, blocks = size + item.bytes, blocks + item.blocks
    # One rise spans several steps' worth where only the steps with an update are compared.
    return size * max(1 / interval, min(1.0, growth.blocks_per_step / max(1, blocks)))

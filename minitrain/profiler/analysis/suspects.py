"""Which of the things that traced steps kept can account for a growth."""

import itertools
from collections.abc import Sequence

from minitrain.profiler.analysis.growth import TensorGrowth
from minitrain.profiler.run.records import Kept


def best_evidence(growth: TensorGrowth, traces: list[list[Kept]]) -> list[Kept]:
    """The suspects of the first and newest trace, unless an older one has proof."""
    # Among batches of varying size, one trace cannot tell a new entry from one that replaces.
    level = _level(traces) if growth.bytes_per_step is None else ()
    found = [_suspects(growth, [k for k in kept if k.holder not in level]) for kept in traces]
    if level and not any(found):  # a list of placeholders fills up at one length
        found = [_suspects(growth, kept) for kept in traces]
    return max(found, key=lambda kept: (is_proof(kept), bool(kept)), default=[])


def _level(newest_first: list[list[Kept]]) -> set[str | None]:
    """The collections that had the same length the last two times that they were seen."""
    lengths: dict[str | None, list[int]] = {}
    for item in itertools.chain.from_iterable(newest_first):
        if item.entries and not item.bounded:
            lengths.setdefault(item.holder, []).append(item.entries)
    return {holder for holder, own in lengths.items() if own[:1] == own[1:2]}


def is_proof(kept: Sequence[Kept]) -> bool:
    """A filling collection, a hook, or beside a cycle, a graph that goes back to earlier steps."""
    lasting = ("hook", "graph") if any(item.how == "cycle" for item in kept) else ("hook",)
    return any(item.entries or (item.how in lasting and not item.unsure) for item in kept)


def _suspects(growth: TensorGrowth, kept: Sequence[Kept]) -> list[Kept]:
    """Those of `kept` that can account for the growth, the likeliest first."""
    # A list of losses must not hide a `torch.cat`, nor take the blame for it.
    rise = (growth.bytes_per_step or 0) * growth.timing.interval
    sure = [item for item in kept if not item.unsure]
    explained = sum(item.bytes for item in sure if not (item.bounded and growth.same_blocks))
    more_blocks = growth.blocks_per_step * growth.timing.interval - sum(k.blocks for k in sure)

    def fits(item: Kept) -> bool:
        if item.holder is None:
            return more_blocks > 0.5 and item.bytes > explained
        return 8 * explained < rise <= 2 * item.bytes  # the traced batch may have been short

    found = [item for item in kept if not item.unsure or fits(item)]
    if growth.in_jumps and sum(item.bytes for item in found) < rise / 100:
        return []  # the trace fell between two jumps
    # A variable may only hold the step's batch, which cannot be said of what no variable holds.
    # The factor allows for a traced batch that was shorter than most.
    unheld = [k for k in found if k.holder is None and (k.unsure or rise <= 4 * k.bytes)]
    return sorted(found, key=lambda item: item not in unheld)

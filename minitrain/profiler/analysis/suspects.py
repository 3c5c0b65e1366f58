"""Which of the things that traced steps kept can account for a growth."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from minitrain.profiler.analysis.series import TensorGrowth
from minitrain.profiler.run.records import Kept, Trace

Holders = set[str | None]


class _Weight(NamedTuple):
    """Of one trace's suspects, the weightiest point first."""

    timely: bool  # of a step that had the growth
    proof: bool
    of_same_mode: bool
    any: bool


def best_evidence(
    growth: TensorGrowth,
    mode: str,
    traces: Sequence[Trace],
    counts: Counter[str] | None = None,
    any_step: bool = False,
) -> list[Kept]:
    """The suspects of the weightiest trace, or the newest of those. `traces` is oldest first.

    `counts` has the steps that have run, by mode, and the number of "evaluations".
    """
    pace = (counts["train"] + counts["test"]) / counts[mode] - 1 if counts else 0
    alternates = counts and mode == "train" and 2 * counts["evaluations"] > counts[mode]
    lasting = _filling_all_along(traces, "test") if alternates else set()
    repeats = max(1, pace * growth.timing.interval)  # all of an evaluation's steps make one rise
    if any_step:  # a build-up's holder does let go
        # Among batches of varying size, one trace cannot tell a new entry from one that replaces.
        cleared = _level(traces) if growth.bytes_per_step is None else set()
    else:
        cleared = _emptied(traces)
    found = [*_by_trace(growth, mode, traces, cleared, repeats)]
    # But placeholders fill up at one length, and each epoch's list may go into a longer one.
    newest = {trace.mode: kept for trace, kept in found if trace.kept}.items()
    shares = (_comes_near(growth, kept, 1 if own == mode else repeats) for own, kept in newest)
    if cleared and not any(shares):
        found = [*_by_trace(growth, mode, traces, set(), repeats)]
    own = (kept for trace, kept in found if trace.mode == mode and shows(growth, trace.step))
    if any(kept and 2 * sum(item.bytes for item in kept) >= _rise(growth) for kept in own):
        repeats = 1  # it is explained, and an evaluation may gather what it later drops

    def weight(trace: Trace, kept: list[Kept]) -> _Weight:
        proof = is_proof(kept)
        least = _least(growth, 1 if trace.mode == mode else repeats)
        enough = growth.in_climbs or not _under(kept, least)
        if kept and trace.mode == mode:
            return _Weight(any_step or (enough and shows(growth, trace.step)), proof, True, True)
        # An evaluation can only explain rises that come at an interval, unless each step has one.
        if growth.timing.interval <= 1:
            size = sum(item.bytes for item in kept if item.holder in lasting)
            enough = _has_the_rate(growth, pace * size)
        return _Weight(enough and proof, proof, False, bool(kept))

    best = max(reversed(found), key=lambda pair: weight(*pair), default=None)
    if best is None or (growth.in_climbs and not weight(*best).timely):
        return []
    if growth.bytes_per_step is not None:
        return best[1]
    return _typical(
        best[1], [kept for trace, kept in found if weight(trace, kept) == weight(*best)]
    )


def _typical(best: list[Kept], others: list[list[Kept]]) -> list[Kept]:
    """The median of those with its holders: the largest batches are the likeliest to be traced."""

    def names(kept: list[Kept]) -> list[tuple[str | None, ...]]:
        return [(item.holder, item.source, item.how) for item in kept]

    alike = [kept for kept in others if names(kept) == names(best)]
    return sorted(alike, key=lambda kept: sum(item.bytes for item in kept))[(len(alike) - 1) // 2]


def _by_trace(
    growth: TensorGrowth, mode: str, traces: Sequence[Trace], cleared: Holders, repeats: float
) -> Iterator[tuple[Trace, list[Kept]]]:
    emptied = _emptied(traces)
    innocent = emptied if growth.in_climbs else set()
    if growth.in_jumps:
        innocent = _creeping([t for t in traces if t.mode == mode], growth.timing.interval)
        # One list may take each step's loss, and now and then an output.
        innocent -= {k.holder for t in traces for k in t.kept if 2 * k.bytes >= _rise(growth)}
        # What passes for a jump may only be the return from an epoch's short last batch.
        whole = {k.holder for t in traces for k in t.kept if _has_the_rate(growth, k.bytes)}
        innocent -= whole & _filling_all_along(traces, mode)
    shrunk = _shrunk(traces)
    for trace in traces:
        kept = [item for item in trace.kept if not (item.unsure and item.holder in shrunk)]
        if trace.mode == mode:
            yield trace, _suspects(growth, kept, cleared | innocent)
        elif not growth.tentative:
            yield trace, _suspects(growth, kept, cleared | emptied, repeats)


def shows(growth: TensorGrowth, step: int) -> bool:
    """Whether a trace of this step is late enough: an earlier one may have seen a cache fill."""
    return step > growth.timing.since and step >= (growth.first_release or 0)


def confirms(growth: TensorGrowth, kept: Sequence[Kept]) -> bool:
    """Whether these settle a tentative growth: by proof, or as one tensor that has all of it."""
    rise = (growth.bytes_per_step or math.inf) * growth.timing.interval
    return not growth.tentative or is_proof(kept) or any(2 * item.bytes >= rise for item in kept)


def _lengths(traces: Sequence[Trace]) -> dict[str | None, list[tuple[int, int]]]:
    """Of each collection: the steps at which it was seen, with its length."""
    lengths: dict[str | None, list[tuple[int, int]]] = {}
    for trace in traces:
        for item in trace.kept:
            if item.entries and not item.bounded:
                lengths.setdefault(item.holder, []).append((trace.step, item.entries))
    return lengths


def _level(traces: Sequence[Trace]) -> Holders:
    """The collections that had the same length the last two times that they were seen."""
    seen = _lengths(traces).items()
    return {holder for holder, own in seen if len(own) > 1 and own[-1][1] == own[-2][1]}


def _emptied(traces: Sequence[Trace]) -> Holders:
    """The collections that were seen to be no longer than they had been."""
    seen = _lengths(traces).items()
    return {holder for holder, own in seen if any(b <= a for (_, a), (_, b) in pairwise(own))}


def _shrunk(traces: Sequence[Trace]) -> Holders:
    """The variables that were seen to get smaller, as a masked selection does."""
    sizes: dict[str | None, list[int]] = {}
    for item in (item for trace in traces for item in trace.kept if item.holder and item.unsure):
        sizes.setdefault(item.holder, []).append(item.bytes)
    return {holder for holder, own in sizes.items() if own != sorted(own)}


def _filling_all_along(traces: Sequence[Trace], mode: str) -> Holders:
    """The collections whose length has kept pace with that mode's steps, up to its newest trace."""
    own = [trace for trace in traces if trace.mode == mode]
    return {
        holder
        for holder, seen in _lengths(own).items()
        for (start, first), (end, last) in [(seen[0], seen[-1])]
        if end == own[-1].step > 2 * start
        and math.isclose(first / (start + 1), last / (end + 1), rel_tol=0.25)
    }


def _creeping(traces: Sequence[Trace], interval: int) -> Holders:
    """The collections that also gain between two jumps."""
    return {
        holder
        for holder, own in _lengths(traces).items()
        if any(2 * (end - start) < interval and b > a for (start, a), (end, b) in pairwise(own))
    }


def is_proof(kept: Sequence[Kept]) -> bool:
    """A filling collection, a hook, or beside a cycle, a graph that goes back to earlier steps."""
    lasting = ("hook", "graph") if any(item.how == "cycle" for item in kept) else ("hook",)
    return any(item.entries or (item.how in lasting and not item.unsure) for item in kept)


def _rise(growth: TensorGrowth) -> float:
    return (growth.bytes_per_step or 0) * growth.timing.interval


def _has_the_rate(growth: TensorGrowth, bytes_per_step: float) -> bool:
    return math.isclose(bytes_per_step, growth.bytes_per_step or math.inf, rel_tol=0.25)


def _comes_near(growth: TensorGrowth, kept: Sequence[Kept], repeats: float) -> bool:
    """A variable that only may have grown counts once it has many rises' worth."""
    rise = _rise(growth)
    size = sum(item.bytes for item in kept if not item.unsure or item.bytes >= 8 * rise)
    return bool(kept) and 4 * repeats * size >= rise


def _least(growth: TensorGrowth, repeats: float) -> float:
    """The bytes that a step must keep, if `repeats` such steps are to explain a rise."""
    return _rise(growth) / repeats / 100


def _under(kept: Sequence[Kept], least: float) -> bool:
    # A graph may keep what earlier steps made, which this trace has not seen.
    return sum(item.bytes for item in kept) < least and all(item.how != "graph" for item in kept)


def _suspects(
    growth: TensorGrowth, kept: list[Kept], innocent: Holders, repeats: float = 1
) -> list[Kept]:
    """Those of `kept` that can account for the growth, the likeliest first."""
    # A variable is in doubt wherever a collection takes a tensor of its size.
    taken = {item.bytes for item in kept if item.holder in innocent}
    kept = [k for k in kept if k.holder not in innocent and not (k.unsure and k.bytes in taken)]
    # A list of losses must not hide a `torch.cat`, nor take the blame for it.
    rise = _rise(growth)
    sure = [item for item in kept if not item.unsure]
    explained = sum(item.bytes for item in sure if not (item.bounded and growth.same_blocks))
    more_blocks = growth.blocks_per_step * growth.timing.interval - sum(k.blocks for k in sure)

    def fits(item: Kept) -> bool:
        if item.holder is None:
            return more_blocks > 0.5 and item.bytes > explained
        return 8 * explained < rise <= 2 * item.bytes  # the traced batch may have been short

    found = [item for item in kept if not item.unsure or fits(item)]
    periodic = growth.timing.interval > 1 and not growth.in_climbs
    least = _least(growth, repeats) if periodic else 0
    if growth.in_climbs and not growth.tentative:
        least = (growth.bytes_per_step or 0) / 4
    if _under(found, least):
        return []  # the trace fell between two rises, and has only a logger's few bytes
    if growth.in_climbs:  # a graph that a later backward frees grows in the same step
        filling = [item for item in found if item.entries and not _under([item], least)]
        found.sort(key=lambda item: (item not in filling, -item.bytes, -(item.entries or 0)))
    # A variable may only hold the step's batch, which cannot be said of what no variable holds.
    # The factor allows for a traced batch that was shorter than most.
    unheld = [k for k in found if k.holder is None and (k.unsure or rise <= 4 * k.bytes)]
    return sorted(found, key=lambda item: item not in unheld)

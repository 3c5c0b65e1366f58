"""What a traced step left behind, and who holds it."""

import bisect
import dataclasses
import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from operator import attrgetter

from minitrain.engine.nested import tensors_in
from minitrain.profiler.capture.census import Census
from minitrain.profiler.capture.tracing.graphs import StepGraphs
from minitrain.profiler.capture.tracing.probes import Probe, line_of, probe
from minitrain.profiler.run.records import Block, Kept, bytes_by

_JOINS = ("cat", "concatenate", "stack")  # how the ops end that make a tensor grow


def find_kept(
    census: Census,
    survivors: dict[int, Block],
    freed: list[Block],
    before: dict[int, Block],
    live: dict[int, Block],
    graphs: StepGraphs,
    scale: float | None,
) -> list[Kept]:
    """Group `survivors` by holder, without those that only replace one of `freed`.

    `scale` is the batch's size as a multiple of the last step's. It is None where the step's end
    cannot be compared with its start, and any variable would seem to have gained.
    """
    came, went = Counter(b.bytes for b in survivors.values()), Counter(b.bytes for b in freed)
    older = {a: b for a, b in live.items() if not b.start and b.category == "retained"}
    surplus, resized = came - went, bool(went - came)
    gained = {address: block for address, block in survivors.items() if surplus[block.bytes]}
    earlier = _forerunners(survivors, older)
    probes, stand_ins = probe(census, survivors, gained, earlier, graphs) if survivors else ([], {})
    if _graphs_pile_up(probes):  # what they saved outlasts any cycle that it is in
        probes = [p._replace(how=None) if p.in_cycle and p.saved else p for p in probes]
    if not resized:
        probes = _handed_on(probes, gained, freed, {a: older[b] for a, b in earlier.items()})
    added = {a: b for a, b in survivors.items() if not resized and not went[b.bytes]}
    visible = stand_ins.keys() - _passing(probes, added)
    # Blocks with no tensor that Python can see are held by the autograd graph of one that it can.
    saved = [block for address, block in gained.items() if address not in visible]
    sure = [p for p in probes if (p.entries and p.address in gained) or p.in_cycle]
    surplus -= Counter(block.bytes for block in saved)  # or a variable of their size is blamed
    extra = {a for a in visible & gained.keys() if surplus[gained[a].bytes]}
    culprits = [p for p in probes if p in sure or p.address in extra]
    repeated = {a for a, other in earlier.items() if older[other].bytes == survivors[a].bytes}
    culprits.sort(key=lambda p: p.address not in repeated)  # between two of one size
    root, ends = _root(probes, saved), []
    if root is not None:
        culprits.append(root)
        sure += [root] * bool(root.graph and root.graph.chained)
    else:  # all that a chain saves may be its own end, as with tanh
        ends = [p for p in probes if p.graph and p.graph.carries and p.graph.holding]
        culprits += [p for p in ends if p.address in survivors]
    kept, old_sizes = [], {*went, *(block.bytes for block in older.values())}
    for holder in dict.fromkeys(p.holder for p in culprits):
        own = [p for p in culprits if p.holder == holder]
        sample = {p.address for p in own}
        # The end of a chain may only replace the previous step's.
        among = gained if root is not None and root in own and not root.in_cycle else survivors
        blocks = [b for a, b in among.items() if a in visible and stand_ins[a] in sample]
        first, via = next((p for p in own if p in sure), own[0]), None
        certain = first in sure
        unsure = bool(sure) and not certain
        if root is not None and root in own:
            first = root if root.in_cycle else root._replace(how="graph")
            blocks, saved = blocks + saved, []
            via = survivors[root.address].source if root.address in survivors else None
        scaled = scale is None or (scale != 1 and all(_like(b, old_sizes, scale) for b in blocks))
        passing = scaled or (resized and saved and scale != 1)
        joined = any(_joined(b) and not (scaled and _is_batch(b, scale)) for b in blocks)
        if passing and not (certain or joined or first in ends):
            continue
        kept.append(
            _kept(
                blocks,
                holder,
                entries=first.entries,
                bounded=first.bounded,
                how=first.how,
                via=via,
                unsure=unsure,
            )
        )
    if saved and scale is not None:
        kept.append(_kept(saved, unsure=bool(sure)))
    kept += _added_state(census, live) + _added_weights(census, before, live)
    if buckets := [b for b in live.values() if b.start and b.category == "ddp_buckets"]:
        # They grow as weights are unfrozen. What has no name may be a scalar that gloo frees late.
        named = [item for item in kept if item.holder or item.source]
        kept = [*named, _kept(buckets, "DDP's buckets", bounded=True)]
    return sorted(kept, key=lambda item: -item.bytes)


def _added_state(census: Census, live: dict[int, Block]) -> list[Kept]:
    """State fills up and stops, as L-BFGS's history does, but SGD's sparse momentum never does."""
    added = [b for b in live.values() if b.start and b.category == "optimizer_state"]
    if not added:
        return []
    states = census.optimizer_states()
    how = "sparse" if any(tensor.is_sparse for tensor in tensors_in(states)) else None
    most = max(Counter(id(key) for own in states for key in own).values(), default=0)
    holder = f"{most} optimizers of the same weights" if most > 2 else "the optimizer"
    return [_kept(added, holder, bounded=how is None and most <= 2, how=how)]


def _added_weights(census: Census, before: dict[int, Block], live: dict[int, Block]) -> list[Kept]:
    """What the model's parameters gained, beyond those that they only replaced."""
    own = {address for weight, _ in census.parameters() for address, _ in census.adopt(weight)}
    old = [block for block in before.values() if block.category == "parameters"]
    new = [block for a, block in live.items() if a in own and block.category == "parameters"]
    gain = sum(block.bytes for block in new) - sum(block.bytes for block in old)
    made = _kept([block for block in new if block.start], "the model's parameters", how="weights")
    net = dataclasses.replace(made, bytes=gain, blocks=max(0, len(new) - len(old)))
    return [net] if made.blocks and gain > 0 else []


def piled_gradients(blocks: list[Block]) -> list[Kept]:
    """What sparse gradients gained by a sum. One that is zeroed goes before the next is made."""
    gradients = [block for block in blocks if block.category == "gradients"]
    new = [block for block in gradients if block.start and block.end is None]
    first = min((block.start for block in new), default=math.inf)
    old = [block for block in gradients if not block.start and (block.end or 0) > first]
    sparse = {block.module for block in old if block.dtype == "int64"}  # their indices
    old, new = ([block for block in own if block.module in sparse] for own in (old, new))
    gain = sum(block.bytes for block in new) - sum(block.bytes for block in old)
    if gain <= 0:
        return []
    module = max(new, key=lambda block: block.bytes).module
    holder = f"the sparse gradient of {module}" if module else "a sparse gradient"
    # Accumulation adds to them too, so they are suspects only where nothing else explains a leak.
    made = _kept(new, holder, how="gradient", unsure=True)
    return [dataclasses.replace(made, bytes=gain, blocks=0)]


def _forerunners(survivors: dict[int, Block], older: dict[int, Block]) -> dict[int, int]:
    """By address, the like of a survivor from an earlier step.

    It is of the same line, if a trace saw any, and otherwise the nearest in size.
    """
    traced = {address: block for address, block in older.items() if block.source}
    by_line = {line_of(block): address for address, block in traced.items()}
    by_op = {(block.source, block.op): address for address, block in traced.items()}
    seen = {block.bytes for block in traced.values()}
    by_size = {block.bytes: address for address, block in older.items() if block.bytes not in seen}
    sizes = sorted(by_size)

    def like(block: Block) -> int | None:
        size, index = block.bytes, bisect.bisect(sizes, block.bytes)
        near = [n for n in sizes[max(0, index - 1) : index + 1] if size / 4 <= n <= size * 4]
        nearest = by_size.get(min(near, key=lambda n: abs(n - size), default=0))
        own = by_line.get(line_of(block)) or by_size.get(size)
        return own or by_op.get((block.source, block.op)) or nearest

    return {address: other for address, block in survivors.items() if (other := like(block))}


def _handed_on(
    probes: list[Probe], gained: dict[int, Block], freed: list[Block], earlier: dict[int, Block]
) -> list[Probe]:
    """Blame a collection for a variable's new value, if it took the old one in the step before."""
    # If that step was not traced, the old value is known only by its size.
    traced = not freed or any(block.source for block in freed)
    like: Callable[[Block], Hashable] = line_of if traced else attrgetter("bytes")
    taking, gone = {p.holder for p in probes}, set(map(like, freed))
    marks = {a: like(block) for a, block in gained.items() if a in earlier}
    late = {a for a, mark in marks.items() if mark == like(earlier[a]) and mark not in gone}
    return [
        p.earlier if p.earlier and p.address in late and p.earlier.holder not in taking else p
        for p in probes
    ]


def _graphs_pile_up(probes: list[Probe]) -> bool:
    return any(p.graph and p.graph.holding and (p.graph.chained or p.entries) for p in probes)


def _passing(probes: list[Probe], added: dict[int, Block]) -> set[int]:
    """The blocks that a variable shows for one step while something else keeps them.

    Either graphs that pile up have saved them, or they are among those `added` in place of nothing.
    """
    growing = _graphs_pile_up(probes)
    single = [p for p in probes if not p.entries and not (p.graph and p.graph.chained)]
    single = [p for p in single if not p.in_cycle]
    results = {p.address for p in single if p.graph} & added.keys()
    saved = {p.address for p in single if growing and p.saved}
    return saved | {address for address in results if not _joined(added[address])}


def _joined(block: Block) -> bool:
    return (block.op or "").endswith(_JOINS)


def _like(block: Block, sizes: Iterable[int], scale: float) -> bool:
    """Whether it may replace a block of one of those sizes, and only has followed the batch."""
    return any(math.isclose(block.bytes, size * scale, rel_tol=0.02) for size in sizes)


def _is_batch(block: Block, scale: float | None) -> bool:
    """A loader stacks its samples, while a sequence that is fed back grows by `torch.cat`."""
    return block.category == "inputs" and (scale is None or block.op == "aten::stack")


def _root(probes: list[Probe], saved: list[Block]) -> Probe | None:
    """The tensor whose graph is the likeliest to hold `saved`."""
    activations = any(block.category == "activations" for block in saved)
    graphs = {p: p.graph for p in probes if saved and p.graph}
    # Of those that are as likely to carry a chain, the earliest: a hidden state, and not its loss.
    chains = (own for own in graphs.values() if own.chained and own.holding)
    carrier = min(chains, key=lambda own: (not own.carries, own), default=None)
    ranks = {}
    for p, graph in graphs.items():
        grows = graph == carrier if graph.chained else bool(p.entries)
        # What is not an activation may be held by C++ code instead.
        if graph.holding and (grows or activations):
            ranks[p] = grows, graph.holding, bool(p.entries), graph.number
    return max(ranks, key=ranks.__getitem__, default=None)


def _kept(
    blocks: list[Block],
    holder: str | None = None,
    entries: int | None = None,
    bounded: bool = False,
    how: str | None = None,
    via: str | None = None,
    unsure: bool = False,
) -> Kept:
    by_source = bytes_by(blocks, lambda block: block.source)
    source = next((source for source, _ in by_source.most_common() if source), None)
    return Kept(source, by_source.total(), len(blocks), holder, entries, bounded, how, via, unsure)

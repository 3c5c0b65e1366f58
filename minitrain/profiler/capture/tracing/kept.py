"""What a traced step left behind, and who holds it."""

import dataclasses
import gc
from collections import Counter
from typing import Any, NamedTuple

from torch import Tensor

from minitrain.engine import autograd
from minitrain.engine.nested import tensors_in
from minitrain.profiler.capture.census import Census
from minitrain.profiler.capture.tracing.graphs import Graph, StepGraphs
from minitrain.profiler.capture.tracing.holders import find_holder
from minitrain.profiler.capture.tracing.referrers import (
    Referrers,
    arrays_over,
    referents,
    variable_names,
)
from minitrain.profiler.run.records import Block, Kept

_PROBES = 12  # tensors whose holders are looked up
_JOINS = ("cat", "concatenate", "stack")  # how the ops end that make a tensor grow


class _Probe(NamedTuple):
    """What is known of one tensor that outlived the step."""

    address: int
    holder: str | None
    entries: int | None  # set only if the holder has entries from earlier steps too
    bounded: bool
    how: str | None
    graph: Graph | None  # a view may have one too
    saved: bool  # by a graph, as far as can be told


def find_kept(
    census: Census,
    survivors: dict[int, Block],
    freed: list[Block],
    before: dict[int, Block],
    live: dict[int, Block],
    graphs: StepGraphs,
) -> list[Kept]:
    """Group `survivors` by holder, without those that only replace one of `freed`."""
    came, went = Counter(b.bytes for b in survivors.values()), Counter(b.bytes for b in freed)
    alike = {address: block for address, block in live.items() if block.bytes in came}
    older = {a: b for a, b in alike.items() if not b.start and b.category == "retained"}
    surplus, resized = came - went, bool(went - came)
    gained = {address: block for address, block in survivors.items() if surplus[block.bytes]}
    earlier = _forerunners(survivors, older)
    probes, visible = _probe(census, survivors, earlier, graphs) if survivors else ([], set())
    added = {a: b for a, b in survivors.items() if not resized and not went[b.bytes]}
    visible -= _passing(probes, added)
    # Blocks with no tensor that Python can see are held by the autograd graph of one that it can.
    saved = [block for address, block in gained.items() if address not in visible]
    sure = [p for p in probes if (p.entries and p.address in gained) or p.how == "cycle"]
    surplus -= Counter(block.bytes for block in saved)  # or a variable of their size is blamed
    extra = {a for a in visible & gained.keys() if surplus[gained[a].bytes]}
    culprits = [p for p in probes if p in sure or p.address in extra]
    culprits.sort(key=lambda probe: probe.address not in earlier)  # between two of one size
    root = _root(probes, saved)
    if root is not None:
        culprits.append(root)
        sure += [root] * bool(root.graph and root.graph.chained)
    kept = []
    for holder in dict.fromkeys(probe.holder for probe in culprits):
        own = [probe for probe in culprits if probe.holder == holder]
        lines = {_line(survivors[probe.address]) for probe in own if probe.address in survivors}
        blocks = [b for address, b in survivors.items() if address in visible and _line(b) in lines]
        first, via = next((probe for probe in own if probe in sure), own[0]), None
        unsure = bool(sure) and first not in sure
        if root is not None and root in own:
            first = root if root.how == "cycle" else root._replace(how="graph")
            blocks, saved = blocks + saved, []
            via = survivors[root.address].source if root.address in survivors else None
        if resized and first not in sure and not any(map(_joined, blocks)) and (unsure or saved):
            continue  # most likely the result of a batch of another size
        kept.append(_kept(blocks, holder, first.entries, first.bounded, first.how, via, unsure))
    if saved:
        kept.append(_kept(saved, unsure=bool(sure)))
    if state := [b for b in live.values() if b.start and b.category == "optimizer_state"]:
        # State fills up and stops, as L-BFGS's history does, but SGD's sparse momentum never does.
        states = census.optimizer_states()
        how = "sparse" if any(tensor.is_sparse for tensor in tensors_in(states)) else None
        most = max(Counter(id(key) for own in states for key in own).values(), default=0)
        holder = f"{most} optimizers of the same weights" if most > 2 else "the optimizer"
        kept.append(_kept(state, holder, bounded=how is None and most <= 2, how=how))
    kept += _added_weights(census, before, live)
    return sorted(kept, key=lambda item: -item.bytes)


def _added_weights(census: Census, before: dict[int, Block], live: dict[int, Block]) -> list[Kept]:
    """What the model's parameters gained, beyond those that they only replaced."""
    own = {address for weight, _ in census.parameters() for address, _ in census.adopt(weight)}
    old = [block for block in before.values() if block.category == "parameters"]
    new = [block for a, block in live.items() if a in own and block.category == "parameters"]
    gain = sum(block.bytes for block in new) - sum(block.bytes for block in old)
    made = _kept([block for block in new if block.start], "the model's parameters", how="weights")
    net = dataclasses.replace(made, bytes=gain, blocks=max(0, len(new) - len(old)))
    return [net] if made.blocks and gain > 0 else []


def _forerunners(survivors: dict[int, Block], older: dict[int, Block]) -> dict[int, int]:
    """By address, the like of a survivor from an earlier step: its line's, if a trace saw any."""
    by_line = {_line(block): address for address, block in older.items() if block.source}
    seen = {size for *_, size in by_line}
    by_size = {block.bytes: address for address, block in older.items() if block.bytes not in seen}
    found = {a: by_line.get(_line(b)) or by_size.get(b.bytes) for a, b in survivors.items()}
    return {address: other for address, other in found.items() if other}


def _passing(probes: list[_Probe], added: dict[int, Block]) -> set[int]:
    """The blocks that a variable shows for one step while something else keeps them.

    Either graphs that pile up have saved them, or they are among those `added` in place of nothing.
    """
    growing = any(p.graph and p.graph.holding and (p.graph.chained or p.entries) for p in probes)
    single = [p for p in probes if not p.entries and not (p.graph and p.graph.chained)]
    single = [p for p in single if p.how != "cycle"]
    results = {p.address for p in single if p.graph} & added.keys()
    saved = {p.address for p in single if growing and p.saved}
    return saved | {address for address in results if not _joined(added[address])}


def _joined(block: Block) -> bool:
    return (block.op or "").endswith(_JOINS)


def _root(probes: list[_Probe], saved: list[Block]) -> _Probe | None:
    """The tensor whose graph is the likeliest to hold `saved`."""
    activations = any(block.category == "activations" for block in saved)
    graphs = {probe: probe.graph for probe in probes if saved and probe.graph}
    # A chain is carried by its earliest tensor: a hidden state, and not its loss.
    carrier = min((own for own in graphs.values() if own.chained and own.holding), default=None)
    ranks = {}
    for probe, graph in graphs.items():
        grows = graph == carrier if graph.chained else bool(probe.entries)
        # What is not an activation may be held by C++ code instead.
        if graph.holding and (grows or activations):
            ranks[probe] = grows, graph.holding, bool(probe.entries), graph.number
    return max(ranks, key=ranks.__getitem__, default=None)


def _line(block: Block) -> tuple[str | None, str | None, int]:
    return block.source, block.op, block.bytes


def _kept(
    blocks: list[Block],
    holder: str | None = None,
    entries: int | None = None,
    bounded: bool = False,
    how: str | None = None,
    via: str | None = None,
    unsure: bool = False,
) -> Kept:
    by_source: Counter[str | None] = Counter()
    for block in blocks:
        by_source[block.source] += block.bytes
    source = next((source for source, _ in by_source.most_common() if source), None)
    return Kept(source, by_source.total(), len(blocks), holder, entries, bounded, how, via, unsure)


def _held_by_python(
    census: Census, addresses: set[int], graphs: StepGraphs
) -> tuple[dict[int, list[Tensor]], dict[int, Any]]:
    """Tensors saved in an autograd graph may have a Python object too, but nothing refers to it."""
    objects = gc.get_objects()  # before the lists below exist
    found = {a: own for a, own in census.search().items() if a in addresses or graphs.made(own[0])}
    keys = {id(tensor) for tensors in found.values() for tensor in tensors}
    held = keys.intersection(map(id, gc.get_referents(*objects))) | keys & variable_names().keys()
    # `.numpy()` fixes a storage's size, so most programs are spared the search for arrays.
    loose = (t for own in found.values() for t in own if id(t) not in held)
    shared = [id(tensor) for tensor in loose if not tensor.untyped_storage().resizable()]
    arrays = arrays_over(shared, objects) if shared else {}
    held |= keys.intersection(map(id, referents(*arrays.values())))
    found = {address: [t for t in own if id(t) in held][:3] for address, own in found.items()}
    return {address: tensors for address, tensors in found.items() if tensors}, arrays


def _probe(
    census: Census, survivors: dict[int, Block], older: dict[int, int], graphs: StepGraphs
) -> tuple[list[_Probe], set[int]]:
    """`older` has the address of each survivor's forerunner, if it has one."""
    found, arrays = _held_by_python(census, {*survivors, *older.values()}, graphs)
    visible = found.keys() & survivors.keys()
    largest = sorted(visible, key=lambda a: (-survivors[a].bytes, survivors[a].start))
    by_line = {_line(survivors[a]): a for a in largest}
    # Each line's last result comes first. Spare probes go to the others: only one may be kept.
    chosen = list(dict.fromkeys([*by_line.values(), *largest]))[:_PROBES]
    twins = {a: found[b][0] for a in chosen if (b := older.get(a, 0)) in found}
    # A `total += loss` has an old storage and a new graph.
    chosen += [a for a in found if a not in survivors and graphs.made(found[a][0])][:_PROBES]
    keys = {a: [id(tensor) for tensor in found[a]] for a in chosen}
    tensors = {id(tensor): tensor for address in keys for tensor in found[address]}
    tensors |= {id(tensor): tensor for tensor in twins.values()}
    twin_keys = {address: id(tensor) for address, tensor in twins.items()}
    del found, twins  # or they would be named as the holders
    referrers = Referrers(tensors, arrays)

    def is_old(tensor: Tensor) -> bool:
        return any(address not in survivors for address, _ in census.adopt(tensor))

    probes = []
    for address, own in keys.items():
        holders = {key: find_holder(referrers, key, is_old) for key in own}
        key = max(holders, key=lambda k: (holders[k].entries or 0, bool(holders[k].name)))
        holder, tensor = holders[key], tensors[key]
        graph = graphs.of(tensor)
        how = "graph" if graph else None
        # The newest object of a cycle may still have a name, while the one before it has none.
        twin = None if holder.entries or (graph and graph.chained) else twin_keys.get(address)
        if not holder.cycle and twin and (before := find_holder(referrers, twin, is_old)).cycle:
            holder = before._replace(name=before.name or holder.name)
        if holder.cycle:
            how, graph = "cycle", None if graph and graph.chained else graph
        elif tensor.nbytes * 2 <= tensor.untyped_storage().nbytes():
            how = "view"
        saved = len(own) == 1 and autograd.is_shared(tensor)
        probes.append(
            _Probe(address, holder.name, holder.entries, holder.bounded, how, graph, saved)
        )
    return probes, visible

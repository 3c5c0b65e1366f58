"""Look up the holders of a sample of the tensors that outlived a traced step."""

import gc
import sys
from typing import Any, NamedTuple

from torch import Tensor

from minitrain.engine import autograd
from minitrain.profiler.capture.census import Census
from minitrain.profiler.capture.tracing.graphs import Graph, StepGraphs
from minitrain.profiler.capture.tracing.holders import find_holder, held_alike
from minitrain.profiler.capture.tracing.referrers import (
    Referrers,
    arrays_over,
    referents,
    variable_names,
)
from minitrain.profiler.run.records import Block

_PROBES = 12  # tensors whose holders are looked up
Line = tuple[str | None, str | None, int]
Verdict = tuple[Line, bool, bool]  # with whether a collection keeps it, and whether a cycle does


class Probe(NamedTuple):
    """What is known of one tensor that outlived the step."""

    address: int
    holder: str | None
    entries: int | None  # set only if the holder has entries from earlier steps too
    bounded: bool
    how: str | None
    graph: Graph | None  # a view may have one too
    saved: bool  # by a graph, as far as can be told


def line_of(block: Block) -> Line:
    return block.source, block.op, block.bytes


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


def probe(
    census: Census, survivors: dict[int, Block], older: dict[int, int], graphs: StepGraphs
) -> tuple[list[Probe], dict[int, Verdict]]:
    """The sample, and a verdict on every survivor that Python can see.

    `older` has the address of each survivor's forerunner, if it has one.
    """
    found, arrays = _held_by_python(census, {*survivors, *older.values()}, graphs)
    visible = found.keys() & survivors.keys()
    largest = sorted(visible, key=lambda a: (-survivors[a].bytes, survivors[a].start))
    by_line = {line_of(survivors[a]): a for a in largest}
    # One line makes the output of every layer. If only one is kept, it has more references.
    kinds = {a: (line_of(survivors[a]), sum(map(sys.getrefcount, found[a]))) for a in largest}
    by_kind = {kind: a for a, kind in kinds.items()}
    chosen = list(dict.fromkeys([*by_line.values(), *by_kind.values(), *largest]))[:_PROBES]
    twins = {id(found[b][0]): found[b][0] for a in chosen if (b := older.get(a, 0)) in found}
    # A `total += loss` has an old storage and a new graph.
    chosen += [a for a in found if a not in survivors and graphs.made(found[a][0])][:_PROBES]
    keys = {a: [id(tensor) for tensor in found[a]] for a in chosen}
    tensors = {id(tensor): tensor for address in keys for tensor in found[address]}
    tensors, twin_keys = tensors | twins, list(twins)
    del found, twins  # or they would be named as the holders
    referrers = Referrers(tensors, arrays)

    def is_old(tensor: Tensor) -> bool:
        return any(address not in survivors for address, _ in census.adopt(tensor))

    earlier = {key: find_holder(referrers, key, is_old) for key in twin_keys}
    cycles = {key: holder for key, holder in earlier.items() if holder.cycle}
    probes = {}
    for address, own in keys.items():
        holders = {key: find_holder(referrers, key, is_old) for key in own}
        key = max(holders, key=lambda k: (holders[k].entries or 0, bool(holders[k].name)))
        holder, tensor = holders[key], tensors[key]
        graph = graphs.of(tensor)
        how = "graph" if graph else None
        # The newest object of a cycle may still have a name, while the one before it has none.
        alike = (h for old, h in cycles.items() for new in own if held_alike(referrers, new, old))
        settled = holder.cycle or holder.entries or (graph and graph.chained)
        if not settled and (before := next(alike, None)):
            holder = before._replace(name=before.name or holder.name)
        if holder.cycle:
            how, graph = "cycle", None if graph and graph.chained else graph
        elif tensor.nbytes * 2 <= tensor.untyped_storage().nbytes():
            how = "view"
        saved = len(own) == 1 and autograd.is_shared(tensor)
        probes[address] = Probe(
            address, holder.name, holder.entries, holder.bounded, how, graph, saved
        )
    verdicts = {}
    for address, kind in kinds.items():
        like = next(
            (probes[a] for a in (address, by_kind[kind], by_line[kind[0]]) if a in probes), None
        )
        verdicts[address] = kind[0], bool(like and like.entries), bool(like and like.how == "cycle")
    return list(probes.values()), verdicts

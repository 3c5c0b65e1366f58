"""Look up the holders of a sample of the tensors that outlived a traced step."""

import gc
import sys
from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import Tensor, nn

from minitrain.engine import autograd
from minitrain.profiler.capture.census import Census, instances_of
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


class Probe(NamedTuple):
    """What is known of one tensor that outlived the step."""

    address: int
    holder: str | None
    entries: int | None  # set only if the holder has entries from earlier steps too
    bounded: bool
    how: str | None
    graph: Graph | None  # a view may have one too
    saved: bool  # by a graph, as far as can be told


def line_of(block: Block) -> tuple[str | None, str | None, int]:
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


def _sample(
    survivors: dict[int, Block], found: dict[int, list[Tensor]]
) -> tuple[list[int], dict[int, int]]:
    """The survivors to look up, and for each one in `found`, which of those stands for it."""
    largest = sorted(
        found.keys() & survivors, key=lambda a: (-survivors[a].bytes, survivors[a].start)
    )
    # One line makes the output of every layer. If only one is kept, it has more references.
    kinds = {a: (line_of(survivors[a]), sum(map(sys.getrefcount, found[a]))) for a in largest}
    by_line = {line: address for address, (line, _) in kinds.items()}
    by_kind = {kind: address for address, kind in kinds.items()}
    chosen = list(dict.fromkeys([*by_line.values(), *by_kind.values(), *largest]))[:_PROBES]
    alike = {a: (a, by_kind[kind], by_line[kind[0]]) for a, kind in kinds.items()}
    return chosen, {a: next((b for b in own if b in chosen), a) for a, own in alike.items()}


def _models_of(tensors: Iterable[Tensor]) -> dict[int, nn.Module]:
    """By the id of each weight among `tensors`, the outermost module that has it."""
    weights = {id(tensor) for tensor in tensors if isinstance(tensor, nn.Parameter)}
    modules = [m for m in instances_of(nn.Module) if "_modules" in vars(m)] if weights else []
    inner = {id(child) for module in modules for child in module.children()}
    outer = (module for module in modules if id(module) not in inner)
    return {id(w): module for module in outer for w in module.parameters() if id(w) in weights}


def probe(
    census: Census, survivors: dict[int, Block], older: dict[int, int], graphs: StepGraphs
) -> tuple[list[Probe], dict[int, int]]:
    """The sample, and which of it stands for each survivor that Python can see.

    `older` has the address of each survivor's forerunner, if it has one.
    """
    found, arrays = _held_by_python(census, {*survivors, *older.values()}, graphs)
    chosen, stand_ins = _sample(survivors, found)
    twins = {id(found[b][0]): found[b][0] for a in chosen if (b := older.get(a, 0)) in found}
    # A `total += loss` has an old storage and a new graph.
    chosen += [a for a in found if a not in survivors and graphs.made(found[a][0])][:_PROBES]
    keys = {a: [id(tensor) for tensor in found[a]] for a in chosen}
    sought: dict[int, Any] = {id(tensor): tensor for a in keys for tensor in found[a]}
    models = _models_of(sought.values())  # a copy of a model is kept as a whole
    sought |= twins | {id(model): model for model in models.values()}
    twin_keys, model_keys = list(twins), {key: id(model) for key, model in models.items()}
    del found, twins, models  # or they would be named as the holders
    referrers = Referrers(sought, arrays)

    def is_old(item: Tensor | nn.Module) -> bool:
        tensors = item.parameters() if isinstance(item, nn.Module) else [item]
        return any(a not in survivors for tensor in tensors for a, _ in census.adopt(tensor))

    holders = {k: find_holder(referrers, k, is_old) for k in (*twin_keys, *model_keys.values())}
    cycles = {key: holders[key] for key in twin_keys if holders[key].cycle}
    probes = []
    for address, own in keys.items():
        options = [(key, holders[model_keys[key]]) for key in own if key in model_keys]
        options += [(key, find_holder(referrers, key, is_old)) for key in own]
        key, holder = max(options, key=lambda o: (o[1].entries or 0, o[1].cycle, bool(o[1].name)))
        tensor = sought[key]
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
        probes.append(
            Probe(address, holder.name, holder.entries, holder.bounded, how, graph, saved)
        )
    return probes, stand_ins

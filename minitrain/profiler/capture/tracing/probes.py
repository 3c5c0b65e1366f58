"""Look up the holders of a sample of the tensors that outlived a traced step."""

import functools
import sys
from collections.abc import Container, Iterable, Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

from minitrain.engine import autograd
from minitrain.profiler.capture.census import Census
from minitrain.profiler.capture.heap import instances_of
from minitrain.profiler.capture.tracing.cycles import Cycles
from minitrain.profiler.capture.tracing.graphs import Graph, StepGraphs
from minitrain.profiler.capture.tracing.held import contents, plainly_held
from minitrain.profiler.capture.tracing.holders import Holder, find_holder
from minitrain.profiler.capture.tracing.referrers import (
    Referrers,
    arrays_over,
    referents,
    running_variables,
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
    earlier: "Probe | None" = None  # of its like from an earlier step, if a collection has that

    @property
    def in_cycle(self) -> bool:
        return self.how in ("cycle", "hook")


def line_of(block: Block) -> tuple[str | None, str | None, int]:
    return block.source, block.op, block.bytes


def _held_by_python(
    census: Census, addresses: set[int], graphs: StepGraphs
) -> tuple[dict[int, list[Tensor]], dict[int, Any], set[int]]:
    """By address; with the arrays over them, and the ids of those that cover their storage.

    Tensors saved in an autograd graph may have a Python object too, but nothing refers to it.
    """

    def search() -> dict[int, list[Tensor]]:
        every = census.search()
        made = set(map(id, graphs.made_among([own[0] for own in every.values()])))
        return {a: own for a, own in every.items() if a in addresses or id(own[0]) in made}

    variables, arrays = [value for _, value in running_variables()], {}
    held = plainly_held(found := search(), variables)
    if held is None:
        del found  # or its lists would be taken for holders
        objects, found = contents(variables), search()
        keys = {id(tensor) for tensors in found.values() for tensor in tensors}
        held = keys.intersection(map(id, objects))
        # `.numpy()` fixes a storage's size, so most programs are spared the search for arrays.
        loose = (t for own in found.values() for t in own if id(t) not in held)
        shared = [id(tensor) for tensor in loose if not tensor.untyped_storage().resizable()]
        arrays = arrays_over(shared, objects) if shared else {}
        held |= keys.intersection(map(id, referents(*arrays.values())))
    found = {address: [t for t in own if id(t) in held] for address, own in found.items()}
    covered = {id(t) for own in found.values() if _cover_their_storage(own) for t in own[:3]}
    return {address: own[:3] for address, own in found.items() if own}, arrays, covered


def _is_small_view(tensor: Tensor) -> bool:
    return tensor.nbytes * 2 <= tensor.untyped_storage().nbytes()


def _cover_their_storage(tensors: list[Tensor]) -> bool:
    """As all rows of a batch do, so that clones of them would save nothing."""
    views = {t.storage_offset(): t for t in tensors if not t.is_nested and _is_small_view(t)}
    size = sum(view.nbytes for view in views.values())
    return bool(views) and size * 2 > tensors[0].untyped_storage().nbytes()


def _sample(
    survivors: dict[int, Block], gained: Container[int], found: dict[int, list[Tensor]]
) -> tuple[list[int], dict[int, int]]:
    """The survivors to look up, and for each one in `found`, which of those stands for it."""
    largest = sorted(
        found.keys() & survivors,
        key=lambda a: (a not in gained, -survivors[a].bytes, survivors[a].start),
    )
    # One line makes the output of every layer. If only one is kept, it has more references.
    kinds = {a: (line_of(survivors[a]), sum(map(sys.getrefcount, found[a]))) for a in largest}
    by_line = {line: address for address, (line, _) in kinds.items()}
    by_kind = {kind: address for address, kind in kinds.items()}
    chosen = list(dict.fromkeys([*by_line.values(), *by_kind.values(), *largest]))[:_PROBES]
    stand_ins = {}
    for kind in by_kind:
        # The middle one, since a line's first or last results may have a holder of their own.
        own = sorted((a for a in chosen if kinds[a] == kind), key=lambda a: survivors[a].start)
        stand_ins[kind] = own[len(own) // 2] if own else by_line[kind[0]]
    return chosen, {a: a if a in chosen else stand_ins[kind] for a, kind in kinds.items()}


def _weights(module: nn.Module) -> Iterator[Tensor]:
    """Not by `parameters()`, which a module of the user's may have replaced."""
    pending, seen = [module], set()
    while pending:
        if id(own := pending.pop()) not in seen:
            seen.add(id(own))
            pending += _entries(own, "_modules")
            yield from _entries(own, "_parameters")


def _entries(module: nn.Module, table: str) -> list[Any]:
    return [entry for entry in vars(module).get(table, {}).values() if entry is not None]


def _models_of(tensors: Iterable[Tensor]) -> dict[int, nn.Module]:
    """By the id of each weight among `tensors`, the outermost module that has it."""
    weights = {id(tensor) for tensor in tensors if isinstance(tensor, nn.Parameter)}
    modules = instances_of(nn.Module) if weights else []
    inner = {id(child) for module in modules for child in _entries(module, "_modules")}
    outer = (module for module in modules if id(module) not in inner)
    return {id(w): module for module in outer for w in _weights(module) if id(w) in weights}


def _how(tensor: Tensor, graph: Graph | None, covered: set[int]) -> str | None:
    # Some losses are views, and a clone of one would keep its graph.
    if _is_small_view(tensor) and id(tensor) not in covered and not (graph and tensor.numel() == 1):
        return "view"
    return "graph" if graph else None


def probe(
    census: Census,
    survivors: dict[int, Block],
    gained: Container[int],
    older: dict[int, int],
    graphs: StepGraphs,
) -> tuple[list[Probe], dict[int, int]]:
    """The sample, and which of it stands for each survivor that Python can see.

    Those `gained` come first: the rest only replace others.
    `older` has the address of each survivor's forerunner, if it has one.
    """
    found, arrays, covered = _held_by_python(census, {*survivors, *older.values()}, graphs)
    chosen, stand_ins = _sample(survivors, gained, found)
    twins = {a: found[b][0] for a in chosen if (b := older.get(a, 0)) in found}
    # A `total += loss` has an old storage and a new graph.
    chosen += [a for a in found if a not in survivors and graphs.made(found[a][0])][:_PROBES]
    keys = {a: [id(tensor) for tensor in found[a]] for a in chosen}
    sought: dict[int, Any] = {id(tensor): tensor for a in keys for tensor in found[a]}
    sought |= {id(tensor): tensor for tensor in twins.values()}
    models = _models_of(sought.values())  # a copy of a model is kept as a whole
    sought |= {id(model): model for model in models.values()}
    twin_keys, model_keys = ({key: id(item) for key, item in d.items()} for d in (twins, models))
    del found, twins, models  # or they would be named as the holders
    referrers = Referrers(sought, arrays)
    cycles = Cycles(referrers)

    def is_old(item: Tensor | nn.Module) -> bool:
        tensors = _weights(item) if isinstance(item, nn.Module) else [item]
        return any(a not in survivors for tensor in tensors for a, _ in census.adopt(tensor))

    @functools.cache  # many of the sample may share a model or a twin
    def holder_of(key: int) -> Holder:
        return find_holder(referrers, cycles, key, is_old)

    probes = []
    for address, own in keys.items():
        starts = [(key, start) for key in own for start in (model_keys.get(key), key) if start]
        options = [(key, holder_of(start)) for key, start in starts]
        key, holder = max(options, key=lambda o: (o[1].entries or 0, o[1].cycle, bool(o[1].name)))
        if holder.entries and not holder.bounded:  # one of a tie may be emptied, and the other not
            tied = {o.name for _, o in options if o.name and o[1:] == holder[1:]}
            holder = holder._replace(name=" and ".join(sorted(tied)))
        tensor = sought[key]
        graph = graphs.of(tensor)
        how = _how(tensor, graph, covered)
        # The newest object of a cycle may still have a name, while the one before it has none.
        settled = holder.cycle or holder.entries or (graph and graph.chained)
        earlier = None
        if not settled and (twin := twin_keys.get(address)):
            before = holder_of(twin)
            if before.entries and not before.bounded:
                manner = _how(sought[twin], graphs.of(sought[twin]), covered)
                earlier = Probe(address, before.name, before.entries, False, manner, None, False)
            if before.cycle and any(cycles.held_alike(key, twin) for key in own):
                holder = before._replace(name=before.name or holder.name)
        if holder.cycle:
            how = "hook" if holder.hooked else "cycle"
            graph = None if graph and graph.chained else graph
        saved = len(own) == 1 and autograd.is_shared(tensor)
        probes.append(
            Probe(address, holder.name, holder.entries, holder.bounded, how, graph, saved, earlier)
        )
    return probes, stand_ins

"""Choose, of all that refers to a tensor, what keeps it: a collection, a cycle or a variable."""

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from operator import itemgetter
from typing import Any, NamedTuple

from torch import Tensor, nn

from minitrain.profiler.capture.tracing.cycles import Cycles
from minitrain.profiler.capture.tracing.names import name_of, name_of_collection
from minitrain.profiler.capture.tracing.referrers import (
    COLLECTIONS,
    Referrers,
    is_globals,
    is_root,
    referents,
)

_ENTRY_WIDTH = 1000  # objects looked into at each level of a collection's entry
_SEEDS = 16  # first entries that may have no tensor, as the zeros that a frame stack starts with


class Holder(NamedTuple):
    name: str | None
    entries: int | None = None
    bounded: bool = False
    cycle: bool = False
    hooked: bool = False  # the cycle runs through a hook in a graph, so it is never collected


def find_holder(
    referrers: Referrers, cycles: Cycles, start: int, is_old: Callable[[Any], bool]
) -> Holder:
    """Of a tensor or a model. Prefers the nearest collection that has one from an earlier step."""
    if cycles.is_garbage(start):
        return Holder(name_of(referrers, start), cycle=True, hooked=cycles.is_hooked(start))
    kind = nn.Module if isinstance(referrers.objects[start], nn.Module) else Tensor
    edges, above = list(referrers.edges_above(start)), {start: 0}  # with the distance of each
    for child, parent in edges:
        above[parent] = above[child] + 1
    found: Any = None
    for child, own in itertools.groupby(edges, key=itemgetter(0)):
        filling = [] if found is None else [found]
        for _, parent in own:
            outer, oldest = (
                referrers.objects[parent],
                _oldest(kind, referrers, parent, child, above[child]),
            )
            if found is None:
                filling += [outer] * any(map(is_old, oldest))
            elif oldest and _is_a_record(found, outer) and all(map(is_old, oldest)):
                filling.append(outer)
        # The longest: a minibatch drawn from a replay buffer has old entries too.
        found = max(filling, key=lambda one: (len(one), _is_bounded(one)), default=None)
        if found is not None and not isinstance(found, dict):
            break
    if found is None:
        return Holder(name_of(referrers, start))
    name = f"the {type(found).__name__} {name_of_collection(referrers, id(found))}"
    return Holder(name, len(found), _is_bounded(found))


def _is_bounded(collection: Any) -> bool:
    return getattr(collection, "maxlen", None) is not None


def _is_a_record(inner: dict[Any, Any], outer: Any) -> bool:
    """Whether it has the keys of another entry. Its old tensor may be a slice of the data."""
    entries = itertools.islice(outer.values() if isinstance(outer, dict) else outer, _SEEDS)
    others = (own for own in entries if isinstance(own, dict) and own is not inner)
    return any(own.keys() == inner.keys() for own in others)


def _oldest(kind: type, referrers: Referrers, key: int, child: int, depth: int) -> Iterable[Any]:
    """If `key` is a collection, each `kind` in its first entry that is like `child` and has any."""
    collection, own = referrers.objects[key], referrers.objects[child]
    if not issubclass(type(collection), COLLECTIONS) or is_globals(collection):
        return ()
    if referrers.owner_of_attributes(key) is not None:
        return ()
    entries = collection
    if isinstance(collection, dict) and any(value is own for value in collection.values()):
        entries = collection.values()
    alike = (entry for entry in entries if type(entry) is type(own) and entry is not own)
    found = ([*_own(kind, entry, own, depth)] for entry in itertools.islice(alike, _SEEDS))
    return next(filter(None, found), ())


def _own(kind: type, entry: Any, other: Any, depth: int) -> Iterator[Any]:
    """Those in `entry`, apart from what it shares with `other`, such as their owner."""
    level, others, shared = [entry], [other], set[int]()
    for _ in range(depth + 2):  # one spare, for a `__dict__` that was made on demand
        others = _inside(others)
        shared.update(map(id, others))
        level = [item for item in level if id(item) not in shared]
        yield from (item for item in level if issubclass(type(item), kind))
        level = _inside(level)


def _inside(objects: list[Any]) -> list[Any]:
    """Not into a bounded deque, or a dict of them would count as a collection that grows."""
    inner = (
        item
        for item in objects
        if not (issubclass(type(item), Tensor) or is_root(item))
        and not (type(item) is deque and item.maxlen is not None)
    )
    return referents(*itertools.islice(inner, _ENTRY_WIDTH))

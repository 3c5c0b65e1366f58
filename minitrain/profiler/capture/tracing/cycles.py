"""Tell what only a reference cycle keeps: as the garbage collector would, but freeing nothing."""

import gc
import itertools
import sys
import types
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from minitrain.engine import autograd
from minitrain.profiler.capture.tracing.referrers import UNLISTED, Referrers, is_globals, referents

_MOST_OBJECTS = 20_000
_MOST_REFERENCES = 200_000
_MOST_OF_ONE = 2_000  # references of one object, or a data set would leave no room for the rest


class Cycles:
    """Of `referrers.objects`, by id. Whatever is out of sight counts as a lasting holder.

    Nothing but `referrers` may hold them for the profiler while this is made.
    """

    def __init__(self, referrers: Referrers) -> None:
        objects, children = _with_contents(referrers.objects)
        self._types = {key: type(objects[key]) for key in objects}
        self._parents: dict[int, list[int]] = defaultdict(list)
        for parent, own in children.items():
            for child in own:
                self._parents[child].append(parent)
        ours = Counter([*objects, *referrers.objects, *referrers.arrays])
        with torch._C.DisableTorchFunction():
            tensors = [key for key, kind in self._types.items() if issubclass(kind, Tensor)]
            ours.update(key for key in tensors if autograd.is_shared(objects[key]))
            hooked = [key for key in tensors if objects[key]._backward_hooks]
            hooks = {key: id(objects[key]._backward_hooks) for key in hooked}
            self._hooks_in_graph = {key: hooks[key] for key in hooks if _has_graph(objects[key])}
        # The iterator has one more reference to each.
        counts = dict(zip(objects, map(sys.getrefcount, objects.values()), strict=True))
        outside = {key for key in objects if counts[key] - 1 > ours[key] + len(self._parents[key])}
        outside -= {*hooks.values()}  # torch's C++ has them too
        outside |= {key for key in objects if not self._parents[key]}
        self._alive = _reached(outside, children)

    def is_garbage(self, key: int) -> bool:
        return key not in self._alive

    def is_hooked(self, key: int) -> bool:
        """Whether its cycle runs through a hook in a graph, and so is never collected."""
        above = _reached([key], self._parents)
        return any(self._hooks_in_graph.get(own) in above for own in above)

    def held_alike(self, new: int, old: int) -> bool:
        """Whether `new` hangs from a loop of references, by the same kinds of object as `old`."""
        # A `__dict__` is made on demand, so either may lack one.
        kinds = {dict, *(self._types[key] for key in _reached([old], self._parents))}
        above = _reached([new], self._parents, lambda key: self._types[key] in kinds)
        whole = kinds == {dict, *(self._types[key] for key in above)}
        while tops := {key for key in above if above.isdisjoint(self._parents[key])}:
            above -= tops
        return whole and bool(above)


def _has_graph(tensor: Tensor) -> bool:
    """Asking a view itself would rebuild its node, or raise, once its base has been written to."""
    return not tensor.is_leaf if tensor._base is None else tensor._base.requires_grad


def _with_contents(known: dict[int, Any]) -> tuple[dict[int, Any], dict[int, list[int]]]:
    """These objects and those inside them, with the references from each to the others."""
    objects, order, children = dict(known), list(known), {}
    budget = _MOST_REFERENCES
    for key in order:
        item = objects[key]
        if issubclass(type(item), (types.ModuleType, type)) or is_globals(item):
            continue  # they lead to everything
        if budget < 0 and key not in known:
            break
        inside = referents(item if key in known else _part_of(item))
        first = inside[:_MOST_OF_ONE]
        budget -= len(first)
        for child in first if len(order) < _MOST_OBJECTS else ():
            if id(child) not in objects and (gc.is_tracked(child) or type(child) in UNLISTED):
                objects[id(child)] = child
                order.append(id(child))
        children[key] = [
            own for own in map(id, inside if key in known else first) if own in objects
        ]
    return objects, children


def _part_of(item: Any) -> Any:
    """To touch all of a data set would copy every page of it that a forked worker shares."""
    if type(item) in (list, tuple):
        return item[-_MOST_OF_ONE:]
    if type(item) is dict and len(item) > _MOST_OF_ONE:
        return [*itertools.islice(item.values(), _MOST_OF_ONE)]
    return item


def _reached(
    starts: Iterable[int],
    edges: Mapping[int, list[int]],
    through: Callable[[int], bool] = lambda key: True,
) -> set[int]:
    found = set(starts)
    pending = list(found)
    while pending:
        new = {*filter(through, edges.get(pending.pop(), ()))} - found
        found |= new
        pending += new
    return found

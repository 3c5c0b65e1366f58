"""Whether anything in Python refers to a tensor, with the care for threads that heap.py takes."""

import functools
import gc
import operator
import sys
from collections import Counter
from itertools import chain
from typing import Any

import numpy
from torch import Tensor

from minitrain.engine import autograd
from minitrain.profiler.capture.heap import having, listed, with_subclasses

_SAMPLE = 64  # tensors whose referrers are checked; a pass takes longer with each
_PART = 1000  # objects
_TUPLES = 3  # levels of them around a tensor
_is_no_tuple = functools.partial(operator.is_not, tuple)


def plainly_held(tensors: dict[int, list[Tensor]], variables: list[Any]) -> set[int] | None:
    """The ids of those that anything else refers to. None if only `contents` can tell what does.

    That is so behind a NumPy array or C++ code. But `contents` writes to every object, which
    copies all that a forked worker shares, while this only reads them.
    """
    level: tuple[Any, ...] = (*chain(*tensors.values()),)
    ours = Counter(map(id, level * 2))
    ours.update({id(tensor) for tensor in level if autograd.is_shared(tensor)})
    counts = zip(map(id, level), [*map(sys.getrefcount, level)], strict=True)
    held = {key for key, count in counts if count - 1 > ours[key]}  # the iterator has one too
    level = (*[tensor for tensor in level if id(tensor) in held][:: 1 + len(held) // _SAMPLE],)
    lists = set(map(id, tensors.values()))
    for _ in range(_TUPLES):
        parents = [p for p in gc.get_referrers(*level) if p is not level and id(p) not in lists]
        seen = set(map(id, gc.get_referents(variables, *having(_is_no_tuple, parents))))
        rest = set(map(id, level)) - seen
        if not rest:
            return held
        level = (*(p for p in parents if type(p) is tuple and not rest.isdisjoint(map(id, p))),)
        if not rest.issubset(map(id, chain(*level))):
            break
        del parents
    return None


def contents(variables: list[Any]) -> list[Any]:
    """The tensors, arrays, tuples and dicts that an object refers to.

    A tuple counts only if an object or a variable has it.
    """
    wanted = {tuple, dict, *with_subclasses(Tensor, numpy.ndarray)}.__contains__

    def inside(objects: list[Any]) -> list[Any]:
        """In parts, or a corpus of token lists would take its own size again."""
        parts = (objects[start : start + _PART] for start in range(0, len(objects), _PART))
        return [*chain.from_iterable(having(wanted, gc.get_referents(*part)) for part in parts)]

    others = listed(_is_no_tuple)  # by itself, or a list that is built around it would hold itself
    found = level = inside([variables, *others])
    seen: set[int] = set()
    while level:
        tuples = having({tuple}.__contains__, [*filter(gc.is_tracked, level)])
        new = {id(own): own for own in tuples if id(own) not in seen}
        seen.update(new)
        level = inside([*new.values()])
        found += level
    return found

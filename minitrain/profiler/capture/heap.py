"""Lists of Python's objects that are safe to hold while other threads run.

`tuple(generator)` raises SystemError if anything else refers to its tuple before that is whole.
"""

import gc
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, compress
from typing import Any


def having(test: Callable[[type], bool], objects: list[Any]) -> Iterator[Any]:
    return compress(objects, map(test, map(type, objects)))  # isinstance would wake lazy proxies


def listed(test: Callable[[type], bool], generations: Iterable[int | None] = (None,)) -> list[Any]:
    """By type. It is all in C, as `test` must be, so no thread runs while the others are held."""
    every: list[Any] = []
    fill: Any = filter(None, map(every.extend, map(gc.get_objects, generations)))
    empty: Any = filter(None, map(list.clear, [every]))
    (found,) = chain(fill, map(list, [having(test, every)]), empty)
    return found


def with_subclasses(*bases: type) -> set[type]:
    types, pending = set(), list(bases)
    while pending:
        types.add(pending[-1])
        pending += type.__subclasses__(pending.pop())
    return types


def instances_of(*bases: type, young: bool = False) -> list[Any]:
    """Every live instance, or only the recently made ones, which is a thousand times quicker."""
    types = with_subclasses(*bases)
    if young:
        return listed(types.__contains__, (0, 1))
    # An instance refers to its class. A list of all objects would write to every page of the heap.
    return list(having(types.__contains__, gc.get_referrers(*types)))

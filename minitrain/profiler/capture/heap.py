"""Lists of Python's objects that are safe to hold while other threads run.

`tuple(generator)` raises SystemError if anything else refers to its tuple before that is whole.
"""

import functools
import gc
import operator
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, compress
from typing import Any


def _having(test: Callable[[type], bool], objects: list[Any]) -> Iterator[Any]:
    return compress(objects, map(test, map(type, objects)))  # isinstance would wake lazy proxies


def listed(test: Callable[[type], bool], generations: Iterable[int | None] = (None,)) -> list[Any]:
    """By type. It is all in C, as `test` must be, so no thread runs while the others are held."""
    every: list[Any] = []
    fill: Any = filter(None, map(every.extend, map(gc.get_objects, generations)))
    empty: Any = filter(None, map(list.clear, [every]))
    (found,) = chain(fill, map(list, [_having(test, every)]), empty)
    return found


def instances_of(*bases: type, young: bool = False) -> list[Any]:
    """Every live instance, or only the recently made ones, which is a thousand times quicker."""
    types, pending = set(), list(bases)
    while pending:
        types.add(pending[-1])
        pending += type.__subclasses__(pending.pop())
    if young:
        return listed(types.__contains__, (0, 1))
    # An instance refers to its class. A list of all objects would write to every page of the heap.
    return list(_having(types.__contains__, gc.get_referrers(*types)))


def contents(variables: list[Any]) -> list[Any]:
    """All that an object refers to. A tuple counts only if an object or a variable has it."""
    others = listed(functools.partial(operator.is_not, tuple))
    found = level = gc.get_referents(variables, *others)
    seen: set[int] = set()
    while level:
        tuples = _having({tuple}.__contains__, [*filter(gc.is_tracked, level)])
        new = {id(own): own for own in tuples if id(own) not in seen}
        seen.update(new)
        level = gc.get_referents(*new.values())
        found += level
    return found

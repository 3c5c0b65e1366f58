"""Walk the garbage collector's references backwards from some tensors."""

import gc
import itertools
import types
from collections import deque
from collections.abc import Iterable, Iterator
from inspect import CO_OPTIMIZED
from typing import Any

import numpy
from torch import Tensor, nn

from minitrain.profiler.capture.source import is_users, stack
from minitrain.profiler.capture.tracing.variables import variables

DEPTH = 6  # each level is one pass over the heap
COLLECTIONS = (list, dict, deque, set)
_WIDTH = 32  # objects followed at each level; a pass takes longer with each
_ROOTS = (types.ModuleType, type, nn.Module, types.GeneratorType)
UNLISTED = {numpy.ndarray, tuple, dict}


def is_globals(value: Any) -> bool:
    return type(value) is dict and "__builtins__" in value and "__name__" in value


def is_root(value: Any) -> bool:
    return issubclass(type(value), _ROOTS) or is_globals(value)


def _is_table(value: Any, attributes: dict[str, Any]) -> bool:
    """Of a module's tensors. A ParameterDict, which has `_keys`, is a collection instead."""
    of_weights = value is attributes.get("_parameters") and "_keys" not in attributes
    return of_weights or value is attributes.get("_buffers")


def _arrays_in(objects: Iterable[Any]) -> list[Any]:
    return [o for o in objects if issubclass(type(o), numpy.ndarray)]


def referents(*objects: Any) -> list[Any]:
    """With the base of each NumPy array, which the collector does not see."""
    return gc.get_referents(*objects) + [array.base for array in _arrays_in(objects)]


def arrays_over(tensors: Iterable[int], contents: list[Any]) -> dict[int, Any]:
    """By id, the NumPy arrays made from `tensors`, and the tuples and dicts of them.

    The collector lists none of these as referrers, so they are found from `contents` down.
    """
    levels = [_arrays_in(filter(gc.is_tracked, contents))]  # of subclasses, such as masked arrays
    below: Iterable[Any] = itertools.chain(contents, referents(*levels[0]))
    for _ in range(DEPTH - 1):
        untracked = itertools.filterfalse(gc.is_tracked, below)
        levels.append([*{id(o): o for o in untracked if type(o) in UNLISTED}.values()])
        below = referents(*levels[-1])
    wanted, found = set(tensors), dict[int, Any]()
    for level in reversed(levels):
        found |= {id(o): o for o in level if not wanted.isdisjoint(map(id, referents(o)))}
        wanted.update(found)
    return found


def _is_running(value: Any, running: set[int]) -> bool:
    """Python 3.10 lists running frames as referrers. A finished one may be kept by a traceback."""
    own = type(value) is types.FrameType and value.f_code.co_filename == __file__
    return own or id(value) in running


def running_variables() -> list[tuple[str, Any]]:
    """The names and values in the user's running functions, which the collector cannot see."""
    return [
        (f"{name} in {frame.f_code.co_name}()", value)
        for frame in reversed(list(stack()))
        if is_users(frame.f_code.co_filename) and frame.f_code.co_flags & CO_OPTIMIZED
        for name, value in variables(frame).items()
    ]


class Referrers:
    """Everything that refers to some tensors, a few levels up. Holds them while it lives.

    Objects go by their ids, since any other reference to one would be found as a referrer.
    """

    def __init__(self, tensors: dict[int, Tensor], arrays: dict[int, Any]) -> None:
        """`tensors` and the `arrays_over` them must be the caller's only references to those."""
        self.arrays = arrays
        self.objects: dict[int, Any] = tensors
        self.parents: dict[int, list[int]] = {}  # of the objects that were followed
        self.variables = {id(value): name for name, value in running_variables()}
        self._running = {id(frame) for frame in stack()}
        level = list(tensors)
        for _ in range(DEPTH):
            level = self._climb(level[:_WIDTH]) if level else []

    def _climb(self, level: list[int]) -> list[int]:
        self.parents |= {key: [] for key in level}
        above = {}
        sought = tuple(self.objects[key] for key in level)  # a referrer itself, from Python 3.13
        own = {id(sought), id(self.objects), id(self.arrays)}
        for parent in (*gc.get_referrers(*sought), *self.arrays.values()):
            if id(parent) in own or _is_running(parent, self._running):
                continue
            children = set(map(id, referents(parent))).intersection(level)
            for key in children:
                self.parents[key].append(id(parent))
            if children and id(parent) not in self.objects:
                self.objects[id(parent)] = parent
                if not is_root(parent):
                    above[id(parent)] = min(len(self.parents[key]) for key in children)
        # Each object's first referrer comes first, or one array's rows would take the whole width.
        return sorted(above, key=above.__getitem__)

    def edges_above(self, start: int) -> Iterator[tuple[int, int]]:
        """Pairs of child and parent, the nearest first."""
        pending, seen = deque([start]), {start}
        while pending:
            child = pending.popleft()
            for parent in self.parents.get(child, ()):
                if parent not in seen:
                    seen.add(parent)
                    pending.append(parent)
                    yield child, parent

    def owner_of_attributes(self, key: int) -> Any:
        """The instance or class whose `__dict__` this is, or the module whose tensors."""
        value = self.objects[key]
        for parent in self.parents.get(key, ()) if type(value) is dict else ():
            owner = self.objects[parent]
            if isinstance(owner, type) or getattr(owner, "__dict__", None) is value:
                return owner
            # From Python 3.13, an instance refers to its attributes with no dict between.
            if issubclass(type(owner), nn.Module) and _is_table(value, vars(owner)):
                return owner
            if type(owner) is dict and _is_table(value, owner):
                return self.owner_of_attributes(parent)
        return None

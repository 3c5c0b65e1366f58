"""Name the variable that keeps a tensor alive, by walking the references to it backwards."""

import functools
import gc
import itertools
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from inspect import CO_OPTIMIZED
from operator import itemgetter
from typing import Any, NamedTuple

from torch import Tensor, nn

from minitrain.profiler.capture.source import is_users, shares_variables, stack, variables

_DEPTH = 6  # each level is one pass over the heap
_WIDTH = 32  # objects followed at each level; a pass takes longer with each
_ENTRY_WIDTH = 1000  # objects looked into at each level of a collection's entry
_CACHE = type(functools.cache(print))
_COLLECTIONS = (list, dict, deque, set)
_ROOTS = (types.ModuleType, type, nn.Module, types.GeneratorType)


class Holder(NamedTuple):
    name: str | None
    entries: int | None = None
    bounded: bool = False
    cycle: bool = False


def _is_globals(value: Any) -> bool:
    return type(value) is dict and "__builtins__" in value and "__name__" in value


def _is_root(value: Any) -> bool:
    return issubclass(type(value), _ROOTS) or _is_globals(value)


def _inside(objects: list[Any]) -> list[Any]:
    """Not into a bounded deque, or a dict of them would count as a collection that grows."""
    inner = (
        item
        for item in objects
        if not (issubclass(type(item), Tensor) or _is_root(item))
        and not (type(item) is deque and item.maxlen is not None)
    )
    return gc.get_referents(*itertools.islice(inner, _ENTRY_WIDTH))


def _own_tensors(entry: Any, other: Any, depth: int) -> Iterator[Tensor]:
    """Those in `entry`, apart from what it shares with `other`, such as their owner."""
    level, others, shared = [entry], [other], set[int]()
    for _ in range(depth + 2):  # one spare, for a `__dict__` that was made on demand
        others = _inside(others)
        shared.update(map(id, others))
        level = [item for item in level if id(item) not in shared]
        yield from (item for item in level if issubclass(type(item), Tensor))
        level = _inside(level)


def _is_running(value: Any, running: set[int]) -> bool:
    """Python 3.10 lists running frames as referrers. A finished one may be kept by a traceback."""
    own = type(value) is types.FrameType and value.f_code.co_filename == __file__
    return own or id(value) in running


def _key_of(value: Any, mapping: dict[Any, Any]) -> Any:
    return next((key for key, item in mapping.items() if item is value), "...")


def variable_names() -> dict[int, str]:
    """By id, the values in the user's running functions, which the collector cannot see."""
    return {
        id(value): f"{name} in {frame.f_code.co_name}()"
        for frame in reversed(list(stack()))
        if is_users(frame.f_code.co_filename) and frame.f_code.co_flags & CO_OPTIMIZED
        for name, value in variables(frame).items()
    }


class Referrers:
    """Everything that refers to some tensors, a few levels up. Holds them while it lives."""

    def __init__(self, tensors: dict[int, Tensor]) -> None:
        """`tensors`, by id, must be the caller's only reference to them."""
        self._objects: dict[int, Any] = tensors
        self._parents: dict[int, list[int]] = {}
        self._variables = variable_names()
        self._running = {id(frame) for frame in stack()}
        self._all_variables_seen = not any(shares_variables(frame.f_code) for frame in stack())
        level = list(tensors)
        for _ in range(_DEPTH):
            level = self._climb(level[:_WIDTH]) if level else []

    def _climb(self, level: list[int]) -> list[int]:
        self._parents |= {key: [] for key in level}
        above = []
        sought = tuple(self._objects[key] for key in level)  # a referrer itself, from Python 3.13
        for parent in gc.get_referrers(*sought):
            if parent is sought or parent is self._objects or _is_running(parent, self._running):
                continue
            for key in set(map(id, gc.get_referents(parent))).intersection(level):
                self._parents[key].append(id(parent))
            if id(parent) not in self._objects:
                self._objects[id(parent)] = parent
                if not _is_root(parent):
                    above.append(id(parent))
        return above

    def holder(self, tensor: int, is_old: Callable[[Tensor], bool]) -> Holder:
        """Prefers the nearest collection that also has a tensor from an earlier step."""
        edges, above = list(self._edges_above(tensor)), {tensor: 0}  # with the distance of each
        for child, parent in edges:
            above[parent] = above[child] + 1
        # All that refers to it is in sight, none of it is a variable, and it refers to itself.
        cycle = all(self._parents.get(key) and key not in self._variables for key in above)
        if cycle and self._all_variables_seen:
            return Holder(self._name(tensor), cycle=True)
        for child, own in itertools.groupby(edges, key=itemgetter(0)):
            filling = [
                self._collection(parent)
                for _, parent in own
                if any(map(is_old, self._oldest_tensors(parent, child, above[child])))
            ]
            if filling:  # the longest: a minibatch drawn from a replay buffer has old entries too
                return max(filling, key=lambda holder: (holder.entries, holder.bounded))
        return Holder(self._name(tensor), cycle=cycle)

    def _oldest_tensors(self, key: int, child: int, depth: int) -> Iterable[Tensor]:
        """If `key` is a collection, the tensors of its first entry that is like `child`."""
        collection, own = self._objects[key], self._objects[child]
        if not issubclass(type(collection), _COLLECTIONS) or _is_globals(collection):
            return ()
        if self._owner_of_attributes(key) is not None:
            return ()
        entries = collection
        if isinstance(collection, dict) and any(value is own for value in collection.values()):
            entries = collection.values()
        oldest = next((e for e in entries if type(e) is type(own) and e is not own), None)
        return _own_tensors(oldest, own, depth)

    def _collection(self, key: int) -> Holder:
        collection = self._objects[key]
        name = f"the {type(collection).__name__} {self._name(key) or 'of unknown name'}"
        return Holder(name, len(collection), getattr(collection, "maxlen", None) is not None)

    def _edges_above(self, start: int) -> Iterator[tuple[int, int]]:
        pending, seen = deque([start]), {start}
        while pending:
            child = pending.popleft()
            for parent in self._parents.get(child, ()):
                if parent not in seen:
                    seen.add(parent)
                    pending.append(parent)
                    yield child, parent

    def _owner_of_attributes(self, key: int) -> Any:
        """The instance or class whose `__dict__` this is, or the module whose buffers."""
        value = self._objects[key]
        for parent in self._parents.get(key, ()) if type(value) is dict else ():
            owner = self._objects[parent]
            if isinstance(owner, type) or getattr(owner, "__dict__", None) is value:
                return owner
            # From Python 3.13, an instance refers to its attributes with no dict between.
            if issubclass(type(owner), nn.Module) and vars(owner).get("_buffers") is value:
                return owner
            if type(owner) is dict and owner.get("_buffers") is value:
                return self._owner_of_attributes(parent)
        return None

    def _name(self, key: int, depth: int = 0) -> str | None:
        value, inside = self._objects[key], []
        for parent in self._parents.get(key, ()):
            holder = self._objects[parent]
            if _is_globals(holder):
                return str(_key_of(value, holder))
            if (owner := self._owner_of_attributes(parent)) is not None:
                name = (owner if isinstance(owner, type) else type(owner)).__name__
                return f"{name}.{_key_of(value, holder)}"
            if type(holder) is _CACHE:
                return f"@lru_cache in {getattr(holder, '__name__', 'a function')}()"
            if issubclass(type(holder), (*_COLLECTIONS, tuple)):
                index = repr(_key_of(value, holder)) if isinstance(holder, dict) else "..."
                inside.append((parent, f"[{index}]"))
            elif type(holder) is types.CellType:
                inside.append((parent, ""))
            elif attribute := _attribute(holder, value):
                return f"{type(holder).__name__}.{attribute}"
        if key in self._variables:
            return self._variables[key]
        if in_function := self._name_in_function(key):
            return in_function
        for parent, suffix in inside if depth < _DEPTH else ():
            if outer := self._name(parent, depth + 1):
                variable, space, function = outer.partition(" in ")
                return f"{variable}{suffix}{space}{function}"
        return None

    def _name_in_function(self, key: int) -> str | None:
        """A closure's variable or a default argument, which is two levels below its function."""
        value = self._objects[key]
        for group in self._parents.get(key, ()):
            for parent in self._parents.get(group, ()):
                if type(function := self._objects[parent]) is types.FunctionType:
                    code = function.__code__
                    arguments = code.co_varnames[: code.co_argcount][::-1]
                    held = dict(zip(arguments, (function.__defaults__ or ())[::-1], strict=False))
                    held |= function.__kwdefaults__ or {}
                    held |= zip(code.co_freevars, function.__closure__ or (), strict=True)
                    if (name := _key_of(value, held)) != "...":
                        return f"{name} in {code.co_name}()"
        return None


def _attribute(owner: Any, value: Any) -> str | None:
    if issubclass(type(owner), Tensor) and owner._backward_hooks is value:
        return "_backward_hooks"
    slots = {name: getattr(owner, name, None) for name in getattr(type(owner), "__slots__", ())}
    name = _key_of(value, {**getattr(owner, "__dict__", {}), **slots})
    return None if name == "..." else str(name)

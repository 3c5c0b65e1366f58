"""Name an object as its user would, such as `KeepOutputs.seen` or `rows[...] in main()`."""

import functools
import itertools
import types
from inspect import CO_GENERATOR
from typing import Any

import numpy
from torch import Tensor, nn

from minitrain.engine.autograd import HOOK_TABLES
from minitrain.profiler.capture.tracing.referrers import COLLECTIONS, DEPTH, Referrers, is_globals
from minitrain.profiler.capture.tracing.variables import variables

_CACHE = type(functools.cache(print))


def name_of(referrers: Referrers, key: int, depth: int = 0) -> str | None:
    value, inside, in_generator = referrers.objects[key], [], None
    for parent in referrers.parents.get(key, ()):
        holder = referrers.objects[parent]
        if is_globals(holder):
            # IPython's `Out` is also `_oh`.
            return "Out" if holder.get("Out") is value else str(_key_of(value, holder))
        if (owner := referrers.owner_of_attributes(parent)) is not None:
            name = (owner if isinstance(owner, type) else type(owner)).__name__
            return f"{name}.{_key_of(value, holder)}"
        if type(holder) is _CACHE:
            return f"@lru_cache in {getattr(holder, '__name__', 'a function')}()"
        frame = holder.gi_frame if type(holder) is types.GeneratorType else holder
        if type(frame) is types.FrameType:  # it is paused, or an exception has kept it
            if not frame.f_code.co_flags & CO_GENERATOR:
                return _name_in_frame(value, frame)
            in_generator = in_generator or _name_in_frame(value, frame)
        elif issubclass(type(holder), (*COLLECTIONS, tuple)):
            inside.append((parent, f"[{_index(value, holder)}]"))
        elif issubclass(type(holder), (types.CellType, numpy.ndarray)):
            inside.append((parent, ""))
        elif attribute := _attribute(holder, value):
            return f"{type(holder).__name__}.{attribute}"
    if key in referrers.variables:
        return referrers.variables[key]
    if in_function := _name_in_function(referrers, key):
        return in_function
    for parent, suffix in inside if depth < DEPTH else ():
        if outer := name_of(referrers, parent, depth + 1):
            end = outer.rfind(" in ") if outer.endswith("()") else len(outer)
            return outer[:end] + suffix + outer[end:]
    return in_generator  # last, as most only read what they were given


def name_of_collection(referrers: Referrers, key: int) -> str:
    """With the library that fills it, where that calls for other advice."""
    parents, value = referrers.parents.get(key, ()), referrers.objects[key]
    owners = [*map(referrers.owner_of_attributes, parents), *map(referrers.objects.get, parents)]
    if any(type(owner) is itertools.cycle for owner in owners):
        return "inside itertools.cycle"
    of_metric = any(_is_state_of_metric(value, owner) for owner in owners)
    return (name_of(referrers, key) or "of unknown name") + " of torchmetrics" * of_metric


def _is_state_of_metric(value: Any, owner: Any) -> bool:
    """Only then does `reset` empty it."""
    is_metric = any(kind.__module__ == "torchmetrics.metric" for kind in type(owner).__mro__)
    return is_metric and _key_of(value, vars(owner)) in vars(owner).get("_defaults", ())


def _name_in_frame(value: Any, frame: types.FrameType) -> str:
    shown = value.cell_contents if type(value) is types.CellType else value
    return f"{_key_of(shown, variables(frame))} in {frame.f_code.co_name}()"


def _name_in_function(referrers: Referrers, key: int) -> str | None:
    """A closure's variable or a default argument, which is two levels below its function."""
    value = referrers.objects[key]
    for group in referrers.parents.get(key, ()):
        for parent in referrers.parents.get(group, ()):
            if type(function := referrers.objects[parent]) is types.FunctionType:
                code = function.__code__
                arguments = code.co_varnames[: code.co_argcount][::-1]
                held = dict(zip(arguments, (function.__defaults__ or ())[::-1], strict=False))
                held |= function.__kwdefaults__ or {}
                held |= zip(code.co_freevars, function.__closure__ or (), strict=True)
                if (name := _key_of(value, held)) != "...":
                    return f"{name} in {code.co_name}()"
    return None


def _index(value: Any, collection: Any) -> str:
    if not isinstance(collection, dict):
        return "..."
    key = _key_of(value, collection)
    return "..." if issubclass(type(key), (Tensor, nn.Module)) else repr(key)


def _attribute(owner: Any, value: Any) -> str | None:
    names = HOOK_TABLES if issubclass(type(owner), Tensor) else ()
    members = (vars(kind).items() for kind in type(owner).__mro__ if "__slots__" in vars(kind))
    names += tuple(n for own in members for n, m in own if type(m) is types.MemberDescriptorType)
    slots = {name: getattr(owner, name, None) for name in names}
    name = _key_of(value, {**getattr(owner, "__dict__", {}), **slots})
    return None if name == "..." else str(name)


def _key_of(value: Any, mapping: dict[Any, Any]) -> Any:
    return next((key for key, item in mapping.items() if item is value), "...")

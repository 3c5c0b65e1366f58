"""Tensors inside batches and outputs: tuples, lists, mappings and dataclasses, at any depth."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any

from torch import Tensor, strided
from torch.nn.utils.rnn import PackedSequence

SCALARS = frozenset({int, float, str, bytes, bool, type(None)})
_LONG = 8  # items


def _is_flat(items: Sequence[Any]) -> bool:
    """Token ids or coordinates, which are looked through in C."""
    return len(items) > _LONG and SCALARS.issuperset(map(type, items))


def tensors_in(value: Any, in_objects: bool = False) -> list[Tensor]:
    """With `in_objects`, also the dense ones in any other object, one level deep."""
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, (tuple, list)):
        items: Any = () if _is_flat(value) else value
    elif isinstance(value, (dict, Mapping)):  # the abstract check is slow, and dicts skip it
        items = value.values()
    elif dataclasses.is_dataclass(type(value)):
        items = (getattr(value, field.name, None) for field in dataclasses.fields(value))
    elif in_objects:
        return [t for t in tensors_in(getattr(value, "__dict__", ())) if t.layout is strided]
    else:
        return []
    found = []
    for item in items:
        if isinstance(item, Tensor):
            found.append(item)
        elif type(item) not in SCALARS:
            found += tensors_in(item, in_objects)
    return found


def unchanged(value: Any) -> Any:
    return value


def map_tensors(
    function: Callable[[Tensor], Any], value: Any, on_others: Callable[[Any], Any] = unchanged
) -> Any:
    """A copy of `value`, of the same types, with `function` applied to each tensor."""
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, (tuple, list)):
        if isinstance(value, PackedSequence):  # its batch sizes must stay on the CPU
            return type(value)(
                function(value.data), value.batch_sizes, *map_tensors(function, value[2:])
            )
        flat = _is_flat(value)
        items = [*value] if flat else [map_tensors(function, own, on_others) for own in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if type(value) is dict:  # the usual batch, and far quicker than what follows
        return {key: map_tensors(function, item, on_others) for key, item in value.items()}
    if isinstance(value, Mapping):
        mapping = copy.copy(value) if isinstance(value, MutableMapping) else {}
        for key, item in value.items():
            mapping[key] = map_tensors(function, item, on_others)
        return mapping
    if dataclasses.is_dataclass(type(value)):
        value = copy.copy(value)
        for field in dataclasses.fields(value):
            item = getattr(value, field.name, None)
            object.__setattr__(value, field.name, map_tensors(function, item, on_others))
        return value
    return on_others(value)

"""Find a hook that each step registers again, and never removes."""

import functools
from collections import Counter
from collections.abc import Iterator
from typing import Any

from torch.utils.hooks import RemovableHandle

from minitrain.engine.autograd import HOOK_TABLES
from minitrain.profiler.capture.census import Census

_OF_MODULES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


def next_hook_number() -> int:
    return RemovableHandle.next_id


def _tables(census: Census) -> Iterator[tuple[dict[int, Any] | None, str]]:
    for module, name in census.names.items():
        owner = f"module {name}" if name else "the model"
        yield from ((vars(module).get(table), owner) for table in _OF_MODULES)
    for weight, place in census.parameters():
        owner = f"a weight of module {place}" if place else "a weight"
        yield from ((getattr(weight, table), owner) for table in HOOK_TABLES)


def _kind(hook: Any) -> Any:
    function = hook.func if isinstance(hook, functools.partial) else hook
    return getattr(function, "__code__", type(function))


def piled_hooks(census: Census, first: int) -> str | None:
    """What has gained a hook since number `first`, and had two like it already."""
    for table, owner in _tables(census) if next_hook_number() > first else ():
        if table and len(table) > 2:
            earlier = Counter(_kind(hook) for number, hook in table.items() if number < first)
            if any(number >= first and earlier[_kind(hook)] > 1 for number, hook in table.items()):
                return owner
    return None

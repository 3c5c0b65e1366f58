"""Checkpoint one call, so that it runs again as it first ran. Warn where it cannot."""

import itertools
import random
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import numpy
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from minitrain.engine.autograd import version
from minitrain.engine.nested import SCALARS, tensors_in

_IN_PLACE = "changes its input in place", "Make that op out of place"
_REPLACED = "is given an object whose tensors are then replaced", "Pass them in a dict"
_DRAWS = "may draw from Python's or NumPy's generator", "Draw with torch"  # or a thread did


def host_draws() -> object:
    """The state of Python's and NumPy's generators."""
    _, keys, *position = numpy.random.get_state()
    return random.getstate(), numpy.asarray(keys).tobytes(), position


def _warn(name: str, cause: str, way_out: str) -> None:
    warnings.warn(
        f"activation_checkpointing: {name} {cause}, so it is recomputed from other values, and its "
        f"gradients can be wrong. {way_out}, or name another class.",
        stacklevel=1,
    )


def _snapshot(value: Any, leaves: list[Any]) -> Any:
    """The same `leaves` in new lists and dicts: the callee or its caller may change the old."""
    if (kind := type(value)) in (list, tuple):
        return kind([_snapshot(item, leaves) for item in value])
    if kind is dict:
        return {key: _snapshot(item, leaves) for key, item in value.items()}
    if kind not in SCALARS:
        leaves.append(value)
    return value


def _exact_copy(value: Any) -> Tensor | None:
    """With other strides, an op may save other tensors, and the recomputation mixes them up."""
    dense = isinstance(value, Tensor) and value.layout is torch.strided and not value.is_nested
    return copy if dense and (copy := value.clone()).stride() == value.stride() else None


def _in_objects(leaves: list[Any]) -> list[Tensor]:
    objects = [leaf for leaf in leaves if not isinstance(leaf, Tensor | nn.Module)]
    return tensors_in(objects, in_objects=True)


def _marker(module: nn.Module, inputs: list[Tensor]) -> Tensor:
    """torch restores the generator of a device only if a positional argument is on that device."""
    tensors = *inputs, *itertools.islice(module.parameters(), 1)
    return torch.empty(0, device=next((t.device for t in tensors if not t.is_cpu), "cpu"))


def checkpointed(
    module: nn.Module, run: Callable[..., Any], args: Any, kwargs: dict[str, Any], in_place: bool
) -> Any:
    """`in_place` says that `run` changes its first argument, so a copy of that is kept."""
    name = type(module).__name__
    first = [(args, kwargs)]  # the caller's own, so that it sees any change
    copy = _exact_copy(args[0]) if in_place and args else None
    copied = copy is not None
    if copied:
        args = copy, *args[1:]
    leaves: list[Any] = []
    args, kwargs = _snapshot((args, kwargs), leaves)
    held = [weakref.ref(tensor) for tensor in _in_objects(leaves)]

    def again(_: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        if first:
            args, kwargs = first.pop()
            return run(*args, **kwargs)
        if copied:
            args = args[0].clone(), *args[1:]
        now: list[Any] = []
        args, kwargs = _snapshot((args, kwargs), now)
        if not {id(ref()) for ref in held} <= set(map(id, _in_objects(now))):
            _warn(name, *_REPLACED)
        return run(*args, **kwargs)

    inputs = tensors_in(leaves)
    # torch checks only plain arguments, and none inside another checkpoint.
    versions = list(map(version, inputs))
    draws = host_draws()
    output = checkpoint(again, _marker(module, inputs), *args, use_reentrant=False, **kwargs)
    changed = list(map(version, inputs)) != versions
    if (changed or host_draws() != draws) and any(t.requires_grad for t in tensors_in(output)):
        _warn(name, *(_IN_PLACE if changed else _DRAWS))
    return output

"""Call a function again as it was first called. torch's checkpoint restores only its own draws."""

import contextlib
import copy
import pickle
import random
from collections.abc import Callable
from typing import Any

import numpy
import torch
from torch import Tensor, nn

from minitrain.engine.nested import tensors_in


def host_draws() -> bytes:
    """The state of Python's and NumPy's generators."""
    return pickle.dumps((random.getstate(), numpy.random.get_state()))


def _set_host_draws(state: bytes) -> None:
    python, arrays = pickle.loads(state)
    random.setstate(python)
    numpy.random.set_state(arrays)


def _snapshot(value: Any) -> Any:
    """The same tensors in other containers: the callee or its caller may go on to change those."""
    if type(value) in (list, tuple):
        return type(value)(map(_snapshot, value))
    if type(value) is dict:
        return {key: _snapshot(item) for key, item in value.items()}
    if not isinstance(value, Tensor | nn.Module):
        with contextlib.suppress(Exception):  # it may refuse to be copied in any way
            return copy.copy(value) if tensors_in(value, in_objects=True) else value
    return value


def _exact_copy(value: Any) -> Tensor | None:
    """With other strides, an op may save other tensors, and the recomputation mixes them up."""
    dense = isinstance(value, Tensor) and value.layout is torch.strided and not value.is_nested
    return own if dense and (own := value.clone()).stride() == value.stride() else None


def as_first_called(
    run: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], in_place: bool
) -> tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]:
    """A function, and the arguments to keep for it. `in_place` says that `run` changes the first.

    Its first call gives `run` the caller's own arguments, so that the caller sees any change.
    """
    first, draws = [(args, kwargs)], None
    args, kwargs = _snapshot((args, kwargs))
    if in_place and args and (unchanged := _exact_copy(args[0])) is not None:
        args = unchanged, *args[1:]
    else:
        in_place = False

    def again(*args: Any, **kwargs: Any) -> Any:
        nonlocal draws
        if first:
            (args, kwargs), before = first.pop(), host_draws()
            output = run(*args, **kwargs)
            draws = None if host_draws() == before else before
            return output
        args, kwargs = _snapshot(((args[0].clone(), *args[1:]) if in_place else args, kwargs))
        with contextlib.ExitStack() as after:
            if draws is not None:
                after.callback(_set_host_draws, host_draws())
                _set_host_draws(draws)
            return run(*args, **kwargs)

    return again, args, kwargs

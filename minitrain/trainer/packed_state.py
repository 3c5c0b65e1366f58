"""A weight's optimizer state that is more than plain tensors, as the bytes of `torch.save`.

`torch.distributed.checkpoint` would load low-bit state into fp32 tensors. In a rank's own file it
would be there once for each rank, and an export would need its classes.
"""

import io
import pickle
import warnings
from typing import Any

import torch
from torch import Tensor, nn

from minitrain.engine.sharding import is_shard
from minitrain.errors import UsageError
from minitrain.trainer import plain_state

PREFIX = "packed/"
_WAY_OUT = "is not plain data: to resume, give its class to torch.serialization.add_safe_globals."


def is_basic(value: Any) -> bool:
    """Whether it needs no packing."""
    if type(value) in (list, tuple, dict):
        return all(map(is_basic, value.values() if type(value) is dict else value))
    if type(value) is nn.Parameter or is_shard(value):  # the second differs from rank to rank
        return True
    return type(value).__module__ in ("builtins", "numpy", "torch")


def pack(values: dict[tuple[int, str], Any]) -> dict[str, Tensor]:
    """From a weight's index and the state's name, to a checkpoint's keys."""
    for name, example in {name: value for (_, name), value in values.items()}.items():
        if not plain_state.is_plain(example):
            warnings.warn(f"The optimizer's {name!r} {_WAY_OUT}", stacklevel=1)
    tensors = {}
    for (index, name), value in values.items():
        plain_state.save(value, file := io.BytesIO())
        tensors[f"{PREFIX}{index}/{name}"] = torch.frombuffer(file.getbuffer(), dtype=torch.uint8)
    return tensors


def unpack(tensors: dict[str, Tensor], saved: Any) -> None:
    """Move those that are packed into `saved`, the optimizer's `state_dict`."""
    for key in [key for key in tensors if key.startswith(PREFIX)]:
        _, index, name = key.split("/", 2)
        try:
            value = plain_state.load(io.BytesIO(tensors.pop(key).numpy().data))
        except pickle.UnpicklingError as error:
            cause = plain_state.cause(error)
            raise UsageError(f"The optimizer's {name!r} {_WAY_OUT} {cause}") from None
        saved["state"][int(index)][name] = value

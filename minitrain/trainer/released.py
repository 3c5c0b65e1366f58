"""Tensors that an ophook or a schedule has released, so that a checkpoint cannot hold them."""

import warnings
from typing import Any

from torch import Tensor, nn

from minitrain.engine import Engine
from minitrain.engine.engine import weight_sizes
from minitrain.errors import UsageError

_WAY_OUT = "Gather it in a trainer hook's between_steps and after_train."


def check_whole(engine: Engine, tensors: dict[str, Any]) -> None:
    """`tensors` are the dense ones that are to be saved."""
    for key, own in tensors.items():
        plain = type(own) in (Tensor, nn.Parameter)
        if plain and own.numel() and not own.untyped_storage().nbytes():  # torch would crash
            raise UsageError(f"Cannot save {key}, whose storage was released. {_WAY_OUT}")
    # No error, since what released it may have it in a state of its own.
    empty = (name for name, size in weight_sizes(engine.model).items() if not size)
    if name := next(filter(engine._weight_sizes.get, empty), None):
        warnings.warn(f"The weight {name} is saved empty. {_WAY_OUT}", stacklevel=1)

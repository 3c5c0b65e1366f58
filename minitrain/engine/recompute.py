"""Activation checkpointing by class name, leaving module names and state-dict keys as they are."""

import functools
from collections.abc import Sequence
from typing import Any

from torch import nn
from torch.utils.checkpoint import checkpoint

from minitrain.errors import UsageError, did_you_mean


def _forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return checkpoint(type(module).forward, module, *args, use_reentrant=False, **kwargs)


def _class_names(module: nn.Module) -> set[str]:
    return {cls.__name__ for cls in type(module).__mro__}  # FSDP swaps in a subclass


def checkpoint_activations(model: nn.Module, class_names: Sequence[str]) -> None:
    present = set().union(*map(_class_names, model.modules()))
    for name in class_names:
        if name not in present:
            raise UsageError(
                f"activation_checkpointing: the model has no module of class {name}."
                + did_you_mean(name, present)
            )
    for module in model.modules():
        if _class_names(module) & set(class_names):
            module.forward = functools.partial(_forward, module)
        # A Hugging Face key-value cache would be appended to twice by a recomputed block.
        config: Any = getattr(module, "config", None)
        if getattr(config, "use_cache", False):
            config.use_cache = False

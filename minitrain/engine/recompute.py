"""Activation checkpointing by class name, leaving module names and state-dict keys as they are."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from minitrain.engine import autograd
from minitrain.errors import UsageError, did_you_mean


def _run(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_dynamo_compiling() or autograd.running_backward() is None:
        return type(module).forward(module, *args, **kwargs)
    # A batch norm must not count the batch twice, so the recomputation updates copies.
    norms = [own for own in module.modules() if getattr(own, "track_running_stats", False)]
    saved = [(norm, name, buffer) for norm in norms for name, buffer in norm.named_buffers()]
    for norm, name, buffer in saved:
        setattr(norm, name, buffer.clone())
    try:
        return type(module).forward(module, *args, **kwargs)
    finally:
        for norm, name, buffer in saved:
            setattr(norm, name, buffer)


def _forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return checkpoint(_run, module, *args, use_reentrant=False, **kwargs)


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

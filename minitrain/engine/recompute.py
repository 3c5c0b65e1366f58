"""Activation checkpointing by class name, leaving module names and state-dict keys as they are."""

import functools
import inspect
import itertools
import warnings
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.utils.checkpoint import checkpoint

from minitrain.engine import autograd
from minitrain.engine.blocks import block_classes
from minitrain.engine.rerun import checkpointed
from minitrain.errors import UsageError, did_you_mean

_Tensors = dict[tuple[nn.Module, str], Tensor]  # by owner and name
_ESTIMATORS = {"_SpectralNorm", "ObserverBase", "FakeQuantizeBase"}
# `checkpoint` would take a forward's argument of such a name for its own.
_TORCHS_KEYWORDS = (*inspect.signature(checkpoint).parameters, "preserve_rng_state")


def _buffers(module: nn.Module, of: Callable[[nn.Module], bool]) -> _Tensors:
    return {
        (owner, name): buffer
        for owner in module.modules()
        for name, buffer in owner._buffers.items()
        if buffer is not None and of(owner)
    }


def running_statistics(module: nn.Module) -> _Tensors:
    return _buffers(module, lambda owner: getattr(owner, "track_running_stats", False))


def _refines_an_estimate(module: nn.Module) -> bool:
    """Whether its output depends on buffers that each call updates."""
    hooks = module._forward_pre_hooks.values()
    older_kind = any(isinstance(hook, SpectralNorm) for hook in hooks)
    return older_kind or not _ESTIMATORS.isdisjoint(kind_names(module))


def unguarded_buffers(module: nn.Module) -> _Tensors:
    """Those that a recomputation would update a second time, if the forward updates them."""
    guarded = running_statistics(module) | _buffers(module, _refines_an_estimate)
    return {key: own for key, own in _buffers(module, lambda _: True).items() if key not in guarded}


def _lent_weights(module: nn.Module) -> _Tensors:
    """The tensors that `functional_call` has put in place of parameters, until it returns."""
    return {
        (owner, name): cast(Tensor, weight)
        for owner in module.modules()
        for name, weight in owner._parameters.items()
        if weight is not None and not isinstance(weight, nn.Parameter)
    }


def _swap(tensors: _Tensors) -> _Tensors:
    """Put them in place, and return those that were there."""
    before = {(owner, name): getattr(owner, name) for owner, name in tensors}
    for (owner, name), tensor in tensors.items():
        if name in owner._parameters:
            owner._parameters[name] = cast(nn.Parameter, tensor)  # `setattr` takes no other
        else:
            setattr(owner, name, tensor)
    return before


def _run(
    module: nn.Module,
    forward: Callable[..., Any],
    estimates: _Tensors,
    weights: _Tensors,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if torch.compiler.is_dynamo_compiling() or autograd.running_backward() is None:
        return forward(*args, **kwargs)
    # The batch must not count twice, so the recomputation updates copies.
    starts = running_statistics(module) | estimates
    real = _swap({key: buffer.clone() for key, buffer in starts.items()} | weights)
    try:
        return forward(*args, **kwargs)
    finally:
        _swap(real)


def _around(
    module: nn.Module, forward: Callable[..., Any], refines: bool, /, *args: Any, **kwargs: Any
) -> Any:
    # The recomputation starts from these: by then, later calls may have moved the real ones on.
    estimates = _buffers(module, _refines_an_estimate) if refines else {}
    copies = {key: buffer.clone() for key, buffer in estimates.items()}
    plain = torch.compiler.is_dynamo_compiling() or not torch.is_grad_enabled()
    lent = {} if plain else _lent_weights(module)
    bound = {name: kwargs.pop(name) for name in _TORCHS_KEYWORDS if name in kwargs}
    run = functools.partial(_run, module, forward, copies, lent, **bound)
    if plain:
        return checkpoint(run, *args, use_reentrant=False, **kwargs)
    return checkpointed(module, run, args, kwargs, _starts_in_place(module))


def _starts_in_place(module: nn.Module) -> bool:
    """Only in a Sequential, or a wrapper of one, is it known which layer runs first."""
    children = [*module.children()]
    wraps = len(children) == 1 and isinstance(children[0], nn.Sequential)
    if wraps or (children and isinstance(module, nn.Sequential)):
        return _starts_in_place(children[0])
    return vars(module).get("inplace") is True


def _forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Models that users have pickled whole may refer to this."""
    return _around(module, functools.partial(type(module).forward, module), False, *args, **kwargs)


def _is_recomputed(module: nn.Module) -> bool:
    return getattr(vars(module).get("forward"), "func", None) in (_forward, _around)


def _recompute(module: nn.Module) -> None:
    # An adapter may have replaced the class's forward.
    own = vars(module).get("forward") or functools.partial(type(module).forward, module)
    # Decided once, since torch.compile cannot walk over a lazy layer that is yet to run.
    refines = any(map(_refines_an_estimate, module.modules()))
    module.forward = functools.partial(_around, module, own, refines)


def kind_names(module: nn.Module) -> set[str]:
    return {cls.__name__ for cls in type(module).__mro__}  # FSDP swaps in a subclass


def _warn_of_others(model: nn.Module, class_names: Sequence[str]) -> None:
    """They would spoil a comparison of two engines."""
    recomputed = filter(_is_recomputed, model.modules())
    others = {type(own).__name__ for own in recomputed if kind_names(own).isdisjoint(class_names)}
    if others:
        warnings.warn(
            f"An earlier Engine's activation_checkpointing stays on {', '.join(sorted(others))}. "
            "To train without it, build the model again.",
            stacklevel=4,
        )


def checkpoint_activations(model: nn.Module, class_names: Sequence[str]) -> None:
    class_names = [class_names] if isinstance(class_names, str) else class_names
    _warn_of_others(model, class_names)
    if not class_names:
        return
    present = set().union(*map(kind_names, model.modules()))
    for name in class_names:
        named = (type(module) for module in model.modules() if name in kind_names(module))
        if name in present and all(kind in (nn.ModuleList, nn.ModuleDict) for kind in named):
            text = f"activation_checkpointing: a {name} is never called. Name its items' class."
            warnings.warn(text, stacklevel=3)
        if name not in present:
            blocks = ", ".join(dict.fromkeys(itertools.chain(*block_classes(model))))
            raise UsageError(
                f"activation_checkpointing: the model has no module of class {name}."
                + did_you_mean(name, present)
                + f" Its repeated blocks: {blocks}." * bool(blocks)
            )
    for module in model.modules():
        if kind_names(module) & set(class_names) and not _is_recomputed(module):
            _recompute(module)
        # A Hugging Face key-value cache would be appended to twice by a recomputed block.
        config: Any = getattr(module, "config", None)
        if getattr(config, "use_cache", False):
            config.use_cache = False

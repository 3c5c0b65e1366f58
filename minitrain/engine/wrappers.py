"""Look through the levels that DDP, torch.compile and checkpointing put around a user's model."""

from torch import nn

COMPILED = "_orig_mod"  # the child in which torch.compile's wrapper has the model
_PARALLEL_WRAPPERS = (nn.parallel.DistributedDataParallel, nn.DataParallel)


def unwrap(model: nn.Module) -> nn.Module:
    """The user's model inside any DistributedDataParallel and torch.compile wrappers."""
    if "module" in model._modules and isinstance(model, _PARALLEL_WRAPPERS):
        return unwrap(model.module)
    return unwrap(model.get_submodule(COMPILED)) if COMPILED in model._modules else model


def module_names(model: nn.Module) -> dict[nn.Module, str]:
    """Names as in the user's own model."""
    names: dict[nn.Module, str] = {}
    pending = [("", model)]
    while pending:
        name, module = pending.pop()
        if module not in names:
            names[module] = name
            wraps = isinstance(module, _PARALLEL_WRAPPERS)
            for key, child in reversed(list(module.named_children())):
                skip = wraps or key in (COMPILED, "_checkpoint_wrapped_module")
                pending.append((name if skip else f"{name}.{key}".removeprefix("."), child))
    return names

"""FSDP: sharding a model, and telling what is sharded."""

import contextlib
import warnings
from collections import Counter
from collections.abc import Container, Iterator
from typing import Any

import torch
from torch import Tensor, distributed, nn

from minitrain.engine.blocks import repeated_blocks
from minitrain.engine.parallel import world_size
from minitrain.engine.recompute import running_statistics


def shard(model: nn.Module, device: torch.device) -> None:
    """Apply FSDP2 to each item of the outermost lists of modules, and then to the rest."""
    from torch.distributed.fsdp import fully_shard

    mesh = distributed.init_device_mesh(device.type, (world_size(),))
    uses = Counter(id(p) for _, p in model.named_parameters(remove_duplicate=False))
    in_place = any(vars(module).get("inplace") is True for module in model.modules())
    for block in repeated_blocks(model):
        own = Counter(id(p) for _, p in block.named_parameters(remove_duplicate=False))
        if own and all(uses[key] == count for key, count in own.items()):  # no weight tied outside
            if in_place:
                block.register_forward_hook(_copy_view)
            fully_shard(block, mesh=mesh)
    fully_shard(model, mesh=mesh)


def _copy_view(_block: nn.Module, _args: Any, output: Any) -> Any:
    """FSDP hooks a block's output, and a view loses its hooks when it is changed in place."""
    view = isinstance(output, torch.Tensor) and output.requires_grad and output._base is not None
    return output.clone() if view else output


def is_sharded(model: nn.Module) -> bool:
    return hasattr(model, "set_requires_gradient_sync")


def shards_of(model: nn.Module) -> dict[str, Tensor]:
    weights = model.named_parameters() if is_sharded(model) else ()
    return {name: weight for name, weight in weights if is_shard(weight)}


@contextlib.contextmanager
def warning_of_lost_changes(model: nn.Module, shards: dict[str, Tensor]) -> Iterator[None]:
    """Sharding the root again would keep them, but a hook could no longer call its parts."""
    weights = model.named_parameters() if shards else ()
    copies = {n: w for n, w in weights if n in shards and not (is_shard(w) or w.is_inference())}
    before = {name: (own._version, own.requires_grad) for name, own in copies.items()}
    yield
    changed = (
        name
        for name, own in copies.items()
        if own._version != before[name][0]
        or own.requires_grad not in (before[name][1], shards[name].requires_grad)
    )
    if name := next(changed, None):
        warnings.warn(
            f"A hook changed FSDP's gathered copy of {name}, and that change will be lost. After "
            "an evaluation, call engine.model.reshard() first.",
            stacklevel=1,
        )


def reduce_unused_parameters(model: Any) -> None:
    """FSDP sends just the gradients that exist, so ranks that use other parameters mix them up."""
    if hasattr(model, "set_reduce_scatter_unused_params"):
        model.set_reduce_scatter_unused_params(True)
    else:
        warnings.warn(
            "This torch's FSDP cannot find unused parameters: if the ranks use different ones, "
            "their gradients get mixed up. Upgrade to torch 2.13, or use DDP.",
            stacklevel=3,
        )


def share_statistics(model: nn.Module, ignored: Container[str]) -> None:
    """Give every rank the running statistics that a checkpoint saves, rank 0's."""
    statistics = set(running_statistics(model).values())
    for name, buffer in model.named_buffers():
        if buffer in statistics and name not in ignored:
            distributed.broadcast(buffer, src=0)


def is_shard(tensor: Tensor) -> bool:
    return hasattr(tensor, "to_local")


def local(tensor: Any) -> Tensor:
    return tensor.to_local() if is_shard(tensor) else tensor

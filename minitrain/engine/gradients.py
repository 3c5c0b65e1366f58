"""Norms, clipping and muting of gradients, without an fp32 copy of a half-precision model."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, distributed
from torch.autograd.function import BackwardCFunction

from minitrain.engine import autograd

HALF = (torch.bfloat16, torch.float16)
_CHUNK = 2**16  # elements that the CPU widens at a time


def is_shard(tensor: Tensor) -> bool:
    return hasattr(tensor, "to_local")


def local(tensor: Any) -> Tensor:
    return tensor.to_local() if is_shard(tensor) else tensor


def _norms(tensor: Tensor) -> list[Tensor]:
    tensor = tensor.coalesce().values() if tensor.is_sparse else local(tensor)
    if tensor.dtype not in HALF:
        return [torch.linalg.vector_norm(tensor)]
    # CUDA widens as it sums. The CPU makes an fp32 copy first, so it gets one piece at a time.
    pieces = tensor.reshape(-1).split(_CHUNK) if tensor.is_cpu else (tensor,)
    return [torch.linalg.vector_norm(piece, dtype=torch.float32) for piece in pieces]


@torch.no_grad()
def total_norm(tensors: Iterable[Tensor]) -> Tensor:
    """The 2-norm of all `tensors` as one vector. If they are sharded, every rank must call it."""
    tensors = list(tensors)
    if not tensors:
        return torch.zeros(())
    norm = torch.linalg.vector_norm(torch.stack([n for t in tensors for n in _norms(t)]))
    if is_shard(tensors[0]):
        distributed.all_reduce(norm.square_())
        norm.sqrt_()
    return norm


@torch.no_grad()
def clip_gradients(parameters: Iterable[Tensor], max_norm: float) -> Tensor:
    """Scale the gradients down to `max_norm`, and return the norm that they had."""
    gradients = [p.grad for p in parameters if p.grad is not None]
    norm = total_norm(gradients)
    if gradients:
        scale = (max_norm / (norm + 1e-6)).clamp(max=1.0)
        torch._foreach_mul_([local(gradient) for gradient in gradients], scale)
    return norm


@contextmanager
def muted(loss: Tensor) -> Iterator[None]:
    """Backward from `loss` adds zeros. Scaling by 0 would not do: a mean of nothing gives NaN."""
    nodes = list(autograd.nodes_behind(loss.grad_fn))
    cut_short = len(nodes) >= autograd.MOST_NODES  # then any of them may lead to a parameter
    with ExitStack() as hooks:
        for node in nodes:
            # Reentrant checkpointing, a custom function, hides its parameters.
            if cut_short or hasattr(node, "variable") or isinstance(node, BackwardCFunction):
                hooks.callback(node.register_prehook(_zeros).remove)
        yield


def _zeros(gradients: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...]:
    return tuple(None if own is None else torch.zeros_like(own) for own in gradients)

"""What torch's autograd engine is doing now. These queries have no public spelling."""

from collections.abc import Callable, Iterator
from typing import Any

import torch


def next_node_number() -> int:
    """The number that the next autograd node made on this thread will get."""
    return int(torch._C._autograd._get_sequence_nr())


def node_number(node: Any) -> int:
    return int(node._sequence_nr())


def running_node() -> Any:
    return torch._C._current_autograd_node()


def running_backward() -> int | None:
    """An id for the backward pass that this thread is in, if any."""
    task = torch._C._current_graph_task_id()
    return None if task == -1 else task


def after_this_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def nodes_behind(tensor: torch.Tensor) -> Iterator[Any]:
    """Every node of a tensor's graph, once."""
    pending = [] if tensor.grad_fn is None else [tensor.grad_fn]
    seen = set(pending)
    while pending:
        yield (node := pending.pop())
        earlier = {before for before, _ in node.next_functions if before is not None} - seen
        pending += earlier
        seen |= earlier


def is_shared(tensor: torch.Tensor) -> bool:
    """Whether more than its Python object refers to it: a graph that saved it, or a view."""
    return bool(tensor._use_count() > 1)  # type: ignore[attr-defined]

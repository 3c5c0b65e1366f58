"""What torch's autograd engine is doing now. These queries have no public spelling."""

from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import torch

# torch frees a node that Python has seen by recursion, and 30,000 in a row can overflow the stack.
MOST_NODES = 20_000
HOOK_TABLES: tuple[str, ...] = ("_backward_hooks", "_post_accumulate_grad_hooks")  # of a tensor


def next_node_number() -> int:
    """The number that the next autograd node made on this thread will get."""
    return int(torch._C._autograd._get_sequence_nr())


def node_number(node: Any) -> int:
    return int(node._sequence_nr())


def node_name(node: Any) -> str:
    return str(type(node).name(node))  # a custom function may have set `ctx.name`


def running_node() -> Any:
    return torch._C._current_autograd_node()


def running_backward() -> int | None:
    """An id for the backward pass that this thread is in, if any."""
    task = torch._C._current_graph_task_id()
    return None if task == -1 else task


def after_this_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def nodes_behind(last: Any, first: int = 0) -> Iterator[Any]:
    """A graph's nodes, nearest first. It stops at those older than `first`, and at MOST_NODES."""
    pending = deque([] if last is None else [last])
    seen = set(pending)
    while pending:
        yield (node := pending.popleft())
        if len(seen) < MOST_NODES and node_number(node) >= first:
            for earlier, _ in node.next_functions:
                if earlier is not None and earlier not in seen:
                    seen.add(earlier)
                    pending.append(earlier)


def is_shared(tensor: torch.Tensor) -> bool:
    """Whether more than its Python object refers to it: a graph that saved it, or a view."""
    return bool(tensor._use_count() > 1)  # type: ignore[attr-defined]


def version(tensor: torch.Tensor) -> int:
    """How often it was changed in place. An inference tensor keeps no count."""
    return 0 if tensor.is_inference() else tensor._version

"""What a tensor's autograd graph says about the memory that it may hold.

Its saved tensors are never read: that would run the user's unpack hooks, or a recomputation.
"""

from collections.abc import Container
from typing import NamedTuple

from torch import Tensor

from minitrain.engine import autograd


class Graph(NamedTuple):
    number: int  # of its last node
    used: bool  # backward has run it, which usually frees what it saved
    chained: bool  # it leads into an earlier step, so it grows with each one


class StepGraphs:
    def __init__(self, first_node: int, used_nodes: Container[int]) -> None:
        self._first, self._used = first_node, used_nodes

    def made(self, tensor: Tensor) -> bool:
        """Whether this step made the tensor's last node."""
        node = None if tensor._is_view() else tensor.grad_fn  # asking would rebuild a stale one
        return node is not None and autograd.node_number(node) >= self._first

    def of(self, tensor: Tensor) -> Graph | None:
        try:
            last = tensor.grad_fn
        except RuntimeError:  # one of a split's views, whose base has been changed in place
            return None
        if last is None:
            return None
        number, pending, seen = autograd.node_number(last), [last], {last}
        while pending and autograd.node_number(pending[-1]) >= self._first:
            earlier = {node for node, _ in pending.pop().next_functions if node is not None}
            pending += earlier - seen
            seen |= earlier
        return Graph(number, number in self._used, bool(pending))

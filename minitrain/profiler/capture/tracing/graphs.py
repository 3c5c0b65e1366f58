"""What a tensor's autograd graph says about the memory that it may hold.

Its saved tensors are never read: that would run the user's unpack hooks, or a recomputation.
"""

from collections import Counter
from collections.abc import Container
from typing import NamedTuple

from torch import Tensor

from minitrain.engine import autograd


class Graph(NamedTuple):
    number: int  # of its last node
    holding: int  # how many of this step's nodes in it still have saved tensors
    chained: bool  # it leads into an earlier step, so it grows with each one
    carries: bool  # it leads into an earlier node like its own last. Not said of a scalar


class StepGraphs:
    def __init__(self, first_node: int, freed_nodes: Container[int]) -> None:
        self._first, self._freed = first_node, freed_nodes
        self.nodes = range(first_node, autograd.next_node_number())

    def made(self, tensor: Tensor) -> bool:
        """Whether this step made the tensor's last node."""
        node = None if tensor._is_view() else tensor.grad_fn  # asking would rebuild a stale one
        return node is not None and autograd.node_number(node) >= self._first

    def made_among(self, tensors: list[Tensor]) -> list[Tensor]:
        """None of them, if so many have a graph that it is not safe to ask: see `MOST_NODES`."""
        results = [tensor for tensor in tensors if not (tensor._is_view() or tensor.is_leaf)]
        return [*filter(self.made, results)] if len(results) < autograd.MOST_NODES else []

    def of(self, tensor: Tensor) -> Graph | None:
        try:
            last = tensor.grad_fn
        except RuntimeError:  # one of a split's views, whose base has been changed in place
            return None
        if last is None:
            return None
        chained = carries = False
        kinds: Counter[type] = Counter()
        for node in autograd.nodes_behind(last, self._first):
            if (number := autograd.node_number(node)) < self._first:
                chained = True
                carries |= type(node) is type(last) and tensor.numel() > 1
            else:
                kinds[type(node)] += number not in self._freed
        holding = sum(count for kind, count in kinds.items() if _saves_tensors(kind))
        return Graph(autograd.node_number(last), holding, chained, carries)


def _saves_tensors(kind: type) -> bool:
    return any(name.startswith("_raw_saved_") for name in dir(kind))

"""Find a `total += loss`: it keeps the nodes of each step's graph, which are not tensors."""

from typing import Any

from torch import Tensor

from minitrain.engine import autograd
from minitrain.profiler.capture.heap import instances_of
from minitrain.profiler.capture.tracing.graphs import StepGraphs
from minitrain.profiler.capture.tracing.places import Places

_SUMS = ("aten::add", "aten::add_")


def running_sum(places: Places, graphs: StepGraphs) -> str | None:
    """A line whose result lasts, and leads into an earlier step by nodes that no backward ran."""
    makers = {node: places.maker(node)[0] for node in graphs.nodes}
    idle = {node: op.name for node, op in makers.items() if op and op not in places.differentiated}
    if all(name not in _SUMS for name in idle.values()):
        return None  # most steps are spared the search
    results = graphs.made_among([t for t in instances_of(Tensor) if type(t) is Tensor])
    by_node = {autograd.node_number(tensor.grad_fn): tensor for tensor in results}
    unseen = set(idle)  # shared, since a node that one walk has passed leads nowhere
    for node in sorted(by_node.keys() & unseen, key=lambda own: (idle[own] not in _SUMS, own)):
        pending: list[Any] = [by_node[node].grad_fn]
        while pending and len(idle) - len(unseen) < autograd.MOST_NODES:
            for earlier in filter(None, (own for own, _ in pending.pop().next_functions)):
                if (number := autograd.node_number(earlier)) < graphs.nodes.start:
                    return places.maker(node)[1].source
                if number in unseen:
                    unseen.remove(number)
                    pending.append(earlier)
    return None

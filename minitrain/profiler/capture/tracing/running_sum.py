"""Find a `total += loss`: it keeps the nodes of each step's graph, which are not tensors."""

from torch import Tensor

from minitrain.engine import autograd
from minitrain.profiler.capture.census import instances_of
from minitrain.profiler.capture.tracing.graphs import StepGraphs
from minitrain.profiler.capture.tracing.places import Places

_SUMS = ("aten::add", "aten::add_")


def running_sum(places: Places, graphs: StepGraphs) -> str | None:
    """The first line whose result lasts, leads into an earlier step, and is in no backward."""
    makers = {node: places.maker(node)[0] for node in graphs.nodes}
    idle = {node: op.name for node, op in makers.items() if op and op not in places.differentiated}
    if all(name not in _SUMS for name in idle.values()):
        return None  # most steps are spared the search
    results = (t for t in instances_of(Tensor) if type(t) is Tensor and graphs.made(t))
    by_node = {autograd.node_number(tensor.grad_fn): tensor for tensor in results}
    for node in sorted(by_node.keys() & idle.keys()):
        if (graph := graphs.of(by_node[node])) and graph.chained:
            return places.maker(node)[1].source
    return None

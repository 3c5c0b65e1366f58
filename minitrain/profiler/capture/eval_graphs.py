"""The autograd graphs that a model builds in eval mode, and whether any backward uses them."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from minitrain.engine import autograd
from minitrain.engine.nested import tensors_in
from minitrain.profiler.capture.source import calling_line
from minitrain.profiler.run.records import EvalGraph


def is_wanted(inputs: Any) -> bool:
    """Gradients with respect to an input, as for saliency or an attack."""
    asked = (t.requires_grad and t.is_leaf for t in tensors_in(inputs) if type(t) is torch.Tensor)
    return any(asked)


class EvalGraphs:
    """Those of one step."""

    def __init__(self, index: int = 0) -> None:
        self.index = index  # of the step, among those of both modes
        # The line and bytes of each call whose nodes no backward has reached.
        self.unused: dict[range, EvalGraph] = {}
        self.count = 0  # used or not
        self.unfinished: EvalGraph | None = None  # of the latest call, if that raised
        self.used_late: list[int] = []  # how many steps back, for each whose graphs it has used up
        self.first_node: int | None = None  # of the running call, if that builds a graph
        self._live_before = 0  # the latest graph, which may span several calls

    def largest_unused(self) -> EvalGraph | None:
        return max(self.unused.values(), key=lambda graph: graph[1] or 0) if self.unused else None

    def begin(self, inputs: Any, live: int | None) -> None:
        if not self._continues(inputs):
            self._live_before = live or 0
        self.first_node = autograd.next_node_number()

    def _continues(self, inputs: Any) -> bool:
        """Whether they come from the latest unused graph, as a sampler's do, and so keep it."""
        if latest := next(reversed(self.unused), None):
            for tensor in tensors_in(inputs):
                behind = autograd.nodes_behind(tensor.grad_fn, latest.stop)
                if any(autograd.node_number(node) in latest for node in behind):
                    return True
        return False

    def end(self, output: Any, live: int | None, current: "Callable[[], EvalGraphs]") -> None:
        """`current()` gives the graphs of the step that is open, which may be a later one."""
        assert self.first_node is not None
        nodes, self.first_node = range(self.first_node, autograd.next_node_number()), None
        lasts = [tensor.grad_fn for tensor in tensors_in(output) if tensor.grad_fn is not None]
        if lasts:
            self.unused[nodes] = calling_line(), live and live - self._live_before
            self.count += 1
        elif nodes and output is None:
            self.unfinished = calling_line(), live and live - self._live_before
        for node in lasts:
            node.register_prehook(functools.partial(self._used, nodes, current))

    def _used(self, nodes: range, current: "Callable[[], EvalGraphs]", _gradients: object) -> None:
        if self.unused.pop(nodes, None) and not self.unused and (user := current()) is not self:
            user.used_late.append(user.index - self.index)

    def note_backward(self, losses: Any) -> None:
        """The loss may come from inner features, or from an output that was changed in place."""
        for loss in tensors_in(losses):
            # Autocast reuses the casts of weights, whichever call made them.
            behind = autograd.nodes_behind(loss.grad_fn)
            reached = {
                autograd.node_number(n) for n in behind if "ToCopy" not in autograd.node_name(n)
            }
            for nodes in [own for own in self.unused if not reached.isdisjoint(own)]:
                del self.unused[nodes]

"""Tell when backward enters and leaves each module call.

Every autograd node is tagged with the calls that were open when it was made. As each node is about
to run, the calls that it is not part of are closed and its own are opened. So the events are
balanced whatever the graph looks like, and no tensor is wrapped, copied or held.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import nn

from minitrain.engine import autograd
from minitrain.engine.nested import tensors_in


@dataclass(eq=False, frozen=True, slots=True)
class _Call:
    module: nn.Module
    first_node: int


class BackwardCalls:
    def __init__(self, tell: Callable[[str, nn.Module], None]) -> None:
        self._tell = tell
        self._forward: list[_Call] = []
        self._open: list[_Call] = []
        self._passes: set[int | None] = set()

    def enter(self, module: nn.Module) -> None:
        self._forward.append(_Call(module, autograd.next_node_number()))

    def leave(self, output: Any) -> None:
        if not self._forward:  # the hook was added in the middle of this call
            return
        # A recomputed call belongs inside the calls whose backward asked for it.
        calls = (*self._open, *self._forward)
        first = self._forward.pop().first_node
        pending = [tensor.grad_fn for tensor in tensors_in(output)]  # a changed view gets a new one
        made = range(first, autograd.next_node_number())
        seen = set()
        while pending:
            node = pending.pop()
            if node is None or node in seen:
                continue
            seen.add(node)
            number = autograd.node_number(node)
            if number in made:
                self._tag(node, calls)
                pending.extend(earlier for earlier, _ in node.next_functions)
            elif number < made.start and len(calls) == 1:
                self._tag(node, ())  # backward leaves the model here

    def close(self) -> None:
        """Close what a backward pass that raised has left open."""
        self._passes.clear()
        self._move_to(())

    def _tag(self, node: Any, calls: tuple[_Call, ...]) -> None:
        if id(self) not in node.metadata:  # inner calls return first, so the innermost one wins
            node.metadata[id(self)] = True
            node.register_prehook(lambda _gradients: self._before_node(calls))

    def _before_node(self, calls: tuple[_Call, ...]) -> None:
        backward = autograd.running_backward()
        if backward not in self._passes:
            self._passes.add(backward)
            outer = tuple(self._open)  # not empty under reentrant checkpointing
            autograd.after_this_backward(lambda: self._move_to(outer))
        self._move_to(calls)

    def _move_to(self, calls: tuple[_Call, ...]) -> None:
        while self._open and self._open[-1] not in calls:
            self._tell("post_bwd_exec", self._open.pop().module)
        for call in calls[len(self._open) :]:
            self._open.append(call)
            self._tell("pre_bwd_exec", call.module)

"""What a recorder hands to the tracer: ops, and the allocations inside them."""

from bisect import bisect_left, bisect_right, insort
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch

Use = tuple[int, list[int], torch.dtype]  # address, shape and dtype of a tensor that an op touched


@dataclass(slots=True, eq=False)
class Op:
    """An op as the user called it, or one node of backward."""

    name: str
    start: int
    end: int
    number: int = -1  # of the autograd node that it would make next, or that it runs
    is_node: bool = False
    node: "Op | None" = None  # the backward node around it


class Periods:
    """Stretches of time, which may overlap."""

    def __init__(self) -> None:
        self._starts: list[int] = []
        self._ends: list[int] = []

    def add(self, op: Op) -> None:
        insort(self._starts, op.start)
        insort(self._ends, op.end)

    def __contains__(self, when: int) -> bool:
        return bisect_right(self._starts, when) > bisect_left(self._ends, when)


@dataclass(slots=True)
class Events:
    # Time, address, size (negative for a free), op, and the dtype that it is an fp32 copy of.
    memory: list[tuple[int, int, int, Op | None, str | None]] = field(default_factory=list)
    # Time, 0, 0, op, and something that `read_uses` turns into the tensors seen at that time.
    uses: list[tuple[int, int, int, Op, Any]] = field(default_factory=list)
    ops: list[Op] = field(default_factory=list)  # those that make autograd nodes, and the nodes
    mapped: dict[int, int] = field(default_factory=dict)  # by address, when a file was mapped
    compiled: bool = False
    compiled_forwards: Periods = field(default_factory=Periods)  # those that build a graph
    gathers: Periods = field(default_factory=Periods)  # FSDP's, in which gloo allocates in no op
    tree: list[Any] = field(default_factory=list)  # torch's own, which refers weakly to tensors
    read_uses: Callable[[Op, Any], Iterable[Use]] = lambda _op, uses: uses


class Recorder(Protocol):
    """Records from creation."""

    def stop(self) -> None: ...
    def stop_late(self) -> None: ...
    def events(self) -> Events: ...

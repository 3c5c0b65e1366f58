"""Which module and line of the user's each moment of a trace belongs to."""

from bisect import bisect_right
from collections.abc import Callable
from itertools import zip_longest
from operator import attrgetter
from typing import NamedTuple

from minitrain.profiler.capture.tracing.events import Op
from minitrain.profiler.capture.tracing.ophook import Stamp
from minitrain.profiler.run.records import lineage


class Place(NamedTuple):
    module: str | None = None
    source: str | None = None
    kind: str = "forward"  # or backward, or recompute


class _Makers:
    """Ops by the number of their first node."""

    def __init__(self) -> None:
        self._numbers: list[int] = []
        self._ops: list[tuple[Op, Place]] = []

    def add(self, op: Op, place: Place) -> None:
        self._numbers.append(op.number)
        self._ops.append((op, place))

    def of(self, node: int) -> tuple[Op | None, Place]:
        index = bisect_right(self._numbers, node)
        return self._ops[index - 1] if index else (None, Place())

    def passed(self, node: int, when: int) -> bool:
        """Whether these ops had made later nodes by then."""
        index = bisect_right(self._numbers, node)
        return index < len(self._ops) and self._ops[index][0].start < when


class Places:
    """Backward is charged to the forward op that made its node.

    A pass with `create_graph` counts as forward, since it keeps tensors for a later backward.
    `graph_passes` has the times at which those begin and end, in turn.
    """

    def __init__(
        self,
        ops: list[Op],
        stamps: list[Stamp],
        line_at: Callable[[int], str | None],
        graph_passes: list[int],
    ) -> None:
        self._stamps, self._line_at = stamps, line_at
        self._stamp_times = [stamp.time for stamp in stamps]
        self._nodes: dict[Op, Place] = {}
        # The lines of each module's ops in forward, in order.
        self._lines: dict[tuple[str | None, str], dict[str | None, None]] = {}
        self.backward_starts: list[int] = []
        self.differentiated: set[Op] = set()  # the ops whose nodes have run
        self.changes: list[tuple[int, str | None, str]] = [
            (stamp.time, stamp.module, "recompute" if stamp.recomputing else "forward")
            for stamp in stamps
            if stamp.module is not None or not stamp.recomputing
        ]
        # Recomputation counts apart, as on CUDA's thread.
        self._made = {False: _Makers(), True: _Makers()}
        self._made_in_graph_passes = _Makers()
        ops = sorted(ops, key=attrgetter("start"))
        self._place(ops, graph_passes)
        self._end_passes(ops)
        self._resume_nodes(ops)

    def _place(self, ops: list[Op], graph_passes: list[int]) -> None:
        latest = Place(kind="backward")
        for op in ops:
            if not op.is_node:
                self._add_maker(op)
                continue
            kind = "forward" if bisect_right(graph_passes, op.start) % 2 else "backward"
            if op.node is None and kind == "backward":
                self.backward_starts.append(op.start)
            if op.number >= 0 and not op.name.endswith("AccumulateGrad"):
                maker, place = self._maker_of(op)
                if maker is not None:
                    self.differentiated.add(maker)
                latest = place._replace(kind=kind)
                self.changes.append((op.start, latest.module, "backward"))
            self._nodes[op] = latest

    def _add_maker(self, op: Op) -> None:
        place = self.of(op.start, op)
        self._made[op.node is not None].add(op, place)
        if op.node is None:
            self._lines.setdefault((place.module, op.name), {})[place.source] = None
        elif place.kind == "forward":
            self._made_in_graph_passes.add(op, place)

    def _end_passes(self, ops: list[Op]) -> None:
        """No module runs after the last node of a backward pass."""
        outermost = [op for op in ops if op.node is None]
        for op, following in zip_longest(outermost, outermost[1:]):
            if op.is_node and not (following and following.is_node):
                self.changes.append((op.end, None, "forward"))

    def _resume_nodes(self, ops: list[Op]) -> None:
        """A node goes on once the modules that it recomputed have returned, after their last op."""
        stamps = self._stamps
        for node, last in {op.node: op for op in ops if op.node and not op.is_node}.items():
            when = max(last.start, last.end)
            index = bisect_right(self._stamp_times, when)
            while index < len(stamps) and stamps[index - 1].module and stamps[index].recomputing:
                when, index = stamps[index].time, index + 1
            self.changes.append((when, self._nodes[node].module, "backward"))

    def maker(self, node: int) -> tuple[Op | None, Place]:
        """The op outside backward that made the autograd node with this number."""
        return self._made[False].of(node)

    def _maker_of(self, node: Op) -> tuple[Op | None, Place]:
        """CUDA's backward thread numbers its own nodes, so where two ops fit, the name decides."""
        makers = self._made[node.node is not None]
        first, second = makers.of(node.number), self._made_in_graph_passes.of(node.number)
        other, op = first[0], second[0]
        if op is None or (other is not None and other.number > op.number):
            return first
        name = op.name.removeprefix("aten::").replace("_", "")
        if other is None or node.name.lower().startswith(f"{name}backward"):
            return second
        return (
            first if other.number == op.number or makers.passed(node.number, op.start) else second
        )

    def of(self, when: int, op: Op | None) -> Place:
        stamp = self._stamps[bisect_right(self._stamp_times, when) - 1]
        node = op and (op if op.is_node else op.node)
        if op is None or node is None:
            return Place(stamp.module, self._line_at(when))
        if stamp.recomputing and stamp.module is not None and stamp.time > node.start:
            return self._recomputed(when, op, node, [stamp.module])
        backward = self._nodes[node]
        if op.is_node or op.number < 0 or backward.kind == "forward":
            return backward
        # A checkpointed function's own op is in one of these.
        modules = [*reversed(lineage(backward.module)), None]
        return self._recomputed(when, op, node, modules, node.name != "CheckpointFunctionBackward")

    def _recomputed(
        self, when: int, op: Op, node: Op, modules: list[str | None], may_guess: bool = True
    ) -> Place:
        """In the first of `modules` that ran this op at this line in forward.

        CUDA's thread shows no line before a module's call, and there `checkpoint`'s beats a guess.
        """
        source = self._line_at(when)
        # When torch's own layers run again, the user's line that called them is not running.
        unseen = source == self._line_at(node.start)
        source = self._nodes[node].source if unseen else source
        for module in modules:
            if source in self._lines.get((module, op.name), ()):
                return Place(module, source, "recompute")
        if unseen and may_guess:
            source = next(iter(self._lines.get((modules[0], op.name), ())), source)
        return Place(modules[0], source, "recompute")

    def of_nodes(self) -> dict[int, tuple[str, Place]]:
        """The name and place of each backward node, by its number."""
        return {op.number: (op.name, at) for op, at in self._nodes.items() if op.node is None}

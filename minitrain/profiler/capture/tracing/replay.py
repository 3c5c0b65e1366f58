"""Turn a trace's events into blocks, each with its category, module, op, line and shape."""

import functools
import itertools
import math
import re
from bisect import bisect_right
from collections.abc import Callable, Container
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import torch

from minitrain.profiler.capture.census import Label, dtype_name
from minitrain.profiler.capture.tracing.events import Events, Op, Use
from minitrain.profiler.capture.tracing.places import Place, Places
from minitrain.profiler.run.records import Block, Span

_GEMM = re.compile("mm|linear|matmul|conv|einsum|tensordot|_cell", re.IGNORECASE)
_GATHERS = ("aten::cat", "aten::atleast_1d", "aten::new_full")  # padded or not
_COPIES = ("aten::copy_", "aten::_foreach_copy_")
_PICKS = ("aten::index", "aten::index_select", "aten::gather")  # from their first operand


@dataclass(slots=True)
class _Draft:
    start: int
    size: int
    born: int = 0
    op: Op | None = None
    cast_from: str | None = None
    inherited: Block | None = None
    end: int | None = None
    died: float = math.inf
    label: Label | None = None
    shape: list[int] | None = None
    dtype: torch.dtype | None = None
    settled: bool = False  # its shape comes from a later op, so it is the one that the user sees
    operands: list[Use] | None = None
    feeds_forward: bool = False
    all_reduced: bool = False
    is_weight: bool = False  # of another model


class Replay:
    def __init__(
        self,
        events: Events,
        before: dict[int, Block],
        other_weights: Container[int],
        labels: list[tuple[int, dict[int, Label]]],
        phases: list[tuple[int, str, str]],
        places: Places,
        padding: Callable[[int], int],
        trains_from: int,
    ) -> None:
        """`phases` has times, each with a phase, and what it would be outside any region."""
        self._trains_from = trains_from
        self._places, self._padding, self._mapped = places, padding, events.mapped
        self._gathers, self._compiled_forwards = events.gathers, events.compiled_forwards
        self._phases, self._phase_times = phases, [when for when, _, _ in phases]
        self.times: list[int] = []  # of moments 1, 2, ...
        self._live = {
            address: _Draft(0, block.bytes, inherited=block, is_weight=address in other_weights)
            for address, block in before.items()
        }
        self._drafts = list(self._live.values())
        self._operands: tuple[Op | None, list[Use]] = (None, [])
        timeline: list[Any] = [*events.uses, *events.memory]
        timeline += [(when, 0, 0, None, found) for when, found in labels]
        timeline.sort(key=itemgetter(0))
        for when, address, size, op, detail in timeline:
            if size:
                self._count(when, address, size, op, detail)
            elif op is not None:
                self._use(when, op, events.read_uses(op, detail))
            else:
                for address in detail.keys() & self._live.keys():
                    self._live[address].label = detail[address]

    def blocks(self) -> tuple[list[Block], dict[int, int]]:
        """Every block, and by address the index of each one that is still live."""
        index = {id(draft): position for position, draft in enumerate(self._drafts)}
        live = {address: index[id(draft)] for address, draft in self._live.items()}
        return [self._block(draft) for draft in self._drafts], live

    def phases(self) -> list[tuple[int, str]]:
        firsts = (next(same) for _, same in itertools.groupby(self._phases, key=itemgetter(1)))
        return [(self._moment(when) if when else 0, name) for when, name, _ in firsts]

    def spans(self) -> list[Span]:
        changes = sorted(self._places.changes, key=itemgetter(0))
        firsts = (next(same) for _, same in itertools.groupby(changes, key=itemgetter(1, 2)))
        return [Span(self._moment(when), module, kind) for when, module, kind in firsts]

    def _moment(self, when: int) -> int:
        return bisect_right(self.times, when) + 1

    def _phase(self, when: int) -> tuple[str, str]:
        """Its name, and what that would be outside any region."""
        return self._phases[bisect_right(self._phase_times, when) - 1][1:]

    def _is_from_before_forward(self, draft: _Draft, used: int) -> bool:
        """After a validation, `forward` goes on through all that the loop does until it trains."""
        _, activity = self._phase(draft.born)
        led_in = activity == "forward" and draft.born < self._trains_from <= used
        return led_in or activity in ("data", "other")

    def _count(self, when: int, address: int, size: int, op: Op | None, cast: str | None) -> None:
        old = self._live.get(address)
        if old is not None:
            if size == old.size and op is None:
                return  # a meter without counters has adopted what the recorder saw being made
            # A second allocation here means that the free was not reported.
            self.times.append(when)
            old.end, old.died = len(self.times), when
            del self._live[address]
        if size > 0:
            self.times.append(when)
            draft = self._live[address] = _Draft(len(self.times), size, when, op, cast)
            if op is None:  # a worker's batch is adopted some lines after it arrives
                draft.born = min(when, self._mapped.get(address, when))
            if op is self._operands[0]:
                draft.operands = self._operands[1]
            self._drafts.append(draft)

    def _use(self, when: int, op: Op, uses: Any) -> None:
        outermost = when == op.start
        if outermost:
            self._operands = op, uses
        phase, activity = self._phase(when)
        # A region that a backward follows may have the loss. In an evaluation, it is a hook's.
        starts = self._places.backward_starts
        running = activity if starts and when < starts[-1] else phase
        forward = outermost and op.node is None and running == "forward"
        forward = forward and not (op.name in _COPIES and self._writes_a_weight(uses))
        reduces = op.node is not None and op.name == "c10d::allreduce_"
        for address, shape, dtype in uses:
            draft = self._live.get(address)
            if draft is None or (draft.settled and not reduces):
                continue
            if self._fills(draft, shape, dtype):
                draft.all_reduced |= reduces
                if outermost or draft.shape is None:
                    draft.shape, draft.dtype = shape, dtype
                    draft.settled = draft.op is not op and outermost
                if forward and draft.size > 8 and self._is_from_before_forward(draft, when):
                    # What the model itself keeps from earlier steps is not an input, nor are the
                    # outputs that an evaluation gathers, nor a data set that the loss indexes.
                    pads = op.name == "aten::copy_" and not starts
                    gathers = pads or op.name in _GATHERS
                    picks = op.name in _PICKS and address == uses[0][0]
                    outside = self._places.of(when, op).module is None and not (gathers or picks)
                    in_loss = outside and phase == "forward"  # a region may update an average
                    draft.feeds_forward |= in_loss or draft.inherited is None

    def _writes_a_weight(self, uses: list[Use]) -> bool:
        """As when an average is swapped in for sampling, and then out."""
        target = self._live.get(uses[0][0]) if uses else None
        return bool(target and target.inherited and target.inherited.category == "parameters")

    def _fills(self, draft: _Draft, shape: list[int], dtype: torch.dtype) -> bool:
        return 0 <= draft.size - math.prod(shape) * dtype.itemsize <= self._padding(draft.size)

    def _block(self, draft: _Draft) -> Block:
        label, block = draft.label, draft.inherited
        if draft.shape is None and draft.operands and draft.op and _is_pointwise(draft.op.name):
            self._broadcast(draft, draft.operands)
        dtype = dtype_name(draft.dtype) if draft.dtype else None
        if block is None:
            place, op = self._places.of(draft.born, draft.op), draft.op
            op = op.node if op and op.node and place.kind == "backward" else op
            block = Block(
                start=draft.start,
                end=draft.end,
                bytes=draft.size,
                category=self._category(draft, place),
                module=place.module,
                op=op.name if op else None,
                source=place.source,
                shape=draft.shape,
                dtype=dtype,
                cast_from=draft.cast_from if dtype == "float32" else None,
                recomputed=place.kind == "recompute",
            )
        elif block.category == "retained":
            is_input = draft.feeds_forward and not draft.is_weight
            block = block._replace(
                end=draft.end,
                category="inputs" if is_input else "retained",
                shape=block.shape or draft.shape,
                dtype=block.dtype or dtype,
            )
        else:
            return block._replace(end=draft.end) if draft.end else block
        if draft.all_reduced and draft.end is None and label is None:
            return block._replace(category="ddp_buckets", module=None, op="DDP bucket")
        if block.category == "fsdp_gathered":
            return block._replace(op="FSDP all-gather")
        # A batch that is a slice of the data set does not make the whole data set an input.
        # Nor is one part's result an input for being given to the next part.
        no_input = block.module is not None if draft.start else label and label.shape is None
        if label is None or (label.category == "inputs" and no_input):
            return block
        return block._replace(
            category=label.category,
            module=label.module,
            shape=label.shape or block.shape,
            dtype=label.dtype,
        )

    def _category(self, draft: _Draft, place: Place) -> str:
        op = draft.op
        if draft.born in self._gathers:
            return "fsdp_gathered"
        if draft.end is None and draft.shape is None and self._is_workspace(draft):
            return "unattributed"
        outlives_op = draft.died > op.end if op is not None else draft.size > 8
        if place.kind == "recompute":
            return "activations" if outlives_op else "temporaries"
        trains = draft.born >= self._trains_from and self._phase(draft.born)[0] == "forward"
        in_forward = place.module is not None or trains or draft.born in self._compiled_forwards
        # Another network may run before this one, and a `create_graph` pass anywhere.
        in_graph = op is not None and (op in self._places.differentiated or op.node is not None)
        if place.kind == "forward" and (in_forward or in_graph):
            starts = self._places.backward_starts
            backward = bisect_right(starts, draft.born)
            kept = draft.died > starts[backward] if backward < len(starts) else outlives_op
            return "activations" if kept else "temporaries"
        if draft.feeds_forward:
            return "inputs"
        return "retained" if draft.end is None else "temporaries"

    def _is_workspace(self, draft: _Draft) -> bool:
        """cuBLAS takes its workspace from the allocator at a thread's first product, for good."""
        op = draft.op
        return bool(
            op and self._padding(draft.size) and draft.size >= 2**20 and _GEMM.search(op.name)
        )

    def _broadcast(self, draft: _Draft, operands: list[Use]) -> None:
        """No later op showed this result, but an elementwise op's follows from its operands."""
        reversed_shapes = (reversed(shape) for _, shape, _ in operands)
        shape = [max(sizes) for sizes in itertools.zip_longest(*reversed_shapes, fillvalue=1)][::-1]
        dtypes = [dtype for _, sizes, dtype in operands if sizes or not shape]
        try:
            promoted = functools.reduce(torch.promote_types, dtypes)
        except RuntimeError:  # there is no rule for float8 or uint16
            return
        for dtype in (promoted, torch.bool, torch.float32):
            if self._fills(draft, shape, dtype):
                draft.shape, draft.dtype = shape, dtype
                return


@functools.cache
def _is_pointwise(name: str) -> bool:
    packet = getattr(torch.ops.aten, name.removeprefix("aten::"), None) if "::" in name else None
    overloads = (getattr(packet, overload) for overload in packet.overloads()) if packet else ()
    return any(torch.Tag.pointwise in overload.tags for overload in overloads)

"""Describe the error that ended a run: where it happened and, out of memory, what was live."""

import re
import traceback
from bisect import bisect_right
from collections import Counter
from dataclasses import replace
from itertools import accumulate, islice
from typing import Any, NamedTuple

import msgspec
from torch import nn

from minitrain.engine import autograd
from minitrain.engine.nested import tensors_in
from minitrain.profiler.capture.census import Census, Label, gradient_of
from minitrain.profiler.capture.ddp_buckets import with_rebuilt_buckets
from minitrain.profiler.capture.meters import Reading
from minitrain.profiler.capture.out_of_memory import is_of_the_host, is_out_of_memory
from minitrain.profiler.capture.phases import OpenStep
from minitrain.profiler.capture.source import is_users, source
from minitrain.profiler.capture.tracing.places import Place
from minitrain.profiler.run.records import FAILURE_TENSORS, Block, Failure, Trace, bytes_by, lineage

_NEARBY = 50  # autograd nodes searched for a parameter


class _Refusal(NamedTuple):
    size: int
    reading: Reading | None
    node: tuple[str, int] | None  # name and number
    parameter: int | None  # id of the one nearest to that node


class _StepStart(NamedTuple):
    live_bytes: int
    with_gradients: set[int]  # ids, since torch cannot swap a tensor that has a weak reference
    states: int  # how many entries the optimizer had


def _nearest_parameter(node: Any) -> int | None:
    nearby = islice(autograd.nodes_behind(node), _NEARBY)
    return next((id(own.variable) for own in nearby if hasattr(own, "variable")), None)


def _position(node: int, step: OpenStep) -> tuple[int, int]:
    """Which call of the model a node follows, and by how many nodes."""
    call = max(0, bisect_right(step.first_nodes, node) - 1)
    return call, node - (step.first_nodes[call] if step.first_nodes else 0)


def _made_in(phase: str) -> str:
    return "activations" if phase in ("forward", "backward") else "temporaries"


def _sizes(blocks: list[Block]) -> Counter[str]:
    return bytes_by(blocks, lambda block: block.category)


def _as_traced(live: int, traced: list[Block], phase: str, batch: int) -> list[Block]:
    if sum(b.bytes for b in traced) != live:  # none, or cut short
        return []

    def category(block: Block) -> str:
        if block.start and block.category == "retained":  # it outlived a step that ended early
            return _made_in(phase)
        if not block.start and block.category == "inputs" and block.bytes > batch:
            return "retained"  # the loss reads it, but a smaller batch would not shrink it
        return block.category

    return [block._replace(category=category(block)) for block in traced]


def _oldest(blocks: list[Block], size: int) -> list[Block]:
    """Those that fit in `size`. The rest were made after the refusal, as by a `finally`."""
    blocks = sorted(blocks, key=lambda block: block.start)
    return blocks[: bisect_right(list(accumulate(block.bytes for block in blocks)), size)]


def _unwound(blocks: list[Block], size: int, phase: str) -> list[Block]:
    """The last blocks to be freed, if they add up to `size`."""
    freed = sorted((b for b in blocks if b.end is not None), key=lambda block: -(block.end or 0))
    totals = list(accumulate(block.bytes for block in freed))
    count = totals.index(size) + 1 if size in totals else 0
    named = {"temporaries": _made_in(phase)}  # as in the totals
    return [b._replace(category=named.get(b.category, b.category)) for b in freed[:count]]


class FailureReporter:
    """Needs no trace of the step that fails."""

    def __init__(self, census: Census, bucket_bytes: int) -> None:
        self._census, self._bucket_bytes = census, bucket_bytes
        self._refusal: _Refusal | None = None
        self._nodes: dict[tuple[int, int], tuple[str, Place]] = {}  # of a traced step, by position
        self._took_part: set[str | None] = set()  # the modules of that step
        self.first_retained = self._live_beside(census.roles()) - bucket_bytes
        self._step_start: _StepStart | None = None

    def _live_beside(self, roles: dict[int, Label]) -> int:
        blocks = self._census.meter.blocks()
        return sum(size for address, size in blocks.items() if address not in roles)

    def note_step_start(self, reading: Reading | None) -> None:
        start, self._refusal = self._step_start, None
        if reading is not None and (start is None or start.live_bytes != reading.live_bytes):
            graded = {id(w) for w, _ in self._census.parameters() if gradient_of(w) is not None}
            states = sum(map(len, self._census.optimizer_states()))
            self._step_start = _StepStart(reading.live_bytes, graded, states)

    def note_trace(self, trace: Trace, nodes: dict[int, tuple[str, Place]], step: OpenStep) -> None:
        self._nodes = {_position(number, step): node for number, node in nodes.items()}
        self._took_part = {block.module for block in trace.blocks if block.start}

    def on_refusal(self, size: int) -> None:
        """The allocator calls this before the error unwinds: after that, the node is unknown."""
        node = autograd.running_node()
        self._refusal = _Refusal(
            size,
            self._census.meter.read(reset_peak=False),
            node and (autograd.node_name(node), autograd.node_number(node)),
            node and _nearest_parameter(node),
        )

    def describe(
        self,
        error: BaseException,
        where: Failure,
        seen: OpenStep,
        trace: Trace | None,
        held: int,
        known: set[int],
    ) -> Failure:
        """`trace` is that of the step that failed, if it has one. Its end freed `held` bytes.

        `known` is the addresses that the meter counted when the error arrived, before any search.
        """
        mode, phase = where.mode, where.phase
        text = traceback.format_exception_only(error)[0].strip().partition("\n")[0][:500]
        module, line = self._from_traceback(error)
        if not is_out_of_memory(error):
            return replace(where, error=text, module=module, source=line)
        if is_of_the_host(error) and self._census.meter.device.type != "cpu":
            text = f"It is the host's memory that ran out, not the device's. {text}"
            return replace(where, error=text, out_of_memory=True, module=module, source=line)
        refusal = self._refusal if not isinstance(error, MemoryError) else None
        if refusal is not None and refusal.node is not None and module is None:
            owners = {id(parameter): owner for parameter, owner in self._census.parameters()}
            module = owners.get(refusal.parameter or 0)
            call, offset = _position(refusal.node[1], seen)
            call = min(call, max(self._nodes, default=(0, 0))[0])  # this step may have more calls
            name, place = self._nodes.get((call, offset), (None, Place()))
            if name == refusal.node[0] and (trace is not None or self._was_traced(module)):
                module, line = place.module, place.source or line
        stated = re.search(r"allocate (\d+) bytes", text)
        requested = refusal.size if refusal else stated and int(stated[1])
        self._census.search()
        roles = self._census.roles()
        described = self._census.describe(self._census.meter.blocks(), roles)
        blocks = list(described.values())
        reading = refusal.reading if refusal else self._census.meter.read(reset_peak=False)
        batch, _ = seen.batch(mode)
        traced = [block for block in trace.blocks if block.end is None] if trace else []
        traced = with_rebuilt_buckets(traced, self._bucket_bytes)
        # Tensors from outside the allocator, such as NumPy's, that only a search has shown.
        late = [described[at] for at in described.keys() - known - roles.keys()] if reading else []
        live = _sizes(blocks).total() - _sizes(late).total() + held
        if listed := _as_traced(live, traced, phase, batch):
            if refusal and refusal.reading:
                listed = _oldest(listed, refusal.reading.live_bytes)
            elif reading:  # it was taken after the trace had let go
                reading = msgspec.structs.replace(reading, live_bytes=reading.live_bytes + held)
            sizes = _sizes(listed if refusal else listed + late)  # as in the reading
            listed += late
            if trace and reading and (gone := reading.live_bytes - sizes.total()) > 0:
                sizes[_made_in(phase)] += gone  # freed as the error unwound
                listed += _unwound(trace.blocks, gone, phase)
            categories = {"retained": 0, "inputs": 0, _made_in(phase): 0, **sizes}
        else:
            categories = self._categories(blocks, reading, phase, batch)
            # A block that has no role may be this step's or an earlier one's.
            listed = [b._replace(category="") if b.category == "retained" else b for b in blocks]
        largest = sorted(listed, key=lambda block: -block.bytes)[:FAILURE_TENSORS]
        return replace(
            where,
            error=text,
            out_of_memory=True,
            module=module,
            source=line,
            requested_bytes=requested,
            live_bytes=reading and reading.live_bytes,
            reserved_bytes=reading and reading.reserved_bytes,
            categories=categories,
            tensors=largest,
        )

    def _was_traced(self, owner: str | None) -> bool:
        """A parent may use a module's parameter without calling it, as attention does."""
        return owner is None or not self._took_part.isdisjoint(lineage(owner)[1:] or [owner])

    def _from_traceback(self, error: BaseException) -> tuple[str | None, str | None]:
        module = line = None
        for frame, number in traceback.walk_tb(error.__traceback__):
            if is_users(frame.f_code.co_filename):
                line = source(frame.f_code.co_filename, number)
            if frame.f_code.co_name == "_wrapped_call_impl":
                owner = frame.f_locals.get("self")
                if isinstance(owner, nn.Module):
                    module = self._census.names.get(owner, module)
        return module, line

    def _categories(
        self, blocks: list[Block], reading: Reading | None, phase: str, inputs: int
    ) -> dict[str, int]:
        sizes = _sizes(blocks)
        loose = sizes.pop("retained", 0)
        if reading is None:
            return {**sizes, "unattributed": loose}
        if self._bucket_bytes and "ddp_buckets" not in sizes:  # the second step makes them anew
            sizes["ddp_buckets"] = min(self._bucket_bytes, reading.live_bytes - sizes.total())
        retained, made_here = self._retained_at_start(sizes), _made_in(phase)
        for category, size in (("retained", retained), ("inputs", inputs), (made_here, None)):
            rest = max(0, reading.live_bytes - sizes.total())
            sizes[category] = rest if size is None else max(0, min(rest, size))
        return dict(sizes)

    def _retained_at_start(self, sizes: Counter[str]) -> int:
        """`sizes` has the bytes of each role now, when gradients and state may have changed."""
        start = self._step_start
        if start is None:
            return self.first_retained
        states = [state for own in self._census.optimizer_states() for state in own.values()]
        del states[start.states :]  # made in this step
        # A parameter is the size of the gradient that it had.
        tensors = [own for own, _ in self._census.parameters() if id(own) in start.with_gradients]
        had = self._census.label((tensor, "", None) for tensor in tensors_in([tensors, states]))
        then = sum(size for address, size in self._census.meter.blocks().items() if address in had)
        fixed = sizes.total() - sizes["gradients"] - sizes["optimizer_state"]
        return start.live_bytes - fixed - then

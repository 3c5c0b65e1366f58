"""Describe the error that ended a run: where it happened and, out of memory, what was live."""

import re
import traceback
from bisect import bisect_right
from collections import Counter
from dataclasses import replace
from itertools import islice, takewhile
from typing import Any, NamedTuple

from torch import Tensor, nn

from minitrain.engine import autograd
from minitrain.engine.intercept import is_module_call
from minitrain.engine.nested import tensors_in
from minitrain.profiler.capture.census import Census, Label, gradient_of
from minitrain.profiler.capture.clock import now_ns
from minitrain.profiler.capture.ddp_buckets import bucket_sizes, with_rebuilt_buckets
from minitrain.profiler.capture.heap import instances_of
from minitrain.profiler.capture.lead_in import LeadIn
from minitrain.profiler.capture.meters import Reading
from minitrain.profiler.capture.out_of_memory import is_of_the_host, is_out_of_memory
from minitrain.profiler.capture.phases import OpenStep
from minitrain.profiler.capture.source import is_users, source
from minitrain.profiler.capture.tracing.places import Place
from minitrain.profiler.capture.tracing.tracer import WholeTrace
from minitrain.profiler.run.records import FAILURE_TENSORS, Block, Failure, Trace, bytes_by, lineage

_NEARBY = 50  # autograd nodes searched for a parameter
_MANY_CALLS = 4


class _Refusal(NamedTuple):
    time: int
    size: int
    reading: Reading | None
    node: tuple[str, int] | None  # name and number
    parameter: int | None  # id of the one nearest to that node


class _StepStart(NamedTuple):
    live_bytes: int
    with_gradients: set[int]  # ids, since torch cannot swap a tensor that has a weak reference
    states: int  # how many entries the optimizer had


def _nearest_parameter(node: Any) -> int | None:
    """A compiled graph is one node, with all of its parameters equally near."""
    nearby = takewhile(
        lambda own: autograd.node_name(own) != "CompiledFunctionBackward",
        islice(autograd.nodes_behind(node), _NEARBY),
    )
    return next((id(own.variable) for own in nearby if hasattr(own, "variable")), None)


def _position(node: int, step: OpenStep) -> tuple[int, int]:
    """Which call of the model a node follows, and by how many nodes."""
    call = max(0, bisect_right(step.first_nodes, node) - 1)
    return call, node - (step.first_nodes[call] if step.first_nodes else 0)


def _sizes(blocks: list[Block]) -> Counter[str]:
    return bytes_by(blocks, lambda block: block.category)


def _like_weights(blocks: list[Block]) -> list[Block]:
    """Those with no role that have a parameter's shape, as in an average or a copy of the best."""
    shapes = {tuple(b.shape or ()) for b in blocks if b.category == "parameters"} - {()}
    return [b for b in blocks if b.category == "retained" and tuple(b.shape or ()) in shapes]


def _copies_of_weights(trace: Trace) -> set[int]:
    """The starts of those that the step made before its latest forward."""
    forward = max((start for start, name in trace.phases if name == "forward"), default=0)
    return {block.start for block in _like_weights(trace.blocks) if 0 < block.start < forward}


def _as_failed(block: Block, made: str, batch: int) -> Block:
    """A trace's categories are those of a step that ran to its end, which this one did not."""
    if block.category == "temporaries" or (block.start and block.category == "retained"):
        return block._replace(category=made)  # as without a trace
    if not block.start and block.category == "inputs" and block.bytes > batch:
        return block._replace(category="retained")  # a smaller batch would not shrink it
    return block


def never_differentiated(failure: Failure, seen: OpenStep) -> str | None:
    """An evaluation that is left in train mode gets no `eval_with_grad`."""
    calls, sizes = len(seen.first_nodes), failure.categories
    waiting = calls >= _MANY_CALLS and "backward" not in seen.phases and not seen.graphs.count
    if not waiting or max(sizes, key=sizes.__getitem__, default=None) != "activations":
        return None
    return (
        f"The step that failed called the model {calls:,} times with gradients on, and ran no "
        "backward. If none was to follow, as in an evaluation, use torch.no_grad()."
    )


class FailureReporter:
    """Needs no trace of the step that fails."""

    def __init__(self, census: Census, bucket_bytes: int) -> None:
        self._census, self._bucket_bytes = census, bucket_bytes
        self._refusal: _Refusal | None = None
        self._nodes: dict[tuple[int, int], tuple[str, Place]] = {}  # of a traced step, by position
        self._took_part: set[str | None] = set()  # the modules of that step
        self.first_retained = self._live_beside(census.roles()) - bucket_bytes
        self._step_start: _StepStart | None = None
        self._lead_in = LeadIn(census.meter.live_bytes())

    def _live_beside(self, roles: dict[int, Label]) -> int:
        blocks = self._census.meter.blocks()
        return sum(size for address, size in blocks.items() if address not in roles)

    def note_step_start(self, reading: Reading | None, ended: OpenStep) -> None:
        start, self._refusal = self._step_start, None
        self._lead_in.next_step(ended, reading.live_bytes if reading else 0)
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
            now_ns(),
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
        traced: WholeTrace | None,
        in_pass: bool,
    ) -> Failure:
        """`traced` is of the step that failed. `in_pass`: it failed in a forward or a backward."""
        text = traceback.format_exception_only(error)[0].strip().partition("\n")[0][:500]
        module, line = self._from_traceback(error)
        failure = replace(where, error=text, module=module, source=line)
        if not is_out_of_memory(error):
            return failure
        failure = replace(failure, out_of_memory=True)
        if is_of_the_host(error) and self._census.meter.device.type != "cpu":
            text = f"It is the host's memory that ran out, not the device's. {text}"
            return replace(failure, error=text)
        refusal = self._refusal if not isinstance(error, MemoryError) else None
        if refusal is not None and module is None:
            failure = self._in_backward(failure, refusal, seen, traced is not None)
        stated = re.search(r"allocate (\d+) bytes", text)
        requested = refusal.size if refusal else stated and int(stated[1])
        failure = replace(failure, requested_bytes=requested)
        made = "activations" if in_pass else "temporaries"  # what the step has made counts as
        return self._with_live(failure, refusal, seen, traced, made)

    def _in_backward(
        self, failure: Failure, refusal: _Refusal, seen: OpenStep, is_traced: bool
    ) -> Failure:
        """No traceback shows a node's module and line: a trace does, or else a parameter nearby."""
        if refusal.node is None:
            return failure
        owners = {id(parameter): owner for parameter, owner in self._census.parameters()}
        owner = owners.get(refusal.parameter or 0)
        call, offset = _position(refusal.node[1], seen)
        call = min(call, max(self._nodes, default=(0, 0))[0])  # this step may have more calls
        name, place = self._nodes.get((call, offset), (None, Place()))
        if name == refusal.node[0] and (is_traced or self._was_traced(owner)):
            return replace(failure, module=place.module, source=place.source or failure.source)
        return replace(failure, module=owner)

    def _with_live(
        self,
        failure: Failure,
        refusal: _Refusal | None,
        seen: OpenStep,
        traced: WholeTrace | None,
        made: str,
    ) -> Failure:
        census = self._census
        objects = instances_of(Tensor, nn.parallel.DistributedDataParallel)
        census.search(objects)
        if self._bucket_bytes:  # unfreezing weights gives a new wrapper, with more
            self._bucket_bytes = max(self._bucket_bytes, sum(bucket_sizes(census, objects)))
        del objects
        roles = census.roles()
        found = census.describe(census.meter.blocks(), roles)
        reading = refusal.reading if refusal else census.meter.read(reset_peak=False)
        batch, _ = seen.batch(failure.mode)
        if traced is None:
            categories = self._categories([*found.values()], reading, made, seen, batch)
            # A block that has no role may be this step's or an earlier one's.
            listed = [
                b._replace(category="") if b.category == "retained" else b for b in found.values()
            ]
        else:
            # Since a refusal, the error has freed some tensors, and a `finally` may have made some.
            listed = traced.live_at(refusal.time if refusal else now_ns())
            listed = with_rebuilt_buckets(listed, self._bucket_bytes)
            copies = _copies_of_weights(traced.trace)
            listed = [b if b.start in copies else _as_failed(b, made, batch) for b in listed]
            # Tensors from outside the allocator, such as NumPy's, that only a search has shown.
            late = [block for at, block in found.items() if at not in traced.addresses]
            sizes = _sizes(listed if refusal else listed + late)  # as in the reading
            sizes[made] += max(0, reading.live_bytes - sizes.total()) if reading else 0
            categories, listed = {"retained": 0, "inputs": 0, **sizes}, listed + late
        return replace(
            failure,
            live_bytes=reading and (sum(categories.values()) if traced else reading.live_bytes),
            reserved_bytes=reading and reading.reserved_bytes,
            categories=categories,
            tensors=sorted(listed, key=lambda block: -block.bytes)[:FAILURE_TENSORS],
        )

    def _was_traced(self, owner: str | None) -> bool:
        """A parent may use a module's parameter without calling it, as attention does."""
        return owner is None or not self._took_part.isdisjoint(lineage(owner)[1:] or [owner])

    def _from_traceback(self, error: BaseException) -> tuple[str | None, str | None]:
        module = line = None
        for frame, number in traceback.walk_tb(error.__traceback__):
            if is_users(frame.f_code.co_filename):
                line = source(frame.f_code.co_filename, number)
            if is_module_call(frame):
                owner = frame.f_locals.get("self")
                if isinstance(owner, nn.Module):
                    module = self._census.names.get(owner, module)
        return module, line

    def _categories(
        self, blocks: list[Block], reading: Reading | None, made: str, seen: OpenStep, batch: int
    ) -> dict[str, int]:
        sizes = _sizes(blocks)
        loose = sizes.pop("retained", 0)
        if reading is None:
            return {**sizes, "unattributed": loose}
        if self._bucket_bytes and "ddp_buckets" not in sizes:  # the second step makes them anew
            sizes["ddp_buckets"] = min(self._bucket_bytes, reading.live_bytes - sizes.total())
        inputs, unusual = self._lead_in.split(seen, batch)
        copies = min(unusual, sum(block.bytes for block in _like_weights(blocks)))
        retained = self._retained_at_start(sizes) + copies
        for category, size in (("retained", retained), ("inputs", inputs), (made, None)):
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

"""Describe the error that ended a run, and where it happened."""

import re
import traceback
from bisect import bisect_right
from collections import Counter
from dataclasses import replace
from itertools import chain, islice, takewhile
from typing import Any, NamedTuple

from torch import nn

from minitrain.engine import autograd
from minitrain.engine.intercept import is_module_call
from minitrain.profiler.capture.census import Census
from minitrain.profiler.capture.clock import now_ns
from minitrain.profiler.capture.live_at_failure import LiveAtFailure, Moment
from minitrain.profiler.capture.meters import Reading
from minitrain.profiler.capture.open_step import OpenStep
from minitrain.profiler.capture.out_of_memory import causes, is_of_the_host, is_out_of_memory
from minitrain.profiler.capture.source import is_users, source
from minitrain.profiler.capture.tracing.places import Place
from minitrain.profiler.capture.tracing.tracer import WholeTrace
from minitrain.profiler.run.records import Failure, Trace, lineage

_NEARBY = 50  # autograd nodes searched for a parameter
_MANY_CALLS = 4


class _Refusal(NamedTuple):
    moment: Moment
    size: int
    node: tuple[str, int] | None  # name and number
    parameter: int | None  # id of the one nearest to that node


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


def never_differentiated(failure: Failure, seen: OpenStep) -> str | None:
    """An evaluation that is left in train mode gets no `eval_with_grad`."""
    calls, sizes = max(Counter(seen.callees).values(), default=0), failure.categories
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
        self._census, self.live = census, LiveAtFailure(census, bucket_bytes)
        self._refusal: _Refusal | None = None
        self._nodes: dict[tuple[int, int], tuple[str, Place]] = {}  # of a traced step, by position
        self._took_part: set[str | None] = set()  # the modules of that step

    def note_step_start(self, reading: Reading | None, ended: OpenStep) -> None:
        self._refusal = None
        self.live.note_step_start(reading, ended)

    def note_trace(self, trace: Trace, nodes: dict[int, tuple[str, Place]], step: OpenStep) -> None:
        self._nodes = {_position(number, step): node for number, node in nodes.items()}
        self._took_part = {block.module for block in trace.blocks if block.start}

    def on_refusal(self, size: int) -> None:
        """The allocator calls this before the error unwinds: after that, the node is unknown."""
        node = autograd.running_node()
        self._refusal = _Refusal(
            Moment(now_ns(), self._census.meter.read(reset_peak=False)),
            size,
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
        text = _first_line(error)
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
        made = "activations" if in_pass else "temporaries"
        return self.live.added_to(failure, refusal and refusal.moment, seen, traced, made)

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

    def _was_traced(self, owner: str | None) -> bool:
        """A parent may use a module's parameter without calling it, as attention does."""
        return owner is None or not self._took_part.isdisjoint(lineage(owner)[1:] or [owner])

    def _from_traceback(self, error: BaseException) -> tuple[str | None, str | None]:
        module = line = None
        # A cause's traceback goes on from the frame that caught it.
        errors = [error, *filter(is_out_of_memory, causes(error.__cause__))]
        for frame, number in chain(*(traceback.walk_tb(own.__traceback__) for own in errors)):
            if is_users(frame.f_code.co_filename):
                line = source(frame.f_code.co_filename, number)
            if is_module_call(frame):
                owner = frame.f_locals.get("self")
                if isinstance(owner, nn.Module):
                    module = self._census.names.get(owner, module)
        return module, line


def _first_line(error: BaseException) -> str:
    """A SyntaxError's place comes before its type, and a message may begin with a blank line."""
    typed = next(own for own in traceback.format_exception_only(error) if not own.startswith(" "))
    return re.sub(r":\s+", ": ", typed, count=1).strip().partition("\n")[0][:500]

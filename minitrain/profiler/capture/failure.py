"""Describe the error that ended a run: where it happened and, out of memory, what was live."""

import re
import traceback
import weakref
from collections import Counter, deque
from typing import Any, NamedTuple

import torch
from torch import nn

from minitrain.engine import autograd
from minitrain.profiler.capture.census import Census, Label
from minitrain.profiler.capture.meters import Reading
from minitrain.profiler.capture.source import is_users, source
from minitrain.profiler.capture.tracing.places import Place
from minitrain.profiler.run.records import Block, Failure

_LISTED = 20  # largest tensors
_NEARBY = 50  # autograd nodes searched for a parameter


class _Refusal(NamedTuple):
    size: int
    reading: Reading | None
    node: tuple[str, int] | None  # name and number
    parameter: int | None  # id of the one nearest to that node


def is_out_of_memory(error: BaseException | None) -> bool:
    if error is None:
        return False
    wording = "can't allocate memory" in str(error) or "CUDA error: out of memory" in str(error)
    direct = isinstance(error, torch.OutOfMemoryError | MemoryError)
    return direct or wording or is_out_of_memory(error.__cause__)


def _nearest_parameter(node: Any) -> int | None:
    pending = deque([node])
    for _ in range(_NEARBY):
        if pending and hasattr(node := pending.popleft(), "variable"):
            return id(node.variable)
        pending.extend(earlier for earlier, _ in node.next_functions if earlier is not None)
    return None


class FailureReporter:
    """Needs no trace of the step that fails."""

    def __init__(self, census: Census) -> None:
        self._census = census
        self._refusal: _Refusal | None = None
        self.nodes: dict[int, tuple[str, Place]] = {}  # of a traced step, counted from its forward
        self._first_retained = self._live_beside(census.roles())
        self._step_start: tuple[int, bool] | None = None
        trained = (weakref.ref(p) for p, _ in census.parameters() if p.requires_grad)
        self._sample = next(trained, lambda: None)

    def _live_beside(self, roles: dict[int, Label]) -> int:
        blocks = self._census.meter.blocks()
        return sum(size for address, size in blocks.items() if address not in roles)

    def note_step_start(self, reading: Reading | None) -> None:
        if reading is not None:
            with_gradients = getattr(self._sample(), "grad", None) is not None
            self._step_start = reading.live_bytes, with_gradients

    def on_refusal(self, size: int) -> None:
        """The allocator calls this before the error unwinds: after that, the node is unknown."""
        node = autograd.running_node()
        self._refusal = _Refusal(
            size,
            self._census.meter.read(reset_peak=False),
            node and (node.name(), autograd.node_number(node)),
            node and _nearest_parameter(node),
        )

    def describe(
        self, error: BaseException, step: int, mode: str, phase: str, first_node: int, inputs: int
    ) -> Failure:
        text = traceback.format_exception_only(error)[0].strip().partition("\n")[0][:500]
        module, line = self._from_traceback(error)
        if not is_out_of_memory(error):
            return Failure(step, mode, phase, text, False, module, line)
        refusal = self._refusal if not isinstance(error, MemoryError) else None
        if refusal is not None and refusal.node is not None and module is None:
            name, place = self.nodes.get(refusal.node[1] - first_node, (None, Place()))
            if name == refusal.node[0]:
                module, line = place.module, place.source or line
            else:
                owners = {id(parameter): owner for parameter, owner in self._census.parameters()}
                module = owners.get(refusal.parameter or 0)
        stated = re.search(r"allocate (\d+) bytes", text)
        requested = refusal.size if refusal else stated and int(stated[1])
        self._census.search()
        roles = self._census.roles()
        blocks = list(self._census.describe(self._census.meter.blocks(), roles).values())
        reading = refusal.reading if refusal else self._census.meter.read(reset_peak=False)
        categories = self._categories(blocks, reading, phase, inputs)
        largest = sorted(blocks, key=lambda block: -block.bytes)[:_LISTED]
        # Without a trace, a block that has no role may be this step's or an earlier one's.
        largest = [b._replace(category="") if b.category == "retained" else b for b in largest]
        return Failure(
            *(step, mode, phase, text, True, module, line, requested),
            *(reading and reading.live_bytes, reading and reading.reserved_bytes),
            *(categories, largest),
        )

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
        sizes: Counter[str] = Counter()
        for block in blocks:
            sizes[block.category] += block.bytes
        loose = sizes.pop("retained", 0)
        if reading is None:
            return {**sizes, "unattributed": loose}
        retained = self._first_retained
        if self._step_start is not None:
            retained = self._step_start[0] - (sizes.total() - sizes["gradients"])
            if self._step_start[1]:
                trained = self._census.label(
                    (p, "", None) for p, _ in self._census.parameters() if p.requires_grad
                )
                retained -= sum(s for a, s in self._census.meter.blocks().items() if a in trained)
        made_here = "activations" if phase in ("forward", "backward") else "temporaries"
        for category, size in (("retained", retained), ("inputs", inputs), (made_here, None)):
            rest = max(0, reading.live_bytes - sizes.total())
            sizes[category] = rest if size is None else max(0, min(rest, size))
        return dict(sizes)

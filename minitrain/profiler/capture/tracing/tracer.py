"""Trace one step: every allocation and free, joined to modules, lines and what each tensor is."""

import functools
import weakref
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from minitrain.engine import autograd
from minitrain.engine.intercept import is_compiled, never_compiled
from minitrain.engine.ophook import OpHookSet
from minitrain.engine.optimizers import weights_of
from minitrain.profiler.capture.census import Census, Label
from minitrain.profiler.capture.clock import now_ns
from minitrain.profiler.capture.interrupts import uninterrupted
from minitrain.profiler.capture.patch import patch
from minitrain.profiler.capture.tracing.events import Events, Recorder
from minitrain.profiler.capture.tracing.graphs import StepGraphs
from minitrain.profiler.capture.tracing.kept import find_kept, piled_gradients
from minitrain.profiler.capture.tracing.lines import LineLog
from minitrain.profiler.capture.tracing.ophook import MemTracerOpHook
from minitrain.profiler.capture.tracing.piled_hooks import next_hook_number, piled_hooks
from minitrain.profiler.capture.tracing.places import Place, Places
from minitrain.profiler.capture.tracing.replay import Replay
from minitrain.profiler.capture.tracing.running_sum import running_sum
from minitrain.profiler.capture.tracing.survivors import LOOSE, survivors_of
from minitrain.profiler.run.records import Block, Trace, gc_paused

MAX_ALLOCATIONS = 200_000
MAX_LINES = 2_000_000
MAX_SET_UP_ALLOCATIONS = 10_000  # each takes torch's profiler some 20 KiB
_CHECK_EVERY = 64  # module calls


class WholeTrace(NamedTuple):
    trace: Trace
    times: list[int]  # of moments 1, 2, ...
    addresses: set[int]  # of the blocks that were live at its end

    def live_at(self, when: int) -> list[Block]:
        return self.trace.live_at(bisect_right(self.times, when))


class Tracer:
    """Traces from creation until `finish`, `cancel` or `abandon`."""

    def __init__(
        self,
        census: Census,
        ophook: MemTracerOpHook,
        recorder: Callable[[torch.device], Recorder],
        phase: str,
        activity: str,
    ) -> None:
        self._census, self._meter, self._ophook = census, census.meter, ophook
        self._phases = [(0, phase, activity)]
        self._labels: list[tuple[int, dict[int, Label]]] = []
        self._notes: list[str] = []
        self.recording, self._calls = False, 0
        self._ran_elsewhere = False
        self._trains_from = 0
        self._owners: dict[int, str | None] = {}  # by the id of a weight
        self._released: set[int] = set()  # the ids of weights that were seen with no memory
        self.held_bytes = 0  # what only the trace itself kept alive
        self.on_long_start: Callable[[], None] | None = None  # before any module has run
        self.in_set_up = False  # then far fewer allocations make it long
        self.nodes: dict[int, tuple[str, Place]] = {}
        self.whole: WholeTrace | None = None  # after `finish`, unless it was cut short
        reading = self._meter.read(reset_peak=False)
        if reading is None:
            census.search()  # a meter without counters knows only what it is shown
        self._first_allocation = reading.allocations if reading else 0
        with gc_paused():  # and no longer, or the collection that is put off would be in the trace
            roles = census.roles()
            self._before = census.describe(self._meter.blocks(), roles)
            self._weights = self._weights_storages()
        self._recorder = recorder(self._meter.device)
        # Describing may have adopted storages or set off the garbage collector.
        self._before = {
            address: self._before.get(address) or Block(0, None, size, "retained")
            for address, size in self._meter.start_log().items()
        }
        self._ophooks = OpHookSet(census.model)
        self._ophooks.add(ophook)
        ophook.start(census.names, self._on_module)
        self._first_node, self._first_hook = autograd.next_node_number(), next_hook_number()
        self._graph_passes: list[int] = []
        self._retained = False  # whether the latest backward left its graph whole
        self._unpatch = patch(torch.autograd, "_engine_run_backward", self._follow_passes)
        self._lines = LineLog(self._check_size)
        self.recording = True

    def _follow_passes(self, run: Callable[..., Any]) -> Callable[..., Any]:
        """Events do not show `retain_graph`, and `create_graph` looks like a recomputation."""

        @functools.partial(never_compiled, callees=False)
        def followed(*args: Any, **kwargs: Any) -> Any:
            self._retained = bool(args[2] if len(args) > 2 else kwargs.get("keep_graph"))
            if not (args[3] if len(args) > 3 else kwargs.get("create_graph")):
                return run(*args, **kwargs)
            self._graph_passes.append(now_ns())
            try:
                return run(*args, **kwargs)
            finally:
                self._graph_passes.append(now_ns())

        return followed

    def is_ours(self) -> bool:
        return self._lines.is_ours()

    def phase(self, name: str, activity: str) -> None:
        if self.recording and (name, activity) != self._phases[-1][1:]:
            self._phases.append((now_ns(), name, activity))

    def note_training(self) -> None:
        """The step has only evaluated so far."""
        self._trains_from = now_ns()

    def note_inputs(self, tensors: Iterable[Tensor]) -> None:
        self._note(lambda: self._census.label((tensor, "inputs", None) for tensor in tensors))

    def note_gradients(self) -> None:
        """They may be gone by the end of the step."""
        self._note(self._census.gradients)

    def note_gradients_of(self, optimizer: torch.optim.Optimizer) -> None:
        """In backward, each weight may have an optimizer of its own, which frees its gradient."""
        self._owners = self._owners or {id(own): name for own, name in self._census.parameters()}
        own = [(weight, self._owners.get(id(weight))) for weight in weights_of(optimizer)]
        self._note(lambda: self._census.gradients(own))

    def note_weights(self) -> None:
        """Data that is replaced twice in one step is there at neither end of it."""
        storages = (own() for own in self._weights.values())
        if self.recording and any(own is None or not own.nbytes() for own in storages):
            own = self._weights = self._weights_storages()
            self._note(lambda: {a: role for a, role in self._census.roles().items() if a in own})

    def note_gathered_weights(self, root: nn.Module) -> None:
        """Those that an ophook releases are there only while they are in use."""
        if self._released:
            names = self._census.names
            found = (
                (weight, "parameters", names.get(module))
                for module in root.modules()
                for weight in module._parameters.values()
                if weight is not None and id(weight) in self._released
            )
            self._note(lambda: self._census.label(found))

    def _weights_storages(self) -> dict[int, weakref.ref[torch.UntypedStorage]]:
        """Not those that `functional_call` has lent, which are activations."""
        census = self._census
        weights = (own for own, _ in census.parameters() if isinstance(own, nn.Parameter))
        parts = {id(weight): list(census.adopt(weight)) for weight in weights}
        self._released.update(key for key, own in parts.items() if not own)
        return {a: weakref.ref(part.untyped_storage()) for own in parts.values() for a, part in own}

    def _note(self, find: Callable[[], dict[int, Label]]) -> None:
        if self.recording:
            labels = find()
            self._labels.append((now_ns(), labels))

    def _on_module(self, module: nn.Module) -> None:
        self.note_gathered_weights(module)
        self._lines.follow_this_thread()
        self._ran_elsewhere |= not self.is_ours() and autograd.running_backward() is None
        self._calls += 1
        if not self._calls % _CHECK_EVERY:
            self._check_size(self._calls)

    def _check_size(self, lines: int) -> None:
        """A module's call counts as a line, since torch's own layers run none of the user's."""
        reading = self._meter.read(reset_peak=False)
        allocations = reading.allocations - self._first_allocation if reading else 0
        too_large = allocations > MAX_ALLOCATIONS or lines > MAX_LINES
        made = allocations if reading else lines  # without counters, lines must stand for them
        is_long = lines > MAX_LINES or (self.in_set_up and made > MAX_SET_UP_ALLOCATIONS)
        if is_long and self.on_long_start and not self._calls:
            self.on_long_start()
        # torch cannot stop inside backward.
        if too_large and self.recording and autograd.running_backward() is None:
            self._notes.append(
                f"The trace was cut short: the step passed {MAX_ALLOCATIONS:,} allocations or "
                f"{MAX_LINES:,} lines of Python. It may miss the step's peak."
            )
            self._note(self._census.roles)
            self.cancel()

    @uninterrupted()
    def cancel(self) -> None:
        if self.recording:
            self.recording = False
            self._lines.stop()
            self._unpatch()
            self._stamps = self._ophook.stop()
            self._ophooks.remove(self._ophook)
            self._unseen = self._meter.stop_log()
            if self.is_ours():
                self._recorder.stop()
            else:
                self._lines.on_own_thread = self._recorder.stop_late

    def abandon(self) -> None:
        """Stop, and drop the events now, and not when this object's cycle is collected."""
        self.cancel()
        del self._recorder
        self._lines.discard()

    def finish(
        self, step: int, mode: str, inspect: Callable[[int], bool], scale: float | None
    ) -> Trace:
        """`inspect(blocks gained)` decides whether to look for the holders of what was kept."""
        whole = self.recording
        self._note(self._census.roles)
        self.cancel()
        if not whole:
            self._lines.forget_variables()
        events = self._recorder.events()
        events.memory += [(*event, None, None) for event in self._unseen]
        places = Places(events.ops, self._stamps, self._lines.at, self._graph_passes)
        self.nodes = places.of_nodes()
        replay = Replay(
            events,
            self._before,
            self._census.other_weights,
            self._labels,
            self._phases,
            places,
            self._meter.padding,
            self._trains_from,
        )
        blocks, live = replay.blocks()
        self._let_go(events, live)
        graphs = StepGraphs(self._first_node, () if self._retained else self.nodes)
        total = running_sum(places, graphs) if whole and self.nodes else None
        phases, spans = replay.phases(), replay.spans()
        hooked = piled_hooks(self._census, self._first_hook)
        trace = Trace(step, mode, blocks, phases, spans, [], self._notes, total, hooked)
        if whole:
            self.whole = WholeTrace(trace, replay.times, set(live))
            survivors = survivors_of(self._census, blocks, live)
            freed = [b for b in blocks if not b.start and b.end and b.category in LOOSE]
            if inspect(len(survivors) - len(freed)):
                lasting = {address: blocks[index] for address, index in live.items()}
                kept = find_kept(
                    self._census, survivors, freed, self._before, lasting, graphs, scale
                )
                trace.kept.extend(kept + piled_gradients(blocks))
        trace.notes.extend(self._blind_spots(events.compiled, {name for _, name in phases}))
        self._lines.discard()
        return trace

    def _blind_spots(self, ran_compiled: bool, phases: set[str]) -> Iterator[str]:
        compiled = [name or "the model" for m, name in self._census.names.items() if is_compiled(m)]
        if compiled or ran_compiled:
            where = " outside CUDA graphs" * (self._meter.device.type == "cuda")
            yield (
                f"Compiled: {', '.join(compiled[:3]) or 'part of the step'}. Totals are "
                f"exact{where}, but module and line detail is coarser inside compiled code. There, "
                "no upcast is found, and what is recomputed counts as temporaries."
            )
        if self._ran_elsewhere:
            yield (
                "The model ran on another thread, whose ops and lines a trace cannot see, so "
                "categories may be wrong. Call step() on the thread that trains."
            )
        if ran_compiled and "forward" not in phases and {"data", "backward"} <= phases:
            yield (
                "A compiled function hides the model's calls, so its forward counts as data. Call "
                'it under profiler.region("forward").'
            )

    def _let_go(self, events: Events, live: dict[int, int]) -> None:
        """A weak reference keeps what torch.func wraps, and a compressed sparse tensor's arrays."""
        before = self._meter.live_bytes()
        events.uses.clear()
        events.tree.clear()
        if (freed := before - self._meter.live_bytes()) > 0:
            self._meter.read()  # it is no part of the next step's peak
            self.held_bytes = freed
            for address in live.keys() - self._meter.blocks():
                del live[address]

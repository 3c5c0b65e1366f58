"""Start and finish a recording's traces, and give them up where they are in the program's way."""

import functools
import time
from collections.abc import Callable
from typing import Any

from torch.backends import cudnn

from minitrain.profiler.analysis.finding import notable
from minitrain.profiler.analysis.modules import module_figures
from minitrain.profiler.analysis.peak import find_peak
from minitrain.profiler.analysis.trace_notes import autotuning, disagreement, held_by_tracing
from minitrain.profiler.capture.census import Census
from minitrain.profiler.capture.guard import guarded
from minitrain.profiler.capture.interrupts import uninterrupted
from minitrain.profiler.capture.phases import PhaseLog
from minitrain.profiler.capture.tracing.kineto import KinetoRecorder, before_swaps
from minitrain.profiler.capture.tracing.ophook import MemTracerOpHook
from minitrain.profiler.capture.tracing.other_profilers import OtherProfilers
from minitrain.profiler.capture.tracing.places import Place
from minitrain.profiler.capture.tracing.tracer import Tracer
from minitrain.profiler.run.records import Step, Trace
from minitrain.profiler.run.writer import RunWriter
from minitrain.profiler.watch import Watch

_SKIPPED = "A trace was skipped: torch.profiler is in use, and only one can run."
_SET_UP = (
    "Much ran before any call of the model, so the first step is traced only from such a call on. "
    "profiler.trace=[0] has all of it."
)
_LONG_DATA = "Loading runs too many lines of Python to trace, so traces start at the model's call."
_NO_SHAPES = (
    "This trace has fewer shapes, and may count labels as retained: to record more, it would have "
    "to hold compressed sparse tensors."
)


class Traces:
    """The running trace is `phases.tracer`."""

    def __init__(
        self,
        census: Census,
        ophook: MemTracerOpHook,
        phases: PhaseLog,
        watch: Watch,
        writer: RunWriter,
        counts: dict[str, int],
        others: list[Any],
        sparse: bool,
    ) -> None:
        """`others` is the live instances of `OtherProfilers.KIND`.

        `sparse` is whether the program has notable compressed sparse tensors.
        """
        self._census, self._ophook, self._phases = census, ophook, phases
        self._watch, self._writer, self._counts = watch, writer, counts
        self.on_error = phases.on_error
        self._began = 0.0
        self._skipped = self._swapped = self._changed_thread = False
        self.waiting = False  # for the model's first call
        self._sparse = sparse
        self._shapes = not sparse  # until recording them has got in the way
        self._others = OtherProfilers(self._yield_to_other_profiler, others)
        self._unpatch = before_swaps(self._yield_to_swap)

    def start(self) -> None:
        if self._phases.tracer is not None:
            return
        if self._others.active():
            return self._note_skipped()
        self._began = time.monotonic()
        recorder = functools.partial(KinetoRecorder, shapes=self._shapes)
        now = self._phases.phase, self._phases.activity
        with uninterrupted():
            self._phases.tracer = Tracer(self._census, self._ophook, recorder, *now)
        tracer = self._phases.tracer
        tracer.in_set_up, self.waiting = self._watch.in_set_up(), False
        if tracer.in_set_up or self._phases.has_trained:  # or no call of the model may ever come
            tracer.on_long_start = self._yield_to_data

    def finish(
        self, step: Step, later: bool, scale: float | None
    ) -> tuple[Trace, dict[int, tuple[str, Place]]]:
        """The trace, and its backward nodes. A `later` train step should gain no blocks."""
        tracer, meter = self._phases.tracer, self._census.meter
        assert tracer is not None
        suspicious = self._watch.suspicious()
        trace = tracer.finish(
            step.step, step.mode, lambda more: suspicious or (later and more > 0), scale
        )
        self._phases.tracer = None
        peak = find_peak(trace)
        trace.notes.extend(disagreement(peak, step))
        if self._shapes and notable(tracer.held_bytes, peak.bytes):  # less may be another thread's
            trace.notes.append(held_by_tracing(tracer.held_bytes))
            self._shapes = False
        trace.notes.extend([_NO_SHAPES] * self._sparse)
        if meter.device.type == "cuda" and cudnn.benchmark:
            trace.notes.extend(autotuning(peak))
        self._writer.trace(trace, self._counts["train"])
        self._watch.traced(trace, step, time.monotonic() - self._began)
        if step.mode == "train" and tracer.nodes:
            self._ophook.figures = _figures_of(trace)
        return trace, tracer.nodes

    @uninterrupted()
    def cancel(self) -> None:
        tracer, self._phases.tracer = self._phases.tracer, None
        if tracer is not None:
            tracer.abandon()

    def close(self) -> None:
        self.cancel()
        self._others.close()
        self._unpatch()

    def give_up_if_foreign(self) -> None:
        """A trace sees the ops of the thread that started it, and only that one can end it."""
        if self._phases.tracer is not None and not self._phases.tracer.is_ours():
            self.cancel()
            if not self._changed_thread:  # once may be a loop that was handed to its own thread
                self._changed_thread = True
                self._watch.postpone(self._counts["train"])
                self._writer.note("A trace was given up, since its step ended on another thread.")

    @guarded
    def _yield_to_other_profiler(self) -> None:
        if self._phases.tracer is not None:
            self.cancel()
            self._note_skipped()

    def _note_skipped(self) -> None:
        if not self._skipped:
            self._skipped = True
            self._writer.warn(_SKIPPED)

    @guarded
    def _yield_to_data(self) -> None:
        """Preparing it can take more allocations, or lines, than a trace has room for."""
        if not self._watch.in_set_up() and self._phases.sets_the_peak():
            return  # the trace that is cut short here shows more
        if not (self._phases.step.trained or self._phases.step.evaluated):
            self.cancel()
            self.waiting = True
            self._writer.note(_SET_UP if self._watch.in_set_up() else _LONG_DATA)

    @guarded
    def _yield_to_swap(self) -> None:
        if self._phases.tracer and self._shapes and self._phases.tracer.is_ours():
            self.cancel()
            self._watch.postpone(self._counts["train"])
            self._shapes, self._swapped = not self._swapped, True  # once may be only the set-up
            later = "" if self._shapes else " Later traces have fewer shapes, which allows that."
            self._writer.note(f"A trace was given up, since tensors were swapped.{later}")


def _figures_of(trace: Trace) -> Callable[[], dict[str, dict[str, int | None]]]:
    def figures() -> dict[str, dict[str, int | None]]:
        keys = ("kept_bytes", "forward_peak_bytes", "backward_peak_bytes")
        modules = module_figures(find_peak(trace))
        return {name: {key: getattr(own, key) for key in keys} for name, own in modules.items()}

    return figures

"""One stretch of profiling, from `enable` to `disable`: capture joined to the run folder."""

import sys
import threading
import time
from collections.abc import Container
from typing import Any

from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from tqdm import tqdm

from minitrain.engine import parallel
from minitrain.printable import plain
from minitrain.profiler.analysis.finding import notable, step_name
from minitrain.profiler.capture.census import Census, compressed_bytes
from minitrain.profiler.capture.ddp_buckets import name_buckets
from minitrain.profiler.capture.failure import FailureReporter, never_differentiated
from minitrain.profiler.capture.guard import guarded
from minitrain.profiler.capture.heap import instances_of
from minitrain.profiler.capture.interrupts import uninterrupted
from minitrain.profiler.capture.monitor import AsyncMemoryMonitor
from minitrain.profiler.capture.open_step import OpenStep
from minitrain.profiler.capture.out_of_memory import current_errors, is_out_of_memory
from minitrain.profiler.capture.phases import PhaseLog
from minitrain.profiler.capture.source import source
from minitrain.profiler.capture.tracing.ophook import MemTracerOpHook
from minitrain.profiler.capture.tracing.other_profilers import OtherProfilers
from minitrain.profiler.capture.unused_gradients import trainable_among, unused_gradients
from minitrain.profiler.options import ProfilerOptions
from minitrain.profiler.run.folder import RunFolder
from minitrain.profiler.run.records import End, Failure, Heartbeat, Start, Step, gc_paused
from minitrain.profiler.run.writer import RunWriter
from minitrain.profiler.start import blind_spots, other_devices
from minitrain.profiler.trace_starter import TraceStarter
from minitrain.profiler.traces import Traces
from minitrain.profiler.views.event_file import EventFile
from minitrain.profiler.views.scalars import MemoryScalars
from minitrain.profiler.watch import Watch
from minitrain.sizes import format_size

_SAMPLE_SECONDS = 0.1
_EARLIER_ERROR = (
    "An earlier out-of-memory error may still keep its tensors, which count as retained. Start "
    "after the except block, or in a notebook, run 1/0 to replace it, and then gc.collect()."
)


class Recording:
    """Each step begins where the one before it ends, so that no moment goes unmeasured."""

    def __init__(
        self,
        census: Census,
        ophook: MemTracerOpHook,
        options: ProfilerOptions,
        folder: RunFolder,
        start: Start,
    ) -> None:
        source.cache_clear()  # a notebook's cell has a new number each time that it runs
        self._census, self._meter, counts = census, census.meter, folder.counts
        self._options, self._counts, self._first = options, counts, dict(counts)
        self.mode: str | None = None  # None: read it off the model
        self.latest: Step | None = None
        self.refusal: str | None = None  # of the open step, in words
        self.noted_refusal = False
        self._errors: set[str] = set()
        self.start, self._thread = start, threading.current_thread()
        self._writer = RunWriter(folder, start)
        events = EventFile(folder, start.resumed_at)
        self._scalars = MemoryScalars(events.write, options.refreshrate)
        traces = options.trace if self._meter.traceable else []
        self._watch = Watch(traces, counts["train"], options.warmup)
        for text in blind_spots(self._meter, options.limit):
            self._writer.warn(text)
        # One walk over the heap serves all of these.
        found = instances_of(Tensor, DistributedDataParallel, OtherProfilers.KIND)
        with gc_paused():  # the search counts what was made before the allocator was set
            buckets = self._name_buckets(found, census.search(found).keys())
        self._trainable = trainable_among(found)
        size = compressed_bytes(found, self._meter.device)
        sparse = size > 0 and self._is_notable(size)
        profilers = [item for item in found if issubclass(type(item), OtherProfilers.KIND)]
        del found
        self._failures = FailureReporter(census, buckets)
        ran_out = any(map(is_out_of_memory, current_errors()))
        if ran_out and self._is_notable(self._failures.live.first_retained):
            self._writer.warn(_EARLIER_ERROR)
        self._monitor = AsyncMemoryMonitor(_SAMPLE_SECONDS, self._heartbeat)
        self.phases = PhaseLog(census, self.on_error)
        self._traces = Traces(
            census, ophook, self.phases, self._watch, self._writer, counts, profilers, sparse
        )
        self._starter = TraceStarter(self._traces, self.phases, self._watch, self._writer, counts)
        self.phases.on_call = self._starter.at_call
        self._monitor.start()
        self._meter.watch(options.limit, self._on_refusal)
        self.begin(None)

    def is_another_threads(self) -> bool:
        return self._thread.is_alive() and self._thread is not threading.current_thread()

    def note(self, text: str) -> None:
        self._writer.note(text)

    @guarded
    def flush(self) -> None:
        self._scalars.flush()

    def _is_notable(self, size: int) -> bool:
        return notable(size, sum(self._meter.blocks().values()))

    def _name_buckets(self, objects: list[Any], owned: Container[int]) -> int:
        try:
            return name_buckets(self._census, objects, owned)
        except Exception as error:
            self._say_once(error)
            return 0

    def on_error(self, error: Exception) -> None:
        """Drop the trace, and let training go on."""
        self._traces.cancel()
        self._say_once(error)

    def _say_once(self, error: Exception) -> None:
        text = f"The profiler hit {type(error).__name__}: {error}"
        if type(error).__name__ not in self._errors:
            self._errors.add(type(error).__name__)
            self._writer.warn(f"{text}. Training goes on; some figures may be missing.")

    def _on_refusal(self, size: int) -> None:
        self._failures.on_refusal(size)
        mode = self._mode_of(self.phases.step)
        where = f"{self.phases.phase} of {step_name(self._counts[mode], mode)}"
        self.refusal = f"{format_size(size)} in {where}"

    def note_refusal(self) -> None:
        """For an error that the program or a prompt has caught. Only the first is noted."""
        if self.refusal and not self.noted_refusal:
            self.noted_refusal = True
            harmless = " A convolution may only have tried a kernel, and then taken another."
            on_cuda = self._meter.device.type == "cuda"
            self._writer.note(f"There was no memory for {self.refusal}.{harmless * on_cuda}")

    def _heartbeat(self) -> None:
        mode = self.mode or "train"
        phase, process = self.phases.phase, self._monitor.latest
        self._writer.heartbeat(Heartbeat(self._counts[mode], mode, phase, process))

    @guarded
    def begin(self, mode: str | None) -> None:
        """Say which kind of step is open, and trace it if that is planned."""
        self.mode = mode
        self._starter.at_step(mode)

    @guarded
    def end_evaluation(self) -> None:
        """What hooks do after its last batch belongs to the next train step, and to its trace."""
        self._starter.if_planned("train")

    @guarded
    def note_batches(self, batches: list[Any]) -> None:
        loaded = 0
        for batch in batches:
            loaded += self.phases.note_batch(batch, self.mode or "train")
        self.phases.step.loaded_bytes = loaded
        size, _ = self.phases.step.batch("train")
        large = self.mode == "train" and self._watch.wants_batch(size)
        if large and self.phases.tracer is None:
            self._traces.start()
            self.note_batches(batches)

    def _mode_of(self, seen: OpenStep) -> str:
        return self.mode or ("test" if seen.evaluated and not seen.trained else "train")

    @guarded
    def end_step(self) -> None:
        if self.phases.tracer is None:
            self._end_step()
        else:
            # The collector waits for speed, and so that a cycle is still there to be named.
            with uninterrupted(), gc_paused():
                self._traces.give_up_if_foreign()
                self._end_step()
        self._starter.at_step(self.mode)

    def _end_step(self) -> None:
        seen, reading = self.phases.end_step()
        mode = self._mode_of(seen)
        number, trained = self._counts[mode], self._counts["train"]
        batch_bytes, batch_shape = seen.batch(mode)
        process_bytes = self._monitor.take_peak()
        mapped_bytes, worker_bytes = self._monitor._parts()
        before = self.latest
        step = self.latest = Step(
            step=number,
            mode=mode,
            phases=seen.phases,
            peak_bytes=reading and max(filter(None, seen.phases.values()))[0],
            end_bytes=reading and reading.live_bytes,
            process_bytes=process_bytes,
            blocks=reading and reading.blocks,
            reserved_bytes=reading and (reading.reserved_bytes or None),
            batch_shape=batch_shape,
            batch_bytes=batch_bytes or None,
            collected_bytes=seen.collected_bytes or None,
            warmup=number < self._first[mode] + self._options.warmup or None,
            after_steps=trained if mode == "test" else None,
            eval_graph=seen.graphs.largest_unused(),
            used_graphs=seen.graphs.used_late or None,
            mapped_bytes=mapped_bytes,
            worker_bytes=worker_bytes,
        )
        self._writer.step(step)
        self._starter.after_step(step, seen.began_in_eval)
        if self.refusal:
            self.note_refusal()
            self.refusal = None
        if number == self._first[mode] and (text := other_devices(self._census)):
            self._writer.warn(text)
        self._failures.note_step_start(reading, seen)
        try:
            if self.phases.tracer is not None:
                scale = None if self._starter.test_steps == 1 else _batch_scale(before, step)
                self._finish_trace(step, seen, scale)
        finally:
            self._counts[mode] += 1
        self._scalars.add(step)
        if (news := self._watch.finished(step)) is not None:
            rank = f"rank {parallel.rank()}: " * (parallel.world_size() > 1)
            tqdm.write(f"minitrain: {rank}{plain(news)}", file=sys.stderr)

    def _finish_trace(self, step: Step, seen: OpenStep, scale: float | None) -> None:
        """A failed step, or an evaluation's first, has no `scale`: it does not end as it began."""
        later = step.mode == "train" and step.step > self._first["train"]
        cut_short = self.phases.tracer is not None and not self.phases.tracer.recording
        trace, nodes = self._traces.finish(step, later, scale)
        if step.mode == "train" and nodes:
            self._failures.note_trace(trace, nodes, seen)
        elif cut_short:
            self._starter.after_cut()

    def close(self, error: BaseException | None) -> Failure | None:
        self._meter.watch(None, None)
        now = time.time()
        phase = self.phases.phase
        if self.phases.failed_in is not None and self.phases.failed_in[0] == id(error):
            phase = self.phases.failed_in[1]
        in_pass = phase in ("forward", "backward") or self.phases.is_in_a_pass()
        seen, reading = self.phases.end_step()
        failure = unused = None
        try:
            if error is not None:
                seen.trained |= self._starter.rolls_out
                seen.trained |= self.phases.was_to_train(seen, self.latest)
                mode, traced, held = self._mode_of(seen), None, 0
                failure = Failure(self._counts[mode], mode, phase, type(error).__name__)
                self._traces.give_up_if_foreign()
                began = seen.evaluated or seen.trained or is_out_of_memory(error)
                if (tracer := self.phases.tracer) is not None and began:
                    self._finish_trace(Step(failure.step, mode, {}), seen, scale=None)
                    traced, held = tracer.whole, tracer.held_bytes
                self._traces.cancel()
                failure = self._failures.describe(error, failure, seen, traced, in_pass)
                if failure.requested_bytes and held >= failure.requested_bytes:
                    self._writer.warn(
                        f"The trace of this step held {format_size(held)}, which may be why "
                        "memory ran out. Try profiler.trace=[]."
                    )
                if text := never_differentiated(failure, seen):
                    self._writer.warn(text)
            if not is_out_of_memory(error):
                self.note_refusal()
            unused = unused_gradients(self._census, self._trainable)
        except Exception as own:
            self.on_error(own)
        self.detach()
        process = self._monitor.take_peak()
        self._monitor.finish()
        self._scalars.flush()
        status = "out_of_memory" if failure and failure.out_of_memory else "failed"
        status = status if failure else "finished"
        graph = self.phases.wasted_graph(seen, error is not None)
        live = reading and reading.live_bytes
        no_graph = failure is not None and phase == "forward" and seen.has_no_graph()
        # A loop may train in eval mode. In any other, such a call's batch is a validation's.
        called_as = failure.mode if failure and self.phases.has_trained else "test"
        batch = seen.batches.get(called_as) if failure else None
        end = End(status, seen.phases, live, failure, now, graph, unused, no_graph, process, batch)
        self._writer.close(end)
        return failure

    def detach(self) -> None:
        """Take everything off torch and the interpreter, and write nothing."""
        self._traces.close()
        self.phases.close()


def _batch_scale(before: Step | None, step: Step) -> float:
    """A batch that was not seen is taken to have kept its size."""
    old = before.batch_bytes if before else None
    return step.batch_bytes / old if old and step.batch_bytes else 1

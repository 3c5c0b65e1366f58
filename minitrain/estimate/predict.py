"""One estimate: the real engine, run on fake tensors, giving the same trace as a real step."""

import dataclasses
import gc
import logging
import traceback
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, cast

import torch
from torch import nn

from minitrain.config import load_config
from minitrain.engine import Engine, NonPipelineSchedule
from minitrain.engine.blocks import block_classes
from minitrain.engine.group import Group, MicroBatch
from minitrain.engine.optimizers import defaults_of
from minitrain.engine.rerun import host_draws
from minitrain.estimate.batch import Maker, at_its_largest, batch_maker, outgrown_at
from minitrain.estimate.errors import MEASURE, NeedsValues
from minitrain.estimate.fake import FakeFloats, lacks_kernel, needs_values
from minitrain.estimate.recorder import DispatchRecorder, FakeMeter
from minitrain.estimate.sample import find_largest
from minitrain.estimate.stateful import noting_updates
from minitrain.estimate.weightless import make_fake, movable_fakes, without_weights
from minitrain.job import Job
from minitrain.profiler.analysis.finding import NOTABLE_BYTES, notable
from minitrain.profiler.analysis.peak import Peak, find_peak
from minitrain.profiler.capture.census import Census
from minitrain.profiler.capture.patch import patch
from minitrain.profiler.capture.phases import PhaseLog
from minitrain.profiler.capture.source import is_users, source
from minitrain.profiler.capture.tracing.ophook import MemTracerOpHook
from minitrain.profiler.capture.tracing.tracer import Tracer

_NO_VALUES = f"needs real values, which an estimate does not have. {MEASURE}"
_NO_KERNEL = f"uses an op that has no fake kernel, so an estimate cannot run it. {MEASURE}"
_PARTS = {"clip_gradients": "engine.gradient_clipping", "optimizer_step": "The optimizer"}


class Predictor:
    """Estimates a config under any further overrides. The data sets are built once."""

    def __init__(self, path: str, overrides: Sequence[str]) -> None:
        warnings.filterwarnings("ignore", ".*copying from a non-meta parameter")
        warnings.filterwarnings("ignore", "Accessing the data pointer", module="torch._tensor")
        self.path, self.overrides = path, tuple(overrides)
        self.job = self._job(())
        self.compiles = load_config(path, overrides)[0].engine.compile
        largest = find_largest(self.job.dataset("train"), self.job.collate())
        self._test_data = self.job.dataset("test")  # on the CPU, its tensors count
        collate = at_its_largest(self.job.collate(), largest)
        self.make_batch = batch_maker(largest, collate)
        self.doubts: set[str] = set()  # why real steps may take more
        if size := outgrown_at(self.make_batch, largest, collate):
            self.doubts.add(f"A batch of {size} is larger than small ones foretell, as in packing.")
        if largest.plain_values_vary:
            self.doubts.add(
                "Samples differ in text or Python numbers, which may set tensors' sizes."
            )
        if largest.shortens:
            self.doubts.add("Tensors are padded or joined, so another mix may take more.")
        sizes = range(1, len(largest.indices) + 1)
        mixes = {mix for size in sizes for mix in largest.other_mixes(size)}
        self._mixes = {mix: batch_maker(largest.only(mix), collate) for mix in mixes}
        self.largest = dataclasses.replace(largest, samples=[])  # or they would count
        self._peaks: dict[tuple[str, ...], Peak] = {}
        self.block_classes: list[list[str]] = []
        self.stateful: set[str] = set()  # the classes that it would be wrong to recompute
        self.optimizer_options: dict[str, Any] = {}

    def _job(self, extra: Sequence[str]) -> Job:
        return Job(*load_config(self.path, [*self.overrides, *extra, "engine.compile=false"]))

    def resized(self, batch: int, accumulation: int) -> tuple[str, ...]:
        """The overrides for these, and none for the config's own."""
        config = self.job.config
        if (batch, accumulation) == (config.data.batch_size, config.engine.gradient_accumulation):
            return ()
        return f"data.batch_size={batch}", f"engine.gradient_accumulation={accumulation}"

    def peak(self, *extra: str) -> Peak:
        if extra not in self._peaks:
            quiet = logging.root.manager.disable
            logging.disable(logging.ERROR)  # fake tensors log each error that they raise
            try:
                job = self._job(extra)
                others = self.largest.other_mixes(job.config.data.batch_size)
                peaks = [self._highest(job, self.make_batch)]
                peaks += [self._highest(self._job(extra), self._mixes[own]) for own in others]
                self._peaks[extra] = max(peaks, key=lambda peak: peak.bytes)
            except RuntimeError as error:
                if not (needs_values(error) or lacks_kernel(error)):
                    raise
                raise NeedsValues(_explain(error)) from None
            finally:
                logging.disable(quiet)
        return self._peaks[extra]

    def _highest(self, job: Job, make: Maker) -> Peak:
        """Of two steps: the first may build a table, and the second has the optimizer's state."""
        model, criterion = without_weights(job.model), without_weights(job.criterion)
        if not isinstance(criterion, nn.Module) or not list(criterion.parameters()):
            criterion = None  # the job builds it on fake tensors, where its constants keep values
        modules = [model] if criterion is None else [model, criterion]
        if any(nn.parameter.is_lazy(p) for module in modules for p in module.parameters()):
            raise NeedsValues(f"A lazy module {_NO_VALUES}")
        with FakeFloats() as mode, movable_fakes():
            for module in modules:
                make_fake(module, mode, job.device)
            gc.collect()  # the previous estimate's tensors, and any real weights
            engine = job.engine(model, criterion)
            meter = FakeMeter(job.device, mode)
            self._adapt(engine)
            census = Census(meter, model, engine.optimizer)
            sizes = self._batch_sizes(job.config.data.batch_size, engine.gradient_accumulation)
            first = self._traced_step(engine, census, make, sizes, 0)
            if isinstance(engine.optimizer, torch.optim.RAdam):
                for state in engine.optimizer.state.values():
                    state["step"] += 100  # its first few steps take a cheaper branch
            drawn = host_draws()
            with noting_updates(model, meter, self.stateful):
                second = self._traced_step(engine, census, make, sizes, 1)
            self.doubts.update(
                _doubts(model, mode, host_draws() != drawn), _unsettled(first, second)
            )
            return max(second, first, key=lambda peak: peak.bytes)

    def _traced_step(
        self, engine: Engine, census: Census, make: Maker, sizes: list[int], step: int
    ) -> Peak:
        meter = cast(FakeMeter, census.meter)
        phases = PhaseLog(census, _raise)
        tracer = Tracer(
            census, MemTracerOpHook(), lambda _: DispatchRecorder(meter), "data", "data"
        )
        phases.tracer = tracer
        undo = patch(torch.UntypedStorage, "resize_", meter.follow_resizes)
        try:
            self._step(engine, make, sizes, phases, step)
            return find_peak(tracer.finish(step, "train", lambda _: False, scale=1))
        finally:
            undo()
            tracer.cancel()
            phases.close()

    def _adapt(self, engine: Engine) -> None:
        engine.train()
        engine.scaler = torch.amp.GradScaler(enabled=False)  # it reads values, and works in place
        self.optimizer_options = self.optimizer_options or defaults_of(engine.optimizer)
        self.block_classes = block_classes(engine.model)
        for group in engine.optimizer.param_groups:
            # torch picks foreach on CUDA, but only for tensors that are real.
            if engine.device.type == "cuda" and group.get("foreach", False) is None:
                group["foreach"] = not group.get("fused")

    def _batch_sizes(self, size: int, accumulation: int) -> list[int]:
        samples = size * accumulation
        samples = min(samples, self.largest.size or samples)
        return [min(size, samples - start) for start in range(0, samples, size)]

    def _step(
        self, engine: Engine, make: Maker, sizes: list[int], phases: PhaseLog, step: int
    ) -> None:
        batches = [make(size) for size in sizes]
        phases.note_batch(batches, "train")
        if len(batches) > 2 and type(engine.schedule) is not NonPipelineSchedule:
            self.doubts.add("Only two micro-batches ran, and the schedule may gather all of them.")
        # From the second on, every micro-batch has the same peak.
        run = [MicroBatch(batch, 1 / len(batches)) for batch in batches[: step + 1]]
        engine._run_group(Group(run, sum(sizes), 1))


def _doubts(model: nn.Module, mode: FakeFloats, drew: bool) -> Iterator[str]:
    if mode.reads_values:
        yield f"{mode.reads_values} reads a tensor's values, which other batches may change."
    if drew:
        yield "The step draws Python's or NumPy's random numbers, and this is one outcome."
    if any(getattr(module, "sparse", None) is True for module in model.modules()):
        yield "Sparse gradients, and the optimizer's work on them, are left out."


def _unsettled(first: Peak, second: Peak) -> Iterator[str]:
    if second.curve[-1] - second.curve[0] >= NOTABLE_BYTES:
        yield "The second step keeps more than the first, so later ones may take more."
    if notable(first.bytes - second.bytes, first.bytes):
        yield "The first step does more than the second. If that recurs, it may take more."


def _raise(error: Exception) -> None:
    raise error


def _explain(error: BaseException) -> str:
    cause = _NO_KERNEL if lacks_kernel(error) else _NO_VALUES
    frames = traceback.extract_tb(error.__traceback__)
    frame = next((frame for frame in reversed(frames) if is_users(frame.filename)), None)
    if frame is not None:
        return f"{source(frame.filename, frame.lineno)}: `{frame.line}` {cause}"
    parts = (_PARTS[frame.name] for frame in reversed(frames) if frame.name in _PARTS)
    return f"{next(parts, 'The model')} {cause}"

"""What was live when memory ran out, by category, with or without a trace of that step."""

from collections import Counter
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor, nn

from minitrain.engine.nested import tensors_in
from minitrain.profiler.capture.census import Census, Label, gradient_of
from minitrain.profiler.capture.clock import now_ns
from minitrain.profiler.capture.ddp_buckets import bucket_sizes, with_rebuilt_buckets
from minitrain.profiler.capture.heap import instances_of
from minitrain.profiler.capture.lead_in import LeadIn
from minitrain.profiler.capture.meters import Reading
from minitrain.profiler.capture.open_step import OpenStep
from minitrain.profiler.capture.tracing.tracer import WholeTrace
from minitrain.profiler.run.records import FAILURE_TENSORS, Block, Failure, Trace, bytes_by


class Moment(NamedTuple):
    time: int
    reading: Reading | None


class _StepStart(NamedTuple):
    live_bytes: int
    blocks: int
    with_gradients: set[int]  # ids, since torch cannot swap a tensor that has a weak reference
    states: int  # how many entries the optimizer had
    gathered_bytes: int  # FSDP's root stays gathered after an evaluation


def _sizes(blocks: list[Block]) -> Counter[str]:
    return bytes_by(blocks, lambda block: block.category)


def _like_weights(blocks: list[Block]) -> list[Block]:
    """Those that have a parameter's shape, as in an average or a copy of the best."""
    shapes = {tuple(b.shape or ()) for b in blocks if b.category == "parameters"} - {()}
    return [b for b in blocks if b.category == "retained" and tuple(b.shape or ()) in shapes]


def _copies_of_weights(trace: Trace) -> set[int]:
    """The starts of those that the step made before its latest call of the model."""
    spans = (span for span in trace.spans if span.kind == "forward" and span.module is not None)
    call = max((span.start for span in spans), default=0)
    alike = _like_weights(trace.blocks)
    return {block.start for block in alike if 0 < block.start < call and block.module is None}


def _as_failed(block: Block, made: str, batch: int) -> Block:
    """A trace's categories are those of a step that ran to its end, which this one did not."""
    if block.category == "temporaries" or (block.start and block.category == "retained"):
        return block._replace(category=made)  # as without a trace
    if not block.start and block.category == "inputs" and block.bytes > batch:
        return block._replace(category="retained")  # a smaller batch would not shrink it
    return block


class LiveAtFailure:
    def __init__(self, census: Census, bucket_bytes: int) -> None:
        self._census, self._bucket_bytes = census, bucket_bytes
        self.first_retained = self._live_beside(census.roles()) - bucket_bytes
        self._step_start: _StepStart | None = None
        self._lead_in = LeadIn(census.meter.live_bytes())

    def _live_beside(self, roles: dict[int, Label]) -> int:
        blocks = self._census.meter.blocks()
        return sum(size for address, size in blocks.items() if address not in roles)

    def note_step_start(self, reading: Reading | None, ended: OpenStep) -> None:
        start = self._step_start
        self._lead_in.next_step(ended, reading.live_bytes if reading else 0)
        if reading is not None and (
            start is None
            or start.live_bytes != reading.live_bytes
            or start.blocks != reading.blocks
        ):
            graded = {id(w) for w, _ in self._census.parameters() if gradient_of(w) is not None}
            states = sum(map(len, self._census.optimizer_states()))
            gathered = self._census.gathered_bytes()
            self._step_start = _StepStart(
                reading.live_bytes, reading.blocks, graded, states, gathered
            )

    def added_to(
        self,
        failure: Failure,
        refusal: Moment | None,
        seen: OpenStep,
        traced: WholeTrace | None,
        made: str,
    ) -> Failure:
        """`traced` is of the step that failed, and `made` the category of what that step made."""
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
            listed = [
                b._replace(category="retained") if b.start in copies else _as_failed(b, made, batch)
                for b in listed
            ]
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
        if seen.live_at_call is not None:  # the batch may be a part of that, or have replaced one
            updating = "optimizer" in seen.phases  # `autograd.grad` is not seen as a backward
            later = sizes["gradients"] * (updating or seen.began_backward)
            later += sizes["optimizer_state"] * (updating or seen.after_backward is not None)
            later += self._newly_gathered(sizes)
            given = inputs if seen.loaded_bytes else min(inputs, seen.first_batch)
            retained = min(retained, seen.live_at_call - (sizes.total() - later) - given)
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
        return start.live_bytes - (fixed - self._newly_gathered(sizes)) - then

    def _newly_gathered(self, sizes: Counter[str]) -> int:
        before = self._step_start.gathered_bytes if self._step_start else 0
        return sizes["fsdp_gathered"] - before

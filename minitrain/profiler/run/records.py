"""What a run records. Field names are the keys of the files: see docs/run-format.md.

A trace's records come by the thousand, so they are named tuples, which JSON writes as plain rows.
"""

import functools
import gc
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec

FORMAT = 1
FAILURE_TENSORS = 2000  # the largest that a failure lists

CATEGORIES = (  # always reported; ddp_buckets and fsdp_gathered are only where they occur
    "parameters",
    "buffers",
    "gradients",
    "optimizer_state",
    "inputs",
    "activations",
    "temporaries",
    "retained",
    "unattributed",
)

Phases = dict[str, tuple[int, int] | None]  # name -> peak and end bytes; None without counters
EvalGraph = tuple[str | None, int | None]  # source and bytes of a graph that no backward used


@dataclass(frozen=True, slots=True)
class Start:
    """Written each time a process starts to record."""

    device: str
    world_size: int
    host: str
    pid: int
    process_started: float
    limit_bytes: int | None = None
    resumed_at: int | None = None  # voids the records from this train step on
    traceable: bool = True  # False if the device's allocator reports no events
    savings: list[str] = field(default_factory=list)  # in use, so that advice leaves them out
    has_engine: bool = True  # False in a loop that a config's settings mean nothing to


# A released reader refuses a new key inside "start".
BESIDE_START = ("traceable", "savings", "has_engine")


class Step(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """Written inside every step and read by the 100,000, which msgspec does in C."""

    step: int  # train and test steps are counted apart
    mode: str
    phases: Phases
    peak_bytes: int | None = None
    end_bytes: int | None = None
    process_bytes: int | None = None
    blocks: int | None = None
    reserved_bytes: int | None = None
    batch_shape: list[int] | None = None  # of the largest tensor of the largest micro-batch
    batch_bytes: int | None = None
    collected_bytes: int | None = None  # freed by the cycle collector, if any were
    warmup: bool | None = None
    after_steps: int | None = None  # of a test step: how many train steps came before it
    eval_graph: EvalGraph | None = None
    used_graphs: list[int] | None = None  # how many steps back is each `eval_graph` that it used
    # Parts of the process at the step's end: pages of mapped files, and what else workers hold.
    mapped_bytes: int | None = None
    worker_bytes: int | None = None

    @property
    def position(self) -> int:
        """How many train steps were finished before this one."""
        return self.step if self.after_steps is None else self.after_steps


class Block(NamedTuple):
    """One allocation, live from moment `start` until just before moment `end`.

    Each allocation or free in a trace is one moment. Moment 0 is what was there already.
    """

    start: int
    end: int | None
    bytes: int
    category: str
    module: str | None = None
    op: str | None = None
    source: str | None = None
    shape: list[int] | None = None
    dtype: str | None = None
    cast_from: str | None = None  # the half-precision dtype that this is an fp32 copy of
    recomputed: bool = False


class Span(NamedTuple):
    """From moment `start` until the next span, `module` is the innermost one running."""

    start: int
    module: str | None
    kind: str  # forward, backward or recompute


@dataclass(frozen=True, slots=True)
class Kept:
    """What one line allocated in a traced step and did not give back in time."""

    source: str | None
    bytes: int
    blocks: int
    holder: str | None = None  # such as "the list KeepOutputs.seen"
    entries: int | None = None  # if the holder is a container
    bounded: bool = False  # the holder has a maximum length
    how: str | None = None  # view, graph, cycle, hook, sparse, gradient or weights
    via: str | None = None  # the line that made the tensor whose graph holds the rest
    unsure: bool = False  # it may only replace a tensor of another size, and another is sure


@dataclass(frozen=True, slots=True)
class Trace:
    step: int
    mode: str
    blocks: list[Block]
    phases: list[tuple[int, str]]  # the first moment of each
    spans: list[Span]
    kept: list[Kept] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    running_sum: str | None = None  # the line that adds this step's graph to earlier steps'
    piled_hooks: str | None = None  # what this step gave one more hook of a kind

    def live_at(self, moment: int) -> list[Block]:
        """Largest first."""
        live = [b for b in self.blocks if b.start <= moment and (b.end is None or moment < b.end)]
        return sorted(live, key=lambda block: -block.bytes)


@dataclass(frozen=True, slots=True)
class Failure:
    step: int
    mode: str
    phase: str
    error: str
    out_of_memory: bool = False
    module: str | None = None
    source: str | None = None
    requested_bytes: int | None = None
    live_bytes: int | None = None
    reserved_bytes: int | None = None
    categories: dict[str, int] = field(default_factory=dict)
    tensors: list[Block] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class End:
    status: str
    phases: Phases  # what ran after the last finished step
    end_bytes: int | None = None
    failure: Failure | None = None
    time: float = 0.0
    eval_graph: EvalGraph | None = None
    # The module with the most, or None for another model, and the bytes of all.
    unused_gradients: tuple[str | None, int] | None = None
    no_graph: bool | None = None  # it failed in a forward, with nothing kept for a backward
    process_bytes: int | None = None  # the most since the last finished step
    batch: tuple[int, list[int]] | None = None  # bytes and shape, in a step that failed


# A released reader refuses a new key inside "end".
BESIDE_END = ("eval_graph", "unused_gradients", "no_graph", "process_bytes", "batch")


@dataclass(frozen=True, slots=True)
class Heartbeat:
    step: int
    mode: str
    phase: str
    process_bytes: int | None


@dataclass(frozen=True, slots=True)
class Rank:
    """Everything that one rank recorded."""

    rank: int
    start: Start
    status: str
    steps: list[Step]
    traces: list[Trace] = field(default_factory=list)
    end: End | None = None
    last_seen: Heartbeat | None = None
    notes: list[str] = field(default_factory=list)
    incomplete: bool = False
    earlier_ends: list[Phases] = field(default_factory=list)  # of a profiler that was enabled again

    @property
    def end_phases(self) -> Phases:
        """What ran after the last finished step."""
        return self.end.phases if self.end else {}

    @property
    def failure(self) -> Failure | None:
        return self.end.failure if self.end else None


def bytes_by(blocks: Iterable[Block], key: Callable[[Block], Any]) -> Counter[Any]:
    totals: Counter[Any] = Counter()
    for block in blocks:
        totals[key(block)] += block.bytes
    return totals


def peak_phase(phases: Phases, size: int | None) -> str | None:
    """The first to reach this peak: the next one inherits what it left live."""
    return next((name for name, sizes in phases.items() if sizes and sizes[0] == size), None)


@functools.lru_cache(maxsize=2**16)
def lineage(module: str | None) -> tuple[str, ...]:
    """The root (an empty name), then each ancestor, then the module itself."""
    if module is None:
        return ()
    return (*lineage(module.rpartition(".")[0]), module) if module else ("",)


@contextmanager
def gc_paused() -> Iterator[None]:
    """Building many small records sets off full collections that cost more than the work."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()

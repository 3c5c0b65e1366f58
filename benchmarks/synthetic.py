"""Runs with a planted spike, written as the profiler would write them."""

import random
from pathlib import Path

from minitrain.profiler.run.folder import RunFolder, claim
from minitrain.profiler.run.records import Block, End, Span, Start, Step, Trace
from minitrain.profiler.run.writer import RunWriter
from minitrain.profiler.views.event_file import EventFile
from minitrain.profiler.views.scalars import MemoryScalars

MIB = 2**20
USUAL_BYTES = 1200 * MIB  # a step's peak is within 1% of this
SPIKE_BYTES = 2400 * MIB
_STATE_BYTES = 300 * MIB
_PARTS = ("attn.qkv", "attn.out", "mlp.up", "mlp.down")


def spike_step(steps: int) -> int:
    return steps * 5 // 8 + 1


def _writer(path: Path) -> tuple[RunWriter, Path]:
    folder = claim(path)
    return RunWriter(folder, Start("cpu", 1, "synthetic", 0, 0.0)), folder.path


def _step(number: int, peak: int, process: int) -> Step:
    with_gradients = _STATE_BYTES * 4 // 3
    phases = {
        "data": [_STATE_BYTES + MIB, _STATE_BYTES + MIB],
        "other": [with_gradients, _STATE_BYTES],
        "forward": [peak - 16 * MIB, peak - 32 * MIB],
        "backward": [peak, with_gradients],
        "optimizer": [with_gradients + 24 * MIB, with_gradients],
    }
    return Step(
        number,
        "train",
        phases,
        peak_bytes=peak,
        end_bytes=_STATE_BYTES,
        process_bytes=process,
        blocks=600,
        batch_shape=[16, 512],
        batch_bytes=16 * 512 * 8,
        warmup=number < 2 or None,
    )


def long_run(path: Path, steps: int) -> Path:
    """A run with no trace whose peak jitters, and doubles at `spike_step(steps)` alone."""
    writer, run = _writer(path)
    jitter = random.Random(0)
    scalars = MemoryScalars(EventFile(RunFolder(run)).write, 1000)  # TensorBoard loads them too
    for number in range(steps):
        peak = USUAL_BYTES - 512 * jitter.randrange(20_000)
        peak = SPIKE_BYTES if number == spike_step(steps) else peak
        step = _step(number, peak, peak + 400 * MIB + 4096 * jitter.randrange(2_000))
        writer.step(step)
        scalars.add(step)
    scalars.flush()
    writer.close(End("finished", {}, _STATE_BYTES))
    return run


def large_trace(path: Path, allocations: int, layers: int = 96) -> tuple[Path, int]:
    """A run of one traced step, and its peak: one temporary that lives for a single moment.

    Forward makes half of the allocations. Backward frees them, each with a temporary of its own.
    """
    modules = [f"h.{layer}.{part}" for layer in range(layers) for part in _PARTS]
    blocks = [
        Block(0, None, _STATE_BYTES // len(modules), "parameters", module, dtype="float32")
        for module in modules
    ]
    state, count = sum(block.bytes for block in blocks), allocations // 2
    sizes, spans = random.Random(0), {}
    for i in range(count):
        module, rows = modules[i * len(modules) // count], sizes.randrange(1, 64)
        back = count + 1 + 3 * (count - 1 - i)  # backward takes three moments for each
        scratch = SPIKE_BYTES if i == count // 2 else 4096
        line = f"model.py:{10 + i % 200}"
        shape = [rows, 256]
        blocks += [
            Block(
                1 + i, back + 2, rows * 1024, "activations", module, "mm", line, shape, "float32"
            ),
            Block(back, back + 1, scratch, "temporaries", module, "mul", line),
        ]
        spans.setdefault((module, "forward"), 1 + i)
        spans[module, "backward"] = back
    kept = [block.bytes for block in blocks if block.category == "activations"]
    peak = state + sum(kept[: count // 2 + 1]) + SPIKE_BYTES
    phases = [(0, "data"), (1, "forward"), (count + 1, "backward")]
    ordered = sorted(Span(start, module, kind) for (module, kind), start in spans.items())
    writer, run = _writer(path)
    writer.step(_step(0, peak, peak + 400 * MIB))
    writer.trace(Trace(0, "train", blocks, phases, ordered), after_steps=0)
    writer.close(End("finished", {}, _STATE_BYTES))
    return run, peak

"""Notes on why a trace's figures may mislead."""

from collections.abc import Iterator

from minitrain.profiler.analysis.finding import notable
from minitrain.profiler.analysis.peak import Peak
from minitrain.profiler.run.records import Step
from minitrain.sizes import format_size


def disagreement(peak: Peak, step: Step) -> Iterator[str]:
    """A note, if the two measures of a step's peak are more than 1% apart."""
    traced, counted = peak.bytes, step.peak_bytes
    if counted and abs(traced - counted) > counted / 100:
        cause = (
            "A trace misses what comes before its start or after it is cut short, "
            "and on CUDA, the program's other threads."
            if traced < counted
            else "Mapped or shared tensors were found only at its end; or on CUDA, another thread "
            "freed tensors, or the program reset the peak counter."
        )
        yield (
            f"This trace peaks at {format_size(traced)}, but the step's counters saw "
            f"{format_size(counted)}. {cause}"
        )


def held_by_tracing(size: int) -> str:
    """For what was freed when torch's profiler let go of its events."""
    return (
        f"{format_size(size)} was freed when this trace ended. Under torch.func, or with "
        "compressed sparse tensors, a trace holds memory, so this step's figures are too high. "
        "Later traces hold nothing, and have fewer shapes. profiler.trace=[] takes none."
    )


def autotuning(peak: Peak) -> Iterator[str]:
    """A note for a trace under cudnn.benchmark, if its trials may be what sets the peak."""
    scratch = (b for b in peak.blocks if b.category == "temporaries" and b.shape is None)
    size = sum(block.bytes for block in scratch if "conv" in (block.op or "").lower())
    if notable(size, peak.bytes):
        yield (
            f"{format_size(size)} of this peak is a convolution's scratch memory, and "
            "cudnn.benchmark is on. If this step met a new shape, cuDNN tried kernels in whatever "
            "memory was free, and the run may need much less. Turn it off to see."
        )

"""fp32 copies of half-precision tensors that raise the peak."""

from collections.abc import Iterator

from minitrain.profiler.analysis.finding import OWN_PHASES, Finding, at, notable, step_name
from minitrain.profiler.analysis.peak import Peak, curve, phase_at
from minitrain.profiler.run.records import Block, Rank
from minitrain.sizes import format_size

_COPIES = ("activations", "temporaries", "retained")


def find_upcasts(rank: Rank, peaks: list[Peak]) -> list[Finding]:
    """The three largest lines, each as its highest trace shows it."""
    copies = _copies(sorted(_worth_lowering(rank, peaks), key=lambda peak: peak.bytes))
    by_line = {finding.source: finding for peak, own in copies for finding in _upcasts(peak, own)}
    return sorted(by_line.values(), key=lambda finding: -(finding.bytes or 0))[:3]


def _worth_lowering(rank: Rank, peaks: list[Peak]) -> list[Peak]:
    """Nothing is gained in an evaluation that stays well below training."""
    train = [peak for peak in peaks if peak.trace.mode == "train"]
    training = max((peak.bytes for peak in train), default=0)
    tests = [step.peak_bytes or 0 for step in rank.steps if step.mode == "test"]
    tests += [peak.bytes for peak in peaks if peak.trace.mode == "test"]
    lower = notable(training - max(tests, default=0), training)
    return train if lower and rank.status != "out_of_memory" else peaks


def _copies(peaks: list[Peak]) -> Iterator[tuple[Peak, list[Block]]]:
    """Each trace's fp32 copies of half-precision tensors.

    One that lasts, from a line that casts no more, is left out: it is state, such as an average.
    """
    found = [
        (peak, [b for b in peak.trace.blocks if b.cast_from and b.start and b.category in _COPIES])
        for peak in peaks
    ]
    for peak, copies in found:
        mode, step = peak.trace.mode, peak.trace.step
        later = [own for p, own in found if p.trace.mode == mode and p.trace.step > step]
        again = {block.source for own in later for block in own}
        yield peak, [b for b in copies if b.end is not None or not later or b.source in again]


def _upcasts(peak: Peak, copies: list[Block]) -> Iterator[Finding]:
    """The notable `copies`, by the line and phase that made them."""
    groups: dict[tuple[str | None, str], list[Block]] = {}
    for block in copies:
        groups.setdefault((block.source, phase_at(peak.trace, block.start)), []).append(block)
    weights = peak.categories["parameters"]
    largest_weight = next((b.bytes for b in peak.blocks if b.category == "parameters"), 0)
    for (source, phase), blocks in groups.items():
        if phase == "backward" or not notable(sum(b.bytes for b in blocks), peak.bytes):
            continue
        size = max(curve(blocks, len(peak.curve)))
        largest = max(blocks, key=lambda block: block.bytes)
        # The copy may be gone by the peak, while the fp32 results that it led to are there.
        heirs = [b for b in peak.blocks if b.dtype == "float32" and b.start >= largest.start]
        if not any(b.op == "ToCopyBackward0" and b.source == source for b in peak.trace.blocks):
            # No gradient passes through it, as when Accelerate casts logits after their loss.
            heirs = [b for b in heirs if phase_at(peak.trace, b.start) != "backward"]
        left = {b.bytes for b in heirs if b.category in _COPIES}
        of_weights = size >= weights and (phase != "forward" or max(left, default=0) >= size)
        if not notable(size, peak.bytes) or not (largest.bytes in left or of_weights):
            continue
        single = size == largest.bytes
        if phase == "optimizer" and single and size <= 2 * largest_weight:
            continue  # its own arithmetic on one weight at a time, as in Muon
        where = f" in {phase}" if phase not in OWN_PHASES else ""
        later = [name for start, name in peak.trace.phases if start > largest.start]
        chunk = phase == "other" and later[:1] == ["backward"]  # of a loss, between two backwards
        advice = (
            _in_forward(peak, source)
            if phase == "forward" or chunk
            else f"Cast and reduce one {'chunk' if single else 'tensor'} at a time; "
            "minitrain.engine.total_norm does for norms."
        )
        yield Finding(
            "upcast",
            size,
            source,
            f"Upcast: {format_size(size)} of fp32 copies of {largest.cast_from} tensors, made"
            f"{at(source) or f' by {largest.op}'}{where}; that is {size / peak.bytes:.0%} of the "
            f"peak of {step_name(peak.trace.step, peak.trace.mode)}. {advice}",
        )


def _in_forward(peak: Peak, source: str | None) -> str:
    way = "If it is for the loss, compute that in chunks; if not, checkpoint that layer"
    recomputed = any(block.recomputed for block in peak.trace.blocks if block.source == source)
    if recomputed or peak.trace.mode == "test":
        way = "Run that part in chunks or on fewer samples"
    return f"{way}, or stay in half precision where accuracy allows."

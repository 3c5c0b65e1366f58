"""Steps that peak far above the others."""

import itertools
import operator
import statistics
from collections import Counter
from collections.abc import Iterator

from minitrain.profiler.analysis.finding import OWN_PHASES, Finding, at, notable, step_name
from minitrain.profiler.analysis.peak import Peak, phase_at
from minitrain.profiler.analysis.stretches import steps_since_resume
from minitrain.profiler.run.records import Block, Rank, Step, bytes_by, peak_phase
from minitrain.sizes import format_size

_SPIKE = 1.75  # times the usual rise
_LEAST_STEPS = 3  # to tell what is usual
_LEVEL = 0.75  # share of the steps since a rise that must have it; a short batch may not
_LONGER = 1.15  # a batch that is less far above the usual cannot make a spike, even squared


def find_spike(rank: Rank, peaks: list[Peak]) -> list[Finding]:
    train = [step for step in rank.steps if step.mode == "train" and step.peak_bytes]
    found = list(_spike_among([step for step in train if not step.warmup], rank, peaks))
    if found and rank.start.resumed_at:  # with other settings, perhaps
        stretches = itertools.groupby(train, key=lambda step: step.warmup)
        steady = [list(steps) for warmup, steps in stretches if not warmup]
        if len(steady[-1]) < _LEAST_STEPS:  # too few to be judged by themselves
            steady[-2:] = [[*itertools.chain(*steady[-2:])]]
        found = [finding for steps in steady for finding in _spike_among(steps, rank, peaks)]
    return [*_fatal_batch(rank), *sorted(found, key=lambda finding: finding.bytes or 0)[-1:]]


def _fatal_batch(rank: Rank) -> Iterator[Finding]:
    """A step that ran out of memory has no peak to compare, but its batch may stand out."""
    failure, batch = rank.failure, rank.end and rank.end.batch
    if not (batch and failure and failure.out_of_memory) or failure.phase in ("optimizer", "other"):
        return
    steps = [s for s in steps_since_resume(rank) if s.mode == failure.mode and s.batch_shape]
    size, shape = batch
    if len(steps) < _LEAST_STEPS or any(size <= (step.batch_bytes or 0) for step in steps):
        return
    typical = _of_median_batch(steps)
    failed = Step(failure.step, failure.mode, {}, batch_bytes=size, batch_shape=shape)
    cap = _cap(failed, typical, failure.phase)
    if cap and size >= _SPIKE * (typical.batch_bytes or 0):
        verdict = f"Spike: {step_name(failure.step, failure.mode)} did not fit."
        yield Finding("spike", None, None, f"{verdict} {_shapes(failed, typical)}{cap}")


def _spike_among(steps: list[Step], rank: Rank, peaks: list[Peak]) -> Iterator[Finding]:
    if len(steps) < _LEAST_STEPS:
        return
    sizes = [step.peak_bytes or 0 for step in steps]
    rises = _rises(steps, sizes, rank)
    usual, top = sorted(rises)[int(0.75 * (len(rises) - 1))], max(rises)
    worst = steps[rises.index(top)]
    phase = peak_phase(worst.phases, worst.peak_bytes)
    usual_peak = statistics.median_low(sizes)
    excess = (worst.peak_bytes or 0) - usual_peak
    if top < _SPIKE * usual or not notable(min(excess, top - usual), usual_peak):
        return
    alike = [s.step for s, rise in zip(steps, rises, strict=True) if rise > (top + usual) / 2]
    calm = [step for step, rise in zip(steps, rises, strict=True) if rise <= usual]
    typical = _of_median_batch(calm)
    cap = _cap(worst, typical, phase)
    several = len(alike) >= _LEAST_STEPS
    to_the_end = several and len(alike) >= _LEVEL * sum(step.step >= alike[0] for step in steps)
    if to_the_end and not cap and rank.status != "out_of_memory":
        return  # a new level, as when layers are unfrozen for the last epoch
    traced = next((p for p in peaks if p.trace.step in alike and p.trace.mode == "train"), None)
    usual_steps = {("train", step.step) for step in calm}
    other = next((p for p in peaks if (p.trace.mode, p.trace.step) in usual_steps), None)
    source, size = _line_behind(traced, other) if traced else (None, 0)
    most = 2 * size > excess
    message = (
        f"Spike: step {worst.step} peaks {format_size(excess)} above the usual "
        f"{format_size(usual_peak)}, in {phase}{_rhythm(alike) if several else ''}. "
        f"{_shapes(worst, typical)}{cap or _next_move(worst, phase, traced, source, most)}"
    )
    yield Finding("spike", excess, source, message)


def _of_median_batch(steps: list[Step]) -> Step:
    return sorted(steps, key=lambda step: step.batch_bytes or 0)[len(steps) // 2]


def _rises(steps: list[Step], sizes: list[int], rank: Rank) -> list[int]:
    """Over each step's start and end, so that neither a leak nor a late free is a spike."""
    ends = [step.end_bytes or 0 for step in (steps[0], *steps)]
    # An evaluation may still hold its outputs when the train step after it begins.
    tested = {s.after_steps: s.end_bytes or 0 for s in rank.steps if s.mode == "test"}
    starts = (tested.get(step.step, 0) for step in steps)
    # The collector may free this step's garbage with that of the earlier ones.
    uncollected = ((step.end_bytes or 0) + (step.collected_bytes or 0) for step in steps)
    return list(map(operator.sub, sizes, map(max, ends, uncollected, starts)))


def _line_behind(spike: Peak, usual: Peak | None) -> tuple[str | None, int]:
    """The one that has the most beyond what it has at a usual step's highest in that phase."""

    def made(blocks: list[Block]) -> Counter[str]:
        return bytes_by((b for b in blocks if b.start and b.source), lambda b: b.source)

    sizes = made(spike.blocks)
    if usual is not None:
        moments = (m for m in range(len(usual.curve)) if phase_at(usual.trace, m) == spike.phase)
        sizes -= made(usual.trace.live_at(max(moments, key=usual.curve.__getitem__, default=0)))
    return next(iter(sizes.most_common(1)), (None, 0))


def _cap(worst: Step, typical: Step, phase: str | None) -> str | None:
    """What to do about the batch, if that is the cause."""
    shape, usual = worst.batch_shape or [], typical.batch_shape or []
    longer = [size > _LONGER * other for size, other in zip(shape, usual, strict=False)]
    larger = (worst.batch_bytes or 0) / (typical.batch_bytes or 1)
    if not any(longer) or (phase not in OWN_PHASES and larger < _SPIKE):  # a region may hold it all
        return None
    if not any(longer[1:]):
        # Where the others have shrunk, the first may count samples or be the length.
        return "Cap its size." if shape[1:] == usual[1:] else "Cap its first dimension."
    return "Cap the length, or batch by tokens." if larger > _LONGER else "Cap the length."


def _rhythm(alike: list[int]) -> str:
    gaps = {after - before for before, after in itertools.pairwise(alike)}
    if len(gaps) > 1:
        return ""
    lasts = f"lasts for {len(alike)}" if gaps == {1} else f"recurs every {min(gaps)}"
    return f", and it {lasts} steps"


def _shapes(worst: Step, typical: Step) -> str:
    shape, usual = worst.batch_shape, typical.batch_shape
    if not shape or not usual:
        return ""
    if shape == usual:
        return f"Its largest training input has the usual shape, {shape}. "
    return f"Its batch has shape {shape}, against {usual}. "


def _next_move(
    worst: Step, phase: str | None, traced: Peak | None, source: str | None, most: bool
) -> str:
    if traced is None:
        return f"Rerun with profiler.trace=[{worst.step}] to see what it is."
    if not source:
        return f"To see what it is, add --step {traced.trace.step} to minitrain show."
    text = f"{'Most' if most else 'The largest part'} of it is allocated{at(source)}."
    if phase == "other" or phase not in OWN_PHASES:
        text += " If a model runs there with no backward, use torch.no_grad()."
    return text

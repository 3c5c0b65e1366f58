"""A rank's peak over its steps, traced or not."""

from dataclasses import replace

from minitrain.profiler.analysis.finding import notable
from minitrain.profiler.analysis.stretches import steps_since_resume
from minitrain.profiler.run.records import Rank


def run_peak(rank: Rank) -> int | None:
    peaks = [step.peak_bytes for step in rank.steps if step.peak_bytes is not None]
    ends = [*rank.earlier_ends, rank.end_phases]
    peaks += [sizes[0] for phases in ends for sizes in phases.values() if sizes]
    return max(peaks, default=None)


def lower_since_resume(rank: Rank) -> int | None:
    """The peak since the run last resumed, if the earlier one is far higher or over the limit."""
    if not rank.start.resumed_at:
        return None
    steps = steps_since_resume(rank)
    if rank.status != "out_of_memory" and all(step.mode != "train" for step in steps):
        return None
    whole, since = run_peak(rank) or 0, run_peak(replace(rank, steps=steps, earlier_ends=[])) or 0
    over = since < whole and whole > (rank.start.limit_bytes or whole)
    return since if since and (over or notable(whole - since, whole)) else None

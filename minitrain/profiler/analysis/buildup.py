"""Memory that grows to set the peak and is then released, as outputs kept for one epoch are."""

from collections.abc import Iterator
from dataclasses import replace

from minitrain.profiler.analysis.finding import NOTABLE_BYTES, Finding, step_name
from minitrain.profiler.analysis.growth import TensorTrend
from minitrain.profiler.analysis.leaks import best_evidence, leak
from minitrain.profiler.analysis.peak import run_peak
from minitrain.profiler.run.records import Rank, Step
from minitrain.sizes import format_size

_SHARE = 1 / 3  # of the peak; a `torch.cat` of all that is kept takes as much again


def find_buildup(rank: Rank) -> Iterator[Finding]:
    steps = [step for step in rank.steps if step.peak_bytes and not step.warmup]
    if not steps:
        return
    index = max(range(len(steps)), key=lambda n: steps[n].peak_bytes or 0)
    top, later = steps[index], [step.end_bytes or 0 for step in steps[index + 1 :]]
    peak, high = run_peak(rank) or 0, top.end_bytes or 0
    if high < _SHARE * peak:
        return
    climb, again = _climb(steps[: index + 1], _SHARE * peak / 2)
    size = high - (climb[0].end_bytes or 0)
    # A run's end releases a cache too, but it also follows the last evaluation.
    if top.mode == "test" and rank.end and rank.end.end_bytes is not None:
        later.append(rank.end.end_bytes)
    released = again or min(later, default=high) <= high - size / 2
    if not released or size < max(NOTABLE_BYTES, _SHARE * peak):
        return
    if (found := _as_leak(rank, climb)) is None:
        return
    # Batches sorted by length rise too, beside which a list of losses is no cause.
    if (found.bytes or 0) * (top.step - climb[0].step) >= size / 2:
        total = (
            f" By {step_name(top.step, top.mode)} that is {format_size(size)}, {size / peak:.0%} "
            "of the peak. It is released later, so it is not a lasting leak."
        )
        yield replace(found, kind="buildup", bytes=size, message=found.message + total)


def _climb(steps: list[Step], fall: float) -> tuple[list[Step], bool]:
    """The steps that lead to the last one from their lowest, and whether a `fall` came before."""
    top = steps[-1]
    own = [s for s in steps if (s.mode, s.after_steps) == (top.mode, top.after_steps)]
    ends = [step.end_bytes or 0 for step in own]
    lowest = len(own) - 1
    for index in reversed(range(lowest)):
        if ends[index] > ends[lowest] + fall:
            return own[lowest:], True
        lowest = index if ends[index] < ends[lowest] else lowest
    return own[lowest:], False


def _as_leak(rank: Rank, climb: list[Step]) -> Finding | None:
    trend, mode = TensorTrend(), climb[0].mode
    for step in climb:
        trend.add(step)
    if (growth := trend.growth()) is None:
        return None
    traces = [trace for trace in reversed(rank.traces) if trace.mode == mode]
    culprits = best_evidence(growth, [trace.kept for trace in traces])
    return leak(growth, mode, culprits, {trace.step for trace in traces}, "Build-up")

"""Memory that grows to set the peak and is then released, as outputs kept for one epoch are."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

from minitrain.profiler.analysis.finding import (
    NOTABLE_BYTES,
    OWN_PHASES,
    Finding,
    notable,
    step_name,
)
from minitrain.profiler.analysis.growth import tensor_growths
from minitrain.profiler.analysis.leak_finding import leak
from minitrain.profiler.analysis.run_peak import run_peak
from minitrain.profiler.analysis.stretches import steps_since_resume
from minitrain.profiler.analysis.suspects import best_evidence
from minitrain.profiler.run.records import Rank, Step
from minitrain.sizes import format_size

_SHARE = 1 / 3  # of the peak; a `torch.cat` of all that is kept takes as much again
_RELEASED = 3 / 4  # of the rise, so that the largest holder is one that lets go


def find_buildup(rank: Rank) -> list[Finding]:
    # Since the latest warm-up, or starting again would pass for a release.
    own = itertools.takewhile(
        lambda s: not (s.warmup and s.mode == "train"), reversed(steps_since_resume(rank))
    )
    steps = [step for step in own if step.end_bytes is not None and not step.warmup][::-1]
    # An evaluation may end a few bytes above the training that gathered it all.
    found = (own for mode in ("train", "test") for own in _buildup(rank, steps, mode))
    return sorted(found, key=lambda finding: finding.bytes or 0)[-1:]


def _buildup(rank: Rank, steps: list[Step], mode: str) -> Iterator[Finding]:
    peak = run_peak(rank) or 0
    least = max(NOTABLE_BYTES, _SHARE * peak)
    released, index = _largest_release(rank, steps, mode)
    if released < least:
        return
    top, after = steps[index], steps[index + 1 : index + 2]
    # What a hook does with it all at an epoch's end belongs to the next step, or to the run's end.
    reached = max(step.peak_bytes or 0 for step in (top, *after))
    ending = {} if after else rank.end_phases
    for name, (high, left) in ((name, sizes) for name, sizes in ending.items() if sizes):
        reached = max(reached, high)
        ends_last = name in OWN_PHASES and rank.start.has_engine  # it goes on after a hook
        if left < (top.end_bytes or 0) - released / 2 and not ends_last:
            break
    if notable(peak - reached, peak):
        return
    climb = _climb(steps[: index + 1], released / 2)
    later = steps[index + 1 :]
    if later and _trains_on(top, later[0], released) and not _validates(climb, later, released):
        return
    # The last may be an update, which makes optimizer state.
    growth = next(tensor_growths(climb[:-1]), None)
    if growth is None:
        return
    start = next(step for step in climb if step.step >= growth.timing.since)
    rise, length = (top.end_bytes or 0) - (start.end_bytes or 0), top.step - start.step
    if rise < least or released < _RELEASED * rise:
        return
    traces = [trace for trace in rank.traces if trace.mode == top.mode]
    # Any climb shows its holder, but the step between two has what an epoch's end keeps.
    pairs = itertools.pairwise(step for step in steps if step.mode == top.mode)
    between = {b.step for a, b in pairs if (a.end_bytes or 0) - (b.end_bytes or 0) > released / 2}
    inside = [trace for trace in traces if trace.step not in between]
    culprits = best_evidence(growth, top.mode, inside, any_step=True)
    found = leak(growth, top.mode, culprits, {trace.step for trace in traces}, "Build-up")
    # Batches sorted by length rise too, beside which a list of losses is no cause.
    if found is None or (found.bytes or 0) * length < rise / 2:
        return
    size = min(rise, released)
    if growth.bytes_per_step:  # the step may end with gradients too, which the rate leaves out
        size = min(size, round(growth.bytes_per_step * length))
    total = (
        f" From there to {step_name(top.step, top.mode)} it adds {format_size(size)}, "
        f"{size / peak:.0%} of the peak. It is released later, so if all of it is needed, nothing "
        "is wrong."
    )
    yield replace(found, kind="buildup", bytes=size, message=found.message + total)


def _largest_release(rank: Rank, steps: list[Step], mode: str) -> tuple[int, int]:
    """The most by which such a step's end is above a later one, and the first one's index."""
    ends = [step.end_bytes or 0 for step in steps]
    # A run's end releases a cache too, but it also follows the last evaluation.
    if steps and steps[-1].mode == "test" and rank.end and rank.end.end_bytes is not None:
        ends.append(rank.end.end_bytes)
    lows = list(itertools.accumulate(reversed(ends), min))[::-1]
    rows = zip(steps, ends, lows, strict=False)
    falls = [(end - low) * (step.mode == mode) for step, end, low in rows] or [0]
    return max(falls), falls.index(max(falls))


def _trains_on(top: Step, after: Step, released: int) -> bool:
    """Whether it was gathered for the next step's backward, as a rollout or an unrolled RNN is."""
    _, live = after.phases.get("forward") or (0, 0)
    waited = "backward" not in top.phases and "backward" in after.phases
    slack = released / 2 if top.mode == "test" else 0  # the update may first zero the gradients
    return waited and live >= (top.end_bytes or 0) - slack


def _validates(climb: list[Step], later: list[Step], released: int) -> bool:
    """Whether training only leaves it be. A rollout's batches are smaller than its update's."""
    top, largest = climb[-1], max(step.batch_bytes or 0 for step in climb)
    training = list(itertools.takewhile(lambda step: step.mode == "train", later))
    stays = all((step.end_bytes or 0) > (top.end_bytes or 0) - released / 2 for step in training)
    return top.mode == "test" and stays and 0 < (later[0].batch_bytes or 0) <= largest


def _climb(steps: list[Step], fall: float) -> list[Step]:
    """The steps that lead to the last one, from their lowest since the latest `fall`."""
    top = steps[-1]
    own = [s for s in steps if (s.mode, s.after_steps) == (top.mode, top.after_steps)]
    ends = [step.end_bytes or 0 for step in own]
    lowest = len(own) - 1
    for index in reversed(range(lowest)):
        if ends[index] > ends[lowest] + fall:
            break
        lowest = index if ends[index] < ends[lowest] else lowest
    return own[lowest:]

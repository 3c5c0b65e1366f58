"""Decide what a run's growth is: a leak, a reference cycle, or growth of the process."""

import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from minitrain.profiler.analysis.climbs import RELEASE
from minitrain.profiler.analysis.finding import OWN_PHASES, Finding, notable
from minitrain.profiler.analysis.garbage import find_cycle, traced_cycle
from minitrain.profiler.analysis.growth import tensor_growths
from minitrain.profiler.analysis.leak_finding import leak
from minitrain.profiler.analysis.process import (
    ProcessGrowth,
    growth_before_death,
    process_finding,
    process_growth,
    sum_advice,
)
from minitrain.profiler.analysis.restarts import before_restart, over_pauses
from minitrain.profiler.analysis.series import TensorGrowth
from minitrain.profiler.analysis.stretches import (
    last_stretch,
    steady_steps,
    traces_since_restart,
    traces_since_resume,
    without_short_end,
)
from minitrain.profiler.analysis.suspects import best_evidence, confirms, is_proof
from minitrain.profiler.run.records import Kept, Rank, Step
from minitrain.sizes import format_size


def find_growth(rank: Rank) -> list[Finding]:
    found = [*_growth(rank)] or [*before_restart(rank, _growth)]
    return found if any(own.kind == "leak" for own in found) else [*over_pauses(rank), *found]


def _growth(rank: Rank) -> Iterator[Finding]:
    train = steady_steps(rank, "train")
    mode, leaked = "train", None
    growing, culprits = _confirmed(rank, train, mode)
    if growing is None and rank.steps and (mode := rank.steps[-1].mode) == "test":
        growing, culprits = _confirmed(rank, steady_steps(rank, mode), mode)
    cycle = traced_cycle(traces_since_resume(rank))
    in_garbage = cycle and any(step.collected_bytes for step in train)
    if growing and (is_proof(culprits) or not in_garbage):
        traced = {trace.step for trace in rank.traces if trace.mode == mode}
        leaked = leak(growing, mode, culprits, traced)
    yield from find_cycle(cycle, train, leaks=leaked is not None)
    process = _of_process(rank, train)
    total = next(filter(None, (trace.running_sum for trace in traces_since_restart(rank))), None)
    apart = process and (process.in_workers or (leaked and process.first.mode != mode))
    if leaked:
        beside = _beside_process(process, total, culprits) if process and not apart else ()
        remarks = _remarks(rank, train if mode == "train" else [], culprits)
        yield replace(leaked, message=" ".join([leaked.message, *beside, *remarks]))
    if process and (apart or not (leaked or (cycle and process.rate < 2 * cycle.bytes))):
        total = total if process.first.mode == "train" else None
        yield process_finding(process, total, rank.start.device)


def _beside_process(process: ProcessGrowth, total: str | None, kept: list[Kept]) -> Iterator[str]:
    """A small tensor that stays can pin much of the heap."""
    yield f"Beside that, the process grows by {format_size(process.rate)} a step."
    if total and all(item.how != "graph" for item in kept):
        yield sum_advice(total)
    yield "If that outlasts the leak, look for NumPy arrays or Python objects that are kept."


def _remarks(rank: Rank, train: list[Step], culprits: list[Kept]) -> Iterator[str]:
    """On a leak whose holder's own advice may not be the way out."""
    chained = any(item.how == "graph" and not item.entries for item in culprits)
    if chained and train and "backward" not in train[-1].phases:
        yield "If it sums losses for one backward, run backward on each instead."
    if owner := next(filter(None, (t.piled_hooks for t in traces_since_restart(rank))), None):
        yield f"Hooks pile up on {owner}: register one once, or remove() it by its handle."


def _of_process(rank: Rank, train: list[Step]) -> ProcessGrowth | None:
    inside = rank.start.device == "cpu"
    found = process_growth(train or last_stretch(rank), inside)
    if found or rank.status in ("running", "finished"):
        return found
    return growth_before_death(last_stretch(rank), inside)


def _confirmed(rank: Rank, steps: list[Step], mode: str) -> tuple[TensorGrowth | None, list[Kept]]:
    steps = without_short_end(steps)
    # The first step may end with gradients that are still accumulating.
    update = itertools.islice((step for step in steps if "optimizer" in step.phases), 1)
    firsts = [(step.end_bytes or 0, step.blocks or 0) for step in (*steps[:1], *update)]
    if all((steps[-1].end_bytes or 0) <= a and (steps[-1].blocks or 0) <= b for a, b in firsts):
        return None, []  # growth ends on a new high, and most runs are spared the walk below
    traces = traces_since_restart(rank)
    traces = traces if any(trace.kept for trace in traces) else rank.traces
    counts = Counter(step.mode for step in rank.steps)
    counts["evaluations"] = len({step.after_steps for step in rank.steps if step.mode == "test"})
    for growth in tensor_growths(steps, died=rank.status == "out_of_memory"):
        culprits = best_evidence(growth, mode, traces, counts)
        if confirms(growth, culprits) and _lasts(growth, rank, steps):
            return growth, culprits
    return None, []


def _lasts(growth: TensorGrowth, rank: Rank, steps: list[Step]) -> bool:
    """Not if the run's end shows that it was only gathered for a while."""
    if rank.status in ("cut_off", "out_of_memory"):
        return True
    last = steps[-1]
    start = next(step for step in steps if step.step >= growth.timing.since)
    grown = (last.end_bytes or 0) - (start.end_bytes or 0)
    before = [step for step in steps if 0 < start.step - step.step <= RELEASE]
    tops = [step for step in before if (step.blocks or 0) >= (last.blocks or 0)]
    again = any((step.end_bytes or 0) - (start.end_bytes or 0) > grown / 2 for step in tops)
    if again and last.step - start.step < RELEASE and not growth.in_climbs:
        return False  # a short epoch's list, whose last batches happened to be the longest
    small = not notable(grown, last.peak_bytes or 0)
    if rank.end is None or rank.end.failure:  # before any release
        return last.mode == "train" or not small
    released = (rank.end.end_bytes or 0) <= (last.end_bytes or 0) - grown / 2
    if last.mode == "test":  # an evaluation may gather its outputs
        return not (released or small)
    # So may a hook, through an epoch. A plain loop's variables are released just by returning.
    later = [rank.end.phases, *(s.phases for s in rank.steps if (s.after_steps or 0) > last.step)]
    hooked = any(name not in OWN_PHASES for phases in later for name in phases)
    return not (released and small and hooked)

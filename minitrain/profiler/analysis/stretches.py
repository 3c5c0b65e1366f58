"""The steps and traces of a run that can be compared with one another."""

import itertools

from minitrain.profiler.run.records import Rank, Step, Trace


def steps_since_resume(rank: Rank) -> list[Step]:
    """A resumed process starts its memory afresh."""
    cut = rank.start.resumed_at
    return [step for step in rank.steps if step.position >= cut] if cut else rank.steps


def traces_since_resume(rank: Rank) -> list[Trace]:
    cut = rank.start.resumed_at
    earlier = {(step.mode, step.step) for step in rank.steps if step.position < cut} if cut else ()
    return [trace for trace in rank.traces if (trace.mode, trace.step) not in earlier]


def steady_steps(rank: Rank, mode: str) -> list[Step]:
    """This process's steps since its latest warm-up."""
    own = reversed([step for step in steps_since_resume(rank) if step.mode == mode])
    return list(itertools.takewhile(lambda step: not step.warmup, own))[::-1]


def last_evaluation(rank: Rank) -> list[Step]:
    """Its steady steps."""
    tests = steady_steps(rank, "test")
    return [step for step in tests if step.after_steps == tests[-1].after_steps]


def last_stretch(rank: Rank) -> list[Step]:
    """The steady steps of training, or of the evaluation that the run was in at its end."""
    tests = last_evaluation(rank) if rank.steps and rank.steps[-1].mode == "test" else []
    return tests if len(tests) > 1 else steady_steps(rank, "train")


def traces_since_restart(rank: Rank) -> list[Trace]:
    """A resumed process starts its collections empty, and may run other code."""
    warm = {step.mode: step.step for step in rank.steps if step.warmup}
    warm["train"] = max(warm.get("train", 0), rank.start.resumed_at or 0)
    return [trace for trace in rank.traces if trace.step >= warm.get(trace.mode, 0)]


def without_short_end(steps: list[Step]) -> list[Step]:
    """A loop's variables shrink with an epoch's short last batch, which would end any growth."""
    sizes = [step.batch_bytes or 0 for step in steps[-4:]]
    short = len(sizes) == 4 and sizes[0] == sizes[1] == sizes[2] > sizes[3] > 0
    # With fewer blocks, that step has also emptied a list.
    return steps[:-1] if short and (steps[-1].blocks or 0) >= (steps[-2].blocks or 0) else steps

"""The finding for a leak, weighed against reference cycles and growth of the process."""

import itertools
from collections import Counter
from collections.abc import Container, Iterator, Sequence
from dataclasses import replace

from minitrain.profiler.analysis.climbs import FIRM_RISES
from minitrain.profiler.analysis.finding import (
    NOTABLE_BYTES,
    OWN_PHASES,
    Finding,
    at,
    notable,
    short_source,
    step_name,
)
from minitrain.profiler.analysis.garbage import find_cycle, traced_cycle
from minitrain.profiler.analysis.growth import tensor_growths
from minitrain.profiler.analysis.peak import run_peak, steps_since_resume
from minitrain.profiler.analysis.process import (
    ProcessGrowth,
    growth_before_death,
    process_finding,
    process_growth,
    sum_advice,
)
from minitrain.profiler.analysis.series import TensorGrowth
from minitrain.profiler.analysis.suspects import best_evidence, confirms, is_proof
from minitrain.profiler.run.records import Kept, Rank, Step, Trace
from minitrain.sizes import format_size

_LEAST_STEPS = 8  # since a resume, to show that growth has stopped


def steady_steps(rank: Rank, mode: str) -> list[Step]:
    """This process's steps since its latest warm-up."""
    own = reversed([step for step in steps_since_resume(rank) if step.mode == mode])
    return list(itertools.takewhile(lambda step: not step.warmup, own))[::-1]


def find_growth(rank: Rank) -> list[Finding]:
    found, cut = list(_growth(rank)), rank.start.resumed_at
    if found or not cut or len(steady_steps(rank, "train")) >= _LEAST_STEPS:
        return found
    steps = [step for step in rank.steps if step.mode == "train" and step.step < cut]
    traces = [trace for trace in rank.traces if trace.mode == "train" and trace.step < cut]
    earlier = Rank(rank.rank, replace(rank.start, resumed_at=None), "finished", steps, traces)
    # How that process ended is not known, and only that tells a small leak from a hook's list.
    length, peak = len(steady_steps(earlier, "train")), run_peak(earlier) or 0
    doubt = f" That was before the resume at step {cut}; too few steps have run since to tell."
    return [
        replace(own, message=own.message + doubt)
        for own in _growth(earlier)
        if notable((own.bytes or 0) * length / 2, peak)
    ]


def _growth(rank: Rank) -> Iterator[Finding]:
    train = steady_steps(rank, "train")
    mode, leaked = "train", None
    growing, culprits = _confirmed(rank, train, mode)
    if growing is None and rank.steps and (mode := rank.steps[-1].mode) == "test":
        growing, culprits = _confirmed(rank, steady_steps(rank, mode), mode)
    cycle = traced_cycle(rank.traces)
    in_garbage = cycle and any(step.collected_bytes for step in train)
    if growing and (is_proof(culprits) or not in_garbage):
        traced = {trace.step for trace in rank.traces if trace.mode == mode}
        leaked = leak(growing, mode, culprits, traced)
    yield from find_cycle(cycle, train, leaks=leaked is not None)
    process = _of_process(rank, train)
    total = next(filter(None, (trace.running_sum for trace in _since_restart(rank))), None)
    apart = process and (process.in_workers or (leaked and process.first.mode != mode))
    if leaked and process and not apart:  # a small tensor that stays can pin much of the heap
        extra = f" Beside that, the process grows by {format_size(process.rate)} a step."
        if total and all(item.how != "graph" for item in culprits):
            extra += f" {sum_advice(total)}"
        extra += (
            " If that outlasts the leak, look for NumPy arrays or Python objects that are kept."
        )
        leaked = replace(leaked, message=leaked.message + extra)
    if leaked:
        yield leaked
    if process and (apart or not (leaked or (cycle and process.rate < 2 * cycle.bytes))):
        yield process_finding(process, total if process.first.mode == "train" else None)


def last_stretch(rank: Rank) -> list[Step]:
    """The steady steps of training, or of the evaluation that the run was in at its end."""
    tests = steady_steps(rank, "test") if rank.steps and rank.steps[-1].mode == "test" else []
    tests = [step for step in tests if step.after_steps == rank.steps[-1].after_steps]
    return tests if len(tests) > 1 else steady_steps(rank, "train")


def _of_process(rank: Rank, train: list[Step]) -> ProcessGrowth | None:
    inside = rank.start.device == "cpu"
    found = process_growth(train, inside)
    if found or rank.status in ("running", "finished"):
        return found
    return growth_before_death(last_stretch(rank), inside)


def _confirmed(rank: Rank, steps: list[Step], mode: str) -> tuple[TensorGrowth | None, list[Kept]]:
    # The first step may end with gradients that are still accumulating.
    update = itertools.islice((step for step in steps if "optimizer" in step.phases), 1)
    firsts = [(step.end_bytes or 0, step.blocks or 0) for step in (*steps[:1], *update)]
    if all((steps[-1].end_bytes or 0) <= a and (steps[-1].blocks or 0) <= b for a, b in firsts):
        return None, []  # growth ends on a new high, and most runs are spared the walk below
    traces = _since_restart(rank)
    traces = traces if any(trace.kept for trace in traces) else rank.traces
    counts = Counter(step.mode for step in rank.steps)
    for growth in tensor_growths(steps, died=rank.status == "out_of_memory"):
        culprits = best_evidence(growth, mode, traces, counts)
        if confirms(growth, culprits) and _lasts(growth, rank, steps):
            return growth, culprits
    return None, []


def _since_restart(rank: Rank) -> list[Trace]:
    """A resumed process starts its collections empty, and may run other code."""
    warm = {step.mode: step.step for step in rank.steps if step.warmup}
    warm["train"] = max(warm.get("train", 0), rank.start.resumed_at or 0)
    return [trace for trace in rank.traces if trace.step >= warm.get(trace.mode, 0)]


def _lasts(growth: TensorGrowth, rank: Rank, steps: list[Step]) -> bool:
    """Not if the run's end shows that it was only gathered for a while."""
    if rank.end is None or rank.status == "out_of_memory":
        return True
    last = steps[-1]
    start = next(step for step in steps if step.step >= growth.timing.since)
    grown = (last.end_bytes or 0) - (start.end_bytes or 0)
    released = (rank.end.end_bytes or 0) <= (last.end_bytes or 0) - grown / 2
    small = not notable(grown, last.peak_bytes or 0)
    if rank.end.failure:  # it came before any release
        return last.mode == "train" or not small
    if last.mode == "test":  # an evaluation may gather its outputs
        return not (released or small)
    # So may a hook, through an epoch. A plain loop's variables are released just by returning.
    later = [rank.end.phases, *(s.phases for s in rank.steps if (s.after_steps or 0) > last.step)]
    hooked = any(name not in OWN_PHASES for phases in later for name in phases)
    return not (released and small and hooked)


_LEAK_ADVICE = {
    "sparse": "Its sparse state gains rows at each step: use SparseAdam, or SGD without momentum.",
    "gradient": "It gains rows at each backward: call zero_grad() on it, or freeze its weight.",
    "weights": "The model gains weights as it trains: make its layers once, or bound their size.",
    "hook": "A tensor's hook refers back to that tensor, so neither is ever freed: remove the hook "
    "after backward, or let it use a .detach().",
    "view": "Each entry is a view that keeps its whole storage alive: store a .clone() of it.",
    "graph": "Each entry keeps its autograd graph: store .item() or a detached summary, or if no "
    "backward follows, use torch.no_grad().",
    None: "Store .item() or a summary in place of the tensor, or bound what is kept.",
}


def _advice(culprit: Kept, kept: Sequence[Kept]) -> str:
    if culprit.how == "graph" and not culprit.entries:
        return (
            "It keeps each step's autograd graph: give it .item() or a .detach(), or update it "
            "under torch.no_grad()."
        )
    if (culprit.source or "").startswith("torchmetrics"):
        return "A metric keeps what it is given until its reset(): call that after each compute()."
    graphs = [item for item in kept if item.how == "graph" and item.entries and not item.bounded]
    if culprit.holder is None and graphs:  # even a used graph keeps its leaves and their gradients
        return f"It may be held through {graphs[0].holder}. {_LEAK_ADVICE['graph']}"
    return _LEAK_ADVICE[culprit.how]


def leak(
    growth: TensorGrowth,
    mode: str,
    kept: Sequence[Kept],
    traced: Container[int] = (),
    title: str = "Leak",
) -> Finding | None:
    """The finding for a growth, or None if what was `kept` shows it to be no lasting leak."""
    culprit = next((item for item in kept if item.how != "cycle" and not item.bounded), None)
    if (kept and culprit is None) or not confirms(growth, kept):
        return None
    share = _share_of(culprit, kept, growth) if culprit else (growth, 0.0)
    if share is None:
        return None
    growth, rest = share
    timing, size = growth.timing, growth.bytes_per_step
    message = f"{title}: {_rate(growth)} since {step_name(timing.since, mode)}"
    if culprit is None:
        message += ". No trace caught it"
        again = mode == "train" and timing.latest not in traced
        steps = f"{timing.latest - 1}," * (timing.interval > 1) + str(timing.latest)
        steps += f",{timing.latest + 1}" * growth.in_climbs
        message += f": rerun with profiler.trace=[{steps}]." if again else "."
    else:
        message += f", allocated{at(culprit.source)}" if culprit.source else ""
        if culprit.holder:
            message += f"{' and' if culprit.source else ','} held by {culprit.holder}"
        if culprit.via and culprit.via != culprit.source:
            message += f", through the result of {short_source(culprit.via)}"
        message += f". {_advice(culprit, kept)}"
        if rest >= NOTABLE_BYTES:
            message += f" Steps that no trace caught added another {format_size(rest)}."
    source = culprit.source if culprit else None
    return Finding("leak", None if size is None else max(1, round(size)), source, message)


def _share_of(
    culprit: Kept, kept: Sequence[Kept], growth: TensorGrowth
) -> tuple[TensorGrowth, float] | None:
    """The growth at the rate that is theirs, and the other bytes; None if theirs do not last."""
    rate, timing = growth.bytes_per_step, growth.timing
    if rate is None:
        return replace(growth, bytes_per_step=_traced_rate(growth, culprit, kept)), 0
    if growth.tentative and growth.in_climbs:  # most of the rate may have come only once
        traced = sum(item.bytes for item in kept)
        return replace(growth, bytes_per_step=traced if 2 * traced < rate else rate), 0
    # A list of losses is not charged with one copy of the model, or with a window that is filling.
    own = [item for item in kept if not item.bounded]
    size, blocks = sum(item.bytes for item in own), sum(item.blocks for item in own)
    whole = timing.interval == 1 and all(k.entries and k.how != "graph" for k in own)
    others = growth.uneven or len(own) < len(kept)
    if not (whole and others and 16 * size < rate):
        return growth, 0
    if growth.blocks_per_step < sum(item.blocks for item in kept if item.bounded) + 0.5:
        return None
    rest = (rate - size) * (timing.latest - timing.since - 1) * growth.uneven
    return replace(growth, bytes_per_step=size, blocks_per_step=blocks), rest


def _rate(growth: TensorGrowth) -> str:
    size = growth.bytes_per_step
    steps = growth.timing.interval if size is not None and size < 1 else 1
    amounts = [] if size is None else [format_size(size * steps)]
    if blocks := growth.blocks_per_step * steps:
        amounts.append(f"{blocks:.3g} block{'s' * (f'{blocks:.3g}' != '1')}")
    rough = growth.in_climbs and growth.timing.rises < FIRM_RISES
    unit = "a step" if steps == 1 else f"every {steps} steps"
    return f"{'about ' * rough}{' in '.join(amounts)} {unit}"


def _traced_rate(growth: TensorGrowth, culprit: Kept, kept: Sequence[Kept]) -> float:
    """Bytes a step by one trace: the culprit's, and other collections' while blocks are left."""
    size, blocks, interval = culprit.bytes, culprit.blocks, growth.timing.interval
    for item in kept:
        fits = blocks + item.blocks <= round(growth.blocks_per_step * interval)
        if fits and item is not culprit and item.entries and not item.bounded:
            size, blocks = size + item.bytes, blocks + item.blocks
    # One rise spans several steps' worth where only the steps with an update are compared.
    return size * max(1 / interval, min(1.0, growth.blocks_per_step / max(1, blocks)))

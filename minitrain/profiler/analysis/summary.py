"""One rank of a run, analysed: what every view is drawn from."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from minitrain.errors import UsageError
from minitrain.profiler.analysis.finding import Finding
from minitrain.profiler.analysis.findings import find_all
from minitrain.profiler.analysis.leaks import find_growth
from minitrain.profiler.analysis.peak import Peak, find_peak, highest_peak
from minitrain.profiler.analysis.run_peak import run_peak
from minitrain.profiler.run.records import Failure, Rank, gc_paused

_WORST_FIRST = ("out_of_memory", "failed", "cut_off", "running", "finished")
_FASTER = 1.5


@dataclass(frozen=True, slots=True)
class Summary:
    ranks: list[Rank]
    rank: Rank
    status: str  # the worst over the ranks, unless one was asked for
    peak_bytes: int | None
    peaks: list[Peak]  # of each trace
    peak: Peak | None  # of the trace that is shown
    findings: list[Finding]
    failures: dict[int, Failure]  # by rank, earliest first: the others follow from it
    one_step: bool = False  # if it stands for the traced step alone, and not for the run

    @property
    def first_failure(self) -> tuple[Rank, Failure] | None:
        by_number = {own.rank: own for own in self.ranks}
        return next(((by_number[n], failure) for n, failure in self.failures.items()), None)

    @property
    def notes(self) -> list[str]:
        own = missing_ranks(self.ranks), _no_step(self.rank), _another_model(self.rank)
        lost = lost_records(self.ranks, apart_from=self.rank)  # which has a note of its own
        return [*self.rank.notes, *filter(None, (*own, lost))]


@contextmanager
def analysing(name: str) -> Iterator[None]:
    """The reader skips what it cannot parse, but a record may parse and still make no sense."""
    try:
        with gc_paused():
            yield
    except UsageError:
        raise
    except (TypeError, ValueError, LookupError, AttributeError) as error:
        raise UsageError(
            f"{name} is damaged: its records make no sense ({error}). "
            "Copy the run again, or train again."
        ) from error


def missing_ranks(ranks: list[Rank]) -> str | None:
    """A sentence, if the job had ranks of which nothing can be read."""
    missing = set(range(ranks[0].start.world_size)) - {own.rank for own in ranks}
    if not missing or any(own.status == "running" for own in ranks):  # it may yet start
        return None
    names = ", ".join(map(str, sorted(missing)))
    return (
        f"There is no readable profile of rank {names}, whose peak may be the highest. "
        "Copy the whole run folder, and profile on every rank."
    )


def lost_records(ranks: list[Rank], apart_from: Rank | None = None) -> str | None:
    """A sentence, if a rank's disk failed or its files are damaged."""
    asked = (own for own in ranks if own is not apart_from and takes_part(own, ranks))
    names = ", ".join(str(own.rank) for own in asked if own.incomplete)
    return f"Some records of rank {names} were lost, so its peak may be higher." if names else None


def _no_step(rank: Rank) -> str | None:
    if rank.steps or rank.status != "finished" or "forward" not in rank.end_phases:
        return None
    return "The model ran, but no step ended. Call profiler.step() at the end of each one."


def _another_model(rank: Rank) -> str | None:
    blocks = (b for trace in rank.traces for b in trace.blocks if b.module is not None)
    if not rank.traces or any(block.start or block.category == "gradients" for block in blocks):
        return None
    phases = {name for step in rank.steps for name in step.phases}
    if "backward" not in phases or "forward" in phases or "optimizer" in phases:
        return None
    return (
        "Another model is training: the profiler's was never called or updated. If you made the "
        "model again, make a new profiler too."
    )


def takes_part(rank: Rank, ranks: list[Rank]) -> bool:
    """Not so for the ranks that a run has left behind, by resuming on fewer."""
    return rank.rank < ranks[0].start.world_size


def highest_rank(ranks: list[Rank]) -> Rank:
    """Without counters, by its traces."""

    def peak(rank: Rank) -> int:
        return run_peak(rank) or max((find_peak(trace).bytes for trace in rank.traces), default=0)

    return ranks[0] if len(ranks) == 1 else max(ranks, key=peak)


def summarize(
    ranks: list[Rank], rank: int | None = None, step: int | None = None, mode: str = "train"
) -> Summary:
    """By default, the rank with the highest peak and its traced step with the highest peak."""
    asked = ranks if rank is None else [own for own in ranks if own.rank == rank]
    if not asked:
        known = ", ".join(str(own.rank) for own in ranks)
        raise UsageError(f"The run has no rank {rank}. Its ranks: {known}.")
    current = [own for own in asked if takes_part(own, ranks)] or asked
    chosen = highest_rank(current)
    ends = sorted(((own.end, own.rank) for own in current if own.end), key=lambda e: e[0].time)
    peaks = [find_peak(trace) for trace in chosen.traces]
    return Summary(
        ranks,
        chosen,
        min((own.status for own in current), key=_WORST_FIRST.index),
        _measured_peak(chosen, peaks),
        peaks,
        _choose(peaks, step, mode, chosen.start.traceable),
        _with_growth_elsewhere(find_all(chosen, peaks), [r for r in current if r is not chosen]),
        {number: end.failure for end, number in ends if end.failure},
    )


def _measured_peak(rank: Rank, peaks: list[Peak]) -> int | None:
    """None if it is known to lie in steps with no counters, as after a resume with no compiler."""
    size = run_peak(rank)
    higher = {(own.trace.mode, own.trace.step) for own in peaks if own.bytes > (size or 0)}
    uncounted = ((step.mode, step.step) for step in rank.steps if step.peak_bytes is None)
    return None if higher and not higher.isdisjoint(uncounted) else size


def _with_growth_elsewhere(findings: list[Finding], others: list[Rank]) -> list[Finding]:
    """Growth on any rank ends the job, so add each kind that is not named yet, or is far faster.

    Ranks that grow alike may still name different lines, if two are to blame.
    """
    found = [(finding, own.rank) for own in others for finding in find_growth(own)]
    for finding, number in sorted(found, key=lambda pair: -(pair[0].bytes or 0)):
        named = (own for own in findings if own.kind == finding.kind)
        if all((finding.bytes or 0) > _FASTER * (own.bytes or 0) for own in named):
            findings = [replace(finding, message=f"Rank {number}: {finding.message}"), *findings]
    return findings


def _choose(peaks: list[Peak], step: int | None, mode: str, traceable: bool) -> Peak | None:
    if step is None:
        return highest_peak([own for own in peaks if own.trace.mode == mode == "test"] or peaks)
    for peak in peaks:
        if (peak.trace.step, peak.trace.mode) == (step, mode):
            return peak
    traced = ", ".join(str(peak.trace.step) for peak in peaks if peak.trace.mode == mode)
    way = f" To trace it, train with profiler.trace=[{step}]." * (mode == "train" and traceable)
    raise UsageError(
        f"{mode.capitalize()} step {step} was not traced. Traced steps: {traced or 'none'}.{way}"
    )

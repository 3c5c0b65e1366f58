"""What changed between two runs, or two traced steps."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from minitrain.profiler.analysis.moved import moved_lines
from minitrain.profiler.analysis.peak import Peak, total_by
from minitrain.profiler.analysis.run_peak import lower_since_resume, run_peak
from minitrain.profiler.analysis.summary import Summary, lost_records, missing_ranks
from minitrain.profiler.run.records import FORMAT
from minitrain.sizes import format_size

NO_LINE = "(no line)"


def _totals(peak: Peak, lines: dict[str, str]) -> dict[str, dict[str, int]]:
    return {
        "categories": total_by(peak.blocks, lambda block: block.category),
        "modules": peak.modules,
        "sources": total_by(peak.blocks, lambda b: lines.get(b.source or "", b.source or NO_LINE)),
    }


def diff(
    base_bytes: int | None,
    new_bytes: int | None,
    base: Peak | None,
    new: Peak | None,
    same_code: bool = False,
) -> dict[str, Any]:
    """What `diff --json` prints. The lists are empty unless both sides have a trace."""
    result: dict[str, Any] = {
        "format": FORMAT,
        "peak_bytes": {"base": base_bytes, "new": new_bytes},
    }
    result |= {"categories": [], "modules": [], "sources": [], "notes": []}
    if base is None or new is None:
        return result
    moved = {} if same_code else moved_lines(base.trace, new.trace)
    totals = _totals(new, {})
    for group, before in _totals(base, moved).items():
        after = totals[group]
        sizes = {name: (before.get(name, 0), after.get(name, 0)) for name in before | after}
        rows = [{"name": n, "base": b, "new": a, "change": a - b} for n, (b, a) in sizes.items()]
        result[group] = sorted(rows, key=lambda row: -abs(row["change"]))
    if moved:
        result["notes"].append("Source lines have moved. They are numbered as in the new run.")
    for name, own in (("Base", base), ("New", new)):
        result["notes"] += [f"{name}: {note}" for note in own.trace.notes]
    return result


def diff_runs(base: Summary, new: Summary) -> dict[str, Any]:
    """Compares the runs' peaks, and their highest traced steps."""
    # Without counters, a trace's peak is the only one there is.
    peaks = [own.peak_bytes or (own.peak.bytes if own.peak else None) for own in (base, new)]
    one_launch = base.ranks is new.ranks and base.ranks[0].start.resumed_at is None
    result = diff(peaks[0], peaks[1], base.peak, new.peak, same_code=one_launch)
    result["new_findings"] = _new_findings(base, new)
    for name, own, size in (("base", base, peaks[0]), ("new", new, peaks[1])):
        if _unfinished(own):
            result["notes"].append(f"The {name} run's status is {own.status.replace('_', ' ')}.")
        if (since := lower_since_resume(own.rank)) and size == run_peak(own.rank):
            result["notes"].append(
                f"The {name} run's peak is from before it resumed at step "
                f"{own.rank.start.resumed_at}. Since then it is {format_size(since)}."
            )
        gaps = [] if own.one_step else [missing_ranks(own.ranks), lost_records(own.ranks)]
        for missing in filter(None, gaps):
            result["notes"].append(f"In the {name} run, {missing[0].lower()}{missing[1:]}")
        if own.peak is None:
            result["notes"].append(f"The {name} run has no trace, so there is no breakdown.")
        elif own.peak_bytes is None:
            result["notes"].append(
                f"The {name} run has no counters{' in some steps' * bool(run_peak(own.rank))}, so "
                "its peak is over the traced steps only: a leak or a spike can take it far higher."
            )
        elif size and own.peak.bytes < 0.99 * size:
            result["notes"].append(
                f"The {name} run's breakdown is of step {own.peak.trace.step}, which peaks at "
                f"{format_size(own.peak.bytes)}: its highest step was not traced."
            )
    if _unfinished(base) and (need := need_at_failure(base)):
        result["notes"].append(f"The base run needed at least {format_size(need)} to go on.")
    if not (_unfinished(base) or _unfinished(new)):
        result["notes"] += [*_unlike("base", base, new), *_unlike("new", new, base)]
    return result


def need_at_failure(run: Summary) -> int:
    """What was live and what was asked for when its memory ran out, or 0."""
    sizes = ((own.live_bytes, own.requested_bytes) for own in run.failures.values())
    return max((live + asked for live, asked in sizes if live and asked), default=0)


def _new_findings(base: Summary, new: Summary) -> list[dict[str, Any]] | None:
    """By kind. They name what the lists cannot: what untraced steps leaked has no line there."""
    if base.one_step or new.one_step or base.peak is None or base.peak_bytes is None:
        return None  # without a trace or counters, the base run may have had them unseen
    known = {finding.kind for finding in base.findings}
    return [dataclasses.asdict(own) for own in new.findings if own.kind not in known]


def _unfinished(own: Summary) -> bool:
    """How a run ended says nothing of one step: the page marks one that stopped early."""
    return own.status != "finished" and not own.one_step


def _unlike(name: str, own: Summary, other: Summary) -> Iterator[str]:
    """Where the two peaks are of different kinds of step."""
    if (
        own.peak
        and other.peak
        and (own.peak.trace.mode, other.peak.trace.mode) == ("test", "train")
    ):
        yield f"The {name} run's breakdown is of an evaluation, and the other's of training."
    steady = [any(s.mode == "train" and s.step for s in run.rank.steps) for run in (own, other)]
    if steady == [False, True]:
        yield f"The {name} run has no second train step, which often peaks higher than the first."

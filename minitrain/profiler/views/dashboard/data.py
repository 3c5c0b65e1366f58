"""A run's analysis, as the JSON that the page draws."""

import dataclasses
import operator
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from minitrain.errors import UsageError
from minitrain.profiler.analysis.diff import diff
from minitrain.profiler.analysis.finding import notable, step_name
from minitrain.profiler.analysis.modules import module_figures
from minitrain.profiler.analysis.peak import Peak
from minitrain.profiler.analysis.run_peak import lower_since_resume, run_peak
from minitrain.profiler.analysis.summary import Summary, summarize, takes_part
from minitrain.profiler.run.reader import read_run
from minitrain.profiler.run.records import Block, Rank, Step
from minitrain.profiler.views import text
from minitrain.profiler.views.advice import failure_advice
from minitrain.profiler.views.as_json import LABELS, failure_json, step_json
from minitrain.sizes import format_size

_WHOLE = 2000  # steps that a chart draws with none left out
_BUCKETS = 500  # about one for every two pixels
_SERIES = ("peak_bytes", "end_bytes", "reserved_bytes", "process_bytes")


class RunData:
    """One reading of a run. A rank of None is the one with the highest peak."""

    def __init__(self, path: Path) -> None:
        self.ranks = read_run(path)
        self._whole = summarize(self.ranks)
        self._summaries = {None: self._whole, self._whole.rank.rank: self._whole}

    def _summary(self, rank: int | None) -> Summary:
        if rank not in self._summaries:
            own, whole = summarize(self.ranks, rank), self._whole
            # A failure on any rank is the run's failure, whichever of its ranks is on show.
            if takes_part(own.rank, self.ranks):
                own = dataclasses.replace(own, status=whole.status, failures=whole.failures)
            self._summaries[rank] = own
        return self._summaries[rank]

    def _peak(self, rank: int | None, key: str | None) -> Peak:
        for peak in self._summary(rank).peaks:
            if _key(peak) == key:
                return peak
        raise UsageError("That step has no trace any more. Choose another.")

    def overview(self, rank: int | None) -> dict[str, Any]:
        summary = self._summary(rank)
        own, highest = summary.rank, text.highest_step(summary)
        warnings = self._elsewhere(summary), text.untraced_peak(summary)
        return {
            "status": summary.status,
            "device": own.start.device,
            "traceable": own.start.traceable,
            "rank": own.rank,
            "worst_rank": self._whole.rank.rank,
            "ranks": [_rank_row(each, self.ranks) for each in self.ranks],
            "peak_bytes": summary.peak_bytes,
            "limit_bytes": own.start.limit_bytes,
            "lower_since_resume": bool(lower_since_resume(own)),
            "verdict": text.verdict(summary),
            "cut_off": text.cut_off(summary),
            "failure": self._failure(summary),
            "findings": [dataclasses.asdict(finding) for finding in summary.findings],
            "steps": {mode: _series(own, mode) for mode in ("train", "test")},
            "highest_step": highest and step_json(highest),
            "traces": [_trace_row(peak, own) for peak in summary.peaks],
            "highest_trace": summary.peak and _key(summary.peak),
            "reconciliation": text.reconciliation(summary),
            "notes": [*filter(None, warnings), *summary.notes],
        }

    def _elsewhere(self, shown: Summary) -> str | None:
        """The page stays on a rank while another goes higher, or starts to leak."""
        whole, peak = self._whole, self._whole.peak_bytes or 0
        if not takes_part(shown.rank, self.ranks):
            return f"The run resumed without this rank. Choose rank {whole.rank.rank} to follow it."
        unseen = {own.kind for own in whole.findings} - {own.kind for own in shown.findings}
        if unseen:
            return f"Choose rank {whole.rank.rank} for more findings: {', '.join(sorted(unseen))}."
        if notable(peak - (shown.peak_bytes or 0), peak):
            return f"Rank {whole.rank.rank} has the run's peak, {format_size(peak)}."
        return None

    def _failure(self, summary: Summary) -> dict[str, Any] | None:
        if summary.first_failure is None:
            return None
        failed, failure = summary.first_failure
        number = failed.rank if len(self.ranks) > 1 else None
        return failure_json(failed.rank, failure) | {
            "sentence": text.failure_sentence(number, failure, failed.start.limit_bytes),
            "advice": failure_advice(failure, failed),
        }

    def trace(self, rank: int | None, key: str | None) -> dict[str, Any]:
        """Every block, so that the page can say what was live at any moment."""
        peak = self._peak(rank, key)
        return _trace_row(peak, self._summary(rank).rank) | {
            "peak_moment": peak.moment,
            "phases": peak.trace.phases,
            "spans": peak.trace.spans,
            "blocks": _columns(peak.trace.blocks),
            "modules": [
                {"name": name, **dataclasses.asdict(figures)}
                for name, figures in module_figures(peak).items()
            ],
        }

    def side(self, rank: int | None, key: str | None) -> Summary:
        """One side of a comparison: a traced step or, with no key, the whole run."""
        if key is None:
            return self._summary(rank)
        peak = self._peak(rank, key)
        return dataclasses.replace(
            self._summary(rank), peak=peak, peak_bytes=peak.bytes, one_step=True
        )

    def totals(self, rank: int, key: str) -> dict[str, Any]:
        """A step set against itself: a file cannot hold every pair, so its page subtracts."""
        peak = self._peak(rank, key)
        return diff(peak.bytes, peak.bytes, peak, peak)


def _key(peak: Peak) -> str:
    return f"{peak.trace.mode}-{peak.trace.step}"


def _rank_row(rank: Rank, ranks: list[Rank]) -> dict[str, Any]:
    return {
        "rank": rank.rank,
        "status": rank.status,
        "left": not takes_part(rank, ranks),
        "peak_bytes": run_peak(rank),
        "end_bytes": rank.steps[-1].end_bytes if rank.steps else None,
        "process_bytes": text.process_peaks(rank)[1] or None,
    }


def _trace_row(peak: Peak, rank: Rank) -> dict[str, Any]:
    failure, trace = rank.failure, peak.trace
    return {
        "stopped_early": bool(failure and (failure.step, failure.mode) == (trace.step, trace.mode)),
        "key": _key(peak),
        "name": step_name(peak.trace.step, peak.trace.mode),
        "step": peak.trace.step,
        "mode": peak.trace.mode,
        "phase": peak.phase,
        "peak_bytes": peak.bytes,
        "moments": len(peak.curve),
        "categories": peak.categories,
        "notes": trace.notes,
        "began": rank.start.process_started,  # or the page keeps the trace of a run done again
    }


def _series(rank: Rank, mode: str) -> dict[str, Any]:
    """Each figure that was measured, thinned so that no spike is lost."""
    own = [step for step in rank.steps if step.mode == mode]
    thinned, traced = len(own) > _WHOLE, {t.step for t in rank.traces if t.mode == mode}
    shown, lines = _extremes(own, traced) if thinned else own, {}
    for field in _SERIES:
        sizes = {step.step: size for step in shown if (size := getattr(step, field)) is not None}
        if sizes:
            lines[field] = {"steps": list(sizes), "bytes": list(sizes.values())}
    return {"count": len(own), "thinned": thinned, "lines": lines}


def _extremes(steps: list[Step], traced: set[int]) -> list[Step]:
    """One choice for every line, or a tooltip would mix the figures of several steps."""
    kept = {step.step: step for step in steps if step.step in traced}
    for size_of in map(operator.attrgetter, _SERIES):
        known = [step for step in steps if size_of(step) is not None]
        kept |= {known[i].step: known[i] for i in thin(list(map(size_of, known)), _BUCKETS)}
    return [kept[number] for number in sorted(kept)]


def thin(values: Sequence[int], buckets: int) -> list[int]:
    """The indexes of the lowest and highest value in each bucket, so that no spike is lost."""
    width = -(-len(values) // buckets)
    kept = {0, len(values) - 1} if values else set()
    for start in range(0, len(values), width or 1):
        bucket = values[start : start + width]
        kept |= {start + bucket.index(min(bucket)), start + bucket.index(max(bucket))}
    # Or a line would slope to the next point that is kept, and draw one step's spike as a ramp.
    before = {i - 1 for i in kept if _stands_out(values[i], values[max(0, i - width) : i])}
    after = {i + 1 for i in kept if _stands_out(values[i], values[i + 1 : i + 1 + width])}
    return sorted(kept | before | after)


def _stands_out(value: int, others: Sequence[int]) -> bool:
    low, high = min(others, default=value), max(others, default=value)
    gap = max(low - value, value - high)
    return gap > high - low and notable(gap, value)


def _columns(blocks: list[Block]) -> dict[str, Any]:
    """A column for each field. Labels repeat, so each is sent once, and then by its index."""
    columns: dict[str, Any] = {
        field: [getattr(block, field) for block in blocks] for field in ("start", "end", "bytes")
    }
    labels = {}
    for field in LABELS:
        values = [getattr(block, field) for block in blocks]
        if field == "shape":
            values = [None if shape is None else tuple(shape) for shape in values]
        seen: dict[Any, int] = {}
        indexes = [seen.setdefault(value, len(seen)) for value in values]
        labels[field] = {"values": list(seen), "indexes": indexes}
    return columns | {"labels": labels}

"""What `show`, `diff` and a failing run print."""

import sys
from typing import Any

from minitrain.profiler.analysis.finding import Finding, step_name
from minitrain.profiler.analysis.run_peak import run_peak
from minitrain.profiler.analysis.summary import Summary, highest_rank, takes_part
from minitrain.profiler.run.records import Failure, Rank
from minitrain.profiler.views import text
from minitrain.profiler.views.printer import ROWS, Printer
from minitrain.sizes import format_size


def print_summary(summary: Summary, name: str) -> None:
    out, rank, peak = Printer(), summary.rank, summary.peak
    several = len(summary.ranks) > 1
    train = [step for step in rank.steps if step.mode == "train"]
    counts = f"{len(train):,} step{'s' * (len(train) != 1)}"
    counts += f" and {len(rank.steps) - len(train):,} test" if len(rank.steps) > len(train) else ""
    where = rank.start.device + f", rank {rank.rank}" * several
    out.line(f"{name}: {summary.status.replace('_', ' ')}, {counts} on {where}", "dim")
    out.line(text.verdict(summary), "bold")
    if summary.first_failure:
        failed, failure = summary.first_failure
        out.failure(failed.rank if several else None, failure, failed)
    if sentence := text.cut_off(summary):
        out.line(sentence, "red")
    out.findings(summary.findings)
    if not summary.findings and not summary.failures and summary.peak_bytes is not None:
        out.line(f"No findings{f' on rank {rank.rank}' * several}.")
    if several:
        out.heading("Ranks")
        current = [own for own in summary.ranks if takes_part(own, summary.ranks)]
        remarks = {own.rank: "" for own in current}
        remarks[highest_rank(current or summary.ranks).rank] = "highest"
        gone = "left at a resume"
        rows = [
            (f"rank {r.rank}", format_size(run_peak(r)), r.status, remarks.get(r.rank, gone))
            for r in summary.ranks
        ]
        out.table([""] * 4, rows, "lrll")
    if peak is not None:
        step = step_name(peak.trace.step, peak.trace.mode)
        out.peak(
            peak, f"What the peak is made of: {format_size(peak.bytes)}, {peak.phase} of {step}"
        )
    if warning := text.untraced_peak(summary):
        out.line()
        out.line(warning, "bold")
    if steps := train or rank.steps:
        out.chart(steps)
    if highest := text.highest_step(summary):
        phases = (f"{n} {format_size(sizes[0])}" for n, sizes in highest.phases.items() if sizes)
        out.line(f"Peak by phase in {step_name(highest.step, highest.mode)}: {', '.join(phases)}.")
    out.line()
    notes = [text.reconciliation(summary), *summary.notes, *(peak.trace.notes if peak else ())]
    if peak is None and rank.start.traceable and (rank.steps or summary.failures):
        notes.append("No step was traced. To see what the peak is made of: profiler.trace=auto")
    for note in filter(None, notes):
        out.line(note)


def print_failure(failure: Failure, rank: Rank, findings: list[Finding]) -> None:
    out = Printer(sys.stderr)
    out.failure(rank.rank or None, failure, rank)
    out.findings(findings)
    out.line()


def _change(size: int) -> str:
    return "+" * (size > 0) + format_size(size)


def print_diff(changes: dict[str, Any], base: str, new: str) -> None:
    out, before, after = Printer(), changes["peak_bytes"]["base"], changes["peak_bytes"]["new"]
    out.line(f"{base} -> {new}", "dim")
    verdict = f"Peak {format_size(before)} -> {format_size(after)}"
    if before and after:
        verdict += f": {_change(after - before)} ({after / before - 1:+.1%})"
    out.line(verdict, "bold")
    for finding in changes["new_findings"] or ():
        out.line()
        out.line(f"Only in the new run: {finding['message']}", "yellow")
    for group in ("categories", "modules", "sources"):
        rows = [
            (row["name"], format_size(row["base"]), format_size(row["new"]), _change(row["change"]))
            for row in changes[group][:ROWS]
            if row["change"]
        ]
        if rows:
            out.line()
            out.table((group, "base", "new", "change"), rows, "Lrrr")
    for note in changes["notes"]:
        out.line(note)

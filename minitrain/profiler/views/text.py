"""Sentences that the terminal and the page share."""

import re

from minitrain.profiler.analysis.finding import notable, step_name
from minitrain.profiler.analysis.peak import module_label
from minitrain.profiler.analysis.run_peak import lower_since_resume
from minitrain.profiler.analysis.stretches import last_stretch
from minitrain.profiler.analysis.summary import Summary, takes_part
from minitrain.profiler.run.records import Failure, Rank, Step, peak_phase
from minitrain.sizes import format_size

# How a rank fails when another is killed: by its connection, or by torchrun's SIGTERM.
_LOST_PEER = re.compile(r"by peer|gloo/transport|DistBackendError|DistNetworkError|SystemExit: 143")


def highest_step(summary: Summary) -> Step | None:
    """Of the steps with the run's peak: the one whose trace is shown, or the first steady one."""
    if summary.peak_bytes is None:
        return None
    steps, peak = summary.rank.steps, summary.peak
    shown = peak and (peak.trace.step, peak.trace.mode)
    top = [step for step in steps if step.peak_bytes == summary.peak_bytes]
    return min(top, key=lambda s: ((s.step, s.mode) != shown, bool(s.warmup)), default=None)


def _outside_steps(rank: Rank, size: int) -> str:
    """Where a peak was that no finished step has."""
    failure = rank.failure
    last = f"of {step_name(failure.step, failure.mode)}" if failure else "after the last step"
    if failure and (own := rank.end_phases.get(failure.phase)) and own[0] == size:
        return f"{failure.phase} {last}"  # leaving a region, the error went back to an earlier one
    ends = [(rank.end_phases, last)]
    ends += [(phases, "before the profiler was paused") for phases in rank.earlier_ends]
    found = ((peak_phase(phases, size), when) for phases, when in ends)
    return next(f"{name} {when}" for name, when in found if name is not None)


def verdict(summary: Summary) -> str:
    rank, peak, step = summary.rank, summary.peak, highest_step(summary)
    if summary.peak_bytes is None:
        if peak is None:
            return "No tensor memory has been measured."
        where = f"{peak.phase} of {step_name(peak.trace.step, peak.trace.mode)}"
        return f"Peak {format_size(peak.bytes)} in {where}, over the traced steps only."
    if step is not None:
        where = f"{peak_phase(step.phases, step.peak_bytes)} of {step_name(step.step, step.mode)}"
    else:
        where = _outside_steps(rank, summary.peak_bytes)
    limit, size = rank.start.limit_bytes, summary.peak_bytes
    if since := lower_since_resume(rank):
        size = since
        where += f", before the run resumed at step {rank.start.resumed_at}"
        where += f". Since then it is {format_size(since)}"
    if rank.start.resumed_at and limit and size > limit:
        limit = None  # it was set later
    share = f", {size / limit:.0%} of the {format_size(limit)} limit" if limit else ""
    return f"Peak {format_size(summary.peak_bytes)} in {where}{share}."


def untraced_peak(summary: Summary) -> str | None:
    """A warning, if every trace is far below the run's peak. Running out has its own report."""
    traced, peak = max((own.bytes for own in summary.peaks), default=0), summary.peak_bytes or 0
    ran_out = any(failure.out_of_memory for failure in summary.failures.values())
    if ran_out or not traced or not notable(peak - traced, peak):
        return None
    step = highest_step(summary)
    seen = {own.trace.step for own in summary.peaks if own.trace.mode == "train"}
    way = ""
    if step and step.mode == "train" and step.step not in seen:
        way = f" Rerun with profiler.trace=[{step.step}]."
    return f"The peak is {format_size(peak - traced)} above the highest trace.{way}"


def cut_off(summary: Summary) -> str | None:
    """Where a killed run was last seen, and which way its memory was going."""
    rank, who = summary.rank, "The run"
    lost = [r for r in summary.ranks if r.status == "cut_off" and takes_part(r, summary.ranks)]
    # After any other failure, it was torchrun that ended them.
    if not all(_LOST_PEER.search(f.error) for f in summary.failures.values()):
        return None
    largest = max(lost, key=_last_size, default=rank)
    if rank.status != "cut_off":
        if not lost:
            return None
        rank = largest
        who = f"Rank {rank.rank}" + f", the largest of {len(lost)}," * (len(lost) > 1)
    last, beat = rank.steps[-1] if rank.steps else None, rank.last_seen
    where = f"after {step_name(last.step, last.mode)}" if last else "before its first step ended"
    # A plain loop's heartbeat takes any step for a train step.
    guessed = beat and last and (beat.mode, last.mode) == ("train", "test")
    if beat and not _is_stale(rank) and (rank.start.has_engine or not guessed):
        where += f", in {beat.phase} of {step_name(beat.step, beat.mode)}"
    if size := _last_size(rank):
        where += f", with the process at {format_size(size)}"
    text = f"{who} was cut off, with no last record (killed, perhaps). Last seen {where}."
    recent = last_stretch(rank)[-100:]
    if len(recent) > 1:
        trends = [
            f"{name} went from {format_size(first)} to {format_size(final)}"
            for name, first, final in (
                ("tensors", recent[0].end_bytes, recent[-1].end_bytes),
                ("the process", recent[0].process_bytes, recent[-1].process_bytes),
            )
            if first is not None
        ]
        steps = f"{len(recent)} {'test ' * (recent[0].mode == 'test')}steps"
        text += f" Trend over its last {steps}: {', and '.join(trends)}."
    # torchrun ends the others when one is killed.
    if size and notable((most := _last_size(largest)) - size, size):
        text += (
            f" Rank {largest.rank} was cut off with its process at "
            f"{format_size(most)}, so it may have been the first."
        )
    return text


def _is_stale(rank: Rank) -> bool:
    """The heartbeat may be a second older than the last step."""
    beat, steps = rank.last_seen, reversed(rank.steps)
    return beat is None or any(s.mode == beat.mode and s.step >= beat.step for s in steps)


def _last_size(rank: Rank) -> int:
    """Of the process."""
    newest = rank.steps[-1] if rank.steps and _is_stale(rank) else rank.last_seen
    return (newest and newest.process_bytes) or 0


def failure_sentence(rank: int | None, failure: Failure, limit: int | None) -> str:
    what = "Out of memory" if failure.out_of_memory else "Failed"
    if re.match(r"KeyboardInterrupt|SystemExit(: \d+)?$", failure.error):
        what = "Interrupted"
    text = what + (f" on rank {rank}" if rank is not None else "")
    text += f" in {failure.phase} of {step_name(failure.step, failure.mode)}"
    text += f", in module {module_label(failure.module)}" if failure.module is not None else ""
    text += f", at {failure.source}." if failure.source else "."
    if failure.requested_bytes is None:
        return f"{text} {failure.error}" if what != "Interrupted" else text
    text += f" It asked for {format_size(failure.requested_bytes)}"
    text += (
        f" with {format_size(failure.live_bytes)} live" if failure.live_bytes is not None else ""
    )
    return text + (f", under a limit of {format_size(limit)}." if limit else ".")


def process_peaks(rank: Rank) -> tuple[int, int]:
    """In its records, and in all: it may have swelled in a step that never ended. 0 if unknown."""
    ended = max((own.process_bytes or 0 for own in (*rank.steps, rank.end) if own), default=0)
    last = rank.last_seen.process_bytes if ended and rank.last_seen else 0
    return ended, max(ended, last or 0)


def reconciliation(summary: Summary) -> str | None:
    """Tensor bytes set against what `top` and `nvidia-smi` show."""
    steps, tensors = summary.rank.steps, summary.peak_bytes
    ended, process = process_peaks(summary.rank)
    reserved = max((step.reserved_bytes or 0 for step in steps), default=0)
    if not process:
        return None
    if reserved:
        return (
            f"CUDA reserved {format_size(reserved)} for {format_size(tensors)} of tensors; "
            "nvidia-smi shows that plus the CUDA context. On the host, the process took "
            f"{format_size(process)}."
        )
    text = f"The process, as top shows it, took up to {format_size(process)}"
    if tensors is None or summary.rank.start.device != "cpu":
        return f"{text}."
    if notable(process - ended, ended):
        return f"{text}, in a step that had not ended, and whose tensors are not known."
    if process < tensors:
        return (
            f"{text}: less than the tensors, since it is sampled, and leaves out untouched pages."
        )
    traces = ", traces" if summary.peaks else ""
    return (
        f"{text}: {format_size(tensors)} of tensors, and about {format_size(process - tensors)} "
        f"of Python, libraries, loader workers{traces} and the heap's slack."
    )

"""An answer as text, and as JSON."""

import dataclasses
import shlex
from typing import Any

from minitrain.estimate.answer import Answer
from minitrain.estimate.search import Fit
from minitrain.profiler.analysis.peak import Peak, total_by
from minitrain.profiler.run.records import FORMAT
from minitrain.profiler.views.as_json import peak_json
from minitrain.profiler.views.printer import Printer
from minitrain.profiler.views.text import failure_sentence
from minitrain.sizes import format_size

_FIXED = ("parameters", "buffers", "gradients", "optimizer_state", "retained")


def answer_json(answer: Answer) -> dict[str, Any]:
    result = {
        "format": FORMAT,
        "device": answer.device,
        "peak_bytes": answer.measured_bytes or answer.estimated_bytes,
        "estimated_bytes": answer.estimated_bytes,
        "measured_bytes": answer.measured_bytes,
        "out_of_memory": answer.ran_out if answer.measured else None,
        "trace": answer.peak and peak_json(answer.peak),
        "what_if": [dataclasses.asdict(row) for row in answer.what_if],
        "notes": answer.notes,
    }
    if (fit := answer.fit) is not None:
        split = fit.split and {"batch_size": fit.split[0], "gradient_accumulation": fit.split[1]}
        result |= {"batch_size": fit.batch_size, "same_effective_batch": split}
    return result


def print_answer(answer: Answer) -> None:
    out, estimate = Printer(), format_size(answer.estimated_bytes)
    if answer.fit is not None:
        _print_fit(out, answer, answer.fit)
    where = f"at batch size {answer.batch_size} on {answer.device}"
    if answer.measured_bytes is not None:
        was = f" The estimate was {estimate}." * (answer.estimated_bytes is not None)
        size = format_size(answer.measured_bytes)
        out.line(f"Measured peak {size} {where}, in real steps.{was}", "bold")
    elif answer.estimated_bytes is not None:
        out.line(f"Estimated peak {estimate} {where}.", "bold")
    limit = f" under a limit of {format_size(answer.limit_bytes)}" * bool(answer.limit_bytes)
    over = answer.limit_bytes and (answer.estimated_bytes or 0) > answer.limit_bytes
    if answer.ran_out:
        out.line(f"The real steps ran out of memory {where}{limit}.", "bold red")
        if answer.failure is not None:
            out.line(failure_sentence(None, answer.failure, None))
    elif over and not answer.fit and not answer.measured:
        out.line(f"It does not fit{limit}.", "bold red")
    if answer.peak is not None:
        which = "estimated " * answer.ran_out
        phase = answer.peak.phase + " of the evaluation" * answer.in_evaluation
        out.peak(answer.peak, f"What the {which}peak is made of, in {phase}")
    if answer.what_if and answer.config_bytes:
        out.heading(f"What if (the config as it is: {format_size(answer.config_bytes)})")
    for row in answer.what_if:
        if row.peak_bytes is None or not answer.config_bytes:
            out.line(f"  {row.name:<40}{row.reason}")
            continue
        saved = 1 - row.peak_bytes / answer.config_bytes
        effect = f"{'saves' if saved > 0 else 'adds'} {abs(saved):.0%}"
        effect = "saves nothing" if abs(saved) <= 0.005 else effect
        out.line(f"  {row.name:<40}{format_size(row.peak_bytes):>10}  {effect}")
        if row.overrides:
            print(f"    {shlex.join(row.overrides)}")  # never wrapped, so that it can be pasted
    out.line()
    for note in answer.notes:
        out.line(note)


def _print_fit(out: Printer, answer: Answer, fit: Fit) -> None:
    limit = format_size(answer.limit_bytes)
    if fit.batch_size:
        text = f"The largest batch that fits in {limit}: data.batch_size={fit.batch_size}"
        text += ", the whole data set" * fit.whole_data_set
        if fit.estimated_batch_size not in (None, fit.batch_size):
            text += f" (measured; the estimate said {fit.estimated_batch_size})"
        out.line(text, "bold")
    else:
        setting = f" with engine.gradient_accumulation={fit.accumulation}" * (fit.accumulation > 1)
        in_test = answer.failure is not None and answer.failure.mode == "test"
        needs = _needs(answer.peak) if answer.peak and not in_test else ""
        fewest = "one sample" if answer.batch_size == 1 else "its smallest batch, of 2,"
        out.line(f"Not even {fewest} fits in {limit}{setting}.{needs}", "bold red")
    if fit.split is not None:
        out.line(f"To keep the effective batch of {fit.effective_batch}:")
        out.line(f"  data.batch_size={fit.split[0]} engine.gradient_accumulation={fit.split[1]}")
    elif fit.batch_size:
        out.line(f"No split of the effective batch of {fit.effective_batch} fits.")
    out.line()


def _needs(peak: Peak) -> str:
    sizes = total_by((b for b in peak.trace.blocks if b.category in _FIXED), lambda b: b.category)
    parts = ", ".join(f"{name} {format_size(size)}" for name, size in sizes.items() if size)
    text = f" Whatever the batch, it needs {format_size(sum(sizes.values()))}: {parts}."
    live = total_by(peak.blocks, lambda block: block.category)
    if rest := next((name for name in live if name not in _FIXED), None):
        text += f" The peak also has {format_size(live[rest])} of {rest}, in {peak.phase}."
    return text

"""What an answer assumes, and what it leaves out."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

from minitrain.estimate.predict import Predictor
from minitrain.estimate.sample import SCANNED
from minitrain.profiler.analysis.finding import notable
from minitrain.profiler.analysis.peak import Peak
from minitrain.sizes import format_size

if TYPE_CHECKING:
    from minitrain.estimate.answer import Answer

_HIDES_SCRATCH = re.compile(
    "convolution|rnn|lstm|gru|fft|linalg_(?!vector_norm)|sort|cdist|encoder_layer|multi_head"
)


def notes_on(predictor: Predictor, answer: Answer) -> list[str]:
    notes = []
    if predictor.largest.varies:
        notes.append(
            "Samples vary in size: every one is taken to be as large as the largest of up to "
            f"{SCANNED:,} that were read, and padded as the longest would have it."
        )
    if answer.ran_out:
        notes.append("The real steps did not end, so they have no peak.")
    elif answer.measured:
        notes.append(
            "Measured on the largest samples, and on the run's own first steps. Where memory "
            "depends on a batch's values or on chance, a later step can take more."
        )
        if answer.in_evaluation and answer.estimated_bytes is not None:
            notes.append(
                "The evaluation sets the peak. The estimate and its what-ifs are of training alone."
            )
        estimated, measured = answer.estimated_bytes or 0, answer.measured_bytes or 0
        if answer.peak and notable(measured - answer.peak.bytes, measured):
            notes.append(
                f"The breakdown is of a lower peak, {format_size(answer.peak.bytes)}. A hook or "
                "an untraced step went higher: a run's own report says where."
            )
        if notable(estimated - measured, estimated):
            notes.append(
                "The real steps took less than the estimate. If a hook freezes weights only at "
                "first, go by the estimate."
            )
    else:
        notes += [f"{doubt} Check with --measure." for doubt in sorted(predictor.doubts)]
    context = "the CUDA context and the allocator's slack, " * (answer.device == "cuda")
    if answer.measured_bytes is not None or answer.peak is None:
        return [*notes, f"Left out: {context}Python and its libraries."]
    workspaces = "cuBLAS's workspaces (tens of MiB), " * (answer.device == "cuda")
    notes.append(
        f"Assumes {answer.device} kernels, in one process. Left out: scratch memory inside "
        f"kernels, loading, trainer hooks, evaluation, {workspaces}{context}Python and its "
        "libraries."
    )
    if answer.device == "cpu" and not answer.measured and _loading_may_peak(answer.peak):
        notes.append("Loading can take twice the batch, and so set the peak. Check with --measure.")
    ops = {block.op for block in answer.peak.trace.blocks if _HIDES_SCRATCH.search(block.op or "")}
    if ops and not answer.measured:
        names = ", ".join(sorted(str(op).removeprefix("aten::") for op in ops))
        notes.append(f"These kernels can take much scratch memory: {names}. Check with --measure.")
    accumulation = predictor.job.config.engine.gradient_accumulation
    if answer.what_if or (answer.fit and answer.fit.split and answer.fit.split[1] != accumulation):
        notes.append(
            "Accumulation trains as one large batch does, unless the samples of a batch affect "
            "each other, as in a batch norm or a contrastive loss."
        )
    if predictor.compiles:
        notes.append("The estimate is of the model without torch.compile. Check with --measure.")
    return notes


def _loading_may_peak(peak: Peak) -> bool:
    """The samples and their stacked copy are live together."""
    return peak.curve[0] + 2 * peak.categories["inputs"] > 1.02 * peak.bytes

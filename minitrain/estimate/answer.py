"""Put the estimate, the fit, the measurement and the savings together."""

import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from minitrain.estimate.errors import MEASURE, NeedsValues
from minitrain.estimate.measure import Outcome, measure
from minitrain.estimate.predict import Predictor
from minitrain.estimate.sample import SCANNED
from minitrain.estimate.search import Fit, FitSearch
from minitrain.estimate.what_if import WhatIf, what_if
from minitrain.profiler.analysis.finding import notable
from minitrain.profiler.analysis.peak import Peak
from minitrain.profiler.analysis.summary import Summary
from minitrain.profiler.run.records import Failure

_HIDES_SCRATCH = re.compile(
    "convolution|rnn|lstm|gru|fft|linalg_(?!vector_norm)|sort|cdist|encoder_layer|multi_head"
)


@dataclass(slots=True)
class Answer:
    """With a fit, the figures are those of the batch that was found, or of one sample."""

    device: str
    batch_size: int
    peak: Peak | None = None
    estimated_bytes: int | None = None
    measured: bool = False
    measured_bytes: int | None = None  # None if it was not measured, or ran out of memory
    failure: Failure | None = None  # of the real steps
    limit_bytes: int | None = None
    fit: Fit | None = None
    config_bytes: int | None = None  # the estimate that the what-if rows start from
    what_if: list[WhatIf] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def ran_out(self) -> bool:
        return self.measured and self.measured_bytes is None


def answer_for(
    path: str, overrides: Sequence[str], size: int | None, measured: bool, savings: bool
) -> Answer:
    predictor = Predictor(path, overrides)
    config, limit = predictor.job.config, size or predictor.job.config.profiler.limit
    answer = Answer(predictor.job.device.type, config.data.batch_size, limit_bytes=limit)
    try:
        if size is not None:  # a search needs a batch that can grow
            predictor.make_batch(len(predictor.largest.indices) + 1)
        config_bytes = predictor.peak().bytes
        # A larger batch's labels may be too many to keep their values.
        answer.fit = None if size is None else FitSearch(predictor, size, True).by_estimate()
        answer.config_bytes = config_bytes
    except Exception as error:  # a fault that real steps share comes back in them
        if not measured:
            raise
        cause = "" if isinstance(error, NeedsValues) else "The estimate failed: "
        answer.notes.append(cause + str(error).removesuffix(f" {MEASURE}"))

    estimable = answer.config_bytes is not None

    @functools.cache
    def run(batch: int, accumulation: int) -> Outcome:
        return measure(path, [*overrides, *predictor.resized(batch, accumulation)], limit)

    if size is not None:
        search = FitSearch(predictor, size, estimable)
        if measured:
            answer.fit = search.by_measuring(run, answer.fit)
        assert answer.fit is not None
        answer.batch_size = search.trainable(answer.fit.batch_size)
    shape = answer.batch_size, config.engine.gradient_accumulation
    if estimable:
        answer.peak = predictor.peak(*predictor.resized(*shape))
        answer.estimated_bytes = answer.peak.bytes
        answer.what_if = what_if(predictor) if savings else []
    answer.measured = measured
    outcome = run(*shape) if measured else None
    if isinstance(outcome, Summary):
        answer.measured_bytes, answer.peak = outcome.peak_bytes, outcome.peak or answer.peak
    else:
        answer.failure = outcome
    answer.notes += _notes(predictor, answer)
    return answer


def _notes(predictor: Predictor, answer: Answer) -> list[str]:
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
        estimated = answer.estimated_bytes or 0
        if notable(estimated - (answer.measured_bytes or 0), estimated):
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

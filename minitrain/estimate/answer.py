"""Put the estimate, the fit, the measurement and the savings together."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field

from minitrain.estimate.errors import MEASURE, NeedsValues
from minitrain.estimate.measure import Outcome, evaluation_peaks, measure
from minitrain.estimate.notes import notes_on
from minitrain.estimate.predict import Predictor
from minitrain.estimate.search import Fit, FitSearch
from minitrain.estimate.what_if import WhatIf, what_if
from minitrain.profiler.analysis.peak import Peak, highest_peak
from minitrain.profiler.analysis.summary import Summary
from minitrain.profiler.run.records import Failure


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

    @property
    def in_evaluation(self) -> bool:
        return self.peak is not None and self.peak.trace.mode == "test"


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
        if _peaks_in_evaluation(outcome):
            resized = [*overrides, *predictor.resized(*shape)]
            answer.peak = highest_peak(outcome.peaks + evaluation_peaks(path, resized))
    else:
        answer.failure = outcome
    answer.notes += notes_on(predictor, answer)
    return answer


def _peaks_in_evaluation(run: Summary) -> bool:
    highest = {step.mode for step in run.rank.steps if step.peak_bytes == run.peak_bytes}
    return highest == {"test"}

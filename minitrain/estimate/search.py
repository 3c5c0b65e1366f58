"""The largest batch that fits, in few tries."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, replace

from minitrain.estimate.measure import Outcome
from minitrain.estimate.predict import Predictor

_LARGEST_BATCH = 2**20


@dataclass(slots=True)
class Fit:
    batch_size: int  # 0 if nothing fits
    accumulation: int  # the config's own, which `batch_size` is for
    whole_data_set: bool
    effective_batch: int
    split: tuple[int, int] | None  # the batch size and accumulation that keep the effective batch
    estimated_batch_size: int | None = None  # before measuring corrected it


class FitSearch:
    """A peak is asked for by batch size and accumulation."""

    def __init__(self, predictor: Predictor, limit: int, estimable: bool) -> None:
        self._predictor, self._limit, self._estimable = predictor, limit, estimable
        self._batch = predictor.job.config.data.batch_size
        self._accumulation = predictor.job.config.engine.gradient_accumulation

    def by_estimate(self) -> Fit:
        return self._fit(self._estimate, self._batch)

    def by_measuring(self, run: Callable[[int, int], Outcome], estimated: Fit | None) -> Fit:
        first = estimated.batch_size if estimated else None
        fit = self._fit(lambda *own: getattr(run(*own), "peak_bytes", None), first or self._batch)
        return replace(fit, estimated_batch_size=first)

    def trainable(self, batch: int) -> int:
        """The nearest size that can train: a batch norm cannot on one sample."""
        try:
            if batch <= 1 and self._estimable:
                self._estimate(1, self._accumulation)
        except ValueError:
            return 2
        return max(1, batch)

    def _estimate(self, batch: int, accumulation: int) -> int:
        return self._predictor.peak(*self._predictor.resized(batch, accumulation)).bytes

    def _fit(self, peak_of: Callable[[int, int], int | None], start: int) -> Fit:
        limit, accumulation, samples = self._limit, self._accumulation, self._predictor.largest.size
        most = samples or _LARGEST_BATCH
        batch = largest_fitting(
            lambda size: peak_of(self.trainable(size), accumulation), limit, start, most
        )

        def fits(split: tuple[int, int]) -> bool:
            return (peak_of(*split) or limit + 1) <= limit

        # Accumulating keeps the gradients through each forward, so each split is checked alone.
        effective = self._batch * accumulation
        any_size = batch == samples and not self._predictor.job.config.data.drop_last
        top = effective if any_size else min(batch, effective)
        sizes = (size for size in range(top, 0, -1) if not effective % size)
        splits = ((size, effective // size) for size in sizes if self.trainable(size) == size)
        split = next(filter(fits, splits), None)
        if split is None and accumulation > 1 and effective <= most:  # the whole may still fit
            with contextlib.suppress(Exception):  # the model may refuse so large a batch in any way
                split = (effective, 1) if fits((effective, 1)) else None
        return Fit(batch, accumulation, batch == samples, effective, split)


def largest_fitting(peak_of: Callable[[int], int | None], limit: int, start: int, most: int) -> int:
    """A size up to `most` that fits while the next does not; 0 if not even 1 fits.

    `peak_of` gives None for a size that is known only to be too large.
    """
    fits, fails = 0, most + 1
    known: list[tuple[int, int]] = []
    size, tries = min(start, most), 0
    while fails - fits > 1:
        peak, tries = peak_of(size), tries + 1
        if peak is not None:
            known.append((size, peak))
        if peak is not None and peak <= limit:
            fits = size
        else:
            fails = size
        guess = (fits + fails) // 2 if fails <= most else 2 * fits
        # The peak is close to a line in the batch size. Halving in between bounds the worst case.
        if len(known) > 1 and peak is not None and (tries < 5 or tries % 2):
            (a, peak_a), (b, peak_b) = known[-2:]
            if (peak_b - peak_a) * (b - a) > 0:
                guess = b + (limit - peak_b) * (b - a) // (peak_b - peak_a)
        size = max(fits + 1, min(fails - 1, guess))
    return fits

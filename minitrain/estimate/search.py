"""The largest batch that fits, in few tries."""

from collections.abc import Callable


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

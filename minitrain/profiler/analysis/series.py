"""Tell growth of what steps leave live from noise, varying batches, or a cache that has filled."""

from dataclasses import dataclass

from minitrain.profiler.analysis.floor import Floor, Growth
from minitrain.profiler.run.records import Step


@dataclass(frozen=True, slots=True)
class TensorGrowth:
    timing: Growth
    bytes_per_step: float | None  # None while batches of varying size hide it
    blocks_per_step: float
    in_jumps: bool = False  # `timing` is that of the larger rises, with small ones between them
    same_blocks: bool = False  # their number has long been level, so no collection is filling
    first_release: int | None = None  # set if only the steps that released a climb were compared
    tentative: bool = False  # it has too few rises, so it takes a trace to be sure
    of_bytes: Growth | None = None  # if `bytes_per_step` is that of one series' own rises

    @property
    def uneven(self) -> bool:
        """Whether a few rises make most of `bytes_per_step`."""
        return self.of_bytes is not None and 16 * self.of_bytes.usual < self.of_bytes.per_step

    @property
    def in_climbs(self) -> bool:
        return self.first_release is not None


class Series:
    """Of steps that have counters."""

    def __init__(self) -> None:
        self.bytes, self._blocks, self._batches = Floor(), Floor(), Floor()
        self.flat = True  # there was no growth at the latest look, and nothing was added since

    def add(self, step: Step) -> int:
        """Returns how many rises in a row it gives back, of the bytes or of the blocks."""
        self.flat = False
        self._batches.add(step.step, step.batch_bytes or 0)
        undone = self.bytes.add(step.step, step.end_bytes or 0)
        return max(undone, self._blocks.add(step.step, step.blocks or 0))

    def growth(self, now: int, least_rises: int) -> TensorGrowth | None:
        size = self.bytes.growth(now, least_rises)
        blocks = self._blocks.growth(now, least_rises)
        self.flat = size is None and blocks is None
        if size is None or self._batches_explain(size, now):
            # The tensors of an episode come and go, and get more as an agent learns.
            swings = size is None or self.bytes.swings_explain(size)
            if blocks is None or (swings and self._blocks.swings_explain(blocks)):
                return None
            return TensorGrowth(blocks, None, blocks.per_step)
        timing = blocks or size  # the same blocks may also get larger, as by `torch.cat`
        # Varying batches make a few more rises after a collection is full.
        filled = self._blocks.last_rise
        level = size.latest - filled > max(16 * size.interval, filled - size.since)
        blocks_per_step = blocks.per_step if blocks else 0
        return TensorGrowth(
            timing, size.per_step, blocks_per_step, same_blocks=level, of_bytes=size
        )

    def _batches_explain(self, size: Growth, now: int) -> bool:
        """Whether batches that grow or vary could have made these rises."""
        if self.bytes.last_fall <= size.since:
            return self._batches.growth(now, 2) is not None
        clear = size.rises >= 16 and size.total > 8 * self.bytes.deepest_fall
        return not clear or self._batches.growth(now, 8) is not None

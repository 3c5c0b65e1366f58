"""Find lasting growth of tensors, by comparing the steps that are alike."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from minitrain.profiler.analysis.climbs import RELEASE, Climbs
from minitrain.profiler.analysis.finding import NOTABLE_BYTES, notable
from minitrain.profiler.analysis.floor import Floor
from minitrain.profiler.analysis.series import Series, TensorGrowth
from minitrain.profiler.run.records import Step


class _Jumps:
    """The steps that change the bytes by more than noise does, and than those between them do."""

    def __init__(self, step: int, size: int) -> None:
        self.floor = Floor()
        self.floor.add(step, size)
        self._after = self._change = size  # the bytes after the last one, and the latest change
        self._changed_at = step

    def add(self, step: int, size: int, change: int, noise: int) -> bool:
        """Returns whether it is one."""
        before = self._change * (self._changed_at == step - 1)
        self._change, self._changed_at = change, step
        if abs(change) < max(NOTABLE_BYTES, 4 * noise, 4 * before):
            return False
        crept, self._after = size - change - self._after, size
        if abs(change) < crept:
            return False
        self.floor.add(step, size)
        return True


class TensorTrend:
    """What is live at the end of each step. Fed one step at a time, in constant memory."""

    def __init__(self) -> None:
        self._series = Series()
        self._first: Step | None = None
        self._latest = Step(0, "", {})
        self._jumps = _Jumps(0, 0)
        self._climbs: Climbs | None = None
        self._quiet_since: Step | None = None  # a release after which a look found nothing
        self._noise = 0  # the most bytes that a step gave back, apart from releases
        # If a loop accumulates across steps, gradients come and go, and can hide a leak.
        self._updates: TensorTrend | None = None  # of only the steps in which the optimizer ran

    def add(self, step: Step) -> None:
        if "optimizer" not in step.phases:
            if self._updates is None and "backward" in step.phases:
                self._updates = TensorTrend()
        elif self._updates is not None:
            self._updates.add(step)
        if (size := step.end_bytes) is None or step.blocks is None:
            return
        before, self._latest = self._latest, step
        same = size == before.end_bytes and step.blocks == before.blocks
        if same and step.batch_bytes == before.batch_bytes:  # as most steps are
            return
        if self._first is None:
            self._first, self._jumps = step, _Jumps(step.step, size)
        else:
            noise = self._series.bytes.deepest_fall
            if self._jumps.add(step.step, size, size - (before.end_bytes or 0), noise):
                self._quiet_since = None
        if self._series.add(step) < RELEASE:
            self._noise = max(self._noise, (before.end_bytes or 0) - size)
        elif step.collected_bytes:
            pass  # the collector leaves some garbage for its rarer full runs
        elif self._climbs is None:
            self._climbs = Climbs(self._first, before, step)
        else:
            self._climbs.add(before, step)

    @property
    def flat(self) -> bool:
        """Whether there was no growth at the latest look, and nothing that matters has changed."""
        if self._climbs is not None and self._climbs.bottom is self._quiet_since:
            return self._climbs.explain(self._latest, self._noise)
        return self._series.flat and (self._updates is None or self._updates.flat)

    @property
    def released(self) -> bool:
        """Whether the latest step released a climb."""
        return self._climbs is not None and self._climbs.bottom is self._latest

    def growth(self, least_rises: int = 4) -> TensorGrowth | None:
        plain = self._series.growth(self._latest.step, least_rises)
        found = self._in_jumps_or_updates(plain, least_rises)
        self._quiet_since = None
        if self._climbs is None or not self._climbs.explain(self._latest, self._noise):
            return found
        own = plain.of_bytes if plain else None
        lasting = self._climbs.growth(self._latest, own, self._noise, least_rises)
        if found and found.in_jumps:  # they need not come with the releases
            return replace(found, blocks_per_step=lasting.blocks_per_step if lasting else 0)
        if lasting is None:
            self._quiet_since = self._climbs.bottom
        return lasting

    def step_by_step(self, least_rises: int = 4) -> TensorGrowth | None:
        """With no regard to whether such growth was released before."""
        plain = self._series.growth(self._latest.step, least_rises)
        return self._in_jumps_or_updates(plain, least_rises)

    def _in_jumps_or_updates(
        self, found: TensorGrowth | None, least_rises: int
    ) -> TensorGrowth | None:
        """What all steps show, unless those fewer steps show it better."""
        if found and found.bytes_per_step is not None:
            jumps = self._jumps.floor.growth(self._latest.step, least_rises)
            if jumps and jumps.interval > found.timing.interval:
                found = TensorGrowth(jumps, jumps.per_step, found.blocks_per_step, in_jumps=True)
        own = self._updates.growth(least_rises) if self._updates else None
        if own is None or self._latest.step - own.timing.latest > own.timing.interval:
            return found
        # Its rate is free of gradients, but updates may have begun long after the growth did.
        older = found and found.timing.since < own.timing.since - own.timing.interval
        return found if older else own


def tensor_growths(steps: Sequence[Step], died: bool = False) -> Iterator[TensorGrowth]:
    """The likeliest first. Less is asked of a run that `died` of memory."""
    trend = TensorTrend()
    for step in steps:
        trend.add(step)
    found = trend.growth()
    # Few copies of a large model fit.
    if died and (early := trend.growth(3)) and (not found or early.in_jumps > found.in_jumps):
        yield replace(early, tentative=True)
    if found:
        yield found
    if died and (climb := trend.step_by_step()):
        grown = (climb.bytes_per_step or 0) * (climb.timing.latest - climb.timing.since)
        if notable(grown, steps[-1].peak_bytes or 0):
            yield climb

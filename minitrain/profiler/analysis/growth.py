"""Find lasting growth of tensors, by comparing the steps that are alike."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from minitrain.profiler.analysis.climbs import RELEASE, Climbs
from minitrain.profiler.analysis.finding import NOTABLE_BYTES, notable
from minitrain.profiler.analysis.floor import Floor, Growth
from minitrain.profiler.analysis.series import Series, TensorGrowth
from minitrain.profiler.run.records import Step

_LEAST_JUMPS = (NOTABLE_BYTES, 2**10)  # the small ones must not set the pace of the large


class _Jumps:
    """The steps that change the bytes by more than noise does, and than those between them do."""

    def __init__(self, first: Step, least: int) -> None:
        self._bytes, self._batches, self._least = Floor(), Floor(), least
        self._note(first)
        # The bytes after the last one, and the latest change.
        self._after = self._change = first.end_bytes or 0
        self._changed_at = first.step

    def add(self, step: Step, change: int, noise: int) -> bool:
        """Returns whether it is one."""
        before = self._change * (self._changed_at == step.step - 1)
        self._change, self._changed_at = change, step.step
        if abs(change) < max(self._least, 4 * noise, 4 * before):
            return False
        size = step.end_bytes or 0
        crept, self._after = size - change - self._after, size
        if abs(change) < crept:
            return False
        self._note(step)
        return True

    def _note(self, step: Step) -> None:
        self._bytes.add(step.step, step.end_bytes or 0)
        self._batches.add(step.step, step.batch_bytes or 0)

    def growth(self, now: int, least_rises: int) -> Growth | None:
        """None if the batches grow with them, as in a curriculum."""
        found = self._bytes.growth(now, least_rises)
        return None if found is None or self._batches.growth(now, least_rises) else found


class TensorTrend:
    """What is live at the end of each step. Fed one step at a time, in constant memory."""

    def __init__(self) -> None:
        self._series = Series()
        self._first: Step | None = None
        self._latest = Step(0, "", {})
        self._jumps: list[_Jumps] = []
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
            self._first, self._jumps = step, [_Jumps(step, least) for least in _LEAST_JUMPS]
        else:
            change, noise = size - (before.end_bytes or 0), self._series.bytes.deepest_fall
            for jumps in self._jumps:
                if jumps.add(step, change, noise):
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
        # Jumps need not come with the releases, but must have outlasted one.
        release = self._climbs.bottom.step
        if found and found.in_jumps and found.timing.since + found.timing.interval < release:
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
        growths = (own.growth(self._latest.step, least_rises) for own in self._jumps)
        jumps = next(filter(None, growths), None)
        if jumps and jumps.interval > 1:
            blocks = found.blocks_per_step if found else 0
            found = TensorGrowth(jumps, jumps.per_step, blocks, in_jumps=True)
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

"""What to tell the user of a leak while training goes on."""

from minitrain.profiler.analysis.finding import Finding, notable
from minitrain.profiler.analysis.floor import Growth
from minitrain.profiler.run.records import Step

_RISES = 16  # or a cache that is still filling would be announced
_STEPS = 100


class Announcer:
    def __init__(self) -> None:
        self.standing: Finding | None = None  # announced, and not taken back
        self._sources: set[str | None] = set()  # of all that were announced

    def announce(self, finding: Finding, timing: Growth, step: Step) -> str | None:
        """The first leak once it has gone on for long, and one from another line once notable."""
        span = step.step - timing.since
        long = timing.rises >= _RISES or (timing.rises > 4 and span >= _STEPS)
        large = notable((finding.bytes or 0) * span, step.peak_bytes or 0)
        other = finding.source is not None and finding.source not in self._sources
        if not long or (self._sources and not (large and other)):
            return None
        self.standing = finding
        self._sources.add(finding.source)
        return finding.message

    def is_mostly_gone(self, lasting: Finding | None) -> bool:
        """Whether what was announced was mostly released, so that only `lasting` is left."""
        if self.standing is None:
            return False
        return lasting is None or 4 * (lasting.bytes or 0) < (self.standing.bytes or 0)

    def take_back(self, step: Step) -> str | None:
        if self.standing is None:
            return None
        self.standing = None
        return (
            f"That growth had stopped by step {step.step}: it may have been a cache filling, "
            "or have lasted for one epoch."
        )

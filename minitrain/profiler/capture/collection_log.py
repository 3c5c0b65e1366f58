"""How many tensor bytes the garbage collector frees."""

import gc
from collections import deque
from collections.abc import Callable
from functools import partial
from itertools import pairwise, repeat

from minitrain.profiler.run.records import gc_paused

_MOST_SAMPLES = 2**14  # between two steps


def _objects_collected() -> int:
    return sum(generation["collected"] for generation in gc.get_stats())


class CollectionLog:
    """Reads `live_bytes` before and after each collection, until `close`.

    Python discards what a callback of the collector raises, and a signal that comes during a
    collection is handled in the next Python code. So that Ctrl-C and a handler's `sys.exit` are
    not lost, the callback is made of built-ins, and `live_bytes` should be one too.
    """

    def __init__(self, live_bytes: Callable[[], int]) -> None:
        self._samples: deque[tuple[str, int]] = deque(maxlen=_MOST_SAMPLES)
        self._collected = _objects_collected()

        def logging(event: str) -> property:
            samples = zip(repeat(event), iter(live_bytes, None), strict=False)
            return property(partial(next, map(self._samples.append, samples)))

        # The collector calls it with "start" or "stop", and a dict that serves as the default.
        events = type("Events", (), {event: logging(event) for event in ("start", "stop")})
        self._callback = partial(getattr, events())
        gc.callbacks.append(self._callback)

    def close(self) -> None:
        gc.callbacks.remove(self._callback)

    def take(self) -> int:
        """The bytes freed since the previous call."""
        if not self._samples:
            return 0
        with gc_paused():
            samples = [self._samples.popleft() for _ in range(len(self._samples))]
            before, self._collected = self._collected, _objects_collected()
        if before == self._collected:  # it was another thread that freed any
            return 0
        pairs = pairwise(samples)
        return sum(
            max(0, a - b) for (one, a), (other, b) in pairs if (one, other) == ("start", "stop")
        )

"""How many tensor bytes the garbage collector frees."""

import gc
from collections import deque
from collections.abc import Callable
from functools import partial
from itertools import pairwise, repeat

_MOST_SAMPLES = 2**12  # between two steps


def _collected(stats: list[dict[str, int]]) -> int:
    return sum(generation["collected"] for generation in stats)


class CollectionLog:
    """Reads `live_bytes` before and after each collection, until `close`.

    Python discards what a callback of the collector raises, and a signal that comes during a
    collection is handled in the next Python code. So that Ctrl-C and a handler's `sys.exit` are
    not lost, the callback is made of built-ins, and `live_bytes` should be one too.
    """

    def __init__(self, live_bytes: Callable[[], int]) -> None:
        self._samples: deque[tuple[str, int, list[dict[str, int]]]] = deque(maxlen=_MOST_SAMPLES)

        def logging(event: str) -> property:
            readings = iter(live_bytes, None), iter(gc.get_stats, None)
            samples = zip(repeat(event), *readings, strict=False)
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
        samples = [self._samples.popleft() for _ in range(len(self._samples))]
        return sum(
            max(0, before - after)
            for (event, before, old), (_, after, new) in pairwise(samples)
            # If no object was collected, it was another thread that freed any.
            if event == "start" and _collected(new) > _collected(old)
        )

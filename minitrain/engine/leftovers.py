"""A recomputed or compiled module refers to itself, so only the garbage collector frees it.

In a sweep, each trial's weights would otherwise raise the peaks of those that follow.
"""

import gc
import weakref

_dropped: list[None] = []  # one for each such engine that is gone


def watch(engine: object) -> None:
    weakref.finalize(engine, _dropped.append, None)


def collect() -> None:
    if _dropped:
        _dropped.clear()
        gc.collect()

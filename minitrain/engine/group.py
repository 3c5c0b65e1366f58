"""The micro-batches of one step, weighted so that together they act as one large batch."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from minitrain.engine import parallel
from minitrain.engine.batch import count_samples


class MicroBatch(NamedTuple):
    batch: Any
    share: float  # of the step's loss over all ranks
    filler: bool = False  # run only to keep this rank's collectives in step with the others


class Group(NamedTuple):
    micro_batches: list[MicroBatch]
    samples: int  # over all ranks
    targets: float  # over all ranks


def form_group(
    batches: list[Any], count: Callable[[Any], float], summed: bool, device: torch.device
) -> Group | None:
    """Weigh this rank's `batches` against all ranks'. None when no rank has any left."""
    counts = list(map(count, batches))
    targets: float = sum(counts)
    samples: float = sum(map(count_samples, batches))
    lengths: list[float] = [len(batches)]
    if (ranks := parallel.world_size()) > 1:
        own = [len(batches) * (rank == parallel.rank()) for rank in range(ranks)]
        targets, samples, *lengths = parallel.sum_over_ranks([targets, samples, *own], device)
    longest = int(max(lengths))
    if longest == 0:
        return None
    micro_batches = [
        MicroBatch(batch, (1.0 if summed else own / targets) if own else 0.0)
        for batch, own in zip(batches, counts, strict=True)
    ]
    if min(lengths) < longest:
        spare = parallel.from_rank(lengths.index(longest), batches[:1])[0]
        # Last, or a model that carries a state would begin its own batch with another rank's.
        micro_batches += [MicroBatch(spare, 0.0, filler=True)] * (longest - len(batches))
    return Group(micro_batches, int(samples), targets)

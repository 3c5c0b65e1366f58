"""The micro-batches of one step, weighted so that together they act as one large batch."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from minitrain.engine import parallel
from minitrain.engine.batch import count_samples


@dataclass(frozen=True, slots=True)
class MicroBatch:
    batch: Any
    share: float  # of the step's loss over all ranks
    filler: bool = False  # run only to keep this rank's collectives in step with the others


@dataclass(frozen=True, slots=True)
class Group:
    micro_batches: list[MicroBatch]
    samples: int  # over all ranks
    targets: float  # over all ranks


def form_group(
    batches: list[Any], count: Callable[[Any], float], summed: bool, device: torch.device
) -> Group | None:
    """Weigh this rank's `batches` against all ranks'. None when no rank has any left."""
    counts = [count(batch) for batch in batches]
    lengths = [0] * parallel.world_size()
    lengths[parallel.rank()] = len(batches)
    targets, samples, *all_lengths = parallel.sum_over_ranks(
        [sum(counts), sum(map(count_samples, batches)), *lengths], device
    )
    longest = int(max(all_lengths))
    if longest == 0:
        return None
    micro_batches = [
        MicroBatch(batch, (1.0 if summed else own / targets) if own else 0.0)
        for batch, own in zip(batches, counts, strict=True)
    ]
    if min(all_lengths) < longest:
        spare = parallel.from_rank(all_lengths.index(longest), batches[:1])[0]
        micro_batches += [MicroBatch(spare, 0.0, filler=True)] * (longest - len(batches))
    return Group(micro_batches, int(samples), targets)

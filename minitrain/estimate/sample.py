"""The batch that an estimate assumes: the data set's largest sample, repeated."""

import itertools
from collections.abc import Callable, Sized
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import IterableDataset, Subset

from minitrain.engine.nested import map_tensors, tensors_in
from minitrain.errors import UsageError

SCANNED = 1000  # samples


@dataclass(frozen=True, slots=True)
class Largest:
    dataset: Any  # kept, since its tensors count on the CPU
    index: int
    size: int | None  # of the data set; None for a stream
    varies: bool
    sample: Any  # of a stream, which may not be read twice

    def repeated(self, count: int) -> Any:
        if self.size is not None:
            return Subset(self.dataset, [self.index] * count)
        return [self.sample] * count


def find_largest(dataset: Any, collate: Callable[[list[Any]], Any]) -> Largest:
    size = None
    samples: Any = enumerate(itertools.islice(dataset, SCANNED))
    if isinstance(dataset, Sized) and not isinstance(dataset, IterableDataset):
        size, indexed = len(dataset), dataset
        spread = {n * (size - 1) // (SCANNED - 1) for n in range(SCANNED)}
        samples = ((index, indexed[index]) for index in sorted(spread))  # type: ignore[index]
    sizes: set[int] = set()
    most = -1
    for index, sample in samples:
        own = sum(tensor.nbytes for tensor in tensors_in(collate([sample])))
        if own > most:
            most, largest = own, (index, sample)
        sizes.add(own)
    if not sizes:
        raise UsageError("The data set gave no sample: it is empty, or was used up.")
    return Largest(dataset, largest[0], size, len(sizes) > 1, None if size else largest[1])


def batch_maker(largest: Largest, collate: Callable[[list[Any]], Any]) -> Callable[[int], Any]:
    """A function that makes a batch of any size, from how shapes go from one sample to two."""
    sample = largest.repeated(1)[0]
    one, two = (collate([sample] * count) for count in (1, 2))
    doubled = [tensor.shape for tensor in tensors_in(two)]
    # As arrays, so that they are not counted as tensors.
    values = [None if t.is_floating_point() else t.numpy().copy() for t in tensors_in(one)]
    one = map_tensors(lambda tensor: tensor.to("meta"), one)

    def make(batch_size: int) -> Any:
        known = zip(doubled, values, strict=True)

        def scaled(tensor: torch.Tensor) -> torch.Tensor:
            shape, array = next(known)
            repeats = [batch_size if b > a else 1 for a, b in zip(tensor.shape, shape, strict=True)]
            if array is None:
                return torch.empty(tensor.shape, dtype=tensor.dtype).repeat(repeats)
            return torch.from_numpy(array).repeat(repeats)

        return map_tensors(scaled, one)

    return make

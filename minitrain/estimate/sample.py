"""The batch that an estimate assumes: the data set's largest sample, repeated."""

import itertools
import operator
from collections.abc import Callable, Sized
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import IterableDataset, Subset

from minitrain.engine.nested import map_tensors, tensors_in
from minitrain.errors import UsageError
from minitrain.estimate.errors import MEASURE, NeedsValues

SCANNED = 1000  # samples
Collate = Callable[[list[Any]], Any]


@dataclass(frozen=True, slots=True)
class Largest:
    """The largest sample, and then any that are longer in some dimension: padding follows them."""

    dataset: Any  # kept, since its tensors count on the CPU
    indices: list[int]
    size: int | None  # of the data set; None for a stream
    varies: bool
    samples: list[Any]  # of a stream, which may not be read twice

    def repeated(self, count: int, batch_size: int) -> Any:
        """A data set in which each batch has all of them, and is filled up with the largest."""
        places = (number % batch_size for number in range(count))
        chosen = [place if place < len(self.indices) else 0 for place in places]
        if self.size is not None:
            return Subset(self.dataset, [self.indices[place] for place in chosen])
        return [self.samples[place] for place in chosen]


def find_largest(dataset: Any, collate: Collate) -> Largest:
    size = None
    samples: Any = enumerate(itertools.islice(dataset, SCANNED))
    if isinstance(dataset, Sized) and not isinstance(dataset, IterableDataset):
        size, indexed = len(dataset), dataset
        spread = {n * (size - 1) // (SCANNED - 1) for n in range(SCANNED)}
        samples = ((index, indexed[index]) for index in sorted(spread))  # type: ignore[index]
    sizes: set[int] = set()
    # For the bytes, and then for each dimension of each tensor: the highest, and its sample.
    records: dict[tuple[int, int] | None, tuple[tuple[int, int], int, Any]] = {}
    for index, sample in samples:
        tensors = tensors_in(collate([sample]))
        sizes.add(own := sum(tensor.nbytes for tensor in tensors))
        lengths = [((n, d), t.shape[d]) for n, t in enumerate(tensors) for d in range(t.dim())]
        for key, length in [(None, own), *lengths]:
            if key not in records or (length, own) > records[key][0]:
                records[key] = (length, own), index, sample
    if not sizes:
        raise UsageError("The data set gave no sample: it is empty, or was used up.")
    found = {index: sample for _, index, sample in records.values()}
    varies = len(sizes) > 1 or len(found) > 1
    return Largest(dataset, list(found), size, varies, [] if size else list(found.values()))


def batch_maker(largest: Largest, collate: Collate) -> Callable[[int], Any]:
    """A function that makes a batch of any size."""
    count = len(largest.indices)
    chosen = largest.repeated(count, count)
    samples = [chosen[place] for place in range(count)]
    alone, padded = _scaler(samples[:1], collate), _scaler(samples, collate)
    return lambda batch_size: (alone if batch_size == 1 else padded)(batch_size)


def _scaler(samples: list[Any], collate: Collate) -> Callable[[int], Any]:
    """Repeats the first sample's part of a batch, along the dimensions that another one adds to."""
    batch, more = collate(samples), tensors_in(collate([samples[0], *samples]))
    tensors = tensors_in(batch)
    listed = len(more) != len(tensors)
    parts = []
    for tensor, longer in zip(tensors, tensors if listed else more, strict=True):
        added = [max(0, b - a) for a, b in zip(tensor.shape, longer.shape, strict=True)]
        part = tensor[tuple(slice(n or None) for n in added)] if samples[1:] else tensor
        # As arrays, so that they are not counted as tensors.
        parts.append((part.shape, added, None if part.is_floating_point() else part.numpy().copy()))
    batch = map_tensors(lambda tensor: tensor.to("meta"), batch)

    def make(batch_size: int) -> Any:
        if listed and batch_size > 1:
            raise NeedsValues(
                f"A batch lists a tensor for each sample, which an estimate cannot scale. {MEASURE}"
            )
        known = iter(parts)

        def scaled(tensor: torch.Tensor) -> torch.Tensor:
            shape, added, array = next(known)
            repeats = [batch_size if n else 1 for n in added]
            if array is None:
                return torch.empty(list(map(operator.mul, shape, repeats)), dtype=tensor.dtype)
            return torch.from_numpy(array).repeat(repeats)

        return map_tensors(scaled, batch)

    return make

"""The samples that an estimate assumes: the data set's largest, repeated."""

import contextlib
import copy
import itertools
from collections.abc import Callable, Mapping, MutableMapping, Sized
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import IterableDataset, Subset

from minitrain.engine.nested import tensors_in
from minitrain.errors import UsageError

SCANNED = 1000  # samples
_MOST_MIXED = 8  # samples
_REREADS = 8
Collate = Callable[[list[Any]], Any]


@dataclass(frozen=True, slots=True)
class Largest:
    """The largest sample, and then any that are longer in some dimension: padding follows them.

    If none is, one with a shorter attention mask follows: a model may skip a mask that is full.
    """

    dataset: Any  # kept, since its tensors count on the CPU
    indices: list[int]
    size: int | None  # of the data set; None for a stream
    varies: bool
    samples: list[Any]  # of a stream, or if reading one again would draw another size
    plain_values_vary: bool = False  # text or Python numbers, which a model may take sizes from
    shortens: bool = False  # those that lengthen one tensor shorten another

    def other_mixes(self, batch_size: int) -> list[tuple[int, ...]]:
        """By their places, those to try in batches of their own: a small one lacks room for all."""
        left_out = range(batch_size, min(len(self.indices), _MOST_MIXED))
        return [(0,)] * self.shortens + [(*range(batch_size - 1), place) for place in left_out]

    def repeated(self, count: int, batch_size: int, accumulation: int = 1) -> Any:
        """A data set whose steps have, in turn, all of them and each other mix."""
        size, places = min(batch_size, count), []
        mixes = [range(len(self.indices))[:size], *self.other_mixes(batch_size)]
        if len(mixes) > 2 and count >= 3 * size * accumulation:
            mixes[:3] = mixes[2::-1]  # the least likely first, while the optimizer has no state
        for mix in mixes:
            batch = [0] * (size - len(mix)) + [*mix]  # the largest first, as in a sorted batch
            places += batch * accumulation
        chosen = itertools.islice(itertools.cycle(places), count)
        if not self.samples:
            return Subset(self.dataset, [self.indices[place] for place in chosen])
        return [_copy(self.samples[place]) for place in chosen]

    def only(self, mix: tuple[int, ...]) -> "Largest":
        samples = [self.samples[place] for place in mix if self.samples]
        return Largest(
            self.dataset, [self.indices[p] for p in mix], self.size, self.varies, samples
        )

    def batch(self, size: int) -> list[Any]:
        samples = self.repeated(size, size)
        return [samples[place] for place in range(size)]


def _copy(sample: Any) -> Any:
    try:
        return copy.copy(sample) if isinstance(sample, MutableMapping | list) else sample
    except Exception:  # as from a `__getattr__` that looks up keys
        return sample


def on_copies(collate: Collate) -> Collate:
    """It may pop a sample's label or append to it, and here it gets each more than once."""
    return lambda samples: collate(list(map(_copy, samples)))


def scanned(size: int) -> list[int]:
    return sorted({n * (size - 1) // (SCANNED - 1) for n in range(SCANNED)})


def find_largest(dataset: Any, collate: Collate) -> Largest:
    size, collate = None, on_copies(collate)
    samples: Any = enumerate(itertools.islice(dataset, SCANNED))
    if isinstance(dataset, Sized) and not isinstance(dataset, IterableDataset):
        size, indexed = len(dataset), dataset
        samples = ((index, indexed[index]) for index in scanned(size))  # type: ignore[index]
    sizes: set[int] = set()
    plain_sizes: set[int] = set()
    # For the bytes, and then for each dimension of each tensor: the highest, and its sample.
    records: dict[tuple[int, int] | None, tuple[tuple[int, ...], int, Any]] = {}
    refused: list[Any] = []
    two_longest: dict[int, tuple[int, Any]] = {}
    for index, sample in samples:
        if all(part is None for part in (sample if type(sample) is tuple else [sample])):
            continue  # one that could not be read, which the collate function drops
        try:
            alone = _alone(collate, sample)
        except Exception:  # it may drop this one too, and then have nothing to join
            refused = refused or [sample]
            continue
        tensors = tensors_in(alone, in_objects=True)
        sizes.add(own := sum(tensor.nbytes for tensor in tensors))
        plain_sizes.add(plain := _plain_size(alone))
        two_longest.setdefault(_unpadded_tokens(alone), (index, sample))
        two_longest = {key: two_longest[key] for key in sorted(two_longest)[-2:]}
        lengths = [((n, d), t.shape[d]) for n, t in enumerate(tensors) for d in range(t.dim())]
        for key, length in [(None, own), *lengths]:
            if key not in records or (length, own, plain) > records[key][0]:
                records[key] = (length, own, plain), index, sample
    if refused:  # beside another, it raises only if training would
        collate([*(sample for _, _, sample in list(records.values())[:1]), *refused])
    if not sizes:
        raise UsageError("The data set gave no sample: it is empty, or was used up.")
    found = {index: sample for _, index, sample in records.values()}
    varies, shortens = len(sizes) > 1 or len(found) > 1, False
    if len(found) > 1 and not _pads(collate, list(found.values())):
        first, largest = records[None][1:]
        longer = {n: own for n, own in found.items() if _lengthens(collate, largest, own)}
        shortens = bool(longer)
        # A stream may sort its samples by shape, and so never mix them.
        found = _with_turned(collate, found) if size and not longer else {first: largest} | longer
    index, shorter = two_longest[min(two_longest)]
    if len(found) == 1 and len(two_longest) == 2 and _pads(collate, [*found.values(), shorter]):
        found[index] = shorter
    (most, *_), first, _ = records[None]
    again = (dataset[first] for _ in range(_REREADS if size and varies else 0))
    drawn = any(_bytes_alone(collate, sample) != most for sample in again)
    kept = list(found.values()) if drawn or not size else []
    return Largest(dataset, list(found), size, varies, kept, len(plain_sizes) > 1, shortens)


def _with_turned(collate: Collate, found: dict[int, Any]) -> dict[int, Any]:
    """The first, and a portrait of its size if they stay apart in a list: a detector pads them."""

    def shape(sample: Any) -> torch.Size:
        return max(tensors_in(_alone(collate, sample)), key=torch.numel).shape

    (first, largest), *others = found.items()
    for index, other in others:
        with contextlib.suppress(Exception):  # they cannot be mixed
            usual, own = shape(largest), shape(other)
            turned = own != usual and sorted(own) == sorted(usual)
            alone, both = (tensors_in(collate(group)) for group in ([largest], [largest, other]))
            if turned and len(both) > len(alone):
                return {first: largest, index: other}
    return {first: largest}


def _alone(collate: Collate, sample: Any) -> Any:
    try:
        return collate([sample])
    except Exception:  # mixup may insist on pairs
        return collate([sample, sample])


def _bytes_alone(collate: Collate, sample: Any) -> int | None:
    try:
        return sum(own.nbytes for own in tensors_in(_alone(collate, sample), in_objects=True))
    except Exception:
        return None


def batch_bytes(batch: Any) -> int:
    return sum(tensor.nbytes for tensor in tensors_in(batch))


def _plain_size(batch: Any) -> int:
    """The lengths of its texts, and the integers that are in no tensor."""
    if isinstance(batch, Mapping | list | tuple):
        return sum(map(_plain_size, batch.values() if isinstance(batch, Mapping) else batch))
    return len(batch) if isinstance(batch, str | bytes) else batch if type(batch) is int else 0


def _unpadded_tokens(batch: Any) -> int:
    """0 if it has no attention mask."""
    inputs = batch[0] if isinstance(batch, tuple | list) and batch else batch
    masks = tensors_in(inputs.get("attention_mask")) if isinstance(inputs, Mapping) else []
    return sum(int(mask.count_nonzero()) for mask in masks)


def _pads(collate: Collate, samples: list[Any]) -> bool:
    """Whether mixing them shortens nothing. It does if they are cropped or concatenated."""
    try:
        batches = [collate(own) for own in (samples, samples[:1] * len(samples))]
        pairs = zip(*(tensors_in(batch, in_objects=True) for batch in batches), strict=True)
        return all(a >= b for m, s in pairs for a, b in zip(m.shape, s.shape, strict=True))
    except Exception:  # they cannot be mixed, as with torch's own collate and a batch size of 1
        return False


def _lengthens(collate: Collate, largest: Any, other: Any) -> bool:
    """Whether `other` pads `largest` and crops nothing. What is concatenated may get shorter."""
    try:
        groups = [largest, other], [largest] * 2, [largest] * 3
        batches = (tensors_in(collate(group), in_objects=True) for group in groups)
        lengths = ([length for tensor in batch for length in tensor.shape] for batch in batches)
        gains = [mixed - two for mixed, two, three in zip(*lengths, strict=True) if two == three]
        return any(gains) and min(gains) >= 0
    except Exception:
        return False

"""A batch of any size, from how a small one grows by a sample. A real one might not fit."""

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Callable
from itertools import cycle, islice
from typing import Any

import numpy
import torch

from minitrain.engine.nested import map_tensors, tensors_in
from minitrain.estimate.errors import MEASURE, NeedsValues
from minitrain.estimate.sample import Collate, Largest, batch_bytes, on_copies, scanned
from minitrain.trainer.randomness import random_state, seed_everything, set_random_state

Maker = Callable[[int], Any]
_TRIED = (4, 16, 64, 256, 1024)  # batch sizes
_DISTINCT = 16  # samples
_SEEDS = 64
_SMALL = 2**20  # bytes


def at_its_largest(collate: Collate, largest: Largest) -> Collate:
    """If it draws a size, as for several scales, one that always draws the largest found."""

    def seeded(seed: int, samples: list[Any]) -> Any:
        seed_everything(seed)
        return collate(samples)

    @functools.cache
    def size(seed: int) -> int:
        return batch_bytes(on_copies(functools.partial(seeded, seed))(first))

    first = largest.batch(1)  # alone, or a later sample's longer draw would pass for growth
    state = random_state()
    with contextlib.suppress(Exception):  # `batch_maker` says why
        if any(size(seed) != size(0) for seed in range(_SEEDS // 8)):
            return functools.partial(seeded, max(range(_SEEDS), key=size))
    set_random_state(state)  # so that the config's seed still decides its other draws
    return collate


def batch_maker(largest: Largest, collate: Collate) -> Maker:
    count = len(largest.indices)
    samples = largest.batch(count)
    groups = (samples[:size] for size in range(1, count + 1))
    try:
        join = on_copies(collate)
        pairs = [(join(group), join([*group, samples[0]])) for group in groups]
        if _makes_whole_batches(largest, collate, samples):
            return functools.partial(_refuse, "but the data set's __getitems__ makes whole batches")
    except Exception as error:
        cause = str(error) or type(error).__name__
        return functools.partial(_refuse, f"which the collate function refuses: {cause}")
    makers = [_grower(*pair, count=size) for size, pair in enumerate(pairs, 1)]
    return lambda size: makers[min(size, count) - 1](max(0, size - count))


def _makes_whole_batches(largest: Largest, collate: Collate, samples: list[Any]) -> bool:
    """Then the collate function has nothing to do, and samples give no batch."""
    fetch = getattr(largest.dataset, "__getitems__", None)
    if fetch is None or largest.size is None or collate(samples) is not samples:
        return False
    return not isinstance(fetch(largest.indices), list)


def _refuse(cause: str, _size: int) -> Any:
    raise NeedsValues(f"An estimate grows a batch from one sample, {cause}. {MEASURE}")


def outgrown_at(make: Maker, largest: Largest, collate: Collate) -> int | None:
    """A size at which a real batch is larger than a made one. Only small ones are tried."""
    with contextlib.suppress(Exception):  # `make` or `collate` may refuse a size that no run has
        for size in (size for size in _TRIED if size <= (largest.size or size)):
            real = batch_bytes(collate(largest.batch(size)))
            if largest.size and size <= _DISTINCT:  # it may drop duplicates
                distinct = [largest.dataset[index] for index in scanned(largest.size)[:size]]
                real = max(real, batch_bytes(collate(distinct)))
            if real > 1.02 * batch_bytes(make(size)):
                return size
            if real > _SMALL:
                break
    return None


def _grower(small: Any, larger: Any, count: int) -> Maker:
    """Makes `small`, of `count` samples, with any number added. `larger` has one added."""
    kind = type(small)
    if kind is dict and small.keys() == larger.keys():
        named = {key: _grower(item, larger[key], count) for key, item in small.items()}
        return lambda added: {key: make(added) for key, make in named.items()}
    if kind in (list, tuple) and len(small) == len(larger):
        parts = [_grower(*pair, count=count) for pair in zip(small, larger, strict=True)]
        return lambda added: kind(make(added) for make in parts)
    if kind in (list, tuple) and small:  # it has an entry for each sample
        entries, rise = [_grower(item, item, count) for item in small], len(larger) - len(small)
        first = entries[:rise]  # of the first sample, which is the largest
        return lambda added: kind(
            make(0) for make in (*islice(cycle(first), max(0, rise * added)), *entries)
        )
    inside = {type(item) for item in getattr(small, "__dict__", {}).values()}
    if dataclasses.is_dataclass(kind) and list in inside and numpy.ndarray not in inside:
        fields = _grower(vars(small), vars(larger), count)
        empty = _with_attributes(small, dict.fromkeys(vars(small)))
        return lambda added: _with_attributes(empty, fields(added))
    if kind is int is type(larger) and (small, larger) == (count, count + 1):
        return lambda added: count + added
    return _tensor_grower(small, larger)


def _with_attributes(value: Any, attributes: dict[str, Any]) -> Any:
    vars(result := copy.copy(value)).update(attributes)
    return result


def _hidden_elements(value: Any) -> int:
    """In the tensors of an object that cannot be rebuilt."""
    every, plain = (sum(t.numel() for t in tensors_in(value, deep)) for deep in (True, False))
    return every - plain


def _tensor_grower(small: Any, larger: Any) -> Maker:
    tensors, more = tensors_in(small), tensors_in(larger)
    if len(tensors) == len(more):
        tensors = list(map(_unsqueezed, tensors, more))
    ranks = [[tensor.dim() for tensor in own] for own in (tensors, more)]
    opaque = ranks[0] != ranks[1] or _hidden_elements(small) != _hidden_elements(larger)
    parts = []
    for tensor, longer in zip(tensors, tensors if opaque else more, strict=True):
        rises = [max(0, b - a) for a, b in zip(tensor.shape, longer.shape, strict=True)]
        # As arrays, so that they are not counted as tensors.
        array = None if tensor.is_floating_point() else tensor.numpy(force=True).copy()
        like = tensor.detach().to("meta").requires_grad_(tensor.requires_grad and tensor.is_leaf)
        parts.append((like, rises, array))
    small = map_tensors(lambda tensor: tensor.to("meta"), small)
    packed = not all(tensor.is_meta for tensor in tensors_in(small))  # a PackedSequence's sizes
    refusal = f"An estimate cannot scale the tensors inside a {type(small).__name__}. {MEASURE}"

    def make(added: int) -> Any:
        if packed or (opaque and added):
            raise NeedsValues(refusal)
        grown = iter([_grown(*part, added) for part in parts])
        try:
            return map_tensors(lambda _: next(grown), small)
        except Exception:  # a TensorDict holds its entries to the size that it was made with
            raise NeedsValues(refusal) from None

    return make


def _unsqueezed(tensor: torch.Tensor, longer: torch.Tensor) -> torch.Tensor:
    """A collate function's `squeeze()` takes the batch's dimension from a batch of one."""
    shape = longer.shape
    dims = (dim for dim in range(len(shape)) if shape[:dim] + shape[dim + 1 :] == tensor.shape)
    return tensor if (dim := next(dims, None)) is None else tensor.unsqueeze(dim)


def _grown(tensor: torch.Tensor, rises: list[int], array: Any, added: int) -> torch.Tensor:
    shape = [size + rise * added for size, rise in zip(tensor.shape, rises, strict=True)]
    if array is None:
        return torch.empty(shape, dtype=tensor.dtype, requires_grad=tensor.requires_grad)
    result = torch.from_numpy(array).clone()
    for dim, (old, rise) in enumerate(zip(tensor.shape, rises, strict=True)):
        if rise and added:  # the first sample's part is repeated, as it is the largest
            repeated = torch.arange(rise * added) % min(rise, old)
            result = result.index_select(dim, torch.cat([repeated, torch.arange(old)]))
    return result

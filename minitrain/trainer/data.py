"""Loaders whose order is the same on any number of ranks."""

import contextlib
import itertools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy
import torch
from torch.utils.data import DataLoader, IterableDataset, default_collate

from minitrain.engine import parallel
from minitrain.engine.nested import tensors_in, unchanged
from minitrain.trainer.randomness import Seeded, seed_everything
from minitrain.trainer.workers import start_method, start_worker

_UNLIKE = (
    "The ranks' streams begin with different batches, so taking turns in them may lose samples. "
    "If each rank has a part of its own, set data.stream_is_split=true. Otherwise, seed them alike."
)


def length_of(data: Any) -> int | None:
    """A chain of streams, or a DataLoader over one, has a `__len__` that raises."""
    with contextlib.suppress(TypeError):
        return len(data)
    return None


class _Batches:
    """Deals each global batch out over the ranks. Nothing is padded or dropped, unless asked."""

    def __init__(self, size: int, stride: int, shuffle: bool, drop_last: bool, seed: int):
        self.size, self.stride, self.shuffle, self.seed = size, stride, shuffle, seed
        self.end = size - size % self.stride if drop_last else size
        self.epoch = self.skip = 0

    def __len__(self) -> int:
        return -(-self.end // self.stride)

    def __iter__(self) -> Iterator[tuple[int, list[int]]]:
        seed = [self.seed, self.epoch]
        order = numpy.random.default_rng(seed).permutation(self.size) if self.shuffle else None
        for start in range(self.skip, self.end, self.stride):
            places = range(start, min(start + self.stride, self.end))
            if own := places[parallel.rank() :: parallel.world_size()]:
                indices = list(own) if order is None else order[own].tolist()
                yield hash((*seed, own[0])) % 2**32, indices


class _Fetch:
    """A data set indexed by whole batches."""

    def __init__(self, dataset: Any, collate: Callable[[list[Any]], Any]) -> None:
        self.dataset, self.collate = dataset, collate

    def __getitem__(self, request: tuple[int, list[int]]) -> Any:
        seed, indices = request
        if torch.utils.data.get_worker_info() is not None:
            seed_everything(seed)  # so that random augmentation is the same after a resume
        if getattr(self.dataset, "__getitems__", None):
            return self.collate(self.dataset.__getitems__(indices))
        return self.collate([self.dataset[index] for index in indices])


def _printed(tensor: torch.Tensor) -> str:
    """Short, and rounded: nodes with other processors may differ in the last bit."""
    tensor = tensor.cpu()  # or each rank would print its own GPU
    if tensor.layout is not torch.strided or tensor.is_nested:
        return str(tensor)
    # Only the corners of a large one are printed, and those of an image may be blank.
    return str([tensor, tensor[tuple(slice(size // 2, None) for size in tensor.shape)]])


def _warn_unless_alike(batches: Iterator[Any]) -> Iterator[Any]:
    """The same batches, once the ranks have compared their first."""
    first = list(itertools.islice(batches, 1))
    own = sorted(map(_printed, tensors_in(first, in_objects=True)))
    if parallel.from_rank(0, own) != own:
        warnings.warn(_UNLIKE, stacklevel=1)
    if first:
        yield first.pop()
    yield from batches


class Loader:
    """The loader of a config. It draws nothing from the global random state."""

    def __init__(
        self,
        dataset: Any,
        batch_size: int,
        *,
        shuffle: bool = False,
        drop_last: bool = False,
        seed: int = 0,
        collate: Callable[[list[Any]], Any] = default_collate,
        num_workers: int = 0,
        pin_memory: bool = False,
        stream_is_split: bool = False,
    ) -> None:
        self._seed, self._generator = seed, torch.Generator()
        self.stride = batch_size * parallel.world_size()
        self._takes_turns = not stream_is_split and parallel.world_size() > 1
        self._compared = False  # the ranks' streams
        self._epoch = -1  # a test loader's stays so
        self._batches: _Batches | None = None
        self.shuffled_stream: Any = (
            dataset if shuffle and isinstance(dataset, IterableDataset) else None
        )
        options: dict[str, Any] = {"num_workers": num_workers, "pin_memory": pin_memory}
        options |= {"generator": self._generator, "worker_init_fn": start_worker}
        options["multiprocessing_context"] = start_method() if num_workers else None
        if isinstance(dataset, IterableDataset):
            self.inner = DataLoader(
                dataset, batch_size, collate_fn=collate, drop_last=drop_last, **options
            )
        else:
            self._batches = _Batches(len(dataset), self.stride, shuffle, drop_last, seed)
            fetch: Any = _Fetch(dataset, collate)
            self.inner = DataLoader(
                fetch, None, sampler=self._batches, collate_fn=unchanged, **options
            )

    @property
    def indexed(self) -> bool:
        return self._batches is not None

    def __len__(self) -> int:
        shared = self._takes_turns and not self.indexed
        return -(-len(self.inner) // (parallel.world_size() if shared else 1))

    def __iter__(self) -> Iterator[Any]:
        if self.indexed:
            return iter(self.inner)
        if self.inner.num_workers:  # they are seeded alike, and a test's the same each time
            self._generator.manual_seed(self._seed + self._epoch)
            return self._turns()
        # If the stream shuffles, the ranks must agree on its order, and so must a resumed run.
        return Seeded(self._turns, hash((self._seed, self._epoch)) % 2**32)

    def _turns(self) -> Iterator[Any]:
        """Every rank reads the whole stream and takes its turn."""
        batches: Iterator[Any] = iter(self.inner)
        if not self._takes_turns:
            return batches
        if not self._compared:
            self._compared, batches = True, _warn_unless_alike(batches)
        return itertools.islice(batches, parallel.rank(), None, parallel.world_size())

    def seek(self, epoch: int, samples: int) -> None:
        """Make the next pass one of `epoch`, from `samples` into it if the data is indexed."""
        self._generator.manual_seed(self._seed + epoch)
        self._epoch = epoch
        if self._batches is not None:
            self._batches.epoch, self._batches.skip = epoch, samples

"""Loaders whose order is the same on any number of ranks, and a run's position in them."""

import itertools
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy
import torch
from torch.utils.data import DataLoader, IterableDataset, default_collate
from torch.utils.weak import WeakIdKeyDictionary

from minitrain.engine import parallel
from minitrain.trainer.randomness import Seeded, random_state, seed_everything, set_random_state

_TOKENS = WeakIdKeyDictionary()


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


def _unchanged(batch: Any) -> Any:
    return batch


def _start_worker(_number: int) -> None:
    """A signal to the whole job is the parent's to handle: it may want one more batch to save."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if sys.platform == "linux":
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        threading.Thread(target=_exit_when_parent_asks, daemon=True).start()


def _exit_when_parent_asks() -> None:
    parent = multiprocessing.parent_process()
    while parent and signal.sigwaitinfo([signal.SIGTERM]).si_pid != parent.pid:
        pass
    os._exit(0)


def _start_method() -> str | None:
    """Python 3.14's forkserver would import torch and copy the data, for each worker and epoch."""
    default = multiprocessing.get_start_method(allow_none=True) in (None, "forkserver")
    return "fork" if default and sys.platform == "linux" and sys.version_info >= (3, 14) else None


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
    ) -> None:
        self._seed, self._generator = seed, torch.Generator()
        self.stride = batch_size * parallel.world_size()
        self._epoch = -1  # a test loader's stays so
        self._batches: _Batches | None = None
        options: dict[str, Any] = {"num_workers": num_workers, "pin_memory": pin_memory}
        options |= {"generator": self._generator, "worker_init_fn": _start_worker}
        options["multiprocessing_context"] = _start_method() if num_workers else None
        if isinstance(dataset, IterableDataset):
            self._loader = DataLoader(
                dataset, batch_size, collate_fn=collate, drop_last=drop_last, **options
            )
        else:
            self._batches = _Batches(len(dataset), self.stride, shuffle, drop_last, seed)
            fetch: Any = _Fetch(dataset, collate)
            self._loader = DataLoader(
                fetch, None, sampler=self._batches, collate_fn=_unchanged, **options
            )

    def __len__(self) -> int:
        return -(-len(self._loader) // (1 if self._batches else parallel.world_size()))

    def __iter__(self) -> Iterator[Any]:
        if self._batches is not None:
            return iter(self._loader)
        if self._loader.num_workers:  # they are seeded alike
            return self._turns()
        # If the stream shuffles, the ranks must agree on its order, and so must a resumed run.
        return Seeded(self._turns, hash((self._seed, self._epoch)) % 2**32)

    def _turns(self) -> Iterator[Any]:
        """Every rank reads the whole stream and takes its turn."""
        return itertools.islice(self._loader, parallel.rank(), None, parallel.world_size())

    def seek(self, epoch: int, samples: int) -> bool:
        """Make the next pass start `samples` into `epoch`. False if a stream cannot."""
        self._generator.manual_seed(self._seed + epoch)
        self._epoch = epoch
        if self._batches is not None:
            self._batches.epoch, self._batches.skip = epoch, samples
        return self._batches is not None


def token_of(loader: Iterable[Any]) -> object:
    """An object that stands for this loader alone, and if possible does not keep its data."""
    try:
        return _TOKENS.setdefault(loader, object())
    except TypeError:  # a list takes no weak reference, and its id may go to the next list
        return loader


@dataclass(slots=True)
class Position:
    """How far into the current epoch a run is."""

    batches: int = 0  # on each rank
    samples: int = 0  # over all ranks
    first_state: dict[str, Any] | None = None  # of the generators, when the epoch began
    saved_state: dict[str, Any] | None = None  # of the generators, in the checkpoint resumed from
    stride: int = 0  # samples in one batch of each rank, where the loader can tell

    def advance(self, batches: int, samples: int) -> None:
        """`samples` is read off the tensors' shapes, which for graphs gives the nodes."""
        self.batches += batches
        self.samples += batches * self.stride or samples

    def rescale(self, loader: Iterable[Any]) -> None:
        """Count in this loader's batches: a run may resume with another size."""
        if self.stride and isinstance(loader, Loader):
            self.batches = -(-self.samples // loader.stride)
            if loader._batches is not None:  # a short last batch was counted as a whole one
                self.batches = min(self.batches, len(loader))

    def start(self, loader: Iterable[Any], epoch: int) -> Iterator[Any]:
        """An iterator over what is left of the epoch."""
        if self.saved_state is not None:  # only now: hooks may have drawn numbers since loading
            set_random_state(self.saved_state)
        if not isinstance(loader, Loader):
            self.stride = 0
        elif loader.seek(epoch, self.samples):
            self.stride = loader.stride
            return iter(loader)
        elif self.stride or not self.batches:
            self.stride, self.samples = loader.stride, self.batches * loader.stride
        elif parallel.world_size() == 1:
            loader = loader._loader  # with no stride saved, the epoch drew from the global state
        if hasattr(sampler := getattr(loader, "sampler", None), "set_epoch"):
            sampler.set_epoch(epoch)  # type: ignore[union-attr]
        if not self.batches or self.first_state is None:
            self.first_state = random_state()
            return iter(loader)
        # Any other loader is replayed from the random state that it was shuffled with.
        now = random_state()
        set_random_state(self.first_state)
        batches = iter(loader)
        for _ in itertools.islice(batches, self.batches):
            pass
        set_random_state(now)
        return batches

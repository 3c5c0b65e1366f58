"""A run's position in its data, from which an interrupted epoch goes on."""

import inspect
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader
from torch.utils.weak import WeakIdKeyDictionary

from minitrain.engine import parallel
from minitrain.trainer.data import Loader
from minitrain.trainer.randomness import as_bytes, as_tensor, random_state, set_random_state

_TOKENS = WeakIdKeyDictionary()


def token_of(loader: Iterable[Any]) -> object:
    """An object that stands for this loader alone, and if possible does not keep its data."""
    try:
        return _TOKENS.setdefault(loader, object())
    except TypeError:  # a list takes no weak reference, and its id may go to the next list
        return loader


def onward(batches: Iterator[Any]) -> Iterator[Any]:
    """Safe to slice, which calls `iter`: a prefetcher's may rewind it, and return itself."""
    return map(next, itertools.repeat(batches))


def _samplers_of(loader: Iterable[Any]) -> list[Any]:
    """Its sampler and batch sampler, and then the ones that those draw from. Some are None."""
    outer = [getattr(loader, name, None) for name in ("sampler", "batch_sampler")]
    return [*outer, *(getattr(own, "sampler", None) for own in outer)]


def tell_epoch(loader: Iterable[Any], epoch: int) -> None:
    """Tell a config's stream, or the outermost sampler that asks: it may tell the others.

    The loader's own `sampler` is left to `Position`, since hooks may first change or replace it.
    """
    owners = _samplers_of(loader)
    if isinstance(loader, Loader):
        owners = [loader.shuffled_stream]
    elif not epoch or hasattr(owners[0], "set_epoch"):  # the caller may have set the first itself
        return
    for owner in owners:
        try:
            inspect.signature(owner.set_epoch).bind(epoch)
        except (AttributeError, TypeError):  # it has none, or one that needs more
            continue
        owner.set_epoch(epoch)
        return


def _generators(loader: Iterable[Any]) -> list[torch.Generator]:
    found = (getattr(owner, "generator", None) for owner in (loader, *_samplers_of(loader)))
    return list(dict.fromkeys(own for own in found if isinstance(own, torch.Generator)))


def _order_state(loader: Iterable[Any]) -> dict[str, Any]:
    """All that decides the order of the loader's next pass."""
    states = [as_bytes(own.get_state()) for own in _generators(loader)]
    running = getattr(loader, "_iterator", None) is not None
    return random_state() | {"generators": states, "workers_running": running}


def _set_order_state(loader: Iterable[Any], state: dict[str, Any]) -> None:
    # Persistent workers draw their seed once, ahead of the first pass's shuffle.
    if isinstance(loader, DataLoader) and loader.persistent_workers and "workers_running" in state:
        if not state["workers_running"]:
            loader._iterator = None
        elif loader._iterator is None:
            iter(loader)
    for own, saved in zip(_generators(loader), state.get("generators", ()), strict=False):
        own.set_state(as_tensor(saved))
    set_random_state(state)


def _has_own_position(loader: Iterable[Any]) -> bool:
    """torchdata's StatefulDataLoader, if a hook has loaded its state. From its end, it restarts."""
    state = getattr(loader, "next_iter_state", None)
    return isinstance(state, dict) and state.get("_iterator_finished") is False


@dataclass(slots=True)
class Position:
    """How far into the current epoch a run is."""

    batches: int = 0  # on each rank
    samples: int = 0  # over all ranks
    first_state: dict[str, Any] | None = None  # of the generators, when the epoch began
    saved_state: dict[str, Any] | None = None  # of the generators, in the checkpoint resumed from
    stride: int = 0  # samples in one batch of each rank, where the loader can tell
    has_read: bool = False  # in this process, so an iterator is at this position already

    def advance(self, batches: int, samples: int) -> None:
        """`samples` is read off the tensors' shapes, which for graphs gives the nodes."""
        self.batches += batches
        self.samples += batches * self.stride or samples

    def rescale(self, loader: Iterable[Any]) -> None:
        """Count in this loader's batches: a run may resume with another size."""
        if self.stride and isinstance(loader, Loader):
            self.batches = -(-self.samples // loader.stride)
            if loader.indexed:  # a short last batch was counted as a whole one
                self.batches = min(self.batches, len(loader))

    def start(self, loader: Iterable[Any], epoch: int) -> Iterator[Any]:
        """An iterator over what is left of the epoch."""
        if self.saved_state is not None:  # only now: hooks may have drawn numbers since loading
            set_random_state(self.saved_state)
        if not isinstance(loader, Loader):
            self.stride = 0
            return self._replay(loader, epoch)
        loader.seek(epoch, self.samples)
        if loader.indexed:
            self.stride = loader.stride
            return iter(loader)
        if self.stride or not self.batches:
            self.stride, self.samples = loader.stride, self.batches * loader.stride
        elif parallel.world_size() == 1:  # with no stride saved, it drew from the global state
            return self._replay(loader.inner, epoch)
        return self._replay(loader, epoch)

    def _replay(self, loader: Iterable[Any], epoch: int) -> Iterator[Any]:
        """Read up to this position, from the random state that the epoch was shuffled with."""
        if hasattr(sampler := getattr(loader, "sampler", None), "set_epoch"):
            sampler.set_epoch(epoch)  # type: ignore[union-attr]
        again, self.has_read = self.has_read, True
        if again and isinstance(loader, Iterator):
            return onward(loader)
        if not self.batches or self.first_state is None:
            self.first_state = _order_state(loader)
            return onward(iter(loader))
        now = random_state()
        _set_order_state(loader, self.first_state)
        passed = 0 if _has_own_position(loader) else self.batches
        batches = onward(iter(loader))
        for _ in itertools.islice(batches, passed):
            pass
        set_random_state(now)
        return batches

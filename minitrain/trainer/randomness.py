"""The random generators of Python, NumPy and torch, as one."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy
import torch


def as_bytes(state: torch.Tensor) -> bytes:
    """A generator's state as one value, since a checkpoint takes a list number by number."""
    return bytes(state.tolist())


def as_tensor(state: bytes | list[int]) -> torch.Tensor:
    """Older checkpoints have a list."""
    return torch.frombuffer(bytearray(state), dtype=torch.uint8)


def random_state() -> dict[str, Any]:
    """Every generator's state, as plain values: small, and no tensor for the profiler to count."""
    kind, keys, *rest = numpy.random.get_state()
    cuda = as_bytes(torch.cuda.get_rng_state()) if torch.cuda.is_initialized() else None
    return {
        "python": random.getstate(),
        "numpy": (kind, numpy.asarray(keys).tolist(), *rest),
        "torch": as_bytes(torch.get_rng_state()),
        "cuda": cuda,
    }


def set_random_state(state: dict[str, Any]) -> None:
    random.setstate(state["python"])
    numpy.random.set_state(state["numpy"])
    torch.set_rng_state(as_tensor(state["torch"]))
    if state["cuda"] is not None and torch.cuda.is_initialized():
        torch.cuda.set_rng_state(as_tensor(state["cuda"]))


def seed_everything(seed: int) -> None:
    random.seed(seed)
    numpy.random.seed(seed % 2**32)
    torch.manual_seed(seed)


class Seeded(Iterator[Any]):
    """Iterates with a random state of its own, which the code between the items never sees."""

    def __init__(self, start: Callable[[], Iterator[Any]], seed: int) -> None:
        self._state = random_state()
        with self._own_state():
            seed_everything(seed)
            self._items = start()

    def __next__(self) -> Any:
        with self._own_state():
            return next(self._items)

    @contextmanager
    def _own_state(self) -> Iterator[None]:
        outer = random_state()
        set_random_state(self._state)
        try:
            yield
        finally:
            self._state = random_state()
            set_random_state(outer)

"""The modules that update their own state, as a moving-average codebook does."""

import contextlib
import weakref
from collections.abc import Iterator

import torch
from torch import nn

from minitrain.engine.recompute import kind_names, unguarded_buffers
from minitrain.estimate.recorder import FakeMeter


def _state(model: nn.Module) -> Iterator[tuple[tuple[nn.Module, str], torch.Tensor]]:
    """A buffer that checkpoints leave out is taken for a cache."""
    for (owner, name), buffer in unguarded_buffers(model).items():
        if buffer.layout == torch.strided and name not in owner._non_persistent_buffers_set:
            yield (owner, name), buffer


@contextlib.contextmanager
def noting_updates(model: nn.Module, meter: FakeMeter, classes: set[str]) -> Iterator[None]:
    """Add the class of each module with a buffer that is written to or replaced meanwhile."""
    # Weakly, or a replaced one would count.
    before = {key: weakref.ref(own.untyped_storage()) for key, own in _state(model)}
    meter.written.clear()
    yield
    owners = set()
    for key, buffer in _state(model):
        replaced = key not in before or before[key]() is not buffer.untyped_storage()
        if replaced or meter.address(buffer) in meter.written:
            owners.add(key[0])
    holders = (module for module in model.modules() if not owners.isdisjoint(module.modules()))
    classes.update(*map(kind_names, holders))

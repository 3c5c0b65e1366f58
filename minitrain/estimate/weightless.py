"""A model or a criterion whose tensors take no memory."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor

from minitrain.engine.nested import tensors_in
from minitrain.estimate.fake import FakeFloats
from minitrain.profiler.capture.patch import patch


def without_weights(build: Callable[[], Any]) -> Any:
    undo = patch(torch, "save", _only_with_values)
    try:
        with torch.device("meta"):
            return build()
    except Exception:  # it loads its weights, or computes with them; a real bug comes back below
        pass
    finally:
        undo()
    return build()


def _only_with_values(save: Callable[..., None]) -> Callable[..., None]:
    def checked(obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
        tensors = tensors_in(obj.state_dict() if isinstance(obj, nn.Module) else obj, True)
        if isinstance(f, str | os.PathLike) and any(tensor.is_meta for tensor in tensors):
            raise RuntimeError("A cache on disk must not be filled with meta tensors.")
        save(obj, f, *args, **kwargs)

    return checked


def make_fake(root: nn.Module, mode: FakeFloats, device: torch.device) -> None:
    """Do on fake tensors what `root.to(device)` does: it moves parameters and buffers alone."""
    moved: dict[Tensor, Tensor] = {}  # so that tied weights stay tied
    for module in root.modules():
        for name, old in {**module._buffers, **module._parameters}.items():
            if old is not None:
                if old not in moved:
                    new = _fake(old, mode, device)
                    is_weight = isinstance(old, nn.Parameter)
                    moved[old] = nn.Parameter(new, old.requires_grad) if is_weight else new
                    for tag, value in vars(old).items():  # which may choose an optimizer's group
                        vars(moved[old]).setdefault(tag, value)
                setattr(module, name, moved[old])
        for name, value in list(vars(module).items()):
            if isinstance(value, Tensor):
                setattr(module, name, _fake(value, mode, None))
            elif isinstance(value, (list, tuple, dict)):
                for item in value.values() if isinstance(value, dict) else value:
                    if isinstance(item, Tensor) and item.is_meta:
                        mode.stand_in(item)  # so that it counts, even if the step does not use it


@contextlib.contextmanager
def movable_fakes() -> Iterator[None]:
    """`Module.to` and its kin would swap a fake weight, which fails even if it stays as it is."""
    undo = patch(nn.Module, "_apply", _without_swaps)
    try:
        yield
    finally:
        undo()


def _without_swaps(apply: Callable[..., None]) -> Callable[..., Any]:
    def convert(module: Any, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Any:
        weights = module._parameters
        if not isinstance(weights, dict):  # TorchScript's cannot be edited
            return module
        fakes = {name: own for name, own in weights.items() if isinstance(own, FakeTensor)}
        weights.update(dict.fromkeys(fakes))
        apply(module, fn, *args, **kwargs)
        for name, old in fakes.items():
            new = fn(old.detach())
            if new.device == old.device:  # it stays the same object, which an optimizer may have
                old.data, weights[name] = new, old
            else:
                weights[name] = nn.Parameter(new, old.requires_grad)
        return module

    return convert


def _fake(old: Tensor, mode: FakeFloats, device: torch.device | None) -> Tensor:
    new = mode.stand_in(old)
    if old.layout != torch.strided:  # few sparse ops have fake kernels, so it passes for dense
        return torch.empty((), dtype=old.dtype, device=device or new.device).expand(old.shape)
    return new.detach().to(device)

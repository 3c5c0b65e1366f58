"""Gradients that backward leaves on weights which no optimizer has."""

from collections import Counter
from typing import Any, NamedTuple

from torch.nn import Parameter
from torch.optim import Optimizer

from minitrain.engine.autograd import version
from minitrain.engine.optimizers import weights_of
from minitrain.profiler.capture.census import Census, gradient_of
from minitrain.profiler.capture.heap import instances_of


class Writes(NamedTuple):
    """How often a weight and its gradient have been changed in place."""

    weight: int
    gradient: int


def _writes(weight: Parameter) -> Writes:
    both = weight, gradient_of(weight)
    return Writes(*(0 if t is None else version(t) for t in both))


def trainable_among(objects: list[Any]) -> dict[int, Writes]:
    """By id, since the profiler holds no tensor."""
    return {id(w): _writes(w) for w in objects if type(w) is Parameter and w.requires_grad}


def _only_accumulates(weight: Parameter, before: Writes) -> bool:
    """Not so for an earlier run's model, or a working copy that passes its gradients on."""
    now = _writes(weight)
    return now.weight == before.weight and now.gradient > before.gradient


def unused_gradients(census: Census, at_start: dict[int, Writes]) -> tuple[str | None, int] | None:
    """The module with the most, and the bytes of all. No optimizer's `zero_grad` frees them.

    The module is None for another model, such as a teacher.
    """
    weights = {id(weight): (weight, name) for weight, name in census.parameters()}
    if census.optimized.isdisjoint(weights):
        return None
    if outside := at_start.keys() - weights.keys() - census.optimized:
        found = (weight for weight in instances_of(Parameter) if id(weight) in outside)
        weights |= {id(w): (w, None) for w in found if _only_accumulates(w, at_start[id(w)])}
    others = (weights[key] for key in weights.keys() - census.optimized)
    idle = [
        (w, g, name) for w, name in others if w.requires_grad and (g := gradient_of(w)) is not None
    ]
    if not idle:
        return None
    # One may never have stepped, or have been given more weights since it did.
    held = {
        id(w): w for own in (census.optimizer, *instances_of(Optimizer)) for w in weights_of(own)
    }
    in_model = {key for key, (_, name) in weights.items() if name is not None}
    masters = {weight.numel() for key, weight in held.items() if key not in in_model}
    sizes: Counter[str | None] = Counter()
    for weight, gradient, name in idle:
        if id(weight) not in held and weight.numel() not in masters:
            sizes[name] += sum(part.nbytes for _, part in census.adopt(gradient))
    total, named = sizes.total(), sorted(name for name in sizes if name is not None)
    if not total:
        return None
    owner = None if 2 * sizes[None] > total else max(named, key=sizes.__getitem__)
    return owner, total

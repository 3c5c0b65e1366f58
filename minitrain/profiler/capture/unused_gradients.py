"""Gradients that backward leaves on weights which no optimizer has."""

from collections import Counter
from typing import Any

from torch.nn import Parameter
from torch.optim import Optimizer

from minitrain.profiler.capture.census import Census, instances_of, weights_of


def _writes(weight: Parameter) -> int:
    gradient = weight.grad
    return 0 if gradient is None or gradient.is_inference() else gradient._version + 1


def trainable_among(objects: list[Any]) -> dict[int, int]:
    """By each weight's id, how often its gradient has been written."""
    return {id(w): _writes(w) for w in objects if type(w) is Parameter and w.requires_grad}


def unused_gradients(census: Census, at_start: dict[int, int]) -> tuple[str | None, int] | None:
    """The module with the most, and the bytes of all. No optimizer's `zero_grad` frees them.

    The module is None for another model, such as a teacher, whose gradients this run has added to.
    """
    weights = {id(weight): (weight, name) for weight, name in census.parameters()}
    if census.optimized.isdisjoint(weights):
        return None
    if outside := at_start.keys() - weights.keys() - census.optimized:
        found = (weight for weight in instances_of(Parameter) if id(weight) in outside)
        weights |= {id(w): (w, None) for w in found if _writes(w) > at_start[id(w)]}
    others = (weights[key] for key in weights.keys() - census.optimized)
    idle = [(w, w.grad, name) for w, name in others if w.requires_grad and w.grad is not None]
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
    return (max(sorted(sizes, key=str), key=sizes.__getitem__), sizes.total()) if sizes else None

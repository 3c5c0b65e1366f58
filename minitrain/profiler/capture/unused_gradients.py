"""Gradients that backward leaves on weights which no optimizer has."""

from collections import Counter

from torch.optim import Optimizer

from minitrain.profiler.capture.census import Census, instances_of, weights_of


def unused_gradients(census: Census) -> tuple[str, int] | None:
    """The module with the most, and the bytes of all. No optimizer's `zero_grad` frees them."""
    weights = {id(weight): (weight, name) for weight, name in census.parameters()}
    others = (weights[key] for key in weights.keys() - census.optimized)
    idle = [(w, w.grad, name) for w, name in others if w.requires_grad and w.grad is not None]
    if not idle or census.optimized.isdisjoint(weights):
        return None
    # One may never have stepped, or have been given more weights since it did.
    held = {
        id(w): w for own in (census.optimizer, *instances_of(Optimizer)) for w in weights_of(own)
    }
    in_model = {key for key, (_, name) in weights.items() if name is not None}
    masters = {weight.numel() for key, weight in held.items() if key not in in_model}
    sizes: Counter[str] = Counter()
    for weight, gradient, name in idle:
        if id(weight) not in held and weight.numel() not in masters:
            sizes[name or ""] += sum(part.nbytes for _, part in census.adopt(gradient))
    return (max(sorted(sizes), key=sizes.__getitem__), sizes.total()) if sizes else None

"""A learning-rate scheduler's state and settings, as a checkpoint holds them."""

import warnings
from typing import Any

import numpy
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from minitrain.engine.optimizers import groups_of

# The settings that torch's schedulers keep in the optimizer's parameter groups.
GROUP_SETTINGS = ("max_lr", "min_lr", "swa_lr", "base_momentum", "max_momentum")
_NO_SETTINGS = ("_last_lr", "_step_count", "_is_initial", "_get_lr_called_within_step")


def advance(scheduler: LRScheduler, steps: int) -> None:
    """Bring a new one to where it would be after so many steps."""
    if not isinstance(scheduler, ReduceLROnPlateau):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
            for _ in range(steps):
                scheduler.step()


def saved_state(value: Any) -> Any:
    """By default a scheduler's state is all its attributes, other schedulers and functions too."""
    if isinstance(value, LRScheduler):
        return saved_state(value.state_dict())
    if type(value) is dict:
        return {key: saved_state(own) for key, own in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(saved_state, value))
    return None if callable(value) else value


def restored_state(built: Any, saved: Any) -> Any:
    """`saved`, with the schedulers and functions of `built`, the state that it replaces."""
    if isinstance(built, LRScheduler):
        built.load_state_dict(restored_state(built.state_dict(), saved))
        return built
    if type(built) is type(saved) is dict:
        return {key: restored_state(built.get(key), own) for key, own in saved.items()}
    if type(built) is type(saved) and type(saved) in (list, tuple) and len(built) == len(saved):
        return type(saved)(map(restored_state, built, saved))
    return built if callable(built) and saved is None else saved


def describe(scheduler: Any, by_epoch: bool) -> str:
    """Its class and settings, but not the optimizer's own rate. Checkpoints hold this text."""
    state = saved_state(scheduler.state_dict()) if hasattr(scheduler, "state_dict") else None
    groups = groups_of(getattr(scheduler, "optimizer", None))
    in_groups = [[group.get(key) for key in GROUP_SETTINGS] for group in groups]
    return f"{type(scheduler).__name__} {by_epoch} {_canonical([in_groups, state])}"


def class_in(description: str) -> str:
    return description.split()[0]


def is_by_step(description: str) -> bool:
    return description.split()[1] == "False"


def _canonical(value: Any) -> str:
    """The same text in every process, and for 0 as for 0.0."""
    if isinstance(value, dict):
        # The first rates are the optimizer's, except in a CyclicLR.
        skipped = _NO_SETTINGS if "max_lrs" in value else (*_NO_SETTINGS, "base_lrs")
        value = {_canonical(pair) for pair in value.items() if pair[0] not in skipped}
    if isinstance(value, numpy.ndarray):  # its own text leaves out the middle of a long one
        value = value.tolist()
    if isinstance(value, set | frozenset):
        value = sorted(map(_canonical, value))
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_canonical, value))}]"
    return str(value).removesuffix(".0")

"""The learning-rate schedule."""

from __future__ import annotations

import warnings
from typing import TYPE_CHECKING, Any

import numpy
from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler, OneCycleLR, ReduceLROnPlateau

from minitrain.registry import HOOKS
from minitrain.trainer.hooks.base import BaseHook

if TYPE_CHECKING:
    from minitrain.trainer.trainer import Trainer

# The settings that torch's schedulers keep in the optimizer's parameter groups.
GROUP_SETTINGS = ("max_lr", "min_lr", "swa_lr", "base_momentum", "max_momentum")
_NO_SETTINGS = ("_last_lr", "_step_count", "_is_initial", "_get_lr_called_within_step")


@HOOKS.register_module
class LRSchedulerHook(BaseHook):
    """Advances a scheduler after each update, or each epoch, and publishes the `lr` just used.

    ReduceLROnPlateau gets each epoch's mean training loss.
    """

    priority = 1
    _setup = ""  # as it was built, if known, so that a resume can tell that it has changed

    def __init__(
        self, lr_scheduler: LRScheduler, by_epoch: bool = False, priority: float | None = None
    ) -> None:
        super().__init__(priority)
        if isinstance(lr_scheduler, str):
            raise TypeError(f"lr_scheduler is text. In a config, write {{type: {lr_scheduler}}}.")
        self.lr_scheduler = lr_scheduler
        self.by_epoch = by_epoch or isinstance(lr_scheduler, ReduceLROnPlateau)
        self._setup = _describe(lr_scheduler, self.by_epoch)

    def before_train(self, trainer: Trainer) -> None:
        scheduler, steps = self.lr_scheduler, trainer.states["total_steps"]
        if isinstance(scheduler, OneCycleLR) and steps and not self.by_epoch:
            end = trainer.states["step"] + scheduler.total_steps - scheduler.last_epoch
            if end < steps:
                warnings.warn(
                    f"OneCycleLR ends after {end} of the run's {steps} steps, and raises an error "
                    "if the run gets further. Give it more total_steps.",
                    stacklevel=1,
                )

    def after_train_iter(self, trainer: Trainer, output: Any, label: Any, loss: Tensor) -> None:
        rate = trainer.engine.optimizer.param_groups[0]["lr"]
        trainer.states["metrics"]["train"]["lr"] = float(rate)
        if not self.by_epoch and not trainer.engine.skipped_update:
            self.lr_scheduler.step()

    def after_train_epoch(self, trainer: Trainer) -> None:
        if isinstance(self.lr_scheduler, ReduceLROnPlateau):
            if self.lr_scheduler.mode == "max":
                warnings.warn(
                    "ReduceLROnPlateau is given the training loss: use mode min.", stacklevel=1
                )
            if (loss := trainer.states["metrics"]["train"].get("loss")) is not None:
                self.lr_scheduler.step(loss)
        elif self.by_epoch:
            self.lr_scheduler.step()

    def state_dict(self) -> dict[str, Any]:
        return _saved(self.lr_scheduler.state_dict())

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.lr_scheduler.load_state_dict(_restored(self.lr_scheduler.state_dict(), state))

    def _skip(self, epochs: int, steps: int) -> None:
        """Bring a new scheduler to where it would be after so much training."""
        if not isinstance(self.lr_scheduler, ReduceLROnPlateau):
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
                for _ in range(epochs if self.by_epoch else steps):
                    self.lr_scheduler.step()


def _saved(value: Any) -> Any:
    """By default a scheduler's state is all its attributes, other schedulers and functions too."""
    if isinstance(value, LRScheduler):
        return _saved(value.state_dict())
    if type(value) is dict:
        return {key: _saved(own) for key, own in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_saved, value))
    return None if callable(value) else value


def _restored(built: Any, saved: Any) -> Any:
    """`saved`, with the schedulers and functions of `built`, the state that it replaces."""
    if isinstance(built, LRScheduler):
        built.load_state_dict(_restored(built.state_dict(), saved))
        return built
    if type(built) is type(saved) is dict:
        return {key: _restored(built.get(key), own) for key, own in saved.items()}
    if type(built) is type(saved) and type(saved) in (list, tuple) and len(built) == len(saved):
        return type(saved)(map(_restored, built, saved))
    return built if callable(built) and saved is None else saved


def _describe(scheduler: Any, by_epoch: bool) -> str:
    """Its class and settings, but not the optimizer's own rate. Checkpoints hold this text."""
    state = _saved(scheduler.state_dict()) if hasattr(scheduler, "state_dict") else None
    groups = getattr(getattr(scheduler, "optimizer", None), "param_groups", ())
    in_groups = [[group.get(key) for key in GROUP_SETTINGS] for group in groups]
    return f"{type(scheduler).__name__} {by_epoch} {_canonical([in_groups, state])}"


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

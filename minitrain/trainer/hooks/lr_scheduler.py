"""The learning-rate schedule."""

from __future__ import annotations

import itertools
import operator
import warnings
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler, OneCycleLR, ReduceLROnPlateau

from minitrain.engine.optimizers import groups_of
from minitrain.registry import HOOKS
from minitrain.trainer.hooks.base import BaseHook
from minitrain.trainer.scheduler_state import describe, restored_state, saved_state

if TYPE_CHECKING:
    from minitrain.trainer.trainer import Trainer


@HOOKS.register_module
class LRSchedulerHook(BaseHook):
    """Advances a scheduler after each update, or each epoch, and publishes the `lr` just used.

    ReduceLROnPlateau gets each epoch's mean training loss.
    """

    priority = 1
    _setup = ""  # as it was built, if known, so that a resume can tell that it has changed
    _was_in_charge = False
    _publishes = True  # only the first does: after it, the rate is the next step's

    def __init__(
        self, lr_scheduler: LRScheduler, by_epoch: bool = False, priority: float | None = None
    ) -> None:
        super().__init__(priority)
        if isinstance(lr_scheduler, str):
            raise TypeError(f"lr_scheduler is text. In a config, write {{type: {lr_scheduler}}}.")
        self.lr_scheduler = lr_scheduler
        self.by_epoch = by_epoch or isinstance(lr_scheduler, ReduceLROnPlateau)
        self._setup = describe(lr_scheduler, self.by_epoch)

    def after_hook_is_attached(self, trainer: Trainer) -> None:
        self._was_in_charge |= self._is_in_charge(trainer)  # or in an earlier `fit`
        earlier = itertools.takewhile(lambda hook: hook is not self, trainer.hooks)
        methods = (getattr(type(hook), "after_train_iter", None) for hook in earlier)
        self._publishes = LRSchedulerHook.after_train_iter not in methods

    def _is_in_charge(self, trainer: Trainer) -> bool:
        """Of the engine's optimizer, or of one that shares its groups, as a wrapper does."""
        own = groups_of(getattr(self.lr_scheduler, "optimizer", None))
        return any(map(operator.is_, own, groups_of(trainer.engine.optimizer)))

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
        if self._was_in_charge and not self._is_in_charge(trainer):
            self._was_in_charge = False
            warnings.warn(
                "engine.optimizer was replaced, but the lr schedule still sets the old one's rate, "
                "and keeps its state. If it is done with, replace LRSchedulerHook.lr_scheduler.",
                stacklevel=1,
            )
        if self._publishes:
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
        return saved_state(self.lr_scheduler.state_dict())

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.lr_scheduler.load_state_dict(restored_state(self.lr_scheduler.state_dict(), state))

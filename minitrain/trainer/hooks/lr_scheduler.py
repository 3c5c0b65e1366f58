"""The learning-rate schedule."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from minitrain.registry import HOOKS
from minitrain.trainer.hooks.base import BaseHook

if TYPE_CHECKING:
    from minitrain.trainer.trainer import Trainer


@HOOKS.register_module
class LRSchedulerHook(BaseHook):
    """Advances a scheduler after each update, or each epoch, and publishes the `lr` just used.

    ReduceLROnPlateau gets each epoch's mean training loss.
    """

    priority = 1

    def __init__(
        self, lr_scheduler: LRScheduler, by_epoch: bool = False, priority: float | None = None
    ) -> None:
        super().__init__(priority)
        self.lr_scheduler = lr_scheduler
        self.by_epoch = by_epoch or isinstance(lr_scheduler, ReduceLROnPlateau)

    def after_train_iter(self, trainer: Trainer, output: Any, label: Any, loss: Tensor) -> None:
        rate = trainer.engine.optimizer.param_groups[0]["lr"]
        trainer.states["metrics"]["train"]["lr"] = float(rate)
        if not self.by_epoch and not trainer.engine.skipped_update:
            self.lr_scheduler.step()

    def after_train_epoch(self, trainer: Trainer) -> None:
        if isinstance(self.lr_scheduler, ReduceLROnPlateau):
            self.lr_scheduler.step(trainer.states["metrics"]["train"]["loss"])
        elif self.by_epoch:
            self.lr_scheduler.step()

    def state_dict(self) -> dict[str, Any]:
        return self.lr_scheduler.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.lr_scheduler.load_state_dict(state)

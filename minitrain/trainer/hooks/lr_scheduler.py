"""The learning-rate schedule."""

from __future__ import annotations

import warnings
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
    _setup = ""  # as it was built, so that a resume can tell whether the user has changed it

    def __init__(
        self, lr_scheduler: LRScheduler, by_epoch: bool = False, priority: float | None = None
    ) -> None:
        super().__init__(priority)
        self.lr_scheduler = lr_scheduler
        self.by_epoch = by_epoch or isinstance(lr_scheduler, ReduceLROnPlateau)
        self._setup = _describe(lr_scheduler, self.by_epoch)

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

    def _skip(self, epochs: int, steps: int) -> None:
        """Bring a new scheduler to where it would be after so much training."""
        if not isinstance(self.lr_scheduler, ReduceLROnPlateau):
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
                for _ in range(epochs if self.by_epoch else steps):
                    self.lr_scheduler.step()


def _describe(scheduler: Any, by_epoch: bool) -> str:
    """Its class and settings, but not the optimizer's own rate."""

    def settings(state: dict[str, Any]) -> dict[str, Any]:
        own = {key: state[key] for key in sorted(state) if key not in ("base_lrs", "_last_lr")}
        return own | {"_schedulers": [settings(part) for part in state.get("_schedulers", ())]}

    state = scheduler.state_dict() if hasattr(scheduler, "state_dict") else {}
    groups = getattr(getattr(scheduler, "optimizer", None), "param_groups", ())
    tops = [group.get("max_lr") for group in groups]  # OneCycleLR keeps it there
    return f"{type(scheduler).__name__} {by_epoch} {tops} {settings(state)}"

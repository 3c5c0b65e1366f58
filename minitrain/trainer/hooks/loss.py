"""The loss, as metrics."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from torch import Tensor

from minitrain.engine import parallel
from minitrain.engine.batch import is_summed
from minitrain.engine.wrappers import unwrap
from minitrain.registry import HOOKS
from minitrain.trainer.hooks.base import BaseHook

if TYPE_CHECKING:
    from minitrain.trainer.trainer import Trainer


def _summed(trainer: Trainer) -> bool:
    return is_summed(unwrap(trainer.engine.model), trainer.engine.criterion)


@HOOKS.register_module
class LossHook(BaseHook):
    """`loss` is the mean over the epoch so far, weighted by targets; `step_loss` is the latest."""

    priority = 0

    def __init__(self, priority: float | None = None) -> None:
        super().__init__(priority)
        self._sums = {"train": [0.0, 0.0], "test": [0.0, 0.0]}

    def before_train(self, trainer: Trainer) -> None:
        total, weight = self._sums["train"]
        steps = -(-trainer._position.batches // trainer.engine.gradient_accumulation)
        if not steps:  # an interrupted epoch may have been given up
            self._sums["train"] = [0.0, 0.0]
        elif _summed(trainer) and weight > steps:  # a checkpoint may have them weighted by targets
            self._sums["train"] = [total / weight * steps, steps]

    def after_train_epoch(self, trainer: Trainer) -> None:
        self._sums["train"] = [0.0, 0.0]

    def before_test_epoch(self, trainer: Trainer) -> None:
        self._sums["test"] = [0.0, 0.0]
        for name in ("loss", "step_loss"):
            trainer.states["metrics"]["test"].pop(name, None)

    def after_train_iter(self, trainer: Trainer, output: Any, label: Any, loss: Tensor) -> None:
        self._add(trainer, "train", loss)

    def after_test_iter(self, trainer: Trainer, output: Any, label: Any, loss: Tensor) -> None:
        self._add(trainer, "test", loss)

    def after_test_epoch(self, trainer: Trainer) -> None:
        # The step's loss covers all ranks, but a rank whose data ran out missed the last steps.
        rank, world_size = parallel.rank(), parallel.world_size()
        own = [0.0, 0.0] * rank + self._sums["test"] + [0.0, 0.0] * (world_size - rank - 1)
        sums = parallel.sum_over_ranks(own, trainer.engine.device)
        targets, total = max(zip(sums[1::2], sums[::2], strict=True))
        if targets:
            trainer.states["metrics"]["test"]["loss"] = total / targets

    def _add(self, trainer: Trainer, mode: str, loss: Tensor) -> None:
        assert trainer._group is not None
        sums, metrics = self._sums[mode], trainer.states["metrics"][mode]
        if targets := trainer._group.targets:
            metrics["step_loss"] = loss.item()
            # A summed loss has each target's weight in it already.
            weight = 1 if _summed(trainer) else targets
            sums[0] += metrics["step_loss"] * weight
            sums[1] += weight
            metrics["loss"] = sums[0] / sums[1]

    def state_dict(self) -> dict[str, Any]:
        return {"sums": self._sums}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._sums = state["sums"]

"""Schedules: what happens to one micro-batch, and how the weights are updated."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any

from torch import Tensor

from minitrain.registry import SCHEDULES

if TYPE_CHECKING:
    from minitrain.engine.engine import Engine


class BaseSchedule(ABC):
    """The engine does the rest: devices, accumulation, loss scaling, clipping, zeroing."""

    @abstractmethod
    def initialize(self, engine: "Engine") -> None:
        """Called once, when the engine is ready."""

    @abstractmethod
    def forward_backward_step(self, engine: "Engine", batch: Any) -> tuple[Any, Any, Tensor]:
        """Run one micro-batch, in training or evaluation, and return (output, label, loss).

        Call `engine.backward(loss)`, which weighs and scales the loss, and does nothing in
        evaluation.
        """

    @abstractmethod
    def optimizer_step(self, engine: "Engine") -> None:
        """Update the weights from gradients that are already unscaled and clipped."""


@SCHEDULES.register_module
class NonPipelineSchedule(BaseSchedule):
    """Forward, backward and an optimizer step, with the whole model in this process."""

    def initialize(self, engine: "Engine") -> None:
        engine.optimizer.zero_grad()

    def forward_backward_step(self, engine: "Engine", batch: Any) -> tuple[Any, Any, Tensor]:
        output, label, loss = engine.forward(batch)
        engine.backward(loss)
        return output, label, loss

    def optimizer_step(self, engine: "Engine") -> None:
        engine.optimizer.step()

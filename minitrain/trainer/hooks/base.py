"""The base class of trainer hooks. `Trainer` says in which order the methods are called."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from torch import Tensor

if TYPE_CHECKING:
    from minitrain.trainer.trainer import Trainer


class BaseHook:
    """Override what you need. Metrics have priority 0, and the logs that print them 100."""

    priority: float = 10

    def __init__(self, priority: float | None = None) -> None:
        if priority is not None:
            self.priority = priority

    def after_hook_is_attached(self, trainer: Trainer) -> None: ...
    def before_train(self, trainer: Trainer) -> None: ...
    def after_train(self, trainer: Trainer) -> None: ...
    def before_train_epoch(self, trainer: Trainer) -> None: ...
    def after_train_epoch(self, trainer: Trainer) -> None: ...
    def before_train_iter(self, trainer: Trainer) -> None: ...

    def after_train_iter(self, trainer: Trainer, output: Any, label: Any, loss: Tensor) -> None:
        """Gets the last micro-batch's output and label, and the whole step's loss, detached."""

    def before_test(self, trainer: Trainer) -> None: ...
    def after_test(self, trainer: Trainer) -> None: ...
    def before_test_epoch(self, trainer: Trainer) -> None: ...
    def after_test_epoch(self, trainer: Trainer) -> None: ...
    def before_test_iter(self, trainer: Trainer) -> None: ...
    def after_test_iter(self, trainer: Trainer, output: Any, label: Any, loss: Tensor) -> None: ...

    def after_batch(self, trainer: Trainer, output: Any, label: Any, loss: Tensor) -> None:
        """After each of this rank's micro-batches, in training and evaluation."""

    def between_steps(self, trainer: Trainer) -> None:
        """After a train step is over for every hook, and its memory is recorded."""

    def on_exception(self, trainer: Trainer, error: BaseException) -> None: ...

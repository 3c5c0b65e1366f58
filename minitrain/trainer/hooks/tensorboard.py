"""Metrics as TensorBoard scalars."""

from __future__ import annotations

import os
import time
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import Tensor

from minitrain.engine import parallel
from minitrain.errors import UsageError
from minitrain.profiler.run.folder import RunFolder
from minitrain.profiler.views.event_file import EventFile, Point
from minitrain.registry import HOOKS
from minitrain.trainer.hooks.base import BaseHook

if TYPE_CHECKING:
    from minitrain.trainer.trainer import Trainer


@HOOKS.register_module
class TensorBoardHook(BaseHook):
    """Writes each number in `states["metrics"]` on rank 0, by default into the run's folder."""

    priority = 100

    def __init__(
        self,
        log_dir: str | os.PathLike[str] | None = None,
        refreshrate: int = 10,
        priority: float | None = None,
    ) -> None:
        super().__init__(priority)
        if refreshrate is None or isinstance(refreshrate, str):
            raise ValueError(f"refreshrate must be a number of steps, not {refreshrate!r}.")
        self.log_dir, self.refreshrate = log_dir, refreshrate
        self._file: EventFile | None = None
        self._pending: list[Point] = []
        self._of_step: dict[str, float] = {}  # the latest train point
        self._carried: dict[str, float] = {}  # from before this `fit`, and changed by no step
        self._of_epochs: set[str] = set()  # the tags that first appeared at an epoch's end

    def after_hook_is_attached(self, trainer: Trainer) -> None:
        self._carried = _values(trainer, "train", skip="loss")
        folder = trainer._folder
        if self.log_dir is not None:
            folder = RunFolder(Path(os.path.expanduser(self.log_dir)))
        if folder is None:
            raise UsageError("TensorBoardHook needs a log_dir, its own or the Trainer's.")
        if parallel.rank() == 0:
            folder.path.mkdir(parents=True, exist_ok=True)
            self._file = EventFile(folder, trainer.states["step"] if trainer._resumed else None)

    def between_steps(self, trainer: Trainer) -> None:
        self._of_step = _values(trainer, "train", skip="loss")
        if not trainer._had_targets:  # `step_loss` is an earlier step's
            self._of_step.pop("train/loss", None)
        if self._carried:
            self._carried = dict(self._carried.items() & self._of_step.items())
        self._add(trainer, self._of_step)
        if len(self._pending) >= self.refreshrate:
            self._flush()

    def after_train_epoch(self, trainer: Trainer) -> None:
        if self._of_step:
            values = _values(trainer, "train", skip="loss")
            self._of_epochs |= values.keys() - self._of_step.keys() - {"train/loss"}
            self._of_epochs |= {tag for tag, _ in self._carried.items() - values.items()}
            self._add(trainer, {tag: values[tag] for tag in values if tag in self._of_epochs})

    def after_test(self, trainer: Trainer) -> None:
        self._add(trainer, _values(trainer, "test", skip="step_loss"))
        self._flush()

    def after_train(self, trainer: Trainer) -> None:
        self._flush()

    def _flush(self) -> None:
        if self._file is not None:
            points, self._pending = self._pending, []
            self._file.write(points)

    def on_exception(self, trainer: Trainer, error: BaseException) -> None:
        self._flush()

    def _add(self, trainer: Trainer, values: dict[str, float]) -> None:
        if self._file is not None and values:
            self._pending.append((max(0, trainer.states["step"] - 1), time.time(), values))


def _values(trainer: Trainer, mode: str, skip: str) -> dict[str, float]:
    """A train point is one step's loss, and a test point the whole evaluation's."""
    return {
        f"{mode}/{'loss' if name == 'step_loss' else name}": float(
            value.item() if isinstance(value, Tensor) else value
        )
        for name, value in trainer.states["metrics"][mode].items()
        if name != skip and _is_number(value)
    }


def _is_number(value: Any) -> bool:
    if isinstance(value, (float, Real)):
        return True
    return isinstance(value, Tensor) and value.numel() == 1 and not value.is_complex()

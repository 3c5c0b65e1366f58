"""Samples a second, as a metric."""

from __future__ import annotations

import time
from collections import deque
from typing import TYPE_CHECKING, Any

from torch import Tensor

from minitrain.registry import HOOKS
from minitrain.trainer.hooks.base import BaseHook

if TYPE_CHECKING:
    from minitrain.trainer.trainer import Trainer

_WINDOW = 50  # steps


@HOOKS.register_module
class ThroughputHook(BaseHook):
    """`throughput`: samples a second on all ranks over the latest steps, loading included."""

    priority = 0

    def __init__(self, priority: float | None = None) -> None:
        super().__init__(priority)
        self._marks: dict[str, deque[tuple[float, int]]] = {}  # time, and samples so far
        self._test_began = self._testing_seconds = 0.0

    def before_train_epoch(self, trainer: Trainer) -> None:
        self._begin("train")

    def before_test_epoch(self, trainer: Trainer) -> None:
        self._begin("test")
        self._test_began = self._now()
        trainer.states["metrics"]["test"].pop("throughput", None)

    def after_test_epoch(self, trainer: Trainer) -> None:
        self._testing_seconds += self._now() - self._test_began

    def _now(self) -> float:
        """Without the evaluations that have ended, since a hook may run one inside an epoch."""
        return time.perf_counter() - self._testing_seconds

    def _begin(self, mode: str) -> None:
        self._marks[mode] = deque([(self._now(), 0)], _WINDOW + 1)

    def after_train_iter(self, trainer: Trainer, output: Any, label: Any, loss: Tensor) -> None:
        assert trainer._group is not None
        mode = trainer.states["mode"]
        marks = self._marks[mode]
        marks.append((self._now(), marks[-1][1] + trainer._group.samples))
        (began, before), (now, after) = marks[0], marks[-1]
        trainer.states["metrics"][mode]["throughput"] = (after - before) / (now - began)

    after_test_iter = after_train_iter

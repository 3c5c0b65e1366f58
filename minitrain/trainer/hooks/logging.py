"""Progress: a bar on a terminal, and whole lines anywhere else."""

from __future__ import annotations

import math
import sys
import time
from typing import TYPE_CHECKING, Any

from tqdm import tqdm

from minitrain.engine import parallel
from minitrain.registry import HOOKS
from minitrain.sizes import format_size
from minitrain.trainer.hooks.base import BaseHook
from minitrain.trainer.signals import tell

if TYPE_CHECKING:
    from minitrain.trainer.trainer import Trainer

_BAR = "{percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt} [{elapsed}<{remaining}{postfix}]"
_LINE = "step {n_fmt}/{total_fmt} [{elapsed}<{remaining}{postfix}]"
_BAR_COLUMNS = 29  # without its counts and metrics


def _peak(memory: Any) -> int | None:
    """With the profiler off, a user's hook may have a metric of that name."""
    return memory.get("peak_bytes") if isinstance(memory, dict) else None


def _describe(metrics: dict[str, Any], loss: str, peak: int | None, room: float = math.inf) -> str:
    rate = metrics.get("throughput")
    parts = [
        loss in metrics and f"loss {metrics[loss]:.4f}",
        "accuracy" in metrics and f"accuracy {metrics['accuracy']:.2%}",
        rate is not None and f"{rate:,.{2 if rate < 10 else 0}f} samples/s",
        peak is not None
        and f"peak {format_size(peak)}" + " on rank 0" * (parallel.world_size() > 1),
    ]
    while len(text := ", ".join(part for part in parts if part)) > room and len(parts) > 1:
        del parts[-2]
    return text


@HOOKS.register_module
class LoggingHook(BaseHook):
    """Shows loss, throughput and peak memory on rank 0.

    In a log file it writes a line every `every` steps: by default ten a run, and one a minute.
    """

    priority = 100
    _test_peak: int | None = None
    _earlier_memory: Any = None  # of the evaluation before this one

    def __init__(self, every: int | None = None, priority: float | None = None) -> None:
        super().__init__(priority)
        if every is not None and every < 1:
            raise ValueError("every must be 1 or more.")
        self.every = every
        self._bar: tqdm[Any] | None = None
        self._began = self._written = 0.0
        self._first = 0

    def before_train(self, trainer: Trainer) -> None:
        self._began = self._written = time.monotonic()
        self._first, total = trainer.states["step"], trainer.states["total_steps"]
        if parallel.rank() == 0 and sys.stderr.isatty():
            self._bar = tqdm(total=total, initial=self._first, bar_format=_BAR, dynamic_ncols=True)

    def between_steps(self, trainer: Trainer) -> None:
        done, total, now = trainer.states["step"], trainer.states["total_steps"], time.monotonic()
        metrics = trainer.states["metrics"]["train"]
        if self._bar is not None:
            columns = max(0, getattr(self._bar, "ncols", 0) or 0)  # a disabled bar has none
            room = (columns or math.inf) - _BAR_COLUMNS - 2 * len(str(total or done))
            text = _describe(metrics, "step_loss", _peak(metrics.get("memory")), room)
            self._bar.set_postfix_str(text, refresh=False)
            self._bar.update()
            return
        every = self.every or max(1, (total or 1000) // 10)
        if done in (1, total) or not done % every or (not self.every and now > self._written + 60):
            self._written = now
            postfix = _describe(metrics, "step_loss", _peak(metrics.get("memory")))
            line = tqdm.format_meter(
                done,
                total,
                now - self._began,
                bar_format=_LINE,
                postfix=postfix,
                initial=self._first,
            )
            self._write(line)

    def before_test(self, trainer: Trainer) -> None:
        self._test_peak = None
        self._earlier_memory = trainer.states["metrics"]["test"].get("memory")

    def before_test_iter(self, trainer: Trainer) -> None:
        self._note_test_step(trainer)

    def _note_test_step(self, trainer: Trainer) -> None:
        """Its memory is known only after its last event."""
        memory = trainer.states["metrics"]["test"].get("memory")
        if memory is not self._earlier_memory and (peak := _peak(memory)) is not None:
            self._test_peak = max(peak, self._test_peak or 0)

    def after_test(self, trainer: Trainer) -> None:
        self._note_test_step(trainer)
        metrics = _describe(trainer.states["metrics"]["test"], "loss", self._test_peak)
        self._write(f"test after {trainer.states['step']} steps: {metrics}")

    def after_train(self, trainer: Trainer) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None

    def on_exception(self, trainer: Trainer, error: BaseException) -> None:
        self.after_train(trainer)

    def _write(self, line: str) -> None:
        if parallel.rank() == 0:
            tell(line)

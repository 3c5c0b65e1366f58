"""Progress: a bar on a terminal, and whole lines anywhere else."""

from __future__ import annotations

import sys
import time
from typing import TYPE_CHECKING, Any

from tqdm import tqdm

from minitrain.engine import parallel
from minitrain.registry import HOOKS
from minitrain.sizes import format_size
from minitrain.trainer.hooks.base import BaseHook

if TYPE_CHECKING:
    from minitrain.trainer.trainer import Trainer

_BAR = "{percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt} [{elapsed}<{remaining}{postfix}]"
_LINE = "step {n_fmt}/{total_fmt} [{elapsed}<{remaining}{postfix}]"


def _describe(metrics: dict[str, Any], loss: str) -> str:
    memory = metrics.get("memory")  # with the profiler off, a user's hook may have the name
    peak = memory.get("peak_bytes") if isinstance(memory, dict) else None
    rate = metrics.get("throughput")
    parts = [
        loss in metrics and f"loss {metrics[loss]:.4f}",
        "accuracy" in metrics and f"accuracy {metrics['accuracy']:.2%}",
        rate is not None and f"{rate:,.{2 if rate < 10 else 0}f} samples/s",
        peak is not None and f"peak {format_size(peak)}",
    ]
    return ", ".join(part for part in parts if part)


@HOOKS.register_module
class LoggingHook(BaseHook):
    """Shows loss, throughput and peak memory on rank 0.

    In a log file it writes a line every `every` steps: by default ten a run, and one a minute.
    """

    priority = 100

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
            self._bar.set_postfix_str(_describe(metrics, "step_loss"), refresh=False)
            self._bar.update()
            return
        every = self.every or max(1, (total or 1000) // 10)
        if done in (1, total) or not done % every or (not self.every and now > self._written + 60):
            self._written, postfix = now, _describe(metrics, "step_loss")
            line = tqdm.format_meter(
                done,
                total,
                now - self._began,
                bar_format=_LINE,
                postfix=postfix,
                initial=self._first,
            )
            self._write(line)

    def after_test(self, trainer: Trainer) -> None:
        metrics = _describe(trainer.states["metrics"]["test"], "loss")
        self._write(f"test after {trainer.states['step']} steps: {metrics}")

    def after_train(self, trainer: Trainer) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None

    def on_exception(self, trainer: Trainer, error: BaseException) -> None:
        self.after_train(trainer)

    def _write(self, line: str) -> None:
        if parallel.rank() == 0:
            tqdm.write(line, file=sys.stderr)

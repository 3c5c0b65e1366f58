"""Checkpoints: at an interval, at the end, and when asked to stop."""

from __future__ import annotations

import os
import shlex
import signal
import warnings
from typing import TYPE_CHECKING

from minitrain.engine import parallel
from minitrain.errors import UsageError
from minitrain.profiler.run.folder import RunFolder
from minitrain.registry import HOOKS
from minitrain.trainer import checkpoint
from minitrain.trainer.hooks.base import BaseHook
from minitrain.trainer.hooks.mem_trace import MemTraceHook
from minitrain.trainer.hooks.tensorboard import TensorBoardHook
from minitrain.trainer.signals import StopSignals, tell

if TYPE_CHECKING:
    from minitrain.trainer.trainer import Trainer


def _folder_of(trainer: Trainer) -> RunFolder:
    if trainer._folder is None:
        raise UsageError("CheckpointHook needs a run folder: give the Trainer a log_dir.")
    return trainer._folder


def _is_last(trainer: Trainer) -> bool:
    ends = trainer.states["total_steps"], trainer._last_step
    return trainer.states["step"] in ends or trainer.should_stop


@HOOKS.register_module
class CheckpointHook(BaseHook):
    """Saves into the run's folder every `every` steps and at the end, and keeps the last `keep`.

    On Ctrl-C or SIGTERM it lets the step finish, saves, and stops. A second Ctrl-C stops at once.
    """

    priority = 1000  # after every hook whose state it saves

    def __init__(self, every: int = 1000, keep: int = 3, priority: float | None = None) -> None:
        super().__init__(priority)
        if every < 1 or keep < 1:
            raise ValueError("every and keep must be 1 or more.")
        self.every, self.keep = every, int(keep)
        self._saved_step = 0
        self._unchecked = True
        self._unfinished = False  # training has gone on, and no step was known to be its last
        self._signals = StopSignals()

    def before_train(self, trainer: Trainer) -> None:
        _folder_of(trainer)
        self._saved_step, self._unfinished = trainer.states["step"], False
        if sum(isinstance(hook, CheckpointHook) for hook in trainer.hooks) > 1:
            warnings.warn(
                "Two CheckpointHooks save into one folder, so the lower `keep` applies to both.",
                stacklevel=1,
            )
        self._signals.catch()

    def before_train_epoch(self, trainer: Trainer) -> None:
        self._unfinished = not _is_last(trainer)  # after a resume, it may have no step left

    def between_steps(self, trainer: Trainer) -> None:
        step, folder = trainer.states["step"], _folder_of(trainer)
        last = _is_last(trainer)
        due = last or not step % self.every
        self._unfinished = not last
        if self._unchecked and not os.access(folder.path, os.W_OK):
            raise UsageError(f"Cannot save checkpoints in {folder.shown}. Resume a copy.")
        if self._unchecked and not due:
            with trainer._dispatcher.region("CheckpointHook"):
                checkpoint.check_hooks(trainer)
        self._unchecked = False
        self._save_or_stop(trainer, due)

    def after_train(self, trainer: Trainer) -> None:
        if self._unfinished:
            self._saved_step = -1  # an early stop may have set other weights since this step's save
        self._save_or_stop(trainer, due=True)  # a signal may have come in the last evaluation
        self._save_or_stop(trainer, due=False)  # or in that save
        self._signals.release()

    def _save_or_stop(self, trainer: Trainer, due: bool) -> None:
        # A signal may reach one rank a step before another, or one rank alone.
        asked = [self._signals.number == own for own in (signal.SIGINT, signal.SIGTERM)]
        interrupted, terminated = parallel.sum_over_ranks(asked, trainer.engine.device)
        if interrupted or terminated or due:
            self._save(trainer)
        if interrupted or terminated:
            if parallel.rank() == 0:
                run = shlex.quote(_folder_of(trainer).shown)
                tell(f"\nSaved. To go on, add: --resume {run}")
            raise KeyboardInterrupt if interrupted else SystemExit(128 + signal.SIGTERM)

    def on_exception(self, trainer: Trainer, error: BaseException) -> None:
        self._signals.release()

    def _save(self, trainer: Trainer) -> None:
        if trainer.states["step"] != self._saved_step:
            with trainer._dispatcher.region("CheckpointHook"):
                for hook in trainer.hooks:  # after a kill, a resume would not chart these steps
                    if isinstance(hook, TensorBoardHook | MemTraceHook):
                        hook._flush()
                checkpoint.save(trainer, _folder_of(trainer).path, self.keep)
            self._saved_step = trainer.states["step"]

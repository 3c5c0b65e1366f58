"""The trainer's adapter on MemProfiler."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from minitrain.profiler.mem_profiler import MemProfiler, recording_profiler
from minitrain.profiler.recording import Recording
from minitrain.profiler.views.as_json import step_json
from minitrain.registry import HOOKS
from minitrain.trainer.hooks.base import BaseHook

if TYPE_CHECKING:
    from minitrain.trainer.trainer import Trainer


@HOOKS.register_module
class MemTraceHook(BaseHook):
    """Profiles every step, with each user hook as a phase of its own.

    It uses `profiler`, or one that is recording this model, or else makes one from `options`.
    The latest finished step is at `states["metrics"][mode]["memory"]`.
    """

    priority = -100  # the profiler must be on before any other hook allocates
    _found: MemProfiler | None = None  # as against one that it was given

    def __init__(
        self, profiler: MemProfiler | None = None, priority: float | None = None, **options: Any
    ) -> None:
        super().__init__(priority)
        self.profiler, self._options = profiler, options
        self._started_it = False

    def after_hook_is_attached(self, trainer: Trainer) -> None:
        found_earlier = self.profiler is not None and self.profiler is self._found
        if self.profiler is None or (found_earlier and not self._fits(self.profiler, trainer)):
            options = {"log_dir": trainer._folder, **self._options}
            joined = recording_profiler(trainer.engine.model)
            self.profiler = self._found = joined or MemProfiler(trainer.engine, **options)
        self._started_it = self.profiler._recording is None
        if self._started_it and self.profiler is self._found:
            self.profiler._subject.use(trainer.engine.optimizer)  # it may have been replaced
        if trainer._profile_to_resume and trainer._folder is not None:
            self.profiler._resume(trainer._folder, trainer.states["step"])
            trainer._profile_to_resume = False
        self.profiler.enable()
        trainer._dispatcher.region = self.profiler.region
        if trainer._folder is None and self.profiler._log_dir is not None:
            trainer._folder = self.profiler._folder

    def _fits(self, profiler: MemProfiler, trainer: Trainer) -> bool:
        """A sweep may give one hook to several trainers."""
        same_folder = "log_dir" in self._options or trainer._folder in (None, profiler._folder)
        return same_folder and profiler._subject.is_of(trainer.engine.model)

    @property
    def _recording(self) -> Recording | None:
        return None if self.profiler is None else self.profiler._recording

    def _flush(self) -> None:
        if recording := self._recording:
            recording.flush()

    # The trainer calls these five itself: a step's record has to enclose every hook's priority.

    def set_mode(self, mode: str | None) -> None:
        if recording := self._recording:
            recording.begin(mode)

    def note_batches(self, batches: list[Any]) -> None:
        if recording := self._recording:
            recording.note_batches(batches)

    def end_step(self, trainer: Trainer) -> None:
        if recording := self._recording:
            recording.end_step()
            if (step := recording.latest) is not None:
                trainer.states["metrics"][step.mode]["memory"] = step_json(step)

    def end_evaluation(self) -> None:
        if recording := self._recording:
            recording.end_evaluation()

    def finish(self, error: BaseException | None) -> None:
        if self.profiler is not None and self._started_it:
            self.profiler.disable(error)
        elif error is None:
            self.set_mode(None)

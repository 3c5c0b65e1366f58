"""MemProfiler: the one object that users hold."""

import atexit
import contextlib
import json
import multiprocessing
import os
import shutil
import sys
import tempfile
import threading
import warnings
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import nn

from minitrain.engine import Engine, parallel
from minitrain.engine.engine import device_of
from minitrain.errors import UsageError
from minitrain.printable import encodable
from minitrain.profiler.analysis.summary import Summary, summarize
from minitrain.profiler.capture.census import Census
from minitrain.profiler.capture.interrupts import uninterrupted
from minitrain.profiler.capture.meters import meter_for
from minitrain.profiler.capture.out_of_memory import current_errors, is_out_of_memory
from minitrain.profiler.capture.phases import PhaseLog
from minitrain.profiler.capture.subject import Subject
from minitrain.profiler.capture.tracing.ophook import MemTracerOpHook
from minitrain.profiler.options import ProfilerOptions
from minitrain.profiler.recording import Recording
from minitrain.profiler.run.folder import RunFolder, claim
from minitrain.profiler.run.reader import read_run
from minitrain.profiler.run.records import End, Rank
from minitrain.profiler.run.writer import RunWriter
from minitrain.profiler.start import engine_savings, start_record
from minitrain.profiler.views import terminal
from minitrain.profiler.views.as_json import summary_json
from minitrain.profiler.views.event_file import Point
from minitrain.profiler.views.scalars import MemoryScalars

_TAKEN = (
    "Steps went unrecorded: another thread's MemProfiler was on, and memory is counted for the "
    "whole process. Give each run a process of its own."
)
_SHARED = "Another thread began a run of its own, whose tensors count in this one."


class _Region:
    __slots__ = ("_name", "_phases")

    def __init__(self, phases: PhaseLog, name: str) -> None:
        self._phases, self._name = phases, name

    def __enter__(self) -> None:
        self._phases.enter_region(self._name)

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        self._phases.leave_region(error)


class MemProfiler:
    """Records the memory of every step into a run folder, and traces a few of them.

    Give it an engine, or a model and its optimizer. Without `log_dir`, the run lives in a
    temporary folder for as long as this object does.
    """

    _active: ClassVar["MemProfiler | None"] = None  # the device's peak counter has one owner
    _changing: ClassVar[Any] = threading.RLock()  # held while that changes

    def __init__(
        self,
        model: Engine | nn.Module,
        optimizer: torch.optim.Optimizer | None = None,
        *,
        log_dir: str | os.PathLike[str] | RunFolder | None = None,
        enabled: bool = True,
        warmup: int = 2,
        refreshrate: int = 10,
        trace: str | Sequence[int] = "auto",
        limit: int | str | None = None,
    ) -> None:
        self._options = ProfilerOptions.model_validate(
            {"enabled": enabled, "warmup": warmup, "refreshrate": refreshrate}
            | {"trace": trace, "limit": limit}
        )
        ophooks, self._savings = [], None
        if isinstance(model, Engine):
            ophooks, self._savings = model.ophooks, engine_savings(model)
            optimizer, model = model.optimizer, model.model
        if not isinstance(model, nn.Module):
            raise TypeError(f"MemProfiler takes an Engine or a torch.nn.Module, not {model!r}.")
        if not isinstance(optimizer, torch.optim.Optimizer | None):
            raise TypeError(f"MemProfiler takes one optimizer, not a {type(optimizer).__name__}.")
        self._subject, self._log_dir = Subject(model, optimizer), log_dir
        if not self._options.enabled:
            self._subject.model = None
        own = (hook for hook in ophooks if isinstance(hook, MemTracerOpHook))
        self.ophook = next(own, None) or MemTracerOpHook()
        self._folder = log_dir if isinstance(log_dir, RunFolder) else None
        self._recording: Recording | None = None
        self._resumed_at: int | None = None  # until a recording has said so
        self._earlier_errors: set[int] = set()  # the ids of those from before `enable`

    def __getstate__(self) -> dict[str, Any]:
        """A model may hold its profiler. A copy that is made while it records never records."""
        off = {"_recording": None, "_options": self._options.model_copy(update={"enabled": False})}
        return vars(self) | (off if self._recording else {})

    @property
    def log_dir(self) -> Path | None:
        """The run's folder, once enabled. It differs from the one asked for if that held a run."""
        return self._folder.path if self._folder else None

    def enable(self) -> None:
        """Start recording. After `disable`, it goes on with the same run."""
        if self._recording is None and self._options.enabled:
            try:
                with MemProfiler._changing, uninterrupted():
                    self._enable()
            except KeyboardInterrupt as error:  # `with` would not call `__exit__`
                self.disable(error)
                raise

    def _enable(self) -> None:
        other = MemProfiler._active
        running = other._recording if other is not None else None
        foreign = running if running is not None and running.is_another_threads() else None
        if other is not None and foreign is None:
            warnings.warn("Only one MemProfiler can record: the other one stops.", stacklevel=3)
            other.disable()
        model, optimizer = self._subject.take()
        census = Census(meter_for(device_of(model)), model, optimizer)
        start = start_record(census, self._savings, self._options.limit, self._resumed_at)
        folder, self._earlier_errors = self._claim(), set(map(id, current_errors()))
        if foreign is not None:
            foreign.note(_SHARED)
            self._subject.model, writer = None, RunWriter(folder, start)
            writer.warn(_TAKEN)
            return writer.close(End("finished", {}))
        self._recording = Recording(census, self.ophook, self._options, folder, start)
        MemProfiler._active, self._resumed_at = self, None

    def _resume(self, folder: RunFolder, step: int) -> None:
        """Go on with the run in `folder`, from a checkpoint made after `step` steps."""
        self.disable()
        tests = []
        with contextlib.suppress(ValueError):  # it may have been killed before its first record
            ranks = read_run(folder.path)
            tests = [
                s for own in ranks for s in own.steps if s.mode == "test" and s.position < step
            ]
        folder.counts = {"train": step, "test": max((s.step + 1 for s in tests), default=0)}
        self._folder = self._log_dir = folder
        self._resumed_at = step

    def _claim(self) -> RunFolder:
        if self._folder is None:
            assert not isinstance(self._log_dir, RunFolder)
            if self._log_dir is None:
                log_dir: Any = tempfile.mkdtemp(prefix="minitrain-")
                weakref.finalize(self, _remove_scratch, log_dir, os.getpid())
            else:
                log_dir = self._log_dir
            self._folder = claim_for_job(log_dir)
        return self._folder

    def disable(self, error: BaseException | None = None) -> None:
        """Stop recording. If `error` ended the run, it is recorded with where it happened."""
        with uninterrupted(), MemProfiler._changing:
            self._disable(error)

    def _disable(self, error: BaseException | None) -> None:
        recording, self._recording = self._recording, None
        if recording is None:
            return
        MemProfiler._active = None
        if error is None and recording.refusal:  # in a `finally`, or in a notebook's next cell
            new = (own for own in current_errors() if id(own) not in self._earlier_errors)
            error = next(filter(is_out_of_memory, new), None)
        clean_exit = isinstance(error, SystemExit) and not error.code
        failure = recording.close(None if clean_exit or isinstance(error, GeneratorExit) else error)
        self._subject.model = None
        if failure is not None and failure.out_of_memory:
            rank, findings = Rank(parallel.rank(), recording.start, "out_of_memory", []), []
            with contextlib.suppress(ValueError):  # the disk may have failed too
                summary = self._summary()
                rank, findings = summary.rank, summary.findings
            # The program's own error must go on. On a broken pipe, rich exits.
            with contextlib.suppress(Exception, SystemExit):
                terminal.print_failure(failure, rank, findings)

    def __enter__(self) -> "MemProfiler":
        self.enable()
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        self.disable(error)

    def step(self) -> None:
        """End a step. It is a test step if the model was in eval mode, with no backward."""
        if self._recording is not None:
            self._recording.end_step()

    def region(self, name: str) -> contextlib.AbstractContextManager[None]:
        """Record a `with` block as a phase of its own."""
        if self._recording is None:
            return contextlib.nullcontext()
        return _Region(self._recording.phases, encodable(str(name)))

    def _summary(self, step: int | None = None) -> Summary:
        if self._folder is None:
            raise RuntimeError("Nothing is recorded yet: enable the profiler first.")
        if self._log_dir is None and not self._folder.path.exists():
            raise UsageError(
                "This run was in a temporary folder, which is gone: it lasts only as long as the "
                "profiler that recorded it, and not its copies. Give that one a log_dir."
            )
        if self._recording is not None:
            self._recording.note_refusal()
        return summarize(read_run(self._folder.path), self._folder.rank, step)

    def show(self, step: int | None = None) -> None:
        """Print this rank's report."""
        summary = self._summary(step)
        terminal.print_summary(summary, self._claim().shown if self._log_dir else "this run")

    def to_file(self, path: str | os.PathLike[str]) -> Path:
        """Write this rank's report as JSON, the same as `minitrain show --json`."""
        file = Path(os.path.expanduser(path))
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(summary_json(self._summary())))
        return file

    def to_tensorboard(self, writer: Any) -> None:
        """Add every step so far to a `torch.utils.tensorboard.SummaryWriter`."""

        def write(points: list[Point]) -> None:
            for step, _, values in points:
                for tag, value in values.items():
                    writer.add_scalar(tag, value, step)

        scalars = MemoryScalars(write, self._options.refreshrate)
        for step in self._summary().rank.steps:
            scalars.add(step)
        scalars.flush()
        writer.flush()


def claim_for_job(log_dir: str | os.PathLike[str]) -> RunFolder:
    return claim(log_dir, parallel.rank(), parallel.world_size(), parallel.job_id())


def recording_profiler(model: nn.Module) -> MemProfiler | None:
    """The profiler that is recording `model` now, if there is one."""
    active = MemProfiler._active
    return active if active is not None and active._subject.model is model else None


def _remove_scratch(path: str, owner: int) -> None:
    if os.getpid() == owner:  # and not a forked worker
        shutil.rmtree(path, ignore_errors=True)


@atexit.register
def _close_at_exit() -> None:
    if (profiler := MemProfiler._active) is not None and (recording := profiler._recording):
        error = getattr(sys, "last_value", None)
        if multiprocessing.parent_process() is not None:
            recording.note(
                "This process may have failed: multiprocessing hides its errors from a profiler "
                "that is never disabled. Use it in a with block."
            )
        # At a prompt or in a notebook, an error ends nothing, and most are typing mistakes.
        outlived = recording.noted_refusal and not recording.refusal
        passing = hasattr(sys, "ps1") and (outlived or not is_out_of_memory(error))
        profiler.disable(None if passing or id(error) in profiler._earlier_errors else error)


def _detach_in_child() -> None:
    # A loader's worker forked during a traced step would otherwise record for the rest of its life.
    profiler, MemProfiler._active = MemProfiler._active, None
    MemProfiler._changing = threading.RLock()  # another thread may have held it
    if profiler is not None and profiler._recording is not None:
        profiler._recording.detach()
        profiler._recording = None


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_detach_in_child)

"""A few real steps under a limit, each try in a process of its own."""

import contextlib
import json
import multiprocessing
import os
import signal
import sys
import tempfile
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import nn

from minitrain import launch
from minitrain.config import load_config
from minitrain.engine import Engine
from minitrain.errors import UsageError
from minitrain.estimate.sample import Largest, find_largest
from minitrain.job import Job
from minitrain.profiler.analysis.peak import Peak
from minitrain.profiler.analysis.summary import Summary, summarize
from minitrain.profiler.capture.out_of_memory import is_out_of_memory
from minitrain.profiler.run.reader import read_run
from minitrain.profiler.run.records import Failure

WORST_STEPS = 3
FIRST_STEPS = 8  # RAdam takes more memory from its sixth on
_LOW_SCALE = 2.0**-16
_IN_ORDER = ("data.shuffle=false", "trainer.epochs=null")  # or batches would miss the longest
Outcome = Summary | Failure | None  # the last two are out of memory, with or without a report


class _FirstSteps(Job):
    """The run as it would begin, with one evaluation step."""

    repeats: tuple[str, ...] = ("test",)  # the splits that are replaced by their largest samples
    _kept: tuple[Largest, ...] = ()  # since their data sets' tensors count on the CPU

    def engine(self, model: nn.Module, criterion: Any = None) -> Engine:
        """fp16 would skip the first updates while its scale falls, and so have no state."""
        engine = super().engine(model, criterion)
        engine.scaler.load_state_dict(engine.scaler.state_dict() | {"scale": _LOW_SCALE})
        return engine

    def dataset(self, split: str) -> Any:
        dataset = super().dataset(split)
        if dataset is None or split not in self.repeats:
            return dataset
        largest = find_largest(dataset, self.collate(split))
        self._kept += (largest,)
        size = self.config.data.batch_size
        if split == "test":
            count = min(size, largest.size or size)
            more = len(largest.other_mixes(size)) if count == size else 0
            return largest.repeated(count + more * size, size)
        accumulation = self.config.engine.gradient_accumulation
        group = size * accumulation
        short = largest.size is not None and largest.size < group
        return largest.repeated(len(dataset) if short else group * WORST_STEPS, size, accumulation)


class _WorstCase(_FirstSteps):
    repeats = ("train", "test")


def _run(job: type[Job], path: str, overrides: list[str], log: Path) -> None:
    with log.open("w") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    # Or the loader's workers would be started as this process was, and not as in a real run.
    multiprocessing.set_start_method(None, force=True)
    try:
        launch.train(job(*load_config(path, overrides)))
    except UsageError as error:
        log.write_text(str(error))
        sys.exit(2)
    except Exception as error:
        if not is_out_of_memory(error):
            raise


def measure(path: str, overrides: Sequence[str], limit: int | None) -> Outcome:
    """The higher of two runs, unless one ran out of memory.

    The largest samples miss what depends on a batch's values, such as which experts it wakes.
    """
    if sys.platform == "win32":
        raise UsageError("--measure does not run on Windows. Use WSL.")
    overrides = [*overrides, *[f"profiler.limit={limit}"] * (limit is not None)]
    worst, failure = _try(_WorstCase, path, [*overrides, *_IN_ORDER], WORST_STEPS)
    if failure is not None:
        raise failure
    if not isinstance(worst, Summary):
        return worst
    if worst.peak_bytes is None:
        raise UsageError(f"--measure cannot measure. {' '.join(worst.rank.notes)}")
    length = load_config(path, overrides)[0].trainer  # a schedule may allow no step past its end
    own = ["trainer.epochs=1"] * (length.epochs is None and length.max_steps is None)
    steps = min(FIRST_STEPS, length.max_steps or FIRST_STEPS)
    first, failure = _try(_FirstSteps, path, [*overrides, *own], steps)
    if failure is not None:  # the steps before it still count
        cause = str(failure).rpartition("\n")[2]
        warnings.warn(f"The run's own first steps failed: {cause}", stacklevel=1)
    if not isinstance(first, Summary):
        return first if failure is None else worst
    return max(worst, first, key=lambda run: run.peak_bytes or 0)


def evaluation_peaks(path: str, overrides: Sequence[str]) -> list[Peak]:
    """It takes a run of its own, since a list of traces names only train steps."""
    run, _ = _try(_WorstCase, path, [*overrides, *_IN_ORDER], WORST_STEPS, auto=True)
    peaks = run.peaks if isinstance(run, Summary) else []
    return [peak for peak in peaks if peak.trace.mode == "test"]


def _try(
    job: type[Job], path: str, overrides: list[str], steps: int, auto: bool = False
) -> tuple[Outcome, BaseException | None]:
    """What was recorded, and any error other than running out of memory."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])  # or each try would spend seconds importing torch
    with tempfile.TemporaryDirectory(prefix="minitrain-") as scratch:
        run, log = Path(scratch, "run"), Path(scratch, "output")
        own = [f"log_dir={json.dumps(str(run), ensure_ascii=False)}", f"trainer.max_steps={steps}"]
        # Only the first step's trace can tell cuBLAS's workspaces from what the user keeps.
        traces = "auto" if auto else [*range(WORST_STEPS), steps - 1]
        own += ["profiler.enabled=true", f"profiler.trace={traces}"]
        process = context.Process(target=_run, args=(job, path, [*overrides, *own], log))
        process.start()
        process.join()
        summary = None
        with contextlib.suppress(UsageError):  # the model itself did not fit, so no run began
            summary = summarize(read_run(run))
        if process.exitcode in (0, -signal.SIGKILL):  # which is how the system says no
            if summary and summary.status != "finished":
                return summary.failures.get(0), None
            return summary, None
        output = log.read_text(errors="replace")
        return summary, UsageError(output) if process.exitcode == 2 else SystemExit(output.rstrip())

"""A few real steps under a limit, each try in a process of its own."""

import contextlib
import multiprocessing
import os
import signal
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from minitrain import launch
from minitrain.config import load_config
from minitrain.errors import UsageError
from minitrain.estimate.sample import Largest, find_largest
from minitrain.profiler.analysis.summary import Summary, summarize
from minitrain.profiler.capture.failure import is_out_of_memory
from minitrain.profiler.run.reader import read_run

STEPS = 3


class _WorstCase(launch.Job):
    def dataset(self, split: str) -> Any:
        dataset = super().dataset(split)
        if dataset is None:
            return None
        self.kept: Largest = find_largest(dataset, self.collate())
        size = self.config.data.batch_size
        if split == "test":
            return self.kept.repeated(min(size, self.kept.size or size), size)
        group = size * self.config.engine.gradient_accumulation
        short = self.kept.size is not None and self.kept.size < group
        return self.kept.repeated(len(dataset) if short else group * STEPS, size)


def _run(path: str, overrides: list[str], log: Path) -> None:
    with log.open("w") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    try:
        launch.train(_WorstCase(*load_config(path, overrides)))
    except UsageError as error:
        log.write_text(str(error))
        sys.exit(2)
    except Exception as error:
        if not is_out_of_memory(error):
            raise


def measure(path: str, overrides: Sequence[str], limit: int | None) -> Summary | None:
    """The run, with hooks and one evaluation step. None if it ran out of memory."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])  # or each try would spend seconds importing torch
    with tempfile.TemporaryDirectory(prefix="minitrain-") as scratch:
        run, log = Path(scratch, "run"), Path(scratch, "output")
        own = [f"log_dir='{run}'", f"trainer.max_steps={STEPS}", "trainer.epochs=null"]
        own += ["data.shuffle=false"]  # or some batches would miss the longest samples
        # Only the first step's trace can tell cuBLAS's workspaces from what the user keeps.
        own += ["profiler.enabled=true", f"profiler.trace=[0, {STEPS - 1}]"]
        own += [f"profiler.limit={limit}"] * (limit is not None)
        process = context.Process(target=_run, args=(path, [*overrides, *own], log))
        process.start()
        process.join()
        if process.exitcode == 2:
            raise UsageError(log.read_text())
        if process.exitcode not in (0, -signal.SIGKILL):  # which is how the system says no
            sys.stderr.write(log.read_text(errors="replace"))
            raise SystemExit(1)
        summary = None
        with contextlib.suppress(UsageError):  # the model itself did not fit, so no run began
            summary = summarize(read_run(run))
    if summary is None or summary.status != "finished":
        return None
    if summary.peak_bytes is None:
        raise UsageError(f"--measure cannot measure. {' '.join(summary.rank.notes)}")
    return summary

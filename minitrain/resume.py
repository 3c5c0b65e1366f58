"""What `--resume` does beside loading a checkpoint: choose the run, guard it, and keep a record."""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from minitrain.config import Config, differences, load_config
from minitrain.errors import UsageError
from minitrain.printable import plain
from minitrain.profiler.run.folder import RunFolder, rank_folders
from minitrain.profiler.run.search import resolve_run, run_at
from minitrain.profiler.run.writer import add_note
from minitrain.trainer import Trainer, checkpoint_files
from minitrain.trainer.checkpoint import warn_of_unused_log_dir
from minitrain.trainer.hooks import BaseHook

_LATER_CONFIG = "config-from-step-{}.yaml"


def is_yet_to_begin(path: str, log_dir: str) -> bool:
    """Whether `path` is the config's own folder, with no run in it. Any other may be mistyped."""
    run, own = (Path(os.path.expanduser(name)).resolve() for name in (path, log_dir))
    return run == own and run_at(run) is None


def run_to_resume(path: str, config: Config) -> Path:
    run = resolve_run(path)
    try:
        first, _ = load_config(run / "config.yaml")
    except UsageError:  # a run made from Python has no config
        return run
    # Starting again at step 0 voids a run's profile, which must not happen on a guess.
    guessed = run != Path(os.path.expanduser(path)) and not checkpoint_files.saved(run)
    if guessed and first.model != config.model:
        raise UsageError(
            f"The newest run in {path} is {run}, which has another model and no checkpoint. "
            "Give --resume the run's own folder."
        )
    asked = config.log_dir != first.log_dir and config.log_dir
    if asked and Path(asked).expanduser().resolve() != run.resolve():
        warn_of_unused_log_dir(run)
    if changes := differences(first, config.model_copy(update={"log_dir": first.log_dir})):
        print(plain(f"Changed since the run began: {', '.join(changes)}."), file=sys.stderr)
    return run


@contextlib.contextmanager
def only_job_in(run: Path) -> Iterator[None]:
    """A lock that ends with the process, and that a copy of the run does not have."""
    with contextlib.ExitStack() as stack:
        try:
            import fcntl

            file = stack.enter_context((run / ".lock").open("a"))
            os.register_at_fork(after_in_child=file.close)  # a worker may outlive a killed job
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UsageError(
                f"Another job is still training in {run}. Stop it first, or resume a copy."
            ) from None
        except (OSError, ImportError):
            pass  # the folder is read-only, or the system has no such locks
        yield


class ResumeRecord(BaseHook):
    """Once the checkpoint has loaded, writes down what the run's profile would not show."""

    def __init__(self, folder: RunFolder, config_text: str, profiled: bool) -> None:
        self._folder, self._config_text, self._profiled = folder, config_text, profiled

    def before_train(self, trainer: Trainer) -> None:
        folder, step = self._folder, trainer.states["step"]
        if not self._profiled and folder.rank in rank_folders(folder.path):
            add_note(
                folder,
                f"The run was resumed at step {step} with the profiler off. This report, and its "
                "status, leave out what it did then.",
            )
        if folder.rank == 0:
            later = folder.path.glob(_LATER_CONFIG.format("*"))
            first = folder.path / "config.yaml"
            latest = max(later, key=lambda file: (len(file.name), file.name), default=first)
            with folder.writing():
                if not latest.exists() or latest.read_text(errors="replace") != self._config_text:
                    name = _LATER_CONFIG.format(f"{step:06}")
                    (folder.path / name).write_text(self._config_text)

"""Find the runs at or below a path."""

import contextlib
import os
from pathlib import Path

from minitrain.errors import UsageError, cannot_read
from minitrain.profiler.run.folder import CHECKPOINTS, MARKER, STEPS, checkpoints_in, rank_folders


def find_runs(root: Path) -> list[Path]:
    """Every run at or below `root`, the most recently written first."""
    runs = []
    for parent, folders, files in os.walk(root):
        ranked = any(name.startswith("rank-") for name in folders)
        if ranked and (MARKER in files or rank_folders(Path(parent))):
            runs.append(Path(parent))
            folders[:] = [name for name in folders if name != CHECKPOINTS]
    return sorted(runs, key=last_written, reverse=True)


def logs_of(run: Path) -> list[Path]:
    """A new trace adds a line to its rank's steps, so these files show every change."""
    return [run / MARKER, *(path / STEPS for path in rank_folders(run).values())]


def last_written(run: Path) -> float:
    times, files = [0.0], logs_of(run)
    if len(files) == 1:  # the profiler was off
        files += checkpoints_in(run)
    for file in files:
        with contextlib.suppress(OSError):  # it has been deleted
            times.append(file.lstat().st_mtime)
    return max(times)


def run_at(root: Path) -> Path | None:
    """`root` if it is a run, or else the newest run below it."""
    try:
        (root / MARKER).stat()
        return root
    except (FileNotFoundError, NotADirectoryError):
        runs = find_runs(root)
    except OSError as error:
        raise cannot_read(root, error) from None
    if root in runs or (not runs and checkpoints_in(root)):
        return root
    return next(iter(runs), None)


def resolve_run(path: str | os.PathLike[str]) -> Path:
    """`run_at`, for a path that the user gave."""
    root = Path(os.path.expanduser(path))
    if run := run_at(root):
        return run
    if not root.is_dir():
        raise UsageError(f"{root} is not a folder. Give a run's folder, or one above runs.")
    if run := next((p for p in root.parents if (p / MARKER).exists()), None):
        raise UsageError(f"{root} is inside a run. Give the run's own folder: {run}")
    raise UsageError(f"{root} holds no run. Make one with: minitrain train CONFIG")

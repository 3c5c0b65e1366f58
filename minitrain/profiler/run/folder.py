"""Where a run's files lie, and claiming a new folder for them."""

import contextlib
import itertools
import json
import os
import re
import sys
import time
import warnings
from collections.abc import Iterator
from pathlib import Path

from minitrain.errors import UsageError
from minitrain.printable import as_typed
from minitrain.profiler.run.records import FORMAT

MARKER = "run.json"
STEPS = "steps.jsonl"
HEARTBEAT = "heartbeat.json"
INCOMPLETE = "incomplete"
CHECKPOINTS = "checkpoints"


class RunFolder:
    """A folder that this job writes its run into."""

    def __init__(self, path: Path, rank: int = 0) -> None:
        self.path = path.absolute()  # the program may change directory later
        self.rank = rank
        self.rank_path = self.path / f"rank-{rank}"
        self.failed = False
        self.counts = {"train": 0, "test": 0}  # of its steps, from which any profiler goes on

    @property
    def shown(self) -> str:
        return as_typed(str(self.path))

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.note_failure(error)

    def note_failure(self, error: OSError) -> None:
        """Turn a failing disk into one warning, and mark the run."""
        with contextlib.suppress(OSError):
            (self.rank_path / INCOMPLETE).touch()  # an empty file fits on a full disk
        if not self.failed:
            self.failed = True
            message = f"Cannot write to {self.path}: {error.strerror or error}."
            warnings.warn(f"{message} Training goes on; the run is incomplete.", stacklevel=1)


def claim(
    log_dir: str | os.PathLike[str], rank: int = 0, world_size: int = 1, job: str | None = None
) -> RunFolder:
    """Take `log_dir` or, if it holds a run, the first of `log_dir-2`, `-3`... that does not.

    The ranks of one `job` arrive at the same folder without waiting for each other.
    """
    base = Path(os.path.abspath(os.path.expanduser(log_dir)))
    if rank == 0 and re.search(r"^\w+://|\$[{A-Za-z_]", os.fspath(log_dir)):
        text = f"log_dir takes no URL or $VARIABLE, so this run is in the local folder {base}."
        warnings.warn(text, stacklevel=1)
    for number in itertools.count(1):
        folder = RunFolder(base if number == 1 else Path(f"{base}-{number}"), rank)
        try:
            folder.path.mkdir(parents=True, exist_ok=True)
            with contextlib.suppress(FileExistsError):
                _join(folder, world_size, job)
                if number > 1 and rank == 0:
                    print(f"{log_dir} holds a run, so this one is {folder.shown}.", file=sys.stderr)
                return folder
        except OSError as error:
            raise UsageError(f"log_dir: cannot create {folder.path}: {error.strerror}.") from None
    raise AssertionError


def _join(folder: RunFolder, world_size: int, job: str | None) -> None:
    facts = {"format": FORMAT, "world_size": world_size} | ({"job": job} if job else {})
    marker, text = folder.path / MARKER, json.dumps(facts)
    # A cleaner of old files takes the marker first. The ranks of a job write it before the rest.
    if (rank_folders(folder.path) or checkpoints_in(folder.path)) and not marker.exists():
        raise FileExistsError(folder.path)
    try:
        with marker.open("x") as file:
            file.write(text)
    except FileExistsError:
        if world_size > 1 and not marker.stat().st_size:
            time.sleep(0.5)  # another rank has just created it
        if world_size == 1 or marker.read_text() != text:
            raise
    folder.rank_path.mkdir()


def rank_folders(run: Path) -> dict[int, Path]:
    names = {path.parent.name[5:]: path.parent for path in run.glob(f"rank-*/{STEPS}")}
    return dict(sorted((int(name), path) for name, path in names.items() if name.isdecimal()))


def checkpoints_in(run: Path) -> list[Path]:
    """A file of each."""
    return list(run.glob(f"{CHECKPOINTS}/step-*/rank-0.pt"))

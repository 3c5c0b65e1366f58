"""The runs under TensorBoard's logdir, each read again only when it changes."""

import contextlib
import os
import threading
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from minitrain.errors import UsageError
from minitrain.printable import plain
from minitrain.profiler.analysis.diff import diff_runs
from minitrain.profiler.analysis.summary import analysing
from minitrain.profiler.run.search import find_runs, last_written, logs_of
from minitrain.profiler.views.dashboard.data import RunData

_RUNS_KEPT = 3  # the one on show, and both sides of a comparison
_SILENCE_SECONDS = 15  # after which a run whose logs stand still is looked at again

Choice = tuple[str, int | None, str | None]  # a run, a rank and a traced step


@dataclass(frozen=True, slots=True)
class _Reading:
    stamp: str
    time: float
    data: RunData | str  # or why it cannot be read

    @property
    def statuses(self) -> list[str]:
        ranks = [] if isinstance(self.data, str) else self.data.ranks
        return [rank.status for rank in ranks] + ["incomplete" for own in ranks if own.incomplete]


class Logdir:
    """A request gives a run's name, never a path: only what `names` found can be opened."""

    def __init__(self, roots: dict[Path, str]) -> None:
        self._roots = roots
        self._paths: dict[str, Path] = {}
        self._readings: dict[Path, _Reading] = {}  # the least recently used first
        self._lock = threading.RLock()  # the server has a thread for each request

    def names(self) -> list[str]:
        """The most recently written first."""
        found = []
        for root, prefix in self._roots.items():
            for run in find_runs(root):
                name = (Path(prefix) / run.relative_to(root)).as_posix()
                found.append((last_written(run), run.name if name == "." else name, run))
        paths: dict[str, Path] = {}
        for _, name, run in sorted(found, key=lambda entry: entry[2]):
            paths[plain(str(run) if plain(name) in paths else name)] = run
        self._paths = paths
        written = {run: when for when, _, run in found}
        return sorted(paths, key=lambda name: -written[paths[name]])

    def version(self, name: str) -> str:
        """Changes whenever the run's overview does."""
        reading = self._reading(name)
        return " ".join([reading.stamp, *reading.statuses])

    def overview(self, name: str, rank: int | None) -> dict[str, Any]:
        with self._lock, analysing(name):
            return self._data(name).overview(rank)

    def trace(self, name: str, rank: int | None, key: str | None) -> dict[str, Any]:
        with self._lock, analysing(name):
            return self._data(name).trace(rank, key)

    def compare(self, base: Choice, new: Choice) -> dict[str, Any]:
        with self._lock, analysing(f"{base[0]} or {new[0]}"):
            before, after = (self._data(name).side(rank, key) for name, rank, key in (base, new))
            return diff_runs(before, after)

    def _data(self, name: str) -> RunData:
        data = self._reading(name).data
        if isinstance(data, str):
            raise UsageError(data)
        return data

    def _reading(self, name: str) -> _Reading:
        if name not in self._paths:
            self.names()
        path = self._paths.get(name)
        # The search follows no link, but a folder may have been replaced by one since.
        if path is None or os.path.realpath(path) != str(path) or not path.is_dir():
            raise UsageError(f"There is no run named {name} in the logdir. Choose another.")
        with self._lock:
            stamp, reading = _stamp(path), self._readings.pop(path, None)
            if reading is None or reading.stamp != stamp or _is_in_doubt(reading):
                reading = _Reading(stamp, time.monotonic(), _read(name, path))
            self._readings[path] = reading
            for old in list(self._readings)[:-_RUNS_KEPT]:
                del self._readings[old]
            return reading


def _is_in_doubt(reading: _Reading) -> bool:
    """A run may have been killed, or the traces of one that is being copied may have arrived."""
    unsettled = "running" in reading.statuses or "incomplete" in reading.statuses
    return unsettled and time.monotonic() - reading.time > _SILENCE_SECONDS


def _read(name: str, path: Path) -> RunData | str:
    try:
        with analysing(name):
            return RunData(path)
    except UsageError as error:
        return str(error)


def _stamp(run: Path) -> str:
    stats = []
    for file in logs_of(run):
        with contextlib.suppress(OSError):
            stats.append(file.lstat())
    return f"{sum(s.st_size for s in stats)}-{max((s.st_mtime_ns for s in stats), default=0)}"

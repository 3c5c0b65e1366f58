"""Read a run folder back, whether it is finished, still being written, or damaged."""

import contextlib
import dataclasses
import errno
import gzip
import itertools
import json
import socket
import time
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
import psutil

from minitrain.errors import NewerFormat, UsageError, cannot_read, check_format
from minitrain.profiler.run import folder, records
from minitrain.profiler.run.records import Block, End, Failure, Heartbeat, Kept, Rank, Span, Step
from minitrain.sizes import format_size

_SILENCE_SECONDS = 60  # after which a run on another host counts as cut off
_UNREADABLE = (OSError, EOFError, zlib.error, msgspec.DecodeError)
_DAMAGE = (*_UNREADABLE, ValueError, TypeError, KeyError, AttributeError)


def read_run(run: Path) -> list[Rank]:
    """Each rank of the run in the folder `run`."""
    with _tolerating_damage([], ""):
        _check_format(json.loads(_read(run / folder.MARKER, run)), run)
    with records.gc_paused():
        ranks = [_read_rank(number, path) for number, path in folder.rank_folders(run).items()]
    if not any(ranks):
        for path in run.glob("rank-*"):
            try:
                with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                    _read(path / folder.STEPS, run)
            except OSError as error:
                raise cannot_read(path / folder.STEPS, error) from None
        raise UsageError(
            f"{run} holds no readable profile: the profiler was off, or its files are damaged. "
            "Train again with profiler.enabled=true."
        )
    return [rank for rank in ranks if rank]


def _read(path: Path, run: Path) -> bytes:
    # Runs get copied around, and a server reads them: a link must not lead anywhere else.
    if not path.resolve().is_relative_to(run.resolve()):
        raise OSError(errno.EPERM, "a link leads outside its folder. Copy the run with cp -rL")
    return path.read_bytes()


def _check_format(record: dict[str, Any], run: Path) -> None:
    check_format(run, record["format"], records.FORMAT)


@contextlib.contextmanager
def _tolerating_damage(notes: list[str], note: str) -> Iterator[None]:
    try:
        yield
    except NewerFormat:
        raise
    except _DAMAGE as error:
        error.__traceback__ = None  # from Python 3.12 a cycle, with every caller's variables in it
        notes.append(note)


def _read_rank(number: int, path: Path) -> Rank | None:
    run, log = path.parent, _Log(path.parent)
    with _tolerating_damage([], ""):
        log.read(_read(path / folder.STEPS, run))
    if log.start is None:
        return None
    damage: list[str] = []
    if log.damaged:
        damage.append(f"{len(log.damaged)} damaged line(s) of {folder.STEPS} were skipped.")
    if log.incomplete or (path / folder.INCOMPLETE).exists():
        damage.append("The run is incomplete: its disk failed, and some records were lost.")
    traces = []
    for name in log.traces:
        with _tolerating_damage(damage, f"{name} is damaged or missing, and was skipped."):
            traces.append(_trace(json.loads(gzip.decompress(_read(path / name, run))), run))
    last_seen = None
    with _tolerating_damage([], ""):
        last_seen = Heartbeat(**json.loads(_read(path / folder.HEARTBEAT, run)))
    status = log.end.status if log.end else "running" if _alive(log.start, path) else "cut_off"
    notes = [*dict.fromkeys(text for _, text in log.notes), *log.changed_limit(), *damage]
    ends = [phases for _, phases in log.earlier_ends]
    return Rank(
        number, log.start, status, log.steps, traces, log.end, last_seen, notes, bool(damage), ends
    )


class _Log:
    """The state that a rank's lines add up to."""

    def __init__(self, run: Path) -> None:
        self.run = run
        self.start: records.Start | None = None
        self.end: End | None = None
        self.earlier_ends: list[tuple[int, records.Phases]] = []  # each after so many steps
        self.limits: dict[int, int | None] = {}  # each from so many steps on
        self.steps: list[Step] = []
        self.traces: dict[str, int] = {}
        self.notes: list[tuple[int, str]] = []  # each after so many steps
        self.damaged: list[str] = []
        self.incomplete = False

    def read(self, content: bytes) -> None:
        decode_step = msgspec.json.Decoder(Step).decode
        # What follows the last newline is still being written, or was cut off.
        for line in content.split(b"\n")[:-1]:
            try:
                self.steps.append(decode_step(line))
            except (msgspec.DecodeError, UnicodeError):
                with _tolerating_damage(self.damaged if line.strip() else [], ""):
                    self._apply(json.loads(line))

    def changed_limit(self) -> Iterator[str]:
        """Every view sets all the steps against the latest limit."""
        for (_, old), (count, new) in itertools.pairwise(self.limits.items()):
            if old != new:
                was, became = (format_size(limit) if limit else "none" for limit in (old, new))
                last = self.steps[count - 1]
                step = last.position + (last.mode == "train")
                yield f"The memory limit changed from {was} to {became} at step {step}."

    def _note(self, text: str) -> None:
        self.notes.append((len(self.steps), text))

    def _apply(self, record: dict[str, Any]) -> None:
        if "start" in record:
            _check_format(record, self.run)
            if self.end is not None:
                self.earlier_ends.append((len(self.steps), self.end.phases))
            beside = {name: record[name] for name in records.BESIDE_START if name in record}
            resumed_at = self.start.resumed_at if self.start else None
            self.start = records.Start(**record["start"], **beside)
            failure, self.end = self.end and self.end.failure, None
            if failure and failure.out_of_memory and self.start.resumed_at is None:
                where = f"{failure.phase} of {failure.mode} step {failure.step}"
                self._note(f"Memory ran out in {where}, and the program went on.")
            if (cut := self.start.resumed_at) is not None:
                self.steps = [s for s in self.steps if s.position < cut]
                self.traces = {name: at for name, at in self.traces.items() if at < cut}
                self.earlier_ends = [e for e in self.earlier_ends if e[0] < len(self.steps)]
                # From step 0, nothing is left for any to speak of.
                self.notes = [note for note in self.notes if cut and note[0] <= len(self.steps)]
            else:  # the same process, as for an evaluation after its `fit`
                self.start = dataclasses.replace(self.start, resumed_at=resumed_at)
            self.limits = {n: limit for n, limit in self.limits.items() if n < len(self.steps)}
            self.limits[len(self.steps)] = self.start.limit_bytes
        elif "step" in record:  # with a file name that is not Unicode, which msgspec refuses
            self.steps.append(msgspec.convert(record, Step))
        elif "trace" in record:
            self.traces[record["trace"]] = record["after_steps"]
        elif "note" in record:
            self._note(record["note"])
        else:
            end = record["end"]
            if failure := end["failure"]:
                failure["tensors"] = [Block(*row) for row in failure["tensors"]]
                end["failure"] = Failure(**failure)
            self.end = End(**end | {name: record.get(name) for name in records.BESIDE_END})
            self.incomplete |= record["incomplete"]


def _trace(record: dict[str, Any], run: Path) -> records.Trace:
    _check_format(record, run)
    return records.Trace(
        record["step"],
        record["mode"],
        [Block(*row) for row in record["blocks"]],
        [(start, name) for start, name in record["phases"]],
        [Span(*row) for row in record["spans"]],
        [Kept(**kept) for kept in record["kept"]],
        record["notes"],
        record.get("running_sum"),
        record.get("piled_hooks"),
    )


def _alive(start: records.Start, path: Path) -> bool:
    try:
        if start.host != socket.gethostname():
            return time.time() - (path / folder.HEARTBEAT).stat().st_mtime < _SILENCE_SECONDS
        process = psutil.Process(start.pid)
        same = abs(process.create_time() - start.process_started) < 2
        return same and process.status() != psutil.STATUS_ZOMBIE
    except (OSError, psutil.Error):
        return False

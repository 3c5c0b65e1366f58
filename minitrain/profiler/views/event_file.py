"""TensorBoard's event file."""

import os
import re
import socket
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import google_crc32c

from minitrain.profiler.run.folder import RunFolder

Point = tuple[int, float, dict[str, float]]  # step, Unix time, and values by tag
_STARTED = int(time.time())
_PREFIX = "events.out.tfevents."
# A time, a host and a process. torch's writer adds a number, and may be writing now.
_OURS = re.compile(re.escape(_PREFIX) + r"(\d+)(\.[^.]+)*\.(?!\d+\.)[^.]+\.\d+")
_times: dict[Path, int] = {}  # in this process's file names, where that is not `_STARTED`


def _name_in(folder: Path, resumes: bool) -> str:
    """TensorBoard reads files by name, and a notebook may be older than the job that it resumes."""
    own = f".{socket.gethostname()}.{os.getpid()}"
    for file in folder.glob(f"{_PREFIX}*") if resumes else ():
        if (ours := _OURS.fullmatch(file.name)) and not file.name.endswith(own):
            _times[folder] = max(_times.get(folder, _STARTED), int(ours[1]) + 1)
    return f"{_PREFIX}{_times.get(folder, _STARTED)}{own}"


class EventFile:
    """Appends to this process's one event file in a run, with no thread and no file left open.

    TensorBoard follows only the newest file of a folder, so every writer must share it.
    """

    def __init__(self, folder: RunFolder, resumed_at: int | None = None) -> None:
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog  # slow to import

        self._event, self._folder = Event(), folder
        self._tags: list[str] = []
        self._slots: list[Any] = []  # the values of `_event`, which is filled again and again
        parent = folder.rank_path if folder.rank else folder.path
        self._path = str(parent / _name_in(parent, resumes=resumed_at is not None))
        events = []
        if not os.path.exists(self._path):
            events.append(Event(wall_time=time.time(), file_version="brain.Event:2"))
        if resumed_at is not None:  # TensorBoard drops the points from this step on
            restart = SessionLog(status=SessionLog.START)
            # Twice, since its Python loader takes the first for the run's own start.
            events += [Event(wall_time=time.time(), step=resumed_at, session_log=restart)] * 2
        self._append([event.SerializeToString() for event in events])

    def write(self, points: Iterable[Point]) -> None:
        event, contents = self._event, []
        for step, when, values in points:
            event.step, event.wall_time = step, when
            if list(values) != self._tags:  # seldom, and building a message is most of the cost
                event.ClearField("summary")
                self._tags = list(values)
                self._slots = [event.summary.value.add(tag=tag) for tag in values]
            for slot, value in zip(self._slots, values.values(), strict=True):
                slot.simple_value = value
            contents.append(event.SerializeToString())
        self._append(contents)

    def _append(self, contents: list[bytes]) -> None:
        parts: list[bytes] = []
        for content in contents:
            length = len(content).to_bytes(8, "little")
            parts += (length, _checksum(length), content, _checksum(content))
        with self._folder.writing(), open(self._path, "ab", buffering=0) as file:
            size, rest = file.tell(), b"".join(parts)
            try:
                while rest:
                    rest = rest[file.write(rest) :]
            except OSError:
                file.truncate(size)  # TensorBoard would never read past half a record
                raise


def _checksum(content: bytes) -> bytes:
    """TFRecord's masked CRC. TensorBoard's own is a loop in Python, and slow to import."""
    crc = google_crc32c.value(content)
    return (((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF).to_bytes(4, "little")

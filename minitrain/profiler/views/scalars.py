"""TensorBoard scalars."""

import os
import socket
import time
from collections.abc import Iterable, Iterator

from minitrain.profiler.run.folder import RunFolder
from minitrain.profiler.run.records import Step

Point = tuple[int, float, dict[str, float]]  # step, Unix time, and values by tag
_STARTED = int(time.time())
_TAGS = {
    "memory/peak_MiB": "peak_bytes",
    "memory/end_MiB": "end_bytes",
    "memory/process_MiB": "process_bytes",
    "memory/reserved_MiB": "reserved_bytes",
}


class MemoryScalars:
    """One point for each train step, and one for each evaluation, at the train step it follows."""

    def __init__(self) -> None:
        self._evaluation: Step | None = None

    def add(self, step: Step) -> Iterator[Point]:
        if step.mode == "train":
            yield from self.end_evaluation()
            sizes = ((tag, getattr(step, field)) for tag, field in _TAGS.items())
            yield step.step, time.time(), {t: size / 2**20 for t, size in sizes if size is not None}
        elif (step.peak_bytes or 0) > ((self._evaluation and self._evaluation.peak_bytes) or 0):
            self._evaluation = step

    def end_evaluation(self) -> Iterator[Point]:
        step, self._evaluation = self._evaluation, None
        if step is not None and step.peak_bytes is not None:
            values = {"memory/test_peak_MiB": step.peak_bytes / 2**20}
            yield max(0, (step.after_steps or 0) - 1), time.time(), values


def memory_points(steps: Iterable[Step]) -> Iterator[Point]:
    scalars = MemoryScalars()
    for step in steps:
        yield from scalars.add(step)
    yield from scalars.end_evaluation()


class EventFile:
    """Appends to this process's one event file in a run, with no thread and no file left open.

    TensorBoard follows only the newest file of a folder, so every writer must share it.
    """

    def __init__(self, folder: RunFolder, resumed_at: int | None = None) -> None:
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog
        from tensorboard.summary.writer.record_writer import RecordWriter

        self._event, self._writer = Event, RecordWriter
        self._folder = folder
        name = f"events.out.tfevents.{_STARTED}.{socket.gethostname()}.{os.getpid()}"
        self._path = (folder.rank_path if folder.rank else folder.path) / name
        self.pending: list[Point] = []
        if not self._path.exists():
            events = [Event(wall_time=time.time(), file_version="brain.Event:2")]
            if resumed_at is not None:  # TensorBoard drops the points from this step on
                restart = SessionLog(status=SessionLog.START)
                events.append(Event(wall_time=time.time(), step=resumed_at, session_log=restart))
            self._append(events)

    def flush(self) -> None:
        points, self.pending, events = self.pending, [], []
        for step, when, values in points:
            events.append(self._event(wall_time=when, step=step))
            for tag, value in values.items():
                events[-1].summary.value.add(tag=tag, simple_value=value)
        self._append(events)

    def _append(self, events: list) -> None:
        with self._folder.writing(), self._path.open("ab") as file:
            writer = self._writer(file)
            for event in events:
                writer.write(event.SerializeToString())

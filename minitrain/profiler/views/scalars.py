"""A run's memory as TensorBoard scalars."""

import time
from collections.abc import Callable

from minitrain.profiler.run.records import Step
from minitrain.profiler.views.event_file import Point

_TAGS = {
    "train": {
        "memory/peak_MiB": "peak_bytes",
        "memory/end_MiB": "end_bytes",
        "memory/process_MiB": "process_bytes",
        "memory/reserved_MiB": "reserved_bytes",
    },
    "test": {"memory/test_peak_MiB": "peak_bytes"},
}


class MemoryScalars:
    """One point for each train step, and one for each evaluation, at the train step it follows."""

    def __init__(self, write: Callable[[list[Point]], None], every: int) -> None:
        self._write, self._every = write, every
        self._steps: list[tuple[Step, float]] = []

    def add(self, step: Step) -> None:
        steps = self._steps
        if step.mode == "train" or not steps or steps[-1][0].mode == "train":
            steps.append((step, time.time()))
        elif (step.peak_bytes or 0) > (steps[-1][0].peak_bytes or 0):
            steps[-1] = step, time.time()  # an evaluation's highest step stands for it
        if len(steps) >= self._every and step.mode == "train":
            self.flush()

    def flush(self) -> None:
        steps, self._steps, points = self._steps, [], []
        for step, when in steps:
            values = {}
            for tag, field in _TAGS[step.mode].items():
                if (size := getattr(step, field)) is not None:
                    values[tag] = size / 2**20
            number = step.step if step.after_steps is None else max(0, step.after_steps - 1)
            if values:
                points.append((number, when, values))
        self._write(points)

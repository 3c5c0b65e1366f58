"""Write one rank's records, each as soon as it is known."""

import contextlib
import dataclasses
import gzip
import io
import json
import warnings
from pathlib import Path
from typing import Any

import msgspec

from minitrain.profiler.run.folder import HEARTBEAT, STEPS, RunFolder
from minitrain.profiler.run.records import (
    BESIDE_END,
    BESIDE_START,
    FORMAT,
    End,
    Heartbeat,
    Start,
    Step,
    Trace,
)


def _fields(record: Any) -> dict[str, Any]:
    return {field.name: getattr(record, field.name) for field in dataclasses.fields(record)}


_encode = json.JSONEncoder(separators=(",", ":"), default=_fields, check_circular=False).encode
_encode_step = msgspec.json.Encoder().encode


def _replace(path: Path, content: bytes) -> None:
    draft = path.with_name(f".{path.name}")
    draft.write_bytes(content)
    draft.replace(path)


def add_note(folder: RunFolder, text: str) -> None:
    """To a profile that nothing is writing. A killed process may have left half a line."""
    with folder.writing(), (folder.rank_path / STEPS).open("a") as file:
        file.write(f"\n{_encode({'note': text})}\n")


class RunWriter:
    def __init__(self, folder: RunFolder, start: Start) -> None:
        self._folder = folder
        self._file: io.FileIO | None = None
        self._torn = False
        with folder.writing():
            folder.rank_path.mkdir(parents=True, exist_ok=True)
            # Unbuffered, so that `kill -9` loses no finished step.
            self._file = io.FileIO(folder.rank_path / STEPS, "a")
            self._torn = self._file.tell() > 0  # a killed process may have left half a line
        fields = _fields(start)
        beside = {name: fields.pop(name) for name in BESIDE_START}
        self._append({"start": fields, "format": FORMAT, **beside})

    def step(self, step: Step) -> None:
        self._write(_encode_step(step))

    def note(self, text: str) -> None:
        self._append({"note": text})

    def warn(self, text: str) -> None:
        """A note that the user should also see now."""
        self.note(text)
        with contextlib.suppress(ValueError):  # stderr is closed
            warnings.warn(text, stacklevel=1)

    def trace(self, trace: Trace, after_steps: int) -> None:
        name = f"trace-{trace.mode}-{trace.step}.json.gz"
        with self._folder.writing():
            content = _encode({"format": FORMAT, **_fields(trace)}).encode()
            _replace(self._folder.rank_path / name, gzip.compress(content, compresslevel=1))
            self._append({"trace": name, "after_steps": after_steps})

    def heartbeat(self, heartbeat: Heartbeat) -> None:
        with self._folder.writing():
            _replace(self._folder.rank_path / HEARTBEAT, _encode(heartbeat).encode())

    def close(self, end: End) -> None:
        fields = _fields(end)
        beside = {name: fields.pop(name) for name in BESIDE_END}
        self._append({"end": fields, "incomplete": self._folder.failed, **beside})
        with self._folder.writing():
            if self._file is not None:
                self._file.close()
            (self._folder.rank_path / HEARTBEAT).unlink(missing_ok=True)

    def _append(self, record: dict[str, Any]) -> None:
        self._write(_encode(record).encode())

    def _write(self, record: bytes) -> None:
        if self._file is None:
            return
        line = b"\n%b\n" % record if self._torn else record + b"\n"
        try:
            while line:
                line = line[self._file.write(line) :]
        except OSError as error:
            self._folder.note_failure(error)
        finally:
            self._torn = bool(line)

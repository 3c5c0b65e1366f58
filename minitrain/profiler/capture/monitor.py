"""Process memory, sampled in the background."""

import contextlib
import mmap
import os
import re
import sys
import threading
import time
from collections import deque
from collections.abc import Callable

import psutil

_HISTORY = 10_000  # samples and peaks that are kept
_MAPPED_STEP = 2**20  # of shared pages, after which the files among them are read again
_REST_FACTOR = 200  # measuring workers is slow, so it gets at most 1/200 of a core


def _has_children() -> bool:
    """One system call, where psutil would read every process on the machine."""
    try:
        if sys.platform == "linux":
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def _proc_sizes(path: str, *names: str) -> list[int]:
    """From one of Linux's tables in kB. One that it lacks is 0."""
    with open(path, "rb") as file:
        table = dict(re.findall(rb"(\w+):\s+(\d+) kB", file.read()))
    return [int(table.get(name.encode(), 0)) * 1024 for name in names]


def _private_bytes(child: psutil.Process) -> tuple[int, int]:
    """All of them, and those that only mirror a file."""
    with contextlib.suppress(OSError):
        rollup = f"/proc/{child.pid}/smaps_rollup"
        clean, dirty = _proc_sizes(rollup, "Private_Clean", "Private_Dirty")
        return clean + dirty, clean
    return child.memory_full_info().uss, 0


class AsyncMemoryMonitor:
    """Samples this process's resident memory, plus what its children hold privately.

    Pages that loader workers share with the parent are counted once.
    """

    def __init__(self, interval: float = 0.01, on_second: Callable[[], None] | None = None) -> None:
        if interval <= 0:
            raise ValueError("interval is the number of seconds between samples, above 0.")
        self.interval = interval
        self.latest: int | None = None
        self._on_second = on_second
        self._process = psutil.Process()
        self._thread: threading.Thread | None = None
        self._statm: int | None = None
        self._stop = threading.Event()
        self._text = b""  # of the latest reading, which seldom changes from step to step
        self._resident = self._children_bytes = self._peak = self._recent_peak = 0
        self._shared = self._mapped = self._children_mapped = 0
        self._samples: deque[tuple[float, int]] = deque(maxlen=_HISTORY)

    def start(self) -> None:
        if self._thread is None:
            self._stop.clear()
            if sys.platform == "linux":  # psutil opens it for each reading: 1% of a 10 ms step
                self._statm = os.open("/proc/self/statm", os.O_RDONLY)
            self._text, self._peak, self._recent_peak = b"", 0, 0
            self._measure_children()
            self._sample()
            self._thread = threading.Thread(target=self._run, name="minitrain-memory", daemon=True)
            self._thread.start()

    def finish(self) -> int | None:
        """Stop, and return the most bytes seen since `start`; None if it was not running."""
        if self._thread is None:
            return None
        self._stop.set()
        self._thread.join()
        statm, self._statm, self._thread = self._statm, None, None
        if statm is not None:
            os.close(statm)
        self._measure_children()
        self._sample()
        return self._peak

    def take_peak(self) -> int:
        """The most bytes seen since the previous call, this moment included."""
        self._sample()
        peak, self._recent_peak = self._recent_peak, 0
        return peak

    def state_dict(self) -> dict[str, list[float] | list[int]]:
        """The latest 10,000 samples: `time_stamps` in Unix seconds, and `mem_stats` in bytes."""
        samples = self._samples.copy()
        return {"time_stamps": [t for t, _ in samples], "mem_stats": [b for _, b in samples]}

    def _parts(self) -> tuple[int | None, int | None]:
        """Of the latest sample: the pages of mapped files, and the children's other bytes."""
        mapped = self._children_mapped
        return self._mapped + mapped or None, max(0, self._children_bytes - mapped) or None

    def _sample(self) -> None:
        if self._statm is None:
            self._resident = self._process.memory_info().rss
        elif (text := os.pread(self._statm, 128, 0)) != self._text:
            pages = text.split()
            self._text, self._resident = text, int(pages[1]) * mmap.PAGESIZE
            shared = int(pages[2]) * mmap.PAGESIZE
            if abs(shared - self._shared) >= _MAPPED_STEP:
                with contextlib.suppress(OSError):  # the program may have run out of open files
                    (self._mapped,) = _proc_sizes("/proc/self/status", "RssFile")
                    self._shared = shared
        size = self.latest = self._resident + self._children_bytes
        if size > self._peak:
            self._peak = size
        if size > self._recent_peak:
            self._recent_peak = size
        self._samples.append((time.time(), size))

    def _measure_children(self) -> None:
        total = mapped = 0
        try:
            children = self._process.children(recursive=True) if _has_children() else ()
        except OSError:  # the program has run out of open files
            return
        for child in children:
            with contextlib.suppress(psutil.Error, OSError):
                private, clean = _private_bytes(child)
                total, mapped = total + private, mapped + clean
        self._children_bytes, self._children_mapped = total, mapped

    def _run(self) -> None:
        born = children_due = second_due = time.monotonic()
        while not self._stop.wait(self.interval):
            now = time.monotonic()
            if not _has_children():
                self._children_bytes, self._children_mapped, born = 0, 0, now
            elif now >= children_due:
                began = time.thread_time()
                self._measure_children()
                # New workers are still taking their memory, so at first they are measured often.
                rest = min(5.0, (time.thread_time() - began) * _REST_FACTOR, (now - born) / 2)
                children_due = now + rest
            self._sample()
            if self._on_second is not None and now >= second_due:
                second_due = now + 1
                self._on_second()

"""Put off Ctrl-C and SIGTERM, so that a step can finish and be saved."""

import mmap
import os
import signal
import sys
import threading
import time
from multiprocessing import popen_fork
from typing import Any

from tqdm import tqdm

from minitrain.engine import parallel

_POPEN = popen_fork.Popen
_ECHO_SECONDS = 0.1


class _Forked(popen_fork.Popen):
    """A child with our handler outlasts a SIGTERM to the job, so that it can serve the last step.

    To tell its own SIGTERM from that one, `terminate` sets a byte that they share.
    """

    asked: Any = b"\0"  # in a child, the class has that child's

    def __init__(self, process: Any) -> None:
        earlier, self._of_pool = _Forked.asked, "ForkPoolWorker" in process.name
        self.asked = _Forked.asked = mmap.mmap(-1, 1)
        try:
            super().__init__(process)  # from which a child never returns
        finally:
            _Forked.asked = earlier

    def terminate(self) -> None:
        if self._of_pool:  # it may be about to block, and then Python would never run a handler
            return self.kill()
        self.asked[0] = 1
        super().terminate()


def _end_if_asked() -> None:
    if _Forked.asked[0]:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)


if sys.platform != "win32":  # Python drops a signal that reaches a child before it is ready
    os.register_at_fork(after_in_child=_end_if_asked)


def tell(line: str) -> None:
    """On stderr. The signal that is being put off may have ended the `tee` that read it."""
    try:
        tqdm.write(line, file=sys.stderr)
    except BrokenPipeError:
        if not getattr(signal.getsignal(signal.SIGTERM), "number", 0):
            raise
        for stream in (1, 2):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream)


class StopSignals:
    """Their handler, from `catch` to `release`. A second Ctrl-C is not put off."""

    def __init__(self) -> None:
        self.number, self._time = 0, 0.0  # of the latest
        self._earlier: dict[int, Any] = {}
        self._catching = False

    def __reduce__(self) -> tuple[Any, ...]:
        return StopSignals, ()  # the earlier handlers may not pickle

    def __call__(self, number: int, _frame: object) -> None:
        _end_if_asked()
        # `timeout` passes on a Ctrl-C that its command has had already, and torchrun does so later.
        echo = time.monotonic() < self._time + _ECHO_SECONDS or parallel.world_size() > 1
        if self.number == number == signal.SIGINT and not echo:
            raise KeyboardInterrupt
        self.number, self._time = number, time.monotonic()

    def catch(self) -> None:
        self.number = 0
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                if (handler := signal.signal(number, self)) is not self:  # a hook may put it back
                    self._earlier[number] = handler or signal.SIG_DFL
            self._catching = True
            popen_fork.Popen = _Forked  # type: ignore[misc, assignment]

    def release(self) -> None:
        for number, handler in self._earlier.items() if self._catching else ():
            while isinstance(handler, StopSignals) and not handler._catching:
                handler = handler._earlier[number]
            signal.signal(number, handler)
        self._catching = False
        if not isinstance(signal.getsignal(signal.SIGTERM), StopSignals):
            popen_fork.Popen = _POPEN  # type: ignore[misc]

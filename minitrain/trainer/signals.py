"""Put off Ctrl-C and SIGTERM, so that a step can finish and be saved."""

import os
import signal
import sys
import threading
from typing import Any

from minitrain.engine import parallel

_forking = threading.local()


class StopSignals:
    """Their handler, from `catch` to `release`. A second Ctrl-C is not put off."""

    def __init__(self) -> None:
        self.number = 0  # of the latest
        self._earlier: dict[int, Any] = {}
        self._catching = False

    def __call__(self, number: int, _frame: object) -> None:
        # torchrun passes on a Ctrl-C that the ranks have had already.
        if self.number == number == signal.SIGINT and parallel.world_size() == 1:
            raise KeyboardInterrupt
        self.number = number

    def catch(self) -> None:
        self.number = 0
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                if (handler := signal.signal(number, self)) is not self:  # a hook may put it back
                    self._earlier[number] = handler or signal.SIG_DFL
            self._catching = True

    def release(self) -> None:
        for number, handler in self._earlier.items() if self._catching else ():
            while isinstance(handler, StopSignals) and not handler._catching:
                handler = handler._earlier[number]
            signal.signal(number, handler)
        self._catching = False


def _before_fork() -> None:
    """Python drops a signal that reaches a child before it is ready, so that one must wait."""
    catching = isinstance(signal.getsignal(signal.SIGTERM), StopSignals)
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM]) if catching else None


def _after_fork() -> None:
    if _forking.mask is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _in_child() -> None:
    """A `multiprocessing.Pool` ends its workers by SIGTERM, and waits for them."""
    while isinstance(handler := signal.getsignal(signal.SIGTERM), StopSignals):
        signal.signal(signal.SIGTERM, handler._earlier[signal.SIGTERM])
    _after_fork()


if sys.platform != "win32":
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)

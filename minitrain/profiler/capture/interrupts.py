"""Put off Ctrl-C while the profiler changes the state of torch and the interpreter."""

import ctypes
import functools
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_libc = functools.cache(lambda: ctypes.CDLL(None))  # on first use, since Windows has none


def _handle_with(handler: Callable[..., object]) -> None:
    """Leave the process's C handler as it is: a library may have put its own before Python's."""
    sigaction, action = _libc().sigaction, ctypes.create_string_buffer(256)
    sigaction(signal.SIGINT, None, action)
    signal.signal(signal.SIGINT, handler)
    sigaction(signal.SIGINT, action, None)


@contextmanager
def uninterrupted() -> Iterator[None]:
    """A notebook outlives an interrupt, and so would a limit or a trace that was left half on.

    The interrupt is raised as the block ends, or at once if a second one comes.
    """
    raises = os.name == "posix" and signal.getsignal(signal.SIGINT) is signal.default_int_handler
    if not raises or threading.current_thread() is not threading.main_thread():
        yield
        return
    pending = False

    def put_off(*_: object) -> None:
        nonlocal pending
        if pending:
            raise KeyboardInterrupt
        pending = True

    _handle_with(put_off)
    try:
        yield
    finally:
        _handle_with(signal.default_int_handler)
        if pending:
            raise KeyboardInterrupt

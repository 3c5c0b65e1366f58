"""How a loader's workers start, and what they do about signals."""

import multiprocessing
import os
import signal
import subprocess
import sys
import threading


def start_method() -> str | None:
    """Python 3.14's forkserver would import torch and copy the data, for each worker and epoch."""
    default = multiprocessing.get_start_method(allow_none=True) in (None, "forkserver")
    return "fork" if default and sys.platform == "linux" and sys.version_info >= (3, 14) else None


def start_worker(_number: int) -> None:
    """A signal to the whole job is the parent's to handle: it may want one more batch to save."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if sys.platform == "linux":
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        threading.Thread(target=_exit_when_parent_asks, daemon=True).start()
        # A decoder that the data set starts inherits the mask, so that it can finish that batch.
        subprocess.Popen.terminate = subprocess.Popen.kill  # type: ignore[method-assign]


def _exit_when_parent_asks() -> None:
    parent = multiprocessing.parent_process()
    while parent and signal.sigwaitinfo([signal.SIGTERM]).si_pid != parent.pid:
        pass
    os._exit(0)

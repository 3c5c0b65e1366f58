"""Loader workers that leave a signal to their parent, which may want one more batch to save."""

import functools
import multiprocessing
import os
import signal
import sys
import threading
from multiprocessing.util import Finalize
from typing import Any

from torch.utils.data import DataLoader


def start_method() -> str | None:
    """Python 3.14's forkserver would import torch and copy the data, for each worker and epoch."""
    default = multiprocessing.get_start_method(allow_none=True) in (None, "forkserver")
    return "fork" if default and sys.platform == "linux" and sys.version_info >= (3, 14) else None


class ShieldedLoader(DataLoader[Any]):
    """SIGTERM is also how Python ends a worker, so a pipe does that in its place."""

    def __iter__(self) -> Any:
        if not self.num_workers:
            return super().__iter__()
        pipe = multiprocessing.Pipe(duplex=False)
        self.worker_init_fn = functools.partial(_start_worker, pipe[0])
        try:
            batches = super().__iter__()
        except BaseException:
            _dismiss(*pipe)  # any that have started
            raise
        # When the iterator goes, or at exit, before multiprocessing waits for its children.
        Finalize(batches, _dismiss, pipe, exitpriority=0)
        return batches


def _dismiss(_reader: Any, writer: Any) -> None:
    """The reader is held so that the pipe is not broken once the workers have gone."""
    writer.send_bytes(b"")


def _start_worker(dismissal: Any, _number: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if sys.platform == "linux":
        # A decoder that the data set starts would inherit a mask or SIG_IGN, and never stop.
        signal.signal(signal.SIGTERM, lambda *_: None)
        signal.siginterrupt(signal.SIGTERM, False)
        threading.Thread(target=_exit_when_dismissed, args=[dismissal], daemon=True).start()


def _exit_when_dismissed(dismissal: Any) -> None:
    dismissal.poll(None)
    os._exit(0)

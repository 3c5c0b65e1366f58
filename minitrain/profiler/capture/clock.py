"""The clock of torch's profiler. A trace joins its own stamps to torch's events by their times."""

import ctypes
import sys
import time

if sys.platform == "win32" and sys.version_info < (3, 13):
    _UNIX_EPOCH = 116_444_736_000_000_000  # in Windows' ticks of 100 ns, from the year 1601

    def now_ns() -> int:
        """There, `time.time_ns` moves once in 16 ms, which would put tensors in wrong modules."""
        ticks = ctypes.c_int64()
        ctypes.windll.kernel32.GetSystemTimePreciseAsFileTime(ctypes.byref(ticks))
        return (ticks.value - _UNIX_EPOCH) * 100

else:
    now_ns = time.time_ns

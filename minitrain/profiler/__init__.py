"""The memory profiler. Data flows one way: capture -> run -> analysis -> views."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from minitrain.profiler.capture.monitor import AsyncMemoryMonitor
    from minitrain.profiler.capture.tracing.ophook import MemTracerOpHook
    from minitrain.profiler.mem_profiler import MemProfiler

__all__ = ["AsyncMemoryMonitor", "MemProfiler", "MemTracerOpHook"]

_HOMES = {
    "AsyncMemoryMonitor": "capture.monitor",
    "MemProfiler": "mem_profiler",
    "MemTracerOpHook": "capture.tracing.ophook",
}


def __getattr__(name: str) -> Any:
    # Loaded on demand, so that reading a run folder never imports torch.
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)

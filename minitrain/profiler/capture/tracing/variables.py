"""Read a running function's variables, and neither keep nor change them."""

import ctypes
import dis
import itertools
import sys
from inspect import CO_OPTIMIZED
from types import CodeType, FrameType
from typing import Any

_LOCALS = frozenset({"locals", "vars"})


def shares_variables(code: CodeType) -> bool:
    """Before Python 3.13, reading a function's variables writes into the dict of its `locals()`."""
    if sys.version_info >= (3, 13) or _LOCALS.isdisjoint(code.co_names):
        return False
    return any(
        load.opname == "LOAD_GLOBAL" and load.argval in _LOCALS and "CALL" in call.opname
        for load, call in itertools.pairwise(dis.get_instructions(code))
    )


def variables(frame: FrameType) -> dict[str, Any]:
    """A frame's variables. Before Python 3.13 the frame caches them, which would keep tensors."""
    if shares_variables(frame.f_code):
        return {}
    cached = sys.version_info < (3, 13) and frame.f_code.co_flags & CO_OPTIMIZED
    snapshot = frame.f_locals
    found = dict(snapshot)
    if cached and sys.getrefcount(snapshot) <= 3:  # nobody else has it, as through `inspect`
        snapshot.clear()
        # With nothing to write back, this only stops a later trace from filling the cache again.
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), 0)
    return found

"""Which frames are the user's, how their lines are written, and what is in their variables."""

import ctypes
import dis
import functools
import itertools
import os
import re
import sys
import sysconfig
from collections.abc import Iterator
from inspect import CO_OPTIMIZED
from os.path import dirname
from types import CodeType, FrameType
from typing import Any

import torch

from minitrain.printable import as_typed, encodable

# As text: a code object keeps the "./" of an entry of `sys.path`, which `Path` would drop.
_PACKAGE = dirname(dirname(dirname(__file__))) + os.sep
_FRAMEWORKS = _PACKAGE, dirname(torch.__file__) + os.sep
_ZOO = f"{_PACKAGE}zoo{os.sep}"
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_INSTALLED = re.compile(r".*(?:site|dist)-packages[/\\]")
# Inductor names its files by a hash, in a cache that may be anywhere.
_GENERATED = re.compile(r"^<frozen|^<eval_with_key|torchinductor_|\bc[a-z2-7]{51}\.py$")
_LOCALS = frozenset({"locals", "vars"})


@functools.cache
def is_users(filename: str) -> bool:
    """Anything but torch, minitrain's machinery, the standard library and generated code."""
    if filename.startswith(_FRAMEWORKS):
        return filename.startswith(_ZOO)
    if filename.startswith(_STANDARD_LIBRARY):
        return bool(_INSTALLED.match(filename))
    return not _GENERATED.search(filename)


def is_own_code(filename: str) -> bool:
    """The user's, and not of an installed library."""
    return is_users(filename) and not _INSTALLED.match(filename) and not filename.startswith(_ZOO)


def _cell(filename: str) -> str | None:
    """`In[2]`, where IPython has a file whose name differs from one kernel to the next."""
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    name_of = getattr(getattr(shell, "compile", None), "format_code_name", None)  # from 8.5
    label = name_of and name_of(filename)
    return label[1] if label else None


def _short(filename: str) -> str:
    if cell := _cell(filename):
        return cell
    if folder := _INSTALLED.match(filename):
        return filename[folder.end() :]
    if filename.startswith(_ZOO):
        return os.path.join("minitrain", "zoo", filename.removeprefix(_ZOO))
    return as_typed(filename)


@functools.cache
def source(filename: str, line: int | None) -> str:
    return f"{encodable(_short(filename))}:{line}"


def stack() -> Iterator[FrameType]:
    """This thread's frames, innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def calling_line(own: bool = False) -> str | None:
    """The innermost of the user's lines. With `own`, None if that is in an installed library."""
    frame = next((frame for frame in stack() if is_users(frame.f_code.co_filename)), None)
    if frame is None or (own and not is_own_code(frame.f_code.co_filename)):
        return None
    return source(frame.f_code.co_filename, frame.f_lineno)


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

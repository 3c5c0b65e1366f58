"""Which frames are the user's, and how their lines are written."""

import functools
import os
import re
import sys
import sysconfig
from collections.abc import Iterator
from os.path import dirname
from types import FrameType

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

"""Build allocator.cpp against the installed torch on first use, and load it."""

import ctypes
import hashlib
import os
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

import torch

_SOURCE = Path(__file__).with_name("allocator.cpp")
_TORCH = Path(torch.__file__).parent
_FLAGS = ["-O2", "-std=c++20", "-shared", "-fPIC", "-fno-plt"]
RefusalCallback = ctypes.CFUNCTYPE(None, ctypes.c_int64)


class Unavailable(Exception):
    """Says why there are no CPU counters, and what to do."""


def load() -> ctypes.PyDLL:
    build = f"{torch.__version__} {torch.version.git_version} {_TORCH} {_FLAGS}".encode()
    name = f"allocator-{hashlib.sha256(_SOURCE.read_bytes() + build).hexdigest()[:16]}.so"
    path = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "minitrain", name)
    try:
        if not path.exists():
            _compile(path)
        library = ctypes.PyDLL(str(path))  # keeps the GIL: every call is shorter than a handover
    except OSError as error:
        raise Unavailable(f"{error}. Point XDG_CACHE_HOME at a writable folder") from error
    integer, pointer, flag = ctypes.c_int64, ctypes.c_void_p, ctypes.c_bool
    library.mt_counts.argtypes, library.mt_counts.restype = [pointer], flag
    library.mt_watch.argtypes = [integer, RefusalCallback]
    library.mt_disown.argtypes = [pointer]
    library.mt_adopt.argtypes, library.mt_adopt.restype = [pointer, integer, flag], flag
    library.mt_rows.argtypes, library.mt_rows.restype = [flag, flag, pointer], integer
    return library


def _compile(path: Path) -> None:
    candidates = [shlex.split(os.environ.get("CXX") or "c++"), ["g++"], ["clang++"]]
    compiler = next((words for words in candidates if shutil.which(words[0])), None)
    if compiler is None:
        raise Unavailable("there is no C++ compiler on PATH. Install g++ or clang++")
    path.parent.mkdir(parents=True, exist_ok=True)
    # Ranks that start together each build their own copy, and the rename is atomic.
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        draft = Path(scratch, path.name)
        command = [*compiler, *_FLAGS, str(_SOURCE), f"-o{draft}"]
        command += [f"-I{_TORCH / 'include'}", f"-L{_TORCH / 'lib'}", "-lc10"]
        command += [f"-Wl,-rpath,{_TORCH / 'lib'}"]
        result = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if result.returncode:
            cause = next((line for line in result.stderr.splitlines() if "error" in line), "")
            raise Unavailable(f"{compiler[0]} failed ({cause}). Install a C++20 compiler")
        draft.replace(path)

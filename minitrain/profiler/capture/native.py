"""Build the C++ files beside this one against the installed torch on first use, and load them."""

import contextlib
import ctypes
import functools
import hashlib
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from importlib import resources
from pathlib import Path

import torch

_TORCH = Path(torch.__file__).parent
_FLAGS = ["-O2", "-std=c++20", "-shared", "-fPIC", "-fno-plt"]
RefusalCallback = ctypes.CFUNCTYPE(None, ctypes.c_int64)


class Unavailable(Exception):
    """Says why a file could not be built, and what to do."""


def cpu_allocator() -> ctypes.PyDLL:
    library = _load("allocator")
    integer, pointer, flag = ctypes.c_int64, ctypes.c_void_p, ctypes.c_bool
    library.mt_counts.argtypes, library.mt_counts.restype = [pointer], flag
    library.mt_watch.argtypes = [integer, RefusalCallback]
    library.mt_disown.argtypes = [pointer]
    library.mt_adopt.argtypes, library.mt_adopt.restype = [pointer, pointer, integer, flag], flag
    library.mt_rows.argtypes, library.mt_rows.restype = [flag, flag, pointer], integer
    return library


class _CudaCounters(ctypes.Structure):
    _fields_ = (("values", ctypes.c_int64 * 5),)


def cuda_counters() -> Callable[[int, bool], Sequence[int]]:
    """A function of a device's index, and of whether to reset its peak."""
    read = _load("cuda_counters").mt_read
    read.argtypes, read.restype = [ctypes.c_int, ctypes.c_bool], _CudaCounters

    def counters(index: int, reset_peak: bool) -> Sequence[int]:
        values = read(index, reset_peak).values[:]
        if values[0] < 0:
            raise RuntimeError(f"CUDA's allocator gave no counters for device {index}")
        return values

    return counters


def cuda_live_bytes(index: int) -> Callable[[], int]:
    live = _load("cuda_counters").mt_live
    live.argtypes, live.restype = [ctypes.c_int], ctypes.c_int64
    return functools.partial(live, index)


def _load(stem: str) -> ctypes.PyDLL:
    if sys.platform == "win32":
        raise Unavailable("the counters do not build on Windows. Use WSL")
    source = resources.files(__package__).joinpath(f"{stem}.cpp").read_bytes()
    build = f"{torch.__version__} {torch.version.git_version} {_TORCH} {_FLAGS}".encode()
    name = f"{stem}-{hashlib.sha256(source + build).hexdigest()[:16]}.so"
    try:
        path = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "minitrain", name)
        # It may be missing, or from a node with newer system libraries that shares this home.
        with contextlib.suppress(OSError):
            return ctypes.PyDLL(str(path))  # keeps the GIL: every call is shorter than a handover
        _compile(source, path)
        return ctypes.PyDLL(str(path))
    except (OSError, RuntimeError) as error:  # the second if the user has no home
        way_out = "Point XDG_CACHE_HOME at a folder that is writable, and not mounted noexec"
        raise Unavailable(f"{str(error).rstrip('.')}. {way_out}") from error


def _compile(source: bytes, path: Path) -> None:
    candidates = [shlex.split(os.environ.get("CXX", "")) or ["c++"], ["g++"], ["clang++"]]
    compiler = next((words for words in candidates if shutil.which(words[0])), None)
    if compiler is None:
        raise Unavailable("there is no C++ compiler on PATH. Install g++ or clang++")
    path.parent.mkdir(parents=True, exist_ok=True)
    # Ranks that start together each build their own copy, and the rename is atomic.
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        draft = Path(scratch, path.name)
        draft.with_suffix(".cpp").write_bytes(source)
        command = [*compiler, *_FLAGS, str(draft.with_suffix(".cpp")), f"-o{draft}", *_c10_flags()]
        result = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if result.returncode:
            cause = next((line for line in result.stderr.splitlines() if "error" in line), "")
            way_out = "Install a C++20 compiler, or set CXX to one"
            raise Unavailable(f"{compiler[0]} failed ({cause}). {way_out}")
        with draft.open("rb") as built:  # loading one that a crash cut short is a bus error
            os.fsync(built.fileno())
        draft.replace(path)


def _c10_flags() -> list[str]:
    """conda keeps c10 and its headers outside the package, which only links to the library.

    `torch.utils.cpp_extension` knows that too, but importing it can start CUDA's driver.
    """
    roots = [_TORCH, *(link.resolve().parents[1] for link in _TORCH.glob("lib/libc10.*"))]
    return [*(f"-I{root / 'include'}" for root in roots), f"-L{_TORCH / 'lib'}", "-lc10"]

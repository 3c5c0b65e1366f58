"""Which line of the user's code runs when, from `sys.settrace`.

torch's own `with_stack` has no line for operators such as `a * b`.
"""

import bdb
import contextlib
import gc
import sys
import threading
from bisect import bisect_right
from collections.abc import Callable
from inspect import CO_GENERATOR
from types import FrameType, MethodType
from typing import Any

from torch._dynamo.callback import callback_handler

from minitrain.engine import autograd
from minitrain.engine.intercept import is_module_call, never_compiled
from minitrain.profiler.capture.clock import now_ns
from minitrain.profiler.capture.source import is_users, source, stack
from minitrain.profiler.capture.tracing.variables import shares_variables, variables

_CHECK_EVERY = 4096
# From Python 3.14, pdb calls a frame's trace function by itself. Beside `sys.settrace` it would
# stop twice at each line, so the log gives way to it.
_PDB = bdb.__file__ if sys.version_info >= (3, 14) else None


def _under_pdb() -> bool:
    monitoring: Any = getattr(sys, "monitoring", None)
    return bool(_PDB) and monitoring.get_tool(monitoring.DEBUGGER_ID) == "bdbtracer"


def _can_follow(frame: FrameType) -> bool:
    """Python 3.10 reads a frame's variables at each event."""
    return sys.version_info >= (3, 11) or not shares_variables(frame.f_code)


def _paused_frames() -> list[FrameType]:
    """Of the generators that have the trace function of any log."""
    methods = [own for own in gc.get_referrers(LineLog._line) if type(own) is MethodType]
    found = gc.get_referrers(*methods)
    if shared := [own for own in found if type(own) is _Both]:
        found += gc.get_referrers(*shared)
    frames = (own for own in found if type(own) is FrameType)
    return [own for own in frames if own.f_code.co_flags & CO_GENERATOR and own.f_back is None]


class _Both:
    """A frame's trace function when a debugger or coverage has one too."""

    def __init__(self, ours: Any, theirs: Any) -> None:
        self.ours, self.theirs = ours, theirs

    @never_compiled
    def __call__(self, frame: FrameType, event: str, arg: Any) -> "_Both":
        self.ours(frame, event, arg)
        self.theirs = self.theirs(frame, event, arg) or self.theirs
        return self


class LineLog:
    """Records from creation until `stop`. `check(lines)` is called now and then, to set a bound."""

    def __init__(self, check: Callable[[int], None]) -> None:
        # Three flat lists: a tuple for each line would set off the garbage collector.
        self._times: list[int] = [0]
        self._files: list[str | None] = [None]
        self._lines: list[int] = [0]
        self._callers: list[int] = []
        self._check, self._checking = check, 0  # the id of the frame whose event calls it
        self._importing = self._stopped = False
        self._previous: Any = sys.gettrace()
        self._thread = threading.get_ident()
        self._paused: int | None = None
        self.on_own_thread: Callable[[], None] | None = None  # called there, after a stop elsewhere
        self._on_call, self._on_line = self._call, self._line  # bound once, to compare by identity
        callback_handler.register_start_callback(self._pause)
        callback_handler.register_end_callback(self._resume)
        if _under_pdb():
            return
        in_module = any(map(is_module_call, stack()))
        running = [own for own in stack() if is_users(own.f_code.co_filename) and _can_follow(own)]
        for frame in reversed(running):  # a plain loop is running already
            if in_module:  # the lines that are calling the model
                self._callers.append(len(self._times) - 1)
                self._times.append(0)
                self._files.append(frame.f_code.co_filename)
                self._lines.append(frame.f_lineno)
            theirs = frame.f_trace
            frame.f_trace = _Both(self._on_line, theirs) if theirs else self._on_line
        sys.settrace(self._on_call)

    def is_ours(self) -> bool:
        """Whether this thread started it."""
        return threading.get_ident() == self._thread

    def follow_this_thread(self) -> None:
        """CUDA runs backward, and so recomputation, on a thread of its own while ours waits."""
        if sys.gettrace() is None and not self.is_ours():
            sys.settrace(self._on_call)

    def stop(self) -> None:
        if sys.gettrace() is self._on_call and self.is_ours():
            sys.settrace(self._previous)
        else:  # a debugger or another thread took over: nothing is known past the last line seen
            self._times.append(self._times[-1] + 1)
            self._files.append(None)
        self._stopped = True
        for frame in stack():
            ours = frame.f_trace is self._on_line
            if ours and id(frame) == self._checking and sys.version_info < (3, 11):
                continue  # so that it is found later, when its variables can be forgotten
            if ours or isinstance(frame.f_trace, _Both):
                frame.f_trace = getattr(frame.f_trace, "theirs", None)
        self.forget_variables()
        if self._pause in callback_handler.start_callbacks:  # torch.compiler.reset clears them
            callback_handler.remove_start_callback(self._pause)
            callback_handler.remove_end_callback(self._resume)

    def forget_variables(self) -> None:
        """Python 3.10 caches them for each event, and after it, takes them from that cache."""
        if sys.version_info < (3, 11):
            running = [frame for frame in stack() if is_users(frame.f_code.co_filename)]
            for frame in (*running, *_paused_frames()):
                if id(frame) != self._checking:
                    variables(frame)

    def discard(self) -> None:
        """Now, since this object is in a cycle. Another thread may still be adding a line."""
        if self.is_ours():
            self._callers, self._times, self._files, self._lines = [], [0], [None], [0]

    def at(self, when: int) -> str | None:
        index = bisect_right(self._times, when) - 1
        filename = self._files[index]
        return None if filename is None else source(filename, self._lines[index])

    def _pause(self, _compilation: object) -> None:
        if sys.gettrace() is self._on_call:
            self._paused = threading.get_ident()
            sys.settrace(self._previous if self._paused == self._thread else None)

    def _resume(self, _compilation: object) -> None:
        if self._paused == threading.get_ident():
            self._paused = None
            sys.settrace(self._on_call)

    @never_compiled
    def _call(self, frame: FrameType, event: str, arg: Any) -> Any:
        if self._stopped:
            return self._leave_thread()
        ours: Any = None
        if not self._importing:
            filename = frame.f_code.co_filename
            if is_users(filename) and _can_follow(frame):
                self._callers.append(len(self._times) - 1)
                ours = self._on_line
            elif filename == "<frozen importlib._bootstrap>":
                self._importing, ours = True, self._until_imported
            elif filename == _PDB:
                return sys.settrace(self._previous)
        if self._previous is None or not self.is_ours():
            return ours
        theirs = self._previous(frame, event, arg)
        sys.settrace(self._on_call)  # coverage puts itself back whenever it is called
        return _Both(ours, theirs) if ours and theirs else ours or theirs

    def _leave_thread(self) -> None:
        """Only a thread that did not call `stop` gets here."""
        if not self.is_ours():
            sys.settrace(None)
        elif self.on_own_thread is not None and autograd.running_backward() is None:
            sys.settrace(self._previous)
            with contextlib.suppress(Exception):  # it would be raised in the user's code
                self.on_own_thread()

    @never_compiled
    def _until_imported(self, frame: FrameType, event: str, arg: Any) -> None:
        if event == "return":
            self._importing = False

    @never_compiled
    def _line(self, frame: FrameType, event: str, arg: Any) -> None:
        if event == "line":
            self._files.append(frame.f_code.co_filename)
            self._lines.append(frame.f_lineno)
        elif event == "return":
            caller = self._callers.pop() if self._callers else 0
            self._files.append(self._files[caller])
            self._lines.append(self._lines[caller])
        else:
            return
        self._times.append(now_ns())
        if not len(self._times) % _CHECK_EVERY:
            self._checking = id(frame)
            self._check(len(self._times))
            self._checking = 0

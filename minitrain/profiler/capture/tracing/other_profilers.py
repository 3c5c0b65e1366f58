"""torch runs one profiler at a time, and the user's own comes first."""

import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch.autograd import profiler

from minitrain.profiler.capture.patch import patch


class OwnProfile(profiler.profile):
    """A profile of minitrain's, to be told from the user's."""

    latest: ClassVar[int] = 0  # the id of the profile, of any kind, that Kineto now serves
    changing: ClassVar[Any] = threading.RLock()


class OtherProfilers:
    KIND = profiler.profile

    def __init__(self, before_start: Callable[[], None], among: list[Any]) -> None:
        """`among` is the live instances of `KIND`."""
        # One that is warming up has claimed torch's profiler, but does not show as enabled.
        self._known = weakref.WeakSet(other for other in among if type(other) is not OwnProfile)

        def wrap(original: Callable[..., Any]) -> Callable[..., Any]:
            @functools.wraps(original)
            def start(other: Any, *args: Any, **kwargs: Any) -> Any:
                if not isinstance(other, OwnProfile):
                    before_start()
                    if isinstance(other, profiler.profile):
                        self._known.add(other)
                with OwnProfile.changing:
                    result = original(other, *args, **kwargs)
                    OwnProfile.latest = id(other)
                return result

            return start

        self._undo = [
            patch(profiler.profile, "_prepare_trace", wrap),
            patch(profiler.emit_nvtx, "__enter__", wrap),
            patch(profiler.emit_itt, "__enter__", wrap),
        ]

    def active(self) -> bool:
        return torch.autograd._profiler_enabled() or any(
            getattr(other, "entered", False) and other.kineto_results is None
            for other in self._known
        )

    def close(self) -> None:
        for undo in self._undo:
            undo()

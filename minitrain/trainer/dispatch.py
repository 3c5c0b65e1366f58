"""Call a trainer's hooks: in order of priority, and each user's hook as a phase of its own."""

import contextlib
import itertools
import warnings
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor

from minitrain.engine.hook_methods import overrides, warn_of_unknown_events
from minitrain.engine.nested import map_tensors
from minitrain.trainer.hooks import BaseHook

_BUILT_IN = "other"  # the phase of minitrain's own hooks
_EVENTS = [name for name in vars(BaseHook) if name.startswith(("before", "after", "between"))]


class Dispatcher:
    """The hooks of one `fit` or `evaluate`. An event skips those that do not override it."""

    def __init__(self, hooks: Iterable[BaseHook], always: Iterable[type[BaseHook]] = ()) -> None:
        """Each kind in `always` is added, unless `hooks` has one."""
        given = list({id(hook): hook for hook in hooks}.values())
        for hook in given:
            if not isinstance(hook, BaseHook):
                raise TypeError(f"A hook is an instance of a BaseHook subclass, not {hook!r}.")
            warn_of_unknown_events(hook, BaseHook, ("before_", "after_", "between_", "on_"))
        given += [kind() for kind in always if not any(isinstance(hook, kind) for hook in given)]
        self.hooks = sorted(given, key=lambda hook: hook.priority)
        self.region: Callable[[str], contextlib.AbstractContextManager[Any]]
        self.region = contextlib.nullcontext  # until a profiler gives its own
        self._listeners = {event: self._listen(event) for event in _EVENTS}

    def _listen(self, event: str) -> list[tuple[str, list[Callable[..., None]]]]:
        hooks = [hook for hook in self.hooks if overrides(hook, BaseHook, event)]
        return [
            (phase, [getattr(hook, event) for hook in neighbours])
            for phase, neighbours in itertools.groupby(hooks, _phase_of)
        ]

    def call(self, event: str, trainer: Any, *args: Any) -> None:
        for phase, methods in self._listeners[event]:
            if args and phase != _BUILT_IN:  # only now, since copying an output is not free
                args = map_tensors(Tensor.detach, args)
            with self.region(phase):
                for method in methods:
                    method(trainer, *args)

    def report(self, trainer: Any, error: BaseException) -> None:
        for hook in self.hooks:
            try:
                hook.on_exception(trainer, error)
            except Exception as second:  # the first error is the one to raise
                warnings.warn(f"{type(hook).__name__}.on_exception raised {second!r}", stacklevel=1)


def _phase_of(hook: BaseHook) -> str:
    kind = type(hook)
    return _BUILT_IN if kind.__module__.startswith("minitrain.") else kind.__name__

"""The ophook that tells a trace which module is running."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import nn

from minitrain.engine.ophook import BaseOpHook
from minitrain.profiler.capture.clock import now_ns
from minitrain.registry import OPHOOKS


class Stamp(NamedTuple):
    time: int
    module: str | None  # the innermost one from here on
    recomputing: bool


@OPHOOKS.register_module
class MemTracerOpHook(BaseOpHook):
    """Notes when each module's forward starts and ends, on the steps that MemProfiler traces.

    Backward needs no hook: each of its ops names the forward op that it came from. MemProfiler
    attaches this hook itself, and adopts one that is already on the engine.
    """

    def __init__(self) -> None:
        self.figures: Callable[[], dict[str, dict[str, int | None]]] = dict
        self._names: Mapping[nn.Module, str] = {}
        self._stack: list[tuple[str | None, nn.Module | None]] = []
        self._stamps: list[Stamp] = []
        self._on_enter: Callable[[nn.Module], None] | None = None

    def __getstate__(self) -> dict[str, Any]:
        """A copy takes the figures, but no part of a trace."""
        return vars(self) | vars(MemTracerOpHook()) | {"figures": self.figures().copy}

    def state_dict(self) -> dict[str, dict[str, int | None]]:
        """By module, at the latest traced train step: bytes kept by forward, and both peaks."""
        return self.figures()

    def start(self, names: Mapping[nn.Module, str], on_enter: Callable[[nn.Module], None]) -> None:
        self._names, self._on_enter = names, on_enter
        self._stack, self._stamps = [(None, None)], [Stamp(0, None, False)]

    def stop(self) -> list[Stamp]:
        stamps, self._stamps, self._names, self._on_enter = self._stamps, [], {}, None
        self._stack = []
        return stamps

    def pre_fwd_exec(self, module: nn.Module, *args: Any) -> None:
        if self._on_enter is not None:
            self._stack.append((name := self._name(module), module))
            self._stamps.append(Stamp(now_ns(), name, self.recomputing))
            self._on_enter(module)

    def post_fwd_exec(self, module: nn.Module, *args: Any) -> None:
        if self._on_enter is not None and len(self._stack) > 1:
            self._stack.pop()
            self._stamps.append(Stamp(now_ns(), self._stack[-1][0], self.recomputing))

    def _name(self, module: nn.Module) -> str | None:
        """One that several parents share is named under the parent that calls it."""
        outer, parent = self._stack[-1]
        name = self._names.get(module)
        if name is None or (parent is not None and name == self._names.get(parent)):
            return outer  # a wrapper, such as DDP, has the name of what it wraps
        if outer and parent is not None and not name.startswith(f"{outer}."):
            keys = (key for key, child in parent._modules.items() if child is module)
            return next((f"{outer}.{key}" for key in keys), name)
        return name

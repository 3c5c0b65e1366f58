"""Ophooks: code that runs before and after every module's forward and backward."""

import warnings
import weakref
from collections.abc import Callable
from typing import Any

from torch import nn

from minitrain.engine import autograd
from minitrain.engine.backward_calls import BackwardCalls
from minitrain.engine.hook_methods import overrides
from minitrain.engine.intercept import never_compiled, observable, observe


class BaseOpHook:
    """Override any of five methods. Each `pre` gets its `post`, even if the model raises."""

    def pre_fwd_exec(self, module: nn.Module, *args: Any) -> None:
        """Before a module's forward. `args` are its positional inputs."""

    def post_fwd_exec(self, module: nn.Module, *args: Any) -> None:
        """After a module's forward. `args[0]` is its output, or None if it raised."""

    def pre_bwd_exec(self, module: nn.Module, *args: Any) -> None:
        """Before the first backward op of one call of a module."""

    def post_bwd_exec(self, module: nn.Module, *args: Any) -> None:
        """After the last backward op of that call."""

    def post_iter(self) -> None:
        """After the optimizer, while the gradients are still there."""

    @property
    def recomputing(self) -> bool:
        """In a forward event: whether activation checkpointing is repeating the call."""
        return autograd.running_backward() is not None


def _tell(hooks: tuple[BaseOpHook, ...], event: str, *args: Any) -> None:
    """Every one, even if another raises: the program may catch that and go on."""
    for index, hook in enumerate(hooks):
        try:
            getattr(hook, event)(*args)
        except BaseException:
            _tell(hooks[index + 1 :], event, *args)
            raise


class OpHookSet:
    """The ophooks of one model. While there are none, the model is left untouched."""

    def __init__(self, model: nn.Module) -> None:
        self.hooks: tuple[BaseOpHook, ...] = ()
        self._model: Any = weakref.proxy(model)  # this set is in a cycle, and must hold no weights
        self._stops: list[Callable[[], None]] = []
        self._backward = BackwardCalls(lambda event, module: _tell(self.hooks, event, module))
        self._follows_backward = False

    def add(self, hook: BaseOpHook) -> None:
        if not isinstance(hook, BaseOpHook):
            raise TypeError(f"An ophook is an instance of a BaseOpHook subclass, not {hook!r}.")
        if any(type(other) is type(hook) for other in self.hooks):
            name = type(hook).__name__
            warnings.warn(f"The engine has a {name} already; this one is not added.", stacklevel=3)
        else:
            self._set((*self.hooks, hook))

    def remove(self, hook: BaseOpHook | type[BaseOpHook]) -> None:
        rest = tuple(other for other in self.hooks if other is not hook and type(other) is not hook)
        if len(rest) == len(self.hooks):
            warnings.warn(f"{hook!r} is not one of the engine's ophooks.", stacklevel=3)
        self._set(rest)

    def _set(self, hooks: tuple[BaseOpHook, ...]) -> None:
        self.hooks = hooks
        events = "pre_bwd_exec", "post_bwd_exec"
        self._follows_backward = any(overrides(h, BaseOpHook, e) for h in hooks for e in events)
        while self._stops:
            self._stops.pop()()
        if hooks:
            self._stops = [observe(module, self) for module in observable(self._model)]

    @never_compiled
    def enter(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if autograd.running_backward() is None:
            self.close_backward()  # first, or those events would fall inside this call's pair
        hooks = self.hooks
        for index, hook in enumerate(hooks):
            try:
                hook.pre_fwd_exec(module, *args)
            except BaseException:
                _tell(hooks[:index], "post_fwd_exec", module, None)
                raise
        self._backward.enter(module)

    @never_compiled
    def leave(self, module: nn.Module, output: Any) -> None:
        self._backward.leave(output if self._follows_backward else None)
        _tell(self.hooks, "post_fwd_exec", module, output)

    def close_backward(self) -> None:
        self._backward.close()

"""Observe a module's calls without putting hooks on it.

Forward hooks travel with copies and pickles, switch off the fused path of TransformerEncoderLayer,
miss a KeyboardInterrupt and are traced by torch.compile. The slot that `Module.compile` fills has
none of these faults: `__call__` goes through it, and torch leaves it out of a module's state.
"""

import sys
import weakref
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, Protocol, TypeVar

import torch
from torch import nn
from torch._C._dynamo import eval_frame
from torch.compiler import is_dynamo_compiling

from minitrain.engine.wrappers import COMPILED

Function = TypeVar("Function", bound=Callable[..., Any])
_SLOT = "_compiled_call_impl"
# `torch.jit.script`, in the releases that have it, would fail on a module with this slot filled.
getattr(sys.modules.get("torch.jit._recursive"), "ignored_attributes", []).append(_SLOT)


def never_compiled(function: Function, *, callees: bool = True) -> Function:
    """Keep torch.compile off a function that runs between compiled frames, at no cost per call."""
    action = eval_frame._FrameAction
    strategy = eval_frame._FrameExecStrategy(
        action.SKIP, action.SKIP if callees else action.DEFAULT
    )
    eval_frame.set_code_exec_strategy(function.__code__, strategy)
    return function


class Observer(Protocol):
    """Both methods must be `never_compiled`."""

    def enter(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None: ...
    def leave(self, module: nn.Module, output: Any) -> None: ...


class _Interceptor:
    def __init__(self, module: nn.Module) -> None:
        self.module: Callable[[], Any] = weakref.ref(module)
        self.compiled = vars(module).get(_SLOT)
        self.observers: tuple[Observer, ...] = ()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module = self.module()
        call = self.compiled or module._call_impl
        if is_dynamo_compiling():
            return call(*args, **kwargs)
        # nn.DataParallel's replicas share the slot with the original, so only the caller knows.
        caller = sys._getframe(1).f_locals.get("self", module)
        if caller is not module:
            return caller._call_impl(*args, **kwargs)
        entered: list[Observer] = []
        output = None
        try:
            for observer in self.observers:
                observer.enter(module, args, kwargs)
                entered.append(observer)
            output = call(*args, **kwargs)
            return output
        finally:
            try:
                while entered:
                    entered.pop().leave(module, output)
            finally:  # an ophook has raised, and the profiler must still see the call end
                while entered:
                    entered.pop().leave(module, output)

    never_compiled(__call__, callees=False)

    def __reduce__(self) -> tuple[Any, ...]:
        # Recurrent and parametrized modules copy their whole __dict__; the copy gets None here.
        return type(None), ()


def observe(module: nn.Module, observer: Observer) -> Callable[[], None]:
    """Tell `observer` of each call of `module`, until the returned function is called."""
    current = vars(module).get(_SLOT)
    interceptor = current if isinstance(current, _Interceptor) else _Interceptor(module)
    vars(module)[_SLOT] = interceptor
    interceptor.observers += (observer,)
    placed = weakref.ref(interceptor)  # what it has compiled holds the module

    def stop() -> None:
        if (own := placed()) is None:
            return
        own.observers = tuple(o for o in own.observers if o is not observer)
        slots = getattr(own.module(), "__dict__", {})  # held, it would keep the weights
        compiled = own.compiled
        if not own.observers and slots.get(_SLOT) is own:
            del slots[_SLOT]
            if compiled is not None:
                slots[_SLOT] = compiled

    return stop


def compile_in_place(model: nn.Module) -> None:
    model.compile()
    if type(model).forward.__module__.startswith("torch."):
        # torch.compile never starts at one of torch's own frames, such as Sequential's.
        vars(model)[_SLOT] = torch.compile(
            lambda *args, **kwargs: model._call_impl(*args, **kwargs)
        )


def is_module_call(frame: FrameType) -> bool:
    """If so, its `self` is the module."""
    return frame.f_code.co_name == "_wrapped_call_impl"


def is_compiled(module: nn.Module) -> bool:
    slot = vars(module).get(_SLOT)
    compiled = slot.compiled if isinstance(slot, _Interceptor) else slot
    return compiled is not None or COMPILED in module._modules


def observable(model: nn.Module) -> Iterator[nn.Module]:
    """Each module once, apart from those inside a compiled one, whose calls no longer exist."""
    inside: set[nn.Module] = set()
    for module in model.modules():
        if module not in inside:
            yield module
            if is_compiled(module):
                inside.update(module.modules())

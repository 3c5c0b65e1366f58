"""The names that a config's `type` can refer to."""

import os
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar, overload

__all__ = ["DATASETS", "HOOKS", "MODELS", "OPHOOKS", "SCHEDULES"]

Factory = TypeVar("Factory", bound=Callable[..., Any])


def _file_of(module: str) -> str:
    """A file of a package may be run under its stem too."""
    file = getattr(sys.modules.get(module), "__file__", None)
    return os.path.realpath(file) if file else module


class Registry(Mapping[str, Callable[..., Any]]):
    """Classes and functions of one kind, by name."""

    def __init__(self, kind: str) -> None:
        self.kind = kind
        self._factories: dict[str, Callable[..., Any]] = {}

    @overload
    def register_module(self, factory: Factory, *, name: str | None = None) -> Factory: ...
    @overload
    def register_module(self, *, name: str | None = None) -> Callable[[Factory], Factory]: ...
    def register_module(self, factory: Any = None, *, name: str | None = None) -> Any:
        """Decorate a class or function, with or without parentheses, to name it in configs."""
        if factory is None:
            return lambda factory: self.register_module(factory, name=name)
        if not callable(factory):
            raise TypeError(f"Only a class or a function can be registered, not {factory!r}.")
        name = name or factory.__name__
        taken = self._factories.get(name, factory).__module__
        # A module may be run twice, as in a notebook, and a user's name outranks a built-in one.
        if _file_of(taken) != _file_of(factory.__module__) and not taken.startswith("minitrain."):
            if factory.__module__.startswith("minitrain."):
                return factory
            raise ValueError(
                f"{taken} has registered a {self.kind} named {name} already. "
                "Choose another with register_module(name=...)."
            )
        self._factories[name] = factory
        return factory

    def unregister(self, name: str) -> None:
        del self._factories[name]

    def __getitem__(self, name: str) -> Callable[..., Any]:
        return self._factories[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._factories)

    def __len__(self) -> int:
        return len(self._factories)


HOOKS = Registry("hook")
OPHOOKS = Registry("ophook")
SCHEDULES = Registry("schedule")
MODELS = Registry("model")
DATASETS = Registry("dataset")

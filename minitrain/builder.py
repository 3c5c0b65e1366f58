"""The one rule that builds everything: `type` names a class or function, the rest are arguments."""

import inspect
import re
import traceback
import warnings
from collections.abc import Callable, Mapping
from functools import partial, update_wrapper
from inspect import Parameter
from pathlib import Path
from typing import Any

import torch

from minitrain import zoo  # noqa: F401 (registers its models and data sets)
from minitrain.errors import did_you_mean
from minitrain.imports import import_module, run_imports
from minitrain.profiler.capture.source import is_own_code
from minitrain.registry import DATASETS, HOOKS, MODELS, OPHOOKS, SCHEDULES, Registry
from minitrain.yaml_file import Document, Key

_REGISTRIES = (MODELS, DATASETS, HOOKS, OPHOOKS, SCHEDULES)
_TORCH = {
    name: value
    for module in (torch.nn, torch.optim, torch.optim.lr_scheduler)
    for name, value in vars(module).items()
    if isinstance(value, type) and not name.startswith("_")
}
# What a library raises at a wrong argument. Anything else, such as out of memory, is no typo.
_REFUSALS = (
    *(TypeError, ValueError, LookupError, ArithmeticError),
    *(OSError, AssertionError, ImportError, RuntimeError),
)
_FIRST = {torch.optim.Optimizer: "params", torch.optim.lr_scheduler.LRScheduler: "optimizer"}
_NOT_A_TENSOR = "is a list: for a tensor, write {type: torch.tensor, data: [1.0, 2.0]}"
_NUMBER = r"[-+]?[\d.]+([eE][-+]?\d+)?"
# Python's spellings, which YAML reads as text, and what to write for each.
_SPELLINGS = {
    "None": "null",
    rf"\(?{_NUMBER}(, ?{_NUMBER})+\)?": "a list as [1, 2] and a decimal as 0.5",
}


def _parameters(factory: Callable[..., Any], inner: bool = True) -> Mapping[str, Parameter] | None:
    try:
        return inspect.signature(factory, follow_wrapped=inner).parameters
    except (TypeError, ValueError):  # written in C
        return None


def _slips(spec: dict[str, Any], spellings: dict[str, str]) -> dict[str, str]:
    return {
        name: f"is the text {text!r}: write {right}"
        for name, text in spec.items()
        for pattern, right in spellings.items()
        if isinstance(text, str) and re.fullmatch(pattern, text)
    }


def loss_arguments(factory: Callable[..., Any], spec: dict[str, Any]) -> tuple[str, ...]:
    """A loss function's output and label, which `spec` leaves open. A factory has none left."""
    parameters = (_parameters(factory) or {}).values()
    own = [p for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
    unset = [p for p in own if p.default is p.empty and p.name not in spec]
    function = inspect.isfunction(getattr(factory, "func", factory)) and "args" not in spec
    return tuple(p.name for p in unset) if function and len(unset) == 2 and unset == own[:2] else ()


def makes_a_function(factory: Callable[..., Any]) -> bool:
    """Whether it is a class that needs no argument, and whose instances are to be called."""
    calls = isinstance(factory, type) and any("__call__" in vars(own) for own in factory.__mro__)
    parameters = (_parameters(factory) or {}).values() if calls else ()
    return calls and all(p.default is not p.empty or p.kind is p.VAR_KEYWORD for p in parameters)


def _wanted(factory: Any, parameters: Mapping[str, Parameter], positional: list[Any]) -> list[str]:
    """The names that it takes. A subclass's `*args` and `**kwargs` stand for its parent's first."""
    kinds = [p.kind for p in parameters.values()]
    hands_on = kinds and (kinds[0], kinds[-1]) == (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
    if hands_on and isinstance(factory, type) and not positional:
        return [*parameters, *(name for kind, name in _FIRST.items() if issubclass(factory, kind))]
    return [*parameters]


class Builder:
    """`given` holds what the launcher supplies, such as `optimizer`, to whatever asks by name."""

    def __init__(self, document: Document, imports: list[str]) -> None:
        self._document, self._modules = document, run_imports(document, imports)

    def _warn(self, key: Key, problem: str) -> None:
        warnings.warn(str(self._document.error(key, problem)), stacklevel=1)

    def resolve(self, name: Any, key: Key, registry: Registry | None = None) -> Callable[..., Any]:
        if not isinstance(name, str):
            raise self._document.error(key, "must name a class or a function.")
        known: dict[str, Any] = dict(_TORCH)
        for source in (*_REGISTRIES, registry):
            known.update(source or ())
        if name in known:
            return known[name]
        first, *rest = name.split(".")
        found: Any = import_module(first) if rest else None
        if found is None:
            hint = did_you_mean(name, known) or " Register it, in a file listed under imports."
            hint = f" No module {first} is installed, or listed under imports." if rest else hint
            raise self._document.error(key, f": {name} is not known.{hint}")
        for depth, part in enumerate(rest, 1):
            path = ".".join([first, *rest[:depth]])
            inner = getattr(found, part, None)
            # A package may export a function under the name of the module that it is from.
            if inner is None or (depth < len(rest) and not hasattr(inner, rest[depth])):
                inner = import_module(path) or inner
            if inner is None:
                raise self._document.error(
                    key, f": {path} is not known.{did_you_mean(part, dir(found))}"
                )
            found = inner
        if not callable(found):
            raise self._document.error(key, f": {name} is not a class or a function.")
        return found

    def check(
        self, value: Any, key: Key, registry: Registry | None, given: tuple[str, ...]
    ) -> None:
        """Find unknown types and arguments, without building anything."""
        if isinstance(value, list):
            for index, item in enumerate(value):
                self.check(item, (*key, index), registry, given)
        elif isinstance(value, dict):
            if "type" in value:
                factory = self.resolve(value["type"], (*key, "type"), registry)
                self._warn_if_passed_over(value["type"], factory, (*key, "type"))
                self._check_arguments(factory, value, key, given)
            for name, item in value.items():
                self.check(item, (*key, name), registry, given)

    def _warn_if_passed_over(self, name: str, factory: Callable[..., Any], key: Key) -> None:
        for module in self._modules:
            own = vars(module).get(name, factory)
            if own is not factory and getattr(own, "__module__", None) == module.__name__:
                meant = f"For your own, write {module.__name__}.{name}."
                self._warn(key, f": {name} is the one in {factory.__module__}. {meant}")

    def _check_arguments(
        self, factory: Callable[..., Any], spec: dict[str, Any], key: Key, given: tuple[str, ...]
    ) -> None:
        parameters = _parameters(factory)
        if parameters is None:
            return
        named = [
            n for n, p in parameters.items() if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)
        ]
        # A decorator may take more than the function that it wraps, as Hugging Face's configs do.
        outermost = _parameters(factory, inner=False) or {}
        open_ended = any(
            p.kind is p.VAR_KEYWORD for p in (*parameters.values(), *outermost.values())
        )
        for name in spec:
            if not open_ended and name not in (*named, *given, "type", "args"):
                takes = ", ".join(own for own in named if own not in given) or "none"
                hint = did_you_mean(str(name), named) or f" It takes: {takes}."
                if (*key, name) == ("lr_scheduler", "by_epoch"):
                    hint = " Give both to LRSchedulerHook, in trainer.hooks."
                raise self._document.error(
                    (*key, name), f"is not an argument of {spec['type']}.{hint}"
                )
        args = spec.get("args", [])
        if isinstance(args, dict) and "type" not in args and args and "args" not in named:
            way = "Write named arguments beside type."
            raise self._document.error((*key, "args"), f"is a list of positional ones. {way}")
        positional = len(args) if isinstance(args, list) else 0
        positional += bool(named) and named[0] in given
        for name in named[positional:]:
            if parameters[name].default is Parameter.empty and name not in (*spec, *given):
                raise self._document.error((*key, name), f"is required by {spec['type']}.")

    def build(self, value: Any, key: Key, registry: Registry | None = None, **given: Any) -> Any:
        if isinstance(value, list):
            return [self.build(v, (*key, i), registry, **given) for i, v in enumerate(value)]
        if not isinstance(value, dict):
            return self._beside_config(value) if key[-1] == "path" else value
        kwargs = {
            name: self.build(item, (*key, name), registry, **given)
            for name, item in value.items()
            if name != "type"
        }
        if "type" not in value:
            return kwargs
        factory = self.resolve(value["type"], (*key, "type"), registry)
        parameters = _parameters(factory) or {}
        args = parameters.get("args")
        by_name = args is not None and args.kind is not args.VAR_POSITIONAL
        positional = [] if by_name else kwargs.pop("args", [])
        wanted = _wanted(factory, parameters, positional)
        kwargs = {name: given[name] for name in wanted if name in given} | kwargs
        if positional and (first := next(iter(parameters), None)) in given:
            positional = [kwargs.pop(first), *positional]
        try:
            built = factory(*positional, **kwargs)
        except Exception as error:
            # Hugging Face's configs raise a class of their own, from the real error.
            cause = error if isinstance(error, _REFUSALS) else error.__cause__
            frames = traceback.extract_tb(error.__traceback__)
            own = any(is_own_code(frame.filename) for frame in frames)
            if own or not isinstance(cause, _REFUSALS) or isinstance(cause, torch.OutOfMemoryError):
                raise
            reason = str(cause).strip().partition("\n")[0]
            slips = _slips(value, _SPELLINGS | {_NUMBER: "a number with no quotes"})
            if "Tensor" in reason:
                lists = (n for n, own in value.items() if n != "args" and type(own) is list)
                slips |= dict.fromkeys(lists, _NOT_A_TENSOR)
            reason += "".join(f". {name} {slip}" for name, slip in slips.items())
            raise self._document.error(key, f": {value['type']} refused: {reason}") from error
        for name, slip in _slips(value, _SPELLINGS).items():
            self._warn((*key, name), f"{slip}, if that is what you mean.")
        return built

    def bind(self, spec: dict[str, Any], key: Key) -> Callable[..., Any]:
        """A function that is to be called later, with its other arguments."""
        function = self.resolve(spec["type"], (*key, "type"))
        options = self.build({name: spec[name] for name in spec if name != "type"}, key)
        of_torch = getattr(function, "__module__", "") == "torch.nn.functional"
        if of_torch and type(options.get("weight")) is list:
            raise self._document.error((*key, "weight"), f"{_NOT_A_TENSOR}.")
        # With its attributes, such as `reduction`.
        return update_wrapper(partial(function, **options), function) if options else function

    def _beside_config(self, path: Any) -> Any:
        """A `path` that is not in the working directory may be relative to the config."""
        if not isinstance(path, str) or Path(path).exists():
            return path
        beside = self._document.path.parent / path
        return str(beside) if beside.exists() else path

"""The one rule that builds everything: `type` names a class or function, the rest are arguments."""

import importlib
import importlib.util
import inspect
import re
import sys
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from minitrain import zoo  # noqa: F401 (registers its models and data sets)
from minitrain.errors import did_you_mean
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
_REFUSALS = (TypeError, ValueError, OSError, AssertionError, KeyError, ImportError, RuntimeError)


def run_imports(document: Document, names: list[str]) -> None:
    folder = document.path.parent.absolute()
    for index, name in enumerate(names):
        path = folder / Path(name.replace("\\", "/")).expanduser()
        for root in (path.parent if name.endswith(".py") else folder, Path.cwd()):
            if str(root) not in sys.path:
                sys.path.append(str(root))  # for its neighbours, and for spawned loader workers
        if name.endswith(".py"):
            _import_file(path.resolve(), document, ("imports", index))
        elif _import_module(name) is None:
            raise document.error(("imports", index), f": there is no module named {name}.")


def _import_file(path: Path, document: Document, key: Key) -> None:
    if not path.is_file():
        raise document.error(key, f": {path} does not exist. Paths are relative to the config.")
    if path.stem in sys.modules:
        other = getattr(sys.modules[path.stem], "__file__", None)
        if other == str(path):
            return
        if other is None or not is_own_code(other):
            raise document.error(key, f": a library is named {path.stem} too. Rename the file.")
    spec = importlib.util.spec_from_file_location(path.stem, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[path.stem] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)


def _import_module(name: str) -> Any:
    """None if there is no such module. An error inside one that exists is raised."""
    if not all(part.isidentifier() for part in name.split(".")):
        return None
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        return None


def _parameters(factory: Callable[..., Any]) -> Mapping[str, inspect.Parameter] | None:
    try:
        return inspect.signature(factory).parameters
    except (TypeError, ValueError):  # written in C
        return None


class Builder:
    """`given` holds what the launcher supplies, such as `optimizer`, to whatever asks by name."""

    def __init__(self, document: Document) -> None:
        self._document = document

    def resolve(self, name: Any, key: Key, registry: Registry | None = None) -> Callable[..., Any]:
        if not isinstance(name, str):
            raise self._document.error(key, "must name a class or a function.")
        known: dict[str, Any] = dict(_TORCH)
        for source in (*_REGISTRIES, registry):
            known.update(source or ())
        if name in known:
            return known[name]
        first, *rest = name.split(".")
        found = _import_module(first) if rest else None
        if found is None:
            hint = did_you_mean(name, known) or " Register it, in a file listed under imports."
            hint = f" No module {first} is installed, or listed under imports." if rest else hint
            raise self._document.error(key, f": {name} is not known.{hint}")
        for depth, part in enumerate(rest, 1):
            path = ".".join([first, *rest[:depth]])
            inner = getattr(found, part, None) or _import_module(path)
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
                self._check_arguments(factory, value, key, given)
            for name, item in value.items():
                self.check(item, (*key, name), registry, given)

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
        outermost = inspect.signature(factory, follow_wrapped=False).parameters
        open_ended = any(
            p.kind is p.VAR_KEYWORD for p in (*parameters.values(), *outermost.values())
        )
        for name in spec:
            if not open_ended and name not in (*named, *given, "type", "args"):
                takes = ", ".join(own for own in named if own not in given) or "none"
                hint = did_you_mean(str(name), named) or f" It takes: {takes}."
                raise self._document.error(
                    (*key, name), f"is not an argument of {spec['type']}.{hint}"
                )
        positional = len(spec["args"]) if isinstance(spec.get("args"), list) else 0
        for name in named[positional:]:
            if parameters[name].default is inspect.Parameter.empty and name not in (*spec, *given):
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
        kwargs = {name: item for name, item in given.items() if name in parameters} | kwargs
        try:
            return factory(*positional, **kwargs)
        except _REFUSALS as error:
            frames = traceback.extract_tb(error.__traceback__)
            own = any(is_own_code(frame.filename) for frame in frames)
            if own or isinstance(error, torch.OutOfMemoryError):
                raise
            reason = str(error).strip().partition("\n")[0]
            for name, item in value.items():
                if isinstance(item, str) and re.fullmatch(r"[-+]?[\d.,]+([eE][-+]?\d+)?", item):
                    reason += f". {name} is the text {item!r}: write a number with no quotes"
            raise self._document.error(key, f": {value['type']} refused: {reason}") from error

    def _beside_config(self, path: Any) -> Any:
        """A `path` that is not in the working directory may be relative to the config."""
        if not isinstance(path, str) or Path(path).exists():
            return path
        beside = self._document.path.parent / path
        return str(beside) if beside.exists() else path

"""Run a config's `imports`, the user's own code."""

import importlib
import importlib.util
import os
import sys
import warnings
from pathlib import Path
from types import ModuleType

from minitrain.profiler.capture.source import is_own_code
from minitrain.yaml_file import Document, Key


def run_imports(document: Document, names: list[str]) -> list[ModuleType]:
    folder, modules, folders = document.path.parent.absolute(), [], set()
    for index, name in enumerate(names):
        path = folder / os.path.expanduser(name.replace("\\", "/"))
        own = path.parent if name.endswith(".py") else folder
        folders.add(own)
        for root in (own, Path.cwd()):
            if str(root) not in sys.path:
                sys.path.append(str(root))  # for its neighbours, and for spawned loader workers
        if name.endswith(".py"):
            modules.append(_import_file(path.resolve(), document, ("imports", index)))
        elif module := import_module(name):
            modules.append(module)
        else:
            raise document.error(("imports", index), f": there is no module named {name}.")
    for path in sorted(path for own in folders for path in own.glob("*.py")):
        _warn_if_hidden(path)
    return modules


def _warn_if_hidden(path: Path) -> None:
    """Python has one module of each name, whichever folder asks for it."""
    other = getattr(sys.modules.get(path.stem), "__file__", None)
    mine = other and path.stem != "__main__" and is_own_code(other)
    if mine and Path(str(other)).resolve() != path.resolve():
        text = f"The module {path.stem} is {other}, and not {path}. Rename one of them."
        warnings.warn(text, stacklevel=1)


def _import_file(path: Path, document: Document, key: Key) -> ModuleType:
    if not path.is_file():
        raise document.error(key, f": {path} does not exist. Paths are relative to the config.")
    if path.stem in sys.modules:
        other = getattr(sys.modules[path.stem], "__file__", None)
        if other and Path(other).resolve() == path:
            return sys.modules[path.stem]
        if other is None or not is_own_code(other):
            raise document.error(key, f": a library is named {path.stem} too. Rename the file.")
    spec = importlib.util.spec_from_file_location(path.stem, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[path.stem] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except ModuleNotFoundError as error:
        if path.parent.name == path.stem and str(error.name).startswith(f"{path.stem}."):
            way = f"List it as {path.stem}.{path.stem}."
            raise document.error(key, f": {path.name} hides its own package. {way}") from None
        raise
    return module


def import_module(name: str) -> ModuleType | None:
    """None if there is no such module. An error inside one that exists is raised."""
    if not all(part.isidentifier() for part in name.split(".")):
        return None
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        return None

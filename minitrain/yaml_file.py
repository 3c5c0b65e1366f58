"""Read a YAML config as people type it, and remember the line of each key."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

import yaml

from minitrain.errors import UsageError, cannot_read

MAX_BYTES = 2**17
MAX_VALUES = 20_000  # after aliases are expanded
MAX_DEPTH = 40

Key = tuple[str | int, ...]
_TAG = "tag:yaml.org,2002:"
_FOLDER = "log_dir"  # text as it was typed, even if that is 2024_01_15, 007 or 1e-3
# YAML 1.2's scalars. PyYAML's own read 1e-3 as text, 010 as eight and 1:30 as ninety.
_NUMBERS = {
    "int": r"[-+]?\d[\d_]*$",
    "float": r"[-+]?(\d[\d_]*\.?\d*|\.\d+)([eE][-+]?\d+)?$|[-+]?\.(inf|Inf|INF)$",
}


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {  # type: ignore[misc]
        first: [pair for pair in pairs if pair[0].endswith(("bool", "null", "merge"))]
        for first, pairs in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }


class _Dumper(yaml.SafeDumper):
    """Quotes the text that either this reader or PyYAML's own would take for a number."""


for _kind, _pattern in _NUMBERS.items():
    for _class in (_Loader, _Dumper):
        _class.add_implicit_resolver(_TAG + _kind, re.compile(_pattern), list("-+.0123456789"))
_Loader.add_constructor(_TAG + "int", lambda _, node: int(node.value.replace("_", "")))


def dotted(key: Key) -> str:
    return ".".join(map(str, key))


@dataclass
class Document:
    path: Path
    values: dict[str, Any] = field(default_factory=dict)
    places: dict[Key, str] = field(default_factory=dict)

    def error(self, key: Key, problem: str) -> UsageError:
        """An error about `key`, at its line or at that of the nearest section around it."""
        around = (key[:length] for length in range(len(key), 0, -1))
        place = next((self.places[own] for own in around if own in self.places), self.path)
        return UsageError(f"{place}: {dotted(key)}{' ' * (problem[0] != ':')}{problem}")

    def text(self) -> str:
        return yaml.dump(self.values, Dumper=_Dumper, sort_keys=False)

    def override(self, assignment: str) -> None:
        """Apply `key.path=value` from the command line."""
        name, equals, text = assignment.partition("=")
        parts = name.strip().split(".")
        if not equals or not all(parts):
            raise UsageError(f"{assignment!r} is not an override. Write key.path=value.")
        value = _parse(text, f"the override {name}", {})
        if parts == [_FOLDER] and type(value) in (int, float):
            value = text.strip()
        node: Any = self.values
        key: Key = ()
        for depth, part in enumerate(parts, 1):
            index: str | int = part
            numbers = range(len(node)) if isinstance(node, list) else node
            if isinstance(node, list | dict) and part.isdecimal() and int(part) in numbers:
                index = int(part)
            elif not isinstance(node, dict):
                raise UsageError(f"command line: {dotted(key)} has no entry {part}.")
            key += (index,)
            old = node.get(index) if isinstance(node, dict) else node[index]
            old = {"type": old} if isinstance(old, str) else old  # a bare name may gain arguments
            # Copied, since an alias may share this section with another.
            new = {} if old is None else old.copy() if isinstance(old, dict | list) else old
            node[index] = node = value if depth == len(parts) else new
            self.places.setdefault(key, "command line")
        self.places = {own: at for own, at in self.places.items() if own[: len(key)] != key}
        self.places[key] = "command line"


def read_document(path: Path) -> Document:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise cannot_read(f"the config {path}", error) from None
    if len(content) > MAX_BYTES:
        raise UsageError(f"{path} is too large for a config: the limit is {MAX_BYTES // 1024} KiB.")
    document = Document(path)
    values = _parse(content, str(path), document.places)
    if not isinstance(values, dict):
        problem = "is empty" if values is None else "is not a mapping of settings"
        raise UsageError(f"{path} {problem}. A config needs model, optimizer and data.train.")
    document.values = values
    return document


def _parse(content: str | bytes, name: str, places: dict[Key, str]) -> Any:
    try:
        loader = _Loader(content)
        root = loader.get_single_node()
        if root is None:
            return None
        _inspect(root, name, places)
        return loader.construct_document(root)
    except UsageError:
        raise
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        problem = ", ".join(filter(None, (error.context, error.problem)))
        if "'\\t'" in problem:
            problem = "YAML does not allow a tab here. Use spaces"
        raise UsageError(f"{name}:{mark.line + 1 if mark else 1}: {problem}.") from None
    except yaml.reader.ReaderError as error:
        raise UsageError(f"{name} is not UTF-8 text: {error.reason}. Save it as UTF-8.") from None
    except RecursionError:
        raise UsageError(f"{name} is nested deeper than the limit of {MAX_DEPTH} levels.") from None
    except ValueError as error:
        raise UsageError(f"{name}: {error}") from None


def _inspect(root: yaml.Node, name: str, places: dict[Key, str]) -> None:
    """Note each key's line, and refuse duplicate keys and aliases that multiply without end."""
    pending: list[tuple[Key, yaml.Node]] = [((), root)]
    count = 0
    while pending:
        key, node = pending.pop()
        count += 1
        if count + len(pending) > MAX_VALUES or len(key) > MAX_DEPTH:
            raise UsageError(
                f"{name} is too large once its aliases are expanded: the limit is "
                f"{MAX_VALUES:,} values and {MAX_DEPTH} levels."
            )
        if isinstance(node, yaml.SequenceNode):
            for index, item in enumerate(node.value):
                places[(*key, index)] = f"{name}:{item.start_mark.line + 1}"
                pending.append(((*key, index), item))
        elif isinstance(node, yaml.MappingNode):
            lines: dict[str, int] = {}
            for index, (own, value) in enumerate(node.value):
                line, word = own.start_mark.line + 1, own.value
                if not isinstance(own, yaml.ScalarNode):
                    raise UsageError(f"{name}:{line}: a key must be a plain word.")
                if word in lines and word != "<<":
                    raise UsageError(
                        f"{name}:{line}: {dotted((*key, word))} is a duplicate key: it is set on "
                        f"line {lines[word]} too. Keep one."
                    )
                lines[word], places[(*key, word)] = line, f"{name}:{line}"
                pending.append(((*key, word), value))
                if (*key, word) == (_FOLDER,) and value.tag.removeprefix(_TAG) in _NUMBERS:
                    node.value[index] = own, yaml.ScalarNode(_TAG + "str", value.value)

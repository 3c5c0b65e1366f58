"""Mistakes that the user can correct, and how they are worded."""

import contextlib
import difflib
import inspect
import os
import warnings
from collections.abc import Iterable, Iterator
from types import CodeType


class UsageError(ValueError):
    """A mistake in a config, flag or path. The command prints it alone and exits with 2."""


class NewerFormat(UsageError):
    """A run or a checkpoint from a later release."""


def check_format(path: object, found: int, known: int) -> None:
    if found > known:
        raise NewerFormat(
            f"{path} has format {found}, and this minitrain reads up to {known}. "
            "Upgrade to a newer minitrain to open it."
        )


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence, with a leading space, that offers the nearest choice; empty if none is near."""
    by_lower = {choice.lower(): choice for choice in choices}
    near = difflib.get_close_matches(word.lower(), by_lower, n=1)
    return f" Did you mean {by_lower[near[0]]}?" if near else ""


def _names_in(codes: Iterable[CodeType]) -> Iterator[str]:
    for code in codes:
        yield from code.co_names
        yield from _names_in(own for own in code.co_consts if isinstance(own, CodeType))


def warn_of_unknown_events(hook: object, base: type, prefixes: tuple[str, ...]) -> None:
    """A method that is named like an event of `base`, but is none, would do nothing in silence."""
    members = [item for kind in type(hook).__mro__ for item in vars(kind).items()]
    methods = [(name, own) for name, own in members if inspect.isfunction(own)]
    codes = (getattr(inspect.unwrap(own), "__code__", own.__code__) for _, own in methods)
    known = {*vars(base), *_names_in(codes)}  # what it calls itself is a helper
    events = [name for name in vars(base) if name.startswith(prefixes)]
    for name, _ in methods:
        if name.startswith(prefixes) and name not in known:
            text = f"{type(hook).__name__}.{name} is no event, so minitrain never calls it."
            warnings.warn(f"{text}{did_you_mean(name, events)}", stacklevel=1)


def as_typed(path: str) -> str:
    """A path without the working folder before it."""
    with contextlib.suppress(OSError):  # that folder has been deleted
        return path.removeprefix(os.getcwd() + os.sep)
    return path


def encodable(text: str) -> str:
    """A file's name may hold bytes that are not Unicode. They are spelt out."""
    return text.encode(errors="backslashreplace").decode()


def plain(text: str) -> str:
    """Users' text, with what would steer a terminal spelt out."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)

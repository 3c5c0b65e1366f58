"""Which events a hook's methods answer, for ophooks and trainer hooks alike."""

import inspect
import re
import warnings
from collections.abc import Iterable, Iterator
from types import CodeType

from minitrain.errors import did_you_mean

_OTHER_WORDS = {
    "^on_(.*)_end$": r"after_\1",
    "^on_(.*)_(start|begin)$": r"before_\1",
    "_(validation|val)": "_test",
    "_(step|batch)$": "_iter",
    "^(before|after)_(iter|epoch)$": r"\1_train_\2",
}


def overrides(hook: object, base: type, event: str) -> bool:
    return getattr(getattr(hook, event), "__func__", None) is not getattr(base, event)


def _names_in(codes: Iterable[CodeType]) -> Iterator[str]:
    for code in codes:
        yield from code.co_names
        yield from _names_in(own for own in code.co_consts if isinstance(own, CodeType))


def _in_our_words(name: str) -> str:
    """Another framework's `on_train_end` is spelt most like `before_train_iter`."""
    for theirs, ours in _OTHER_WORDS.items():
        name = re.sub(theirs, ours, name)
    return name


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
            meant = own if (own := _in_our_words(name)) in events else name
            warnings.warn(f"{text}{did_you_mean(meant, events)}", stacklevel=1)

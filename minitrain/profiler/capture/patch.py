"""Wrap one of torch's functions for a while, where it offers no hook."""

from collections.abc import Callable
from typing import Any


def patch(owner: Any, name: str, wrap: Callable[[Any], Any]) -> Callable[[], None]:
    """Replace `owner.name` with `wrap(owner.name)`, until the returned function is called."""
    original = getattr(owner, name)
    wrapper = wrap(original)
    setattr(owner, name, wrapper)

    def undo() -> None:
        if getattr(owner, name) is wrapper:  # or someone has wrapped ours, and still calls it
            setattr(owner, name, original)

    return undo

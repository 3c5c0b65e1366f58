"""Mistakes that the user can correct, and how they are worded."""

import difflib
from collections.abc import Iterable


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


def cannot_read(path: object, error: OSError) -> UsageError:
    return UsageError(f"Cannot read {path}: {error.strerror}.")


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence, with a leading space, that offers the nearest choice; empty if none is near."""
    by_lower = {choice.lower(): choice for choice in choices}
    near = difflib.get_close_matches(word.lower(), by_lower, n=1)
    return f" Did you mean {by_lower[near[0]]}?" if near else ""

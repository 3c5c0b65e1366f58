"""Users' paths and text, made fit to print."""

import contextlib
import os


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

"""The file that a command's `-o` names."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from minitrain.errors import UsageError


@contextlib.contextmanager
def create(path: str) -> Iterator[BinaryIO]:
    """A file that takes the place of the old one only once it is whole."""
    try:
        if os.path.exists(path) and not os.path.isfile(path):  # such as /dev/stdout
            with open(path, "wb") as file:
                yield file
            return
        final = Path(os.path.realpath(path))
        final.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".minitrain-", dir=final.parent) as folder:
            draft = Path(folder, final.name)
            with draft.open("wb") as file:
                yield file
            if final.exists():
                shutil.copymode(final, draft)
            draft.replace(final)
    except (OSError, RuntimeError) as error:
        cause = error if isinstance(error, OSError) else error.__context__  # torch.save wraps it
        if not isinstance(cause, OSError) or isinstance(cause, BrokenPipeError):
            raise
        raise UsageError(f"Cannot write {path}: {cause.strerror}.") from None

"""The file that a command's `-o` names."""

import contextlib
import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from minitrain.errors import UsageError


@contextlib.contextmanager
def create(path: str) -> Iterator[BinaryIO]:
    """A file that takes the place of the old one only once it is whole."""
    try:
        final = Path(os.path.expanduser(path))
        final.parent.mkdir(parents=True, exist_ok=True)
        if os.path.lexists(final) and not _replaceable(final):
            with final.open("wb") as file:
                yield file
            return
        with tempfile.TemporaryDirectory(prefix=".minitrain-", dir=final.parent) as folder:
            draft = Path(folder, final.name)
            with draft.open("wb") as file:
                yield file
            with contextlib.suppress(OSError):  # there is no old one, or the mount has no modes
                shutil.copymode(final, draft)
            draft.replace(final)
    except (OSError, RuntimeError) as error:
        cause = error if isinstance(error, OSError) else error.__context__  # torch.save wraps it
        if not isinstance(cause, OSError) or isinstance(cause, BrokenPipeError):
            raise
        raise UsageError(f"Cannot write {path}: {cause.strerror}.") from None


def _replaceable(path: Path) -> bool:
    """A link, a device such as /dev/stdout, or a protected file has to be opened where it is."""
    facts = path.lstat()
    allowed = os.access(path, os.W_OK) and os.access(path.parent, os.W_OK)
    return allowed and stat.S_ISREG(facts.st_mode) and facts.st_nlink == 1

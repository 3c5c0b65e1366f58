"""A checkpoint on disk, where it appears whole or not at all. See docs/run-format.md."""

import contextlib
import errno
import json
import os
import pickle
import shutil
import time
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import torch

from minitrain.engine import parallel
from minitrain.errors import UsageError, cannot_read, check_format
from minitrain.profiler.capture.out_of_memory import is_out_of_memory
from minitrain.profiler.run.folder import CHECKPOINTS
from minitrain.trainer import plain_state

FORMAT = 1
MANIFEST = "checkpoint.json"
_TRASH = ".discarded"
_SHORT_WRITE = "unexpected pos"  # torch.save's own error, after the one that its file raised


@contextlib.contextmanager
def _dcp() -> Iterator[Any]:
    import torch.distributed.checkpoint as dcp  # slow to import, and most runs never need it

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
        yield dcp


@contextlib.contextmanager
def reading(path: Path, to_export: bool = False) -> Iterator[Any]:
    with _dcp() as dcp:
        try:
            yield dcp
        except (
            OSError,
            EOFError,
            UnicodeError,
            json.JSONDecodeError,
            pickle.UnpicklingError,
        ) as error:
            raise _unread(path, error) from None
        except dcp.CheckpointException as error:
            raise _unread(path, _first_cause(error), to_export) from None


def _first_cause(error: Any) -> BaseException:
    """Of a CheckpointException, which has one for each rank that failed."""
    cause, _stack = next(iter(error.failures.values()))
    return cause


def _unread(path: Path, cause: BaseException, to_export: bool = False) -> BaseException:
    """The error to raise. Only damage may lead to advice to remove a checkpoint."""
    if is_out_of_memory(cause) or not isinstance(cause, Exception):
        return cause
    # EINVAL is a seek to before the start of a file that is cut short.
    if isinstance(cause, OSError) and cause.errno not in (None, errno.ENOENT, errno.EINVAL):
        return cannot_read(cause.filename or path, cause)
    unknown = "Unsupported global" in str(cause)
    if to_export and (unknown or isinstance(cause, AttributeError | NotImplementedError)):
        return UsageError(
            f"{path} is damaged, or has tensors of a subclass, such as quantized weights. Those "
            "load only into their own model: to export them, save its state_dict from a hook."
        )
    return UsageError(f"{path} is damaged. Remove it to use the one before it.")


def saved(run: Path) -> list[Path]:
    """Oldest first. A folder gets such a name only once it is whole."""
    folder = run / CHECKPOINTS
    try:
        names = os.listdir(folder) if os.path.lexists(folder) else []
    except OSError as error:  # taken for none, it would have a resume void the run's profile
        raise cannot_read(folder, error) from None
    steps = [name for name in names if name.startswith("step-") and name[5:].isdecimal()]
    return [folder / name for name in sorted(steps, key=lambda name: int(name[5:]))]


def write(
    run: Path, step: int, tensors: dict[str, Any], rest: Any, keep: int, device: torch.device
) -> None:
    """Every rank must call this, each with its own `rest`."""
    final = run / CHECKPOINTS / f"step-{step:06}"
    draft, first_rank = final.with_name(".saving"), parallel.rank() == 0
    if first_rank:
        if not run.exists():
            text = f"{run} was moved or deleted. Checkpoints go into a new folder of that name."
            warnings.warn(text, stacklevel=1)
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(parents=True)
    parallel.wait_for_all(device)
    with _writing(draft) as dcp:
        with (draft / f"rank-{parallel.rank()}.pt").open("wb") as file:
            plain_state.save(rest, file)
            _sync(file)
        # Better to learn now that a hook's state cannot be loaded. Mapped, it takes no second copy.
        read_rest(draft, parallel.rank(), mapped=True)
        planner = dcp.DefaultSavePlanner(dedup_save_to_lowest_rank=True)
        dcp.save(tensors, checkpoint_id=draft, planner=planner)
        if first_rank:
            facts = {"format": FORMAT, "step": step, "world_size": parallel.world_size()}
            with (draft / MANIFEST).open("w") as manifest_file:
                json.dump(facts, manifest_file)
                _sync(manifest_file)
            _sync_folder(draft)
    if first_rank:
        if final.exists():
            _set_aside(final)  # and deleted only later, since it may be the only one
        draft.rename(final)
        _sync_folder(final.parent)  # or a power cut could undo that, and not the pruning
        _prune(final, keep)


def _sync(file: IO[Any]) -> None:
    file.flush()
    os.fsync(file.fileno())


def _sync_folder(path: Path) -> None:
    with contextlib.suppress(OSError):  # Windows cannot, and nor can some mounts
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextlib.contextmanager
def _writing(draft: Path) -> Iterator[Any]:
    """Says why the disk refused, which torch buries, and frees the room that the draft took."""
    with _dcp() as dcp:
        try:
            yield dcp
        except (OSError, RuntimeError, dcp.CheckpointException) as error:
            on_all_ranks = isinstance(error, dcp.CheckpointException)
            cause = _first_cause(error) if on_all_ranks else error
            if _SHORT_WRITE in str(cause):  # from another rank, it comes without its context
                unknown = OSError(errno.EIO, "a write fell short. Is the disk full?")
                cause = cause.__context__ or unknown
            if not isinstance(cause, OSError):
                raise
            if on_all_ranks or parallel.world_size() == 1:  # or the others may still be writing
                shutil.rmtree(draft, ignore_errors=True)
            text = f"Cannot save a checkpoint in {draft.parent}: {cause.strerror}"
            raise OSError(cause.errno, text) from None


def _prune(newest: Path, keep: int) -> None:
    """A link or a protected folder is one that the user means to keep. No failure ends the run."""
    folder = newest.parent
    paths = saved(folder.parent)
    for old in paths[: paths.index(newest) + 1][:-keep]:
        if not old.is_symlink() and os.access(old, os.W_OK):
            with contextlib.suppress(OSError):
                _set_aside(old)
    for trash in list(folder.glob(f"{_TRASH}*")):
        try:
            trash.unlink() if trash.is_symlink() else shutil.rmtree(trash)
        except OSError as error:  # as on NFS, while another process has one of its files open
            text = f"Cannot delete {trash}: {error.strerror}. The next save tries again."
            warnings.warn(text, stacklevel=1)


def _set_aside(path: Path) -> None:
    """So that a kill leaves no half-deleted folder under a checkpoint's name."""
    path.rename(path.with_name(f"{_TRASH}-{time.time_ns()}"))


def read_rest(path: Path, rank: int, mapped: bool = False) -> dict[str, Any]:
    file = path / f"rank-{rank}.pt"
    try:
        return plain_state.load(file, mapped)
    except (OSError, EOFError, RuntimeError) as error:  # the last, for a zip file that is cut short
        raise _unread(path, error) from None
    except pickle.UnpicklingError as error:
        if not zipfile.is_zipfile(file):
            raise _unread(path, error) from None
        text = f"{path} holds state that is not plain data. {plain_state.RULE}"
        raise UsageError(f"{text} {plain_state.cause(error)}") from None


def manifest(path: Path) -> dict[str, Any]:
    with reading(path):
        facts = json.loads((path / MANIFEST).read_text())
    check_format(path, facts["format"], FORMAT)
    return facts

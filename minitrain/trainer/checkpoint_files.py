"""A checkpoint on disk, where it appears whole or not at all. See docs/run-format.md."""

import contextlib
import errno
import json
import os
import pickle
import shutil
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from minitrain.engine import parallel
from minitrain.errors import UsageError, check_format
from minitrain.profiler.capture.out_of_memory import is_out_of_memory
from minitrain.trainer import plain_state

FORMAT = 1
_FOLDER = "checkpoints"
MANIFEST = "checkpoint.json"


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
            cause, _stack = next(iter(error.failures.values()))
            raise _unread(path, cause, to_export) from None


def _unread(path: Path, cause: BaseException, to_export: bool = False) -> BaseException:
    """The error to raise. Only damage may lead to advice to remove a checkpoint."""
    if is_out_of_memory(cause) or not isinstance(cause, Exception):
        return cause
    # EINVAL is a seek to before the start of a file that is cut short.
    if isinstance(cause, OSError) and cause.errno not in (None, errno.ENOENT, errno.EINVAL):
        return UsageError(f"Cannot read {cause.filename or path}: {cause.strerror}.")
    unknown = "Unsupported global" in str(cause)
    if to_export and (unknown or isinstance(cause, AttributeError | NotImplementedError)):
        return UsageError(
            f"{path} is damaged, or has tensors of a subclass, such as quantized weights. Those "
            "load only into their own model: to export them, save its state_dict from a hook."
        )
    return UsageError(f"{path} is damaged. Remove it to use the one before it.")


def saved(run: Path) -> list[Path]:
    """Oldest first. A folder gets such a name only once it is whole."""
    paths = [path for path in (run / _FOLDER).glob("step-*") if path.name[5:].isdecimal()]
    return sorted(paths, key=lambda path: int(path.name[5:]))


def write(
    run: Path, step: int, tensors: dict[str, Any], rest: Any, keep: int, device: torch.device
) -> None:
    """Every rank must call this, each with its own `rest`."""
    final = run / _FOLDER / f"step-{step:06}"
    draft = final.with_name(".saving")
    if parallel.rank() == 0:
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(parents=True)
    parallel.wait_for_all(device)
    with (draft / f"rank-{parallel.rank()}.pt").open("wb") as file:
        plain_state.save(rest, file)
        file.flush()
        os.fsync(file.fileno())
    # Better to learn now that a hook's state cannot be loaded. Mapped, it takes no second copy.
    read_rest(draft, parallel.rank(), mapped=True)
    with _dcp() as dcp:
        planner = dcp.DefaultSavePlanner(dedup_save_to_lowest_rank=True)
        dcp.save(tensors, checkpoint_id=draft, planner=planner)
    if parallel.rank() == 0:
        facts = {"format": FORMAT, "step": step, "world_size": parallel.world_size()}
        (draft / MANIFEST).write_text(json.dumps(facts))
        replaced = final.exists() and _set_aside(final)
        draft.rename(final)
        if replaced:  # only now, since it may have been the only one
            shutil.rmtree(replaced)
        for old in saved(run)[:-keep]:
            shutil.rmtree(_set_aside(old))


def _set_aside(path: Path) -> Path:
    """So that a kill leaves no half-deleted folder under a checkpoint's name."""
    trash = path.with_name(".discarded")
    shutil.rmtree(trash, ignore_errors=True)
    return path.rename(trash)


def read_rest(path: Path, rank: int, mapped: bool = False) -> dict[str, Any]:
    file = path / f"rank-{rank}.pt"
    try:
        return plain_state.load(file, mapped)
    except (OSError, EOFError, RuntimeError) as error:  # the last, for a zip file that is cut short
        raise _unread(path, error) from None
    except pickle.UnpicklingError as error:
        if not zipfile.is_zipfile(file):
            raise _unread(path, error) from None
        reason = next((line for line in str(error).splitlines() if "Unsupported" in line), "")
        raise UsageError(
            f"{path} holds state that is not plain data. {plain_state.RULE} "
            + reason.partition(". Please")[0].strip()
        ) from None


def manifest(path: Path) -> dict[str, Any]:
    with reading(path):
        facts = json.loads((path / MANIFEST).read_text())
    check_format(path, facts["format"], FORMAT)
    return facts

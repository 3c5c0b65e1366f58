"""A checkpoint's weights, for use outside the run."""

import os
from collections import OrderedDict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from minitrain.engine.wrappers import COMPILED
from minitrain.errors import UsageError
from minitrain.profiler.run.search import resolve_run
from minitrain.trainer import checkpoint_files as files


def checkpoint_at(
    path: str | os.PathLike[str], resolve: Callable[[str], Path] = resolve_run
) -> Path:
    """`path` if it is a checkpoint, or else its run's newest one."""
    folder = Path(os.path.expanduser(path))
    if os.path.exists(folder / files.MANIFEST):
        return folder
    run = resolve(os.fspath(path))
    if found := files.saved(run):
        return found[-1]
    raise UsageError(f"{run} has no checkpoint. Add CheckpointHook to trainer.hooks.")


def load_weights(path: str | os.PathLike[str]) -> dict[str, Any]:
    """A plain `state_dict` for the unwrapped model, from a checkpoint or a run's newest one."""
    return weights_in(checkpoint_at(path))


def weights_in(folder: Path) -> dict[str, Any]:
    files.manifest(folder)
    with files.reading(folder, to_export=True) as dcp:
        saved = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
        tensors = {
            key: torch.empty(entry.size, dtype=entry.properties.dtype)
            for key, entry in saved.items()
            if key.startswith("model/")
        }
        dcp.load(tensors, checkpoint_id=folder, no_dist=True)
    state = {key.removeprefix("model/"): tensor for key, tensor in tensors.items()}
    rest = files.read_rest(folder, 0)
    weights = _uncompiled(state | rest["model"])
    versions = _uncompiled(rest.get("model_versions") or {})
    # A module may refuse weights that lack its version. A batch norm does not, and libtorch reads
    # only a plain dict.
    later = (name for name, own in versions.items() if own != {"version": 1})
    if any(f"{name}.num_batches_tracked" not in weights for name in later):
        weights = OrderedDict(weights)
        vars(weights)["_metadata"] = versions
    return weights


def _uncompiled(named: dict[str, Any]) -> dict[str, Any]:
    return {name.replace(f".{COMPILED}", ""): value for name, value in named.items()}

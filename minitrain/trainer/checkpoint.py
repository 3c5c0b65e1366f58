"""What a checkpoint holds: all of a run's state, to be restored on any number of ranks."""

from __future__ import annotations

import os
import sys
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from minitrain.engine import Engine, parallel
from minitrain.engine.intercept import unwrap
from minitrain.errors import UsageError
from minitrain.profiler.run.folder import RunFolder, resolve_run
from minitrain.trainer import checkpoint_files as files
from minitrain.trainer.changed_settings import carry_over, group_setup, schedule_setup
from minitrain.trainer.data import Position
from minitrain.trainer.engine_parts import part_states, restore_parts
from minitrain.trainer.randomness import random_state

if TYPE_CHECKING:
    from minitrain.trainer.trainer import Trainer


def _hooks_with_state(trainer: Trainer) -> dict[str, Any]:
    seen: Counter[str] = Counter()
    hooks = {}
    for hook in trainer.hooks:
        if hasattr(hook, "state_dict") and hasattr(hook, "load_state_dict"):
            name = type(hook).__name__
            hooks[f"{name}.{seen[name]}"] = hook
            seen[name] += 1
    return hooks


def _model_tensors(engine: Engine) -> tuple[dict[str, Any], dict[str, Any]]:
    """The model's tensors under their checkpoint keys, and any extra state that is no tensor."""
    state = unwrap(engine.model).state_dict()
    tensors = {f"model/{name}": value for name, value in state.items() if isinstance(value, Tensor)}
    return tensors, {name: value for name, value in state.items() if not isinstance(value, Tensor)}


def _optimizer_kind(engine: Engine) -> str:
    sizes = [len(group["params"]) for group in engine.optimizer.param_groups]
    return f"{type(engine.optimizer).__name__} with groups of {sizes} parameters"


def save(trainer: Trainer, run: Path, keep: int) -> None:
    """Every rank must call this, between steps."""
    engine, states = trainer.engine, trainer.states
    tensors, model_rest = _model_tensors(engine)
    # Not torch's get_state_dict: it makes an optimizer step to fill in state that is missing.
    optimizer = engine.optimizer.state_dict()
    optimizer_rest = {}
    for index, state in optimizer["state"].items():
        optimizer_rest[index] = {k: v for k, v in state.items() if not isinstance(v, Tensor)}
        tensors |= {f"optimizer/{index}/{k}": v for k, v in state.items() if isinstance(v, Tensor)}
    position, hooks = trainer._position, _hooks_with_state(trainer)
    rest = {
        "epoch": states["epoch"],
        "metrics": {
            mode: {name: value for name, value in metrics.items() if type(value) in (int, float)}
            for mode, metrics in states["metrics"].items()
        },
        "position": (position.batches, position.samples, position.first_state),
        "stride": position.stride,
        "random": random_state(),
        "model": model_rest,
        "optimizer": {"state": optimizer_rest, "param_groups": optimizer["param_groups"]},
        "optimizer_setup": (_optimizer_kind(engine), engine.optimizer.defaults),
        "group_setup": group_setup(engine.optimizer),
        "schedule_setup": schedule_setup(hooks),
        "scaler": engine.scaler.state_dict(),
        "parts": part_states(engine),
        "hooks": {name: hook.state_dict() for name, hook in hooks.items()},
    }
    files.write(run, states["step"], tensors, rest, keep, engine.device)


def restore(trainer: Trainer, resume: str | os.PathLike[str]) -> dict[str, Any]:
    """Load the run's newest checkpoint in place. Returns the states for `restore_hooks`."""
    run, rank, engine = resolve_run(resume), parallel.rank(), trainer.engine
    trainer._folder, trainer._resumed = trainer._folder or RunFolder(run, rank), True
    path = next(reversed(files.saved(run)), None)
    if rank == 0:
        news = f"Resuming from {path}." if path else f"{run} has no checkpoint: starting at step 0."
        print(news, file=sys.stderr)
    if path is None:
        return {}
    manifest = files.manifest(path)
    rest = files.read_rest(path, rank if rank < manifest["world_size"] else 0)
    carry_over(engine.optimizer, _hooks_with_state(trainer), rest, manifest["step"])
    _restore_tensors(engine, path, rest)
    restore_parts(engine, rest.get("parts", {}))
    if rest["scaler"]:
        engine.scaler.load_state_dict(rest["scaler"])
    trainer.states |= {"step": manifest["step"], "epoch": rest["epoch"], "metrics": rest["metrics"]}
    batches, samples, first_state = rest["position"]
    batches = -(-batches * manifest["world_size"] // parallel.world_size())
    own_random = rest["random"] if rank < manifest["world_size"] else None
    trainer._position = Position(batches, samples, first_state, own_random, rest.get("stride", 0))
    return rest["hooks"]


def _restore_tensors(engine: Engine, path: Path, rest: dict[str, Any]) -> None:
    tensors, _ = _model_tensors(engine)
    parameters = engine._parameters()
    with files.reading(path) as dcp:
        saved = dcp.FileSystemReader(path).read_metadata().state_dict_metadata
        shapes = {key: entry.size for key, entry in saved.items() if key.startswith("model/")}
        for key in sorted(shapes.keys() | tensors.keys()):
            if key in shapes and key in tensors and torch.nn.parameter.is_lazy(tensors[key]):
                tensors[key].materialize(shapes[key])
                tensors[key] = tensors[key].detach()
            if key not in tensors or shapes.get(key) != tensors[key].shape:
                raise UsageError(f"{path} is of another model: {key[6:]} does not match.")
        if (kind := rest["optimizer_setup"][0]) != _optimizer_kind(engine):
            raise UsageError(f"{path} was saved with {kind}, not {_optimizer_kind(engine)}.")
        state = rest["optimizer"]["state"]
        for key in saved.keys() - shapes.keys():
            _, index, name = key.split("/", 2)
            size, dtype, like = saved[key].size, saved[key].properties.dtype, parameters[int(index)]
            # State of a parameter's shape is sharded as the parameter is.
            empty = torch.empty_like(like, dtype=dtype) if size == like.shape else None
            tensors[key] = torch.empty(size, dtype=dtype) if empty is None else empty
            state[int(index)][name] = tensors[key]
        dcp.load(tensors, checkpoint_id=path)
    unwrap(engine.model).load_state_dict(rest["model"], strict=False)
    engine.optimizer.load_state_dict(rest["optimizer"])


def restore_hooks(trainer: Trainer, states: dict[str, Any]) -> None:
    for name, hook in _hooks_with_state(trainer).items():
        if name in states:
            hook.load_state_dict(states[name])


def load_weights(path: str | os.PathLike[str]) -> dict[str, Any]:
    """A plain `state_dict` for the unwrapped model, from a checkpoint or a run's newest one."""
    folder = Path(path)
    if not (folder / files.MANIFEST).exists():
        found = files.saved(resolve_run(folder))
        if not found:
            raise UsageError(f"{folder} has no checkpoint. Add CheckpointHook to trainer.hooks.")
        folder = found[-1]
    files.manifest(folder)
    with files.reading(folder) as dcp:
        saved = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
        tensors = {
            key: torch.empty(entry.size, dtype=entry.properties.dtype)
            for key, entry in saved.items()
            if key.startswith("model/")
        }
        dcp.load(tensors, checkpoint_id=folder, no_dist=True)
    weights = {
        key.removeprefix("model/").replace("._orig_mod", ""): t for key, t in tensors.items()
    }
    return weights | files.read_rest(folder, 0)["model"]

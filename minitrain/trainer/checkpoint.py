"""What a checkpoint holds: all of a run's state, to be restored on any number of ranks."""

from __future__ import annotations

import contextlib
import copy
import os
import sys
import warnings
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy
import torch
from torch.optim.lr_scheduler import LRScheduler

from minitrain.engine import parallel
from minitrain.engine.optimizers import groups_of, with_state
from minitrain.profiler.run.folder import RunFolder
from minitrain.profiler.run.search import resolve_run
from minitrain.trainer import checkpoint_files as files
from minitrain.trainer import tensor_state
from minitrain.trainer.changed_settings import (
    SCHEDULED,
    carry_over,
    check_state,
    group_setup,
    schedule_setup,
)
from minitrain.trainer.engine_parts import part_states, restore_parts
from minitrain.trainer.plain_state import RULE, is_plain
from minitrain.trainer.position import Position
from minitrain.trainer.randomness import random_state
from minitrain.trainer.released import check_whole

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


def check_hooks(trainer: Trainer) -> None:
    """Warn now of what would end the run at its first save, which may be hours away."""
    for hook in _hooks_with_state(trainer).values():
        try:
            state = hook.state_dict()
        except Exception:  # it may have no state until it has evaluated
            continue
        if not is_plain(state):
            text = f"The state of {type(hook).__name__} is not plain data, so saving it will fail."
            warnings.warn(f"{text} {RULE}", stacklevel=1)


def _number(value: Any) -> float | torch.Tensor | None:
    if type(value) is torch.Tensor and value.numel() == 1:
        return value.detach().to("cpu", copy=True)  # a view would be saved with all its storage
    value = value.item() if isinstance(value, numpy.number) else value
    return value if type(value) in (int, float) else None


def _numbers(metrics: dict[str, Any]) -> dict[str, float | torch.Tensor]:
    return {name: own for name, value in metrics.items() if (own := _number(value)) is not None}


def save(trainer: Trainer, run: Path, keep: int) -> None:
    """Every rank must call this, between steps."""
    engine, states = trainer.engine, trainer.states
    tensors, rest = tensor_state.gather(engine)
    check_whole(engine, tensors)
    position, hooks = trainer._position, _hooks_with_state(trainer)
    rest |= {
        "epoch": states["epoch"],
        "metrics": {mode: _numbers(metrics) for mode, metrics in states["metrics"].items()},
        "position": (position.batches, position.samples, position.first_state),
        "stride": position.stride,
        "random": random_state(),
        "group_setup": group_setup(engine.optimizer),
        "first_group_setup": trainer._first_group_setup,
        "schedule_setup": schedule_setup(hooks),
        "scaler": engine.scaler.state_dict(),
        "parts": part_states(engine),
        "hooks": {name: hook.state_dict() for name, hook in hooks.items()},
    }
    files.write(run, states["step"], tensors, rest, keep, engine.device)


def _go_on_in(trainer: Trainer, run: Path) -> None:
    asked = trainer._log_dir
    own = Path(asked).expanduser().resolve() if isinstance(asked, str | os.PathLike) else None
    # An `evaluate` before the resume has taken the next free name.
    if trainer._folder is None or own == run.resolve() != trainer._folder.path.resolve():
        trainer._folder = RunFolder(run, parallel.rank())
        if own is not None and not str(run.resolve()).startswith(str(own)):
            warn_of_unused_log_dir(run)


def warn_of_unused_log_dir(run: Path) -> None:
    warnings.warn(
        f"log_dir is not used: the run goes on in {run}, and its new checkpoints replace the "
        "older ones. To branch from it, copy that folder and resume the copy.",
        stacklevel=1,
    )


def restore(trainer: Trainer, resume: str | os.PathLike[str]) -> dict[str, Any]:
    """Load the run's newest checkpoint in place. Returns the states for `restoring_hooks`."""
    run, rank, engine = resolve_run(resume), parallel.rank(), trainer.engine
    _go_on_in(trainer, run)
    trainer._resumed = trainer._profile_to_resume = True
    path = next(reversed(files.saved(run)), None)
    if rank == 0:
        news = f"Resuming from {path}." if path else f"{run} has no checkpoint: starting at step 0."
        print(news, file=sys.stderr)
    if path is None:
        return {}
    manifest = files.manifest(path)
    rest = files.read_rest(path, rank if rank < manifest["world_size"] else 0)
    hooks = _hooks_with_state(trainer)
    carry_over(engine.optimizer, hooks, rest, manifest["step"])
    tensor_state.restore(engine, path, rest)
    check_state(with_state(engine.optimizer))
    unclaimed = restore_parts(engine, rest.get("parts", {}))  # a hook may yet add its ophook
    if rest["scaler"]:
        engine.scaler.load_state_dict(rest["scaler"])
    trainer.states |= {"step": manifest["step"], "epoch": rest["epoch"], "metrics": rest["metrics"]}
    _warn_of_renamed_hooks(set(rest["hooks"]), set(hooks))
    if "AccuracyHook.0" in rest["hooks"]:
        options = getattr(hooks.get("AccuracyHook.0"), "_scoring", {})
        scored = (mode for mode, own in rest["metrics"].items() if "accuracy" in own)
        trainer._scored |= dict.fromkeys(scored, options)
    batches, samples, first_state = rest["position"]
    batches = -(-batches * manifest["world_size"] // parallel.world_size())
    own_random = rest["random"] if rank < manifest["world_size"] else None
    if first_state and parallel.world_size() > manifest["world_size"]:
        first_state.pop("generators", None)  # the new ranks have none, and all may have to agree
    trainer._position = Position(batches, samples, first_state, own_random, rest.get("stride", 0))
    return rest["hooks"] | unclaimed


def _warn_of_renamed_hooks(saved: set[str], present: set[str]) -> None:
    """One that is only added, or only removed, needs no word."""
    gone, new = (
        ", ".join(sorted({key.rpartition(".")[0] for key in keys}))
        for keys in (saved - present, present - saved)
    )
    if gone and new:
        warnings.warn(
            f"The checkpoint has state for {gone}, which is dropped, and none for {new}, which "
            "starts afresh. If you renamed a hook's class, give it its old name.",
            stacklevel=1,
        )


def _schedulers(hook: Any) -> set[LRScheduler]:
    values = [[*own.values()] if type(own) is dict else own for own in vars(hook).values()]
    items = (item for own in values for item in (own if type(own) in (list, tuple) else [own]))
    return {item for item in items if isinstance(item, LRScheduler)}


@contextlib.contextmanager
def restoring_hooks(trainer: Trainer, states: dict[str, Any]) -> Iterator[None]:
    """Load their states once the block has attached them."""
    before = {own for hook in trainer.hooks for own in _schedulers(hook)}
    groups = groups_of(trainer.engine.optimizer) if states else []
    loaded = [copy.deepcopy({k: group[k] for k in SCHEDULED if k in group}) for group in groups]
    yield
    restore_parts(trainer.engine, states)
    for name, hook in _hooks_with_state(trainer).items():
        if name in states:
            hook.load_state_dict(states[name])
            if _schedulers(hook) - before:  # making one has put the rates back to their start
                for group, settings in zip(groups, loaded, strict=False):
                    group.update(settings)

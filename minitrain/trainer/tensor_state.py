"""The model's and the optimizer's state: dense tensors, which any ranks can load, and the rest."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from minitrain.engine import Engine, parallel
from minitrain.engine.optimizers import defaults_of, is_zero, weights_of, with_state
from minitrain.engine.sharding import is_shard, local
from minitrain.engine.wrappers import unwrap
from minitrain.errors import UsageError
from minitrain.trainer import checkpoint_files as files
from minitrain.trainer import packed_state
from minitrain.trainer.plain_state import is_plain

_BEFORE_HOOKS = "If a hook changed it, build it as it was saved: hooks run only after loading."


def _is_dense(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout == torch.strided


def _split(prefix: str, state: dict[Any, Any]) -> tuple[dict[str, Any], dict[Any, Any]]:
    """A tensor's key becomes text, so one of another type also stays in the rest."""
    tensors = {f"{prefix}/{name}": value for name, value in state.items() if _is_dense(value)}
    keys: dict[Any, None] = {}
    for name in (name for name in state if f"{name}" != name):
        if is_plain({name: None}):
            keys[name] = None
        else:
            text = f"The key {name!r} is not plain data, so a resume will lose the state under it."
            warnings.warn(f"{text} Key it by text or a number.", stacklevel=1)
    return tensors, keys | {name: value for name, value in state.items() if not _is_dense(value)}


def _key_in(state: dict[Any, Any], text: str) -> Any:
    return next((name for name in state if f"{name}" == text), text)


def _optimizer_kinds(optimizer: Any) -> list[str]:
    """The first is saved. An older checkpoint names ZeRO's wrapper, and not what it wraps."""
    sizes = [len(group["params"]) for group in optimizer.param_groups]
    names = type(with_state(optimizer)).__name__, type(optimizer).__name__
    return [f"{name} with groups of {sizes} parameters" for name in names]


def _optimizer_state(engine: Engine) -> tuple[dict[str, Any], Any]:
    # Not torch's get_state_dict: it makes an optimizer step to fill in state that is missing.
    whole, tensors = engine.optimizer.state_dict(), dict[str, Any]()
    if not isinstance(whole, Mapping) or "state" not in (whole := dict(whole)):
        return tensors, whole  # a wrapper of several optimizers has a form of its own
    whole["state"], weights = dict(whole["state"]), weights_of(engine.optimizer)
    odd: dict[tuple[int, str], Any] = {}
    for index, state in whole["state"].items():
        if index in range(len(weights)):
            if not is_shard(weights[index]):
                named = ((n, value) for n, value in state.items() if isinstance(n, str))
                odd |= {(index, n): value for n, value in named if not packed_state.is_basic(value)}
            basic = {name: value for name, value in state.items() if (index, name) not in odd}
            own, whole["state"][index] = _split(f"optimizer/{index}", basic)
            tensors |= own
    if parallel.rank() == 0:  # the others have the same
        tensors |= packed_state.pack(odd)
    for key in whole.keys() - {"state", "param_groups"}:
        if not is_plain(whole[key]):
            warnings.warn(f"The optimizer's {key!r} is not plain data: not saved.", stacklevel=1)
            del whole[key]
    return tensors, whole


def _consolidated_state(engine: Engine) -> tuple[dict[str, Any], Any]:
    optimizer: Any = engine.optimizer
    optimizer.consolidate_state_dict(to=0)
    tensors, rest = _optimizer_state(engine) if parallel.rank() == 0 else ({}, None)
    optimizer._all_state_dicts = []  # or rank 0 would keep all of it for good
    return tensors, parallel.from_rank(0, rest)


def gather(engine: Engine) -> tuple[dict[str, Any], dict[str, Any]]:
    """The tensors under their checkpoint keys, and the entries for a rank's own file."""
    state = unwrap(engine.model).state_dict()
    weights, model = _split("model", state)
    versions = getattr(state, "_metadata", None)
    state_of = _consolidated_state if is_zero(engine.optimizer) else _optimizer_state
    tensors, optimizer = state_of(engine)
    setup = _optimizer_kinds(engine.optimizer)[0], defaults_of(engine.optimizer)
    rest = {"model": model, "optimizer": optimizer, "optimizer_setup": setup}
    return weights | tensors, rest | {"model_versions": versions if is_plain(versions) else None}


def restore(engine: Engine, path: Path, rest: dict[str, Any]) -> None:
    """In place, so that it takes no more memory than a fresh run."""
    model, parameters = unwrap(engine.model), weights_of(engine.optimizer)
    state = model.state_dict()
    state.update(rest["model"])
    with files.reading(path) as dcp:
        saved = dcp.FileSystemReader(path).read_metadata().state_dict_metadata
        entries = {key[6:]: entry for key, entry in saved.items() if key.startswith("model/")}
        for name in sorted(entries.keys() | {name for name in state if _is_dense(state[name])}):
            room = _room_for(engine, name, state, entries[name]) if name in entries else None
            if room is None:
                raise _another_model(path, name)
            state[name] = room
        kind, kinds = rest["optimizer_setup"][0], _optimizer_kinds(engine.optimizer)
        if kind not in kinds:
            raise UsageError(f"{path} was saved with {kind}, not {kinds[0]}. {_BEFORE_HOOKS}")
        tensors = {f"model/{name}": state[name] for name in entries}
        for key in saved.keys() - tensors.keys():
            prefix, index, name = key.split("/", 2)
            size, dtype, like = saved[key].size, saved[key].properties.dtype, parameters[int(index)]
            # State of a parameter's shape is sharded as the parameter is. ZeRO's waits on the
            # host, from where each rank takes only its own share.
            alike = prefix == "optimizer" and size == like.shape and not is_zero(engine.optimizer)
            tensors[key] = (
                torch.empty_like(like, dtype=dtype) if alike else torch.empty(size, dtype=dtype)
            )
            own = rest["optimizer"]["state"][int(index)]
            own[_key_in(own, name)] = tensors[key]
        same_dtypes = all(state[name].dtype == entries[name].properties.dtype for name in entries)
        dcp.load(tensors, checkpoint_id=path)
        packed_state.unpack(tensors, rest["optimizer"])
    _drop_loaded(state, model)
    try:
        model.load_state_dict(state, strict=False)
    except RuntimeError as error:
        if not (name := str(error).partition("size mismatch for ")[2].partition(": ")[0]):
            raise
        raise _another_model(path, name) from None
    engine.optimizer.load_state_dict(rest["optimizer"])
    if is_zero(engine.optimizer):
        engine.optimizer.state.clear()  # torch leaves a second copy there, which nothing reads
    elif same_dtypes:
        _undo_casts(engine.optimizer, tensors)


def _undo_casts(optimizer: Any, loaded: dict[str, Tensor]) -> None:
    """torch casts all state to its weight's dtype, an fp32 master copy of a bf16 weight too."""
    weights, states = weights_of(optimizer), getattr(optimizer, "state", {})
    for key, saved in loaded.items():
        if key.startswith("optimizer/"):
            _, index, text = key.split("/", 2)
            state = states.get(weights[int(index)], {})
            name = _key_in(state, text)
            if isinstance(own := state.get(name), Tensor) and own.itemsize < saved.itemsize:
                state[name] = saved.to(own.device)


def _another_model(path: Path, name: str) -> UsageError:
    return UsageError(f"{path} is of another model: {name} does not match. {_BEFORE_HOOKS}")


def _drop_loaded(state: dict[str, Any], model: nn.Module) -> None:
    """Leave what a module gave only a copy of: its own load code may convert or replace weights."""
    tensors = (*model.parameters(), *model.buffers())
    own = {local(t).untyped_storage() for t in tensors if not is_lazy(t) and _is_dense(t)}
    for name, value in list(state.items()):
        if _is_dense(value) and local(value).untyped_storage() in own:
            del state[name]


def _room_for(engine: Engine, name: str, state: dict[str, Any], entry: Any) -> Tensor | None:
    """Where to load one of the model's tensors. None if the model has no place for it."""
    own: Any = state.get(name)
    if is_lazy(own):
        own.materialize(entry.size)
        return own.detach()
    if _is_dense(own) and own.shape == entry.size:
        return own
    parent, _, attribute = name.rpartition(".")
    owner = dict(unwrap(engine.model).named_modules(remove_duplicate=False)).get(parent)
    buffers, weights = (owner._buffers, owner._parameters) if owner is not None else ({}, {})
    unset = attribute in buffers and (buffers[attribute] is None or not buffers[attribute].numel())
    if attribute in weights or not (unset or name in state):
        return None
    # Whether another shape will do is for the module to say: a quantizer's observers take any.
    room = torch.empty(entry.size, dtype=entry.properties.dtype, device=engine.device)
    if unset:
        buffers[attribute] = room
    return room

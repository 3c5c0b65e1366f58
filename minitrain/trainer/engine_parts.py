"""What a checkpoint keeps of the criterion, the schedule and the ophooks."""

import warnings
from typing import Any

from torch import Tensor, nn

from minitrain.engine import Engine
from minitrain.engine.hook_methods import overrides
from minitrain.engine.optimizers import weights_of
from minitrain.errors import UsageError
from minitrain.trainer.plain_state import is_plain

_METHODS = "state_dict", "load_state_dict"


class _OwnState:
    """What a module's own two methods save and load, beside its trained weights."""

    def __init__(self, module: nn.Module, title: str) -> None:
        self.state_dict, self._load, self._title = module.state_dict, module.load_state_dict, title

    def load_state_dict(self, state: Any) -> None:
        try:
            self._load(state)
        except RuntimeError as error:  # they may only pass it to torch's, which wants equal shapes
            warnings.warn(f"The {self._title} is not restored whole: {error}", stacklevel=1)


def _parts(engine: Engine) -> dict[str, Any]:
    parts: list[tuple[str, Any]] = [("criterion", engine.criterion), ("schedule", engine.schedule)]
    parts += [("ophook", hook) for hook in engine.ophooks]
    found = {}
    for role, part in parts:
        if all(hasattr(part, method) for method in _METHODS):
            found[name := f"{role} {type(part).__name__}"] = part
            is_module = role != "criterion" and isinstance(part, nn.Module)
            if is_module and all(overrides(part, nn.Module, method) for method in _METHODS):
                found[f"{name} itself"] = _OwnState(part, name)
    return found


def _tensors(module: nn.Module) -> dict[str, Tensor]:
    return dict(module.named_parameters()) | dict(module.named_buffers())


def _if_trained(module: nn.Module, engine: Engine) -> dict[str, Tensor]:
    """What is not trained is a setting that may be changed, such as class weights or a teacher."""
    # It may hold the model.
    trained = set(weights_of(engine.optimizer)) - set(engine.model.parameters())
    if trained.isdisjoint(module.parameters()):
        return {}
    others = set(_tensors(engine.model).values())
    for inner in module.modules():
        if (weights := set(inner.parameters())) and weights.isdisjoint(trained):
            others.update(_tensors(inner).values())
    return {name: own.detach() for name, own in _tensors(module).items() if own not in others}


def part_states(engine: Engine) -> dict[str, Any]:
    states = {}
    for name, part in _parts(engine).items():
        state = _if_trained(part, engine) if isinstance(part, nn.Module) else part.state_dict()
        if is_plain(state):
            states[name] = state
        else:
            warnings.warn(f"The state of the {name} is not plain data: not saved.", stacklevel=1)
    return states


def restore_parts(engine: Engine, states: dict[str, Any]) -> dict[str, Any]:
    """Returns the states of parts that the engine lacks."""
    parts = _parts(engine)
    for name, part in parts.items():
        if name in states and isinstance(part, nn.Module):
            _load_tensors(part, states[name], name)
        elif name in states:
            part.load_state_dict(states[name])
    return {name: state for name, state in states.items() if name not in parts}


def _load_tensors(module: nn.Module, saved: dict[str, Tensor], title: str) -> None:
    """Not `load_state_dict`, which in a quantized layer or the user's own class wants every key."""
    for name, tensor in _tensors(module).items():
        if name not in saved:
            continue
        if nn.parameter.is_lazy(tensor):
            tensor.materialize(saved[name].shape)
        if not isinstance(tensor, nn.Parameter):  # a buffer may have grown, as a memory bank does
            tensor.data = saved[name].to(tensor.device)
        elif tensor.shape == saved[name].shape:
            tensor.detach().copy_(saved[name])
        else:
            raise UsageError(f"The checkpoint is of another {title}: {name} does not match.")

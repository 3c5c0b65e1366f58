"""What a checkpoint keeps of the criterion and the schedule."""

import warnings
from typing import Any

from torch import Tensor, nn

from minitrain.engine import Engine
from minitrain.trainer.checkpoint_files import is_plain


def _parts(engine: Engine) -> dict[str, Any]:
    parts = {"criterion": engine.criterion, "schedule": engine.schedule}
    return {
        f"{role} {type(part).__name__}": part
        for role, part in parts.items()
        if hasattr(part, "state_dict") and hasattr(part, "load_state_dict")
    }


def _if_trained(module: nn.Module, engine: Engine) -> dict[str, Tensor]:
    """An untrained module's tensors are settings, such as class weights, which may be changed."""
    models = {*engine.model.parameters(), *engine.model.buffers()}  # it may hold the model
    tensors = dict(module.named_parameters()) | dict(module.named_buffers())
    own = {name: tensor for name, tensor in tensors.items() if tensor not in models}
    trained = not set(own.values()).isdisjoint(engine._parameters())
    return {name: tensor.detach() for name, tensor in own.items() if trained}


def part_states(engine: Engine) -> dict[str, Any]:
    states = {}
    for name, part in _parts(engine).items():
        state = _if_trained(part, engine) if isinstance(part, nn.Module) else part.state_dict()
        if is_plain(state):
            states[name] = state
        else:
            warnings.warn(f"The state of the {name} is not plain data: not saved.", stacklevel=1)
    return states


def restore_parts(engine: Engine, states: dict[str, Any]) -> None:
    for name, part in _parts(engine).items():
        if name in states:
            options = {"strict": False} if isinstance(part, nn.Module) else {}
            part.load_state_dict(states[name], **options)

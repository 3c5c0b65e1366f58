"""Read an optimizer, which may be a wrapper with little more than `step` and `zero_grad`."""

import sys
from typing import Any

from torch import Tensor


def defaults_of(optimizer: object) -> dict[str, Any]:
    return dict(getattr(optimizer, "defaults", None) or {})


def groups_of(optimizer: object) -> list[dict[str, Any]]:
    return getattr(optimizer, "param_groups", None) or []


def weights_of(optimizer: object) -> list[Tensor]:
    return [weight for group in groups_of(optimizer) for weight in group["params"]]


def is_zero(optimizer: object) -> bool:
    """Whether it is a ZeroRedundancyOptimizer, whose module is slow to import."""
    module = sys.modules.get("torch.distributed.optim")
    return module is not None and isinstance(optimizer, module.ZeroRedundancyOptimizer)


def with_state(optimizer: Any) -> Any:
    """The one that holds this rank's state."""
    return optimizer.optim if is_zero(optimizer) else optimizer

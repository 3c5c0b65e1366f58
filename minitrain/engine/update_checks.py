"""What can go wrong in an update: an overflow, or gradients that the engine does not reach."""

import warnings

from torch import Tensor, nn
from torch.amp import GradScaler

from minitrain.engine.optimizers import weights_of

_LEAST_SCALE = 2.0**-100  # on the way to 0 its inverse overflows, and unscaling would give NaN


def overflowed(scaler: GradScaler) -> bool:
    """Call it after unscaling. It updates the scale."""
    scale = scaler.get_scale()
    scaler.update()
    updated = scaler.get_scale()
    if updated < _LEAST_SCALE:
        scaler.update(_LEAST_SCALE)
        _warn(
            "fp16's gradients keep overflowing, so no update is made. Look for an inf or a NaN "
            "in the data or the loss, or use bf16."
        )
    return updated < scale or not scale  # a checkpoint may have a scale of 0


def warn_unless_optimized(model: nn.Module, optimized: list[Tensor], scaled: bool) -> None:
    """After a backward, where gradients are to be unscaled, or else clipped."""
    own, treated = set(optimized), "unscaled for fp16" if scaled else "clipped"
    start = f"Only engine.optimizer's gradients are {treated}, and it"
    others = (name for name, w in model.named_parameters() if w not in own and w.grad is not None)
    if name := next(others, None):
        _warn(f"{start} does not have {name}. Give it that weight, or freeze it.")
    elif all(weight.grad is None for weight in own):
        _warn(f"{start} has none after backward. Update the weights in optimizer_step.")


def warn_of_another_model(model: nn.Module, optimizer: object) -> None:
    """After a backward. A wrapper or a step hook may yet copy its gradients to master weights."""
    hooked = getattr(optimizer, "_optimizer_step_pre_hooks", None)
    if hooked or not type(optimizer).__module__.startswith("torch."):
        return
    idle = all(weight.grad is None for weight in weights_of(optimizer))
    waiting = any(weight.grad is not None for weight in model.parameters())  # or backward stepped
    if idle and waiting and set(weights_of(optimizer)).isdisjoint(model.parameters()):
        _warn(
            "The optimizer has none of the model's weights, and no gradients, so it trains "
            "nothing. If you made the model again, make the optimizer again too."
        )


def warn_of_late_backward(still_scaled: bool, clips: bool) -> None:
    if still_scaled:
        _warn(
            "In fp16, a backward inside optimizer_step gives scaled gradients. Unless you unscale "
            "them, the update is far too large. Use engine.scaler's step and update, or bf16."
        )
    if clips:
        _warn("gradient_clipping misses a backward in optimizer_step: unset it, and clip there.")


def _warn(text: str) -> None:
    warnings.warn(text, stacklevel=1)

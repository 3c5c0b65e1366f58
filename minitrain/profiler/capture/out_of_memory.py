"""Tell an out-of-memory error from others, and find one that has been caught."""

import sys

import torch


def is_out_of_memory(error: BaseException | None) -> bool:
    if error is None:
        return False
    wording = "can't allocate memory" in str(error) or "CUDA error: out of memory" in str(error)
    direct = isinstance(error, torch.OutOfMemoryError | MemoryError)
    return direct or wording or is_out_of_memory(error.__cause__)


def current_errors() -> list[BaseException]:
    """The one that is being handled, and the last one that a prompt or a notebook showed."""
    errors = sys.exc_info()[1], getattr(sys, "last_value", None)
    return [error for error in errors if error is not None]

"""Tell an out-of-memory error from others, and find one that has been caught."""

import sys

import torch

_OF_CUDA = ("CUDA error: out of memory", "_STATUS_ALLOC_FAILED")  # from outside its allocator
_OF_THE_HOST = ("can't allocate memory", "DefaultCPUAllocator: not enough memory")  # by the build


def is_out_of_memory(error: BaseException | None) -> bool:
    if error is None:
        return False
    direct = isinstance(error, torch.OutOfMemoryError) or any(w in str(error) for w in _OF_CUDA)
    return direct or is_of_the_host(error) or is_out_of_memory(error.__cause__)


def is_of_the_host(error: BaseException) -> bool:
    """Whether the system refused the process more memory."""
    return isinstance(error, MemoryError) or any(words in str(error) for words in _OF_THE_HOST)


def current_errors() -> list[BaseException]:
    """The one that is being handled, and the last one that a prompt or a notebook showed."""
    errors = sys.exc_info()[1], getattr(sys, "last_value", None)
    return [error for error in errors if error is not None]

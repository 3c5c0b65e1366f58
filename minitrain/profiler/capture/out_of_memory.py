"""Tell an out-of-memory error from others, and find one that has been caught."""

import sys
from collections.abc import Iterator

import torch

_OF_CUDA = ("CUDA error: out of memory", "_STATUS_ALLOC_FAILED")  # from outside its allocator
_OF_THE_HOST = ("can't allocate memory", "DefaultCPUAllocator: not enough memory")  # by the build


def is_out_of_memory(error: BaseException | None) -> bool:
    return _comes_from(error, torch.OutOfMemoryError, _OF_CUDA) or is_of_the_host(error)


def is_of_the_host(error: BaseException | None) -> bool:
    """Whether the system refused the process more memory."""
    return _comes_from(error, MemoryError, _OF_THE_HOST)


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """The error, and each that it was raised from."""
    seen = set()  # `raise error from error` makes a ring
    while error is not None and id(error) not in seen:
        yield error
        seen.add(id(error))
        error = error.__cause__


def _comes_from(error: BaseException | None, kind: type, phrases: tuple[str, ...]) -> bool:
    return any(
        isinstance(own, kind) or any(words in str(own) for words in phrases)
        for own in causes(error)
    )


def current_errors() -> list[BaseException]:
    """The one that is being handled, and the last one that a prompt or a notebook showed."""
    errors = sys.exc_info()[1], getattr(sys, "last_value", None)
    return [error for error in errors if error is not None]

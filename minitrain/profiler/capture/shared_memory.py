"""Count the storages in shared memory, which the allocator never sees."""

from collections.abc import Callable
from typing import Any

from torch import UntypedStorage
from torch.multiprocessing.reductions import shared_cache

from minitrain.profiler.capture.meters import Meter
from minitrain.profiler.capture.patch import patch

_SHARING = ("_share_fd_cpu_", "_share_filename_cpu_")
_AT_ONCE = 16


def count_received(meter: Meter) -> None:
    """Count what loader workers have just sent, such as labels that the model never sees."""
    if shared_cache and meter.device.type == "cpu":
        for reference in list(shared_cache.values())[-_AT_ONCE:]:
            storage = UntypedStorage._new_with_weak_ptr(reference.cdata)
            if storage is not None and storage.device.type == "cpu":
                meter.adopt(storage.data_ptr(), storage)


def after_sharing(moved: Callable[[int, UntypedStorage], None]) -> list[Callable[[], None]]:
    """Call `moved` with a storage's old address. Returns what undoes this.

    `share_memory()`, a queue and a spawned worker all move a storage out of the allocator.
    """

    def wrap(share: Callable[..., Any]) -> Callable[..., Any]:
        def shared(storage: UntypedStorage, *args: Any, **kwargs: Any) -> Any:
            old, result = storage.data_ptr(), share(storage, *args, **kwargs)
            moved(old, storage)
            return result

        return shared

    return [patch(UntypedStorage, name, wrap) for name in _SHARING]

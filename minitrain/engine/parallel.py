"""Several processes: who we are, and keeping ranks in step on uneven data."""

import gc
import os
import sys
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import distributed


def world_size() -> int:
    return distributed.get_world_size() if distributed.is_initialized() else 1


def rank() -> int:
    return distributed.get_rank() if distributed.is_initialized() else 0


def is_yet_to_join() -> bool:
    """Whether torchrun has started several ranks, and this one has no process group."""
    return os.environ.get("WORLD_SIZE", "1") != "1" and not distributed.is_initialized()


def job_id() -> str | None:
    """The same text on each of several ranks. It takes no collective: one alone may be asking."""
    if world_size() == 1:
        return None
    store = distributed.distributed_c10d._get_default_store()
    try:
        return store.compare_set("minitrain/job", "", uuid.uuid4().hex).decode()
    except RuntimeError:  # MPI has no store, and nor has torch's fake group
        return None


def _let_gloo_settle(seconds: float) -> None:
    """Just after a collective, gloo's thread enters Python to drop the tensors."""
    if world_size() > 1:
        time.sleep(seconds)


# Before 3.12, a loader's worker that is forked at that moment can inherit a held lock, and never
# start: https://github.com/python/cpython/issues/112275
if sys.version_info < (3, 12) and sys.platform != "win32":
    os.register_at_fork(before=lambda: _let_gloo_settle(0.01))


def _take_groups_from_meshes() -> None:
    """DTensor's caches keep meshes for good, and gloo's threads end only with their group.

    One that still has a tensor to drop when Python exits aborts the process.
    """
    for own in gc.get_objects():
        if type(own) is distributed.DeviceMesh:
            getattr(own, "_pg_registry", {}).clear()


@contextmanager
def process_group(device: torch.device) -> Iterator[None]:
    """Under torchrun, join the job for the length of the block."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if not is_yet_to_join():
        yield
        return
    distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        yield
        # Not after an error: the other ranks would never arrive, and torchrun ends them.
        wait_for_all(device)
    finally:
        _let_gloo_settle(0.1)  # all that can be done while a traceback or a hook keeps the group
    # A DDP wrapper that outlived the group would join gloo's threads with the GIL held, and hang.
    gc.collect()
    if device.type == "cpu":
        _take_groups_from_meshes()
    distributed.destroy_process_group()


def sum_over_ranks(values: Sequence[float], device: torch.device) -> list[float]:
    if world_size() == 1:
        return list(values)
    totals = torch.tensor(values, dtype=torch.float64, device=device)
    distributed.all_reduce(totals)
    return totals.tolist()


def wait_for_all(device: torch.device) -> None:
    sum_over_ranks([0], device)


def from_rank(source: int, value: Any) -> Any:
    """The `value` of rank `source`, on every rank."""
    box = [value]
    if world_size() > 1:
        distributed.broadcast_object_list(box, src=source)
    return box[0]


def gradient_sync(model: Any, wanted: bool) -> AbstractContextManager[Any]:
    """Let DDP skip the all-reduce of a micro-batch that is not the last.

    FSDP always syncs: its reduce-scatter is what shards the gradients, and skipping it would keep
    them whole on every rank.
    """
    return nullcontext() if wanted or not hasattr(model, "no_sync") else model.no_sync()

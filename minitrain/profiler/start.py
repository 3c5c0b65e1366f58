"""What a recording says as it begins: which process it is, and what it cannot measure."""

import os
import socket
from collections.abc import Iterator

import psutil

from minitrain.engine import Engine, parallel, sharding
from minitrain.engine.optimizers import defaults_of
from minitrain.profiler.capture.census import Census
from minitrain.profiler.capture.meters import Meter
from minitrain.profiler.run.records import Start

_FROZEN = (
    "Tensors from before gc.freeze() may be left out of every figure. Call it after the profiler "
    "is enabled."
)
_NO_GROUP = (
    "This process is one of several, but is recorded as a run of its own. For one run with all "
    "ranks, enable the profiler after init_process_group."
)


def engine_savings(engine: Engine) -> list[str]:
    return ["checkpointing"] * engine._recomputes + ["half"] * (engine._dtype is not None)


def start_record(
    census: Census, savings: list[str] | None, limit: int | None, resumed_at: int | None
) -> Start:
    """`savings` are the engine's, or None without one."""
    fused = defaults_of(census.optimizer).get("fused")
    on_state = ["fsdp"] * sharding.is_sharded(census.model) + ["fused"] * bool(fused)
    return Start(
        device=str(census.meter.device),
        world_size=parallel.world_size(),
        host=socket.gethostname(),
        pid=os.getpid(),
        process_started=psutil.Process().create_time(),
        limit_bytes=limit,
        resumed_at=resumed_at,
        traceable=census.meter.traceable,
        savings=[*(savings or ()), *on_state],
        has_engine=savings is not None,
    )


def blind_spots(meter: Meter, limit: int | None) -> Iterator[str]:
    if meter.missing:
        lost = "Per-step tensor figures" if meter.traceable else "Tensor figures and traces"
        yield f"{lost} are off{', and the limit' * bool(limit)}: {meter.missing}."
    if parallel.is_yet_to_join():
        yield _NO_GROUP
    if meter.after_freeze:
        yield _FROZEN


def other_devices(census: Census) -> str | None:
    """Known only after a step, since the loop may move the model once the profiler is on."""
    device = census.meter.device
    others = sorted({str(p.device) for p, _ in census.parameters() if p.device != device})
    if not others:
        return None
    return (
        f"Only {device} is measured, but there are parameters on {', '.join(others)}. "
        "Move the model to its device before the profiler starts."
    )

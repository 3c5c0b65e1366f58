"""The record that begins a recording: which process it is, and what a report need not advise."""

import os
import socket

import psutil

from minitrain.engine import Engine, parallel
from minitrain.engine.optimizers import defaults_of
from minitrain.profiler.capture.census import Census
from minitrain.profiler.run.records import Start


def engine_savings(engine: Engine) -> list[str]:
    return ["checkpointing"] * engine._recomputes + ["half"] * (engine._dtype is not None)


def start_record(
    census: Census, savings: list[str] | None, limit: int | None, resumed_at: int | None
) -> Start:
    """`savings` are the engine's, or None without one."""
    fused = defaults_of(census.optimizer).get("fused")
    on_state = ["fsdp"] * parallel.is_sharded(census.model) + ["fused"] * bool(fused)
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

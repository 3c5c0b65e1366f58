"""What a recording says as it begins: which process it is, and what it cannot measure."""

import os
import socket
from collections.abc import Iterator

import psutil
from torch import optim

from minitrain.engine import Engine, parallel, sharding
from minitrain.engine.optimizers import defaults_of, groups_of
from minitrain.profiler.capture.census import Census
from minitrain.profiler.capture.meters import Meter
from minitrain.profiler.run.records import Start

_FEW_TRAINED = 1 / 30  # of the weights: their gradients and Adam's state then add under a tenth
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


def _is_mostly_frozen(census: Census) -> bool:
    try:
        sizes = [(weight.numel(), weight.requires_grad) for weight, _ in census.parameters()]
    except Exception:  # a lazy weight has no size yet, and another subclass may raise anything
        return False
    trained = sum(size for size, trains in sizes if trains)
    return trained < _FEW_TRAINED * sum(size for size, _ in sizes)


def _savings_on_state(census: Census) -> list[str]:
    optimizer = census.optimizer
    momentum = any(group.get("momentum") for group in groups_of(optimizer))
    savings = {
        "fsdp": sharding.is_sharded(census.model),
        "fused": defaults_of(optimizer).get("fused"),
        "frozen": _is_mostly_frozen(census),
        "stateless": type(optimizer) is optim.SGD and not momentum,
    }
    return [name for name, is_on in savings.items() if is_on]


def start_record(
    census: Census, savings: list[str] | None, limit: int | None, resumed_at: int | None
) -> Start:
    """`savings` are the engine's, or None without one."""
    return Start(
        device=str(census.meter.device),
        world_size=parallel.world_size(),
        host=socket.gethostname(),
        pid=os.getpid(),
        process_started=psutil.Process().create_time(),
        limit_bytes=limit,
        resumed_at=resumed_at,
        traceable=census.meter.traceable,
        savings=[*(savings or ()), *_savings_on_state(census)],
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

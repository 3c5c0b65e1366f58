"""DDP's first buckets. A trace knows one by its all-reduce, which a failing step may not reach."""

from collections.abc import Container
from typing import Any

from torch.nn.parallel import DistributedDataParallel

from minitrain.engine.intercept import unwrap
from minitrain.profiler.capture.census import Census
from minitrain.profiler.run.records import Block


def name_buckets(census: Census, objects: list[Any], owned: Container[int]) -> int:
    """Those of any wrapper in `objects`, among the blocks not `owned`. Returns their bytes."""
    wrappers = [own for own in objects if issubclass(type(own), DistributedDataParallel)]
    wrappers = [own for own in wrappers if getattr(own, "logger", None)]  # else it is half built
    ours = (own for own in wrappers if unwrap(own) in census.names)
    logs = (own._get_ddp_logging_data() for own in ours if not own.gradient_as_bucket_view)
    sizes = [int(size) for log in logs for size in log.get("bucket_sizes", "").split(",") if size]
    blocks = census.meter.blocks() if sizes else {}
    loose, total = {a: size for a, size in blocks.items() if a not in owned}, 0
    for wanted in sizes:
        alike = (a for a, size in loose.items() if 0 <= size - wanted <= census.meter.padding(size))
        if address := next(alike, None):
            total += (size := loose.pop(address))
            census.remember_ownerless(address, Block(0, None, size, "ddp_buckets", op="DDP bucket"))
    return total

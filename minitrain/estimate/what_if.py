"""What each of the usual savings would do to the peak. Every row is an estimate of its own."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from minitrain.estimate.errors import MEASURE
from minitrain.estimate.predict import Predictor


@dataclass(frozen=True, slots=True)
class WhatIf:
    name: str
    overrides: tuple[str, ...]
    peak_bytes: int | None
    reason: str | None = None  # why there is no estimate


def _changes(predictor: Predictor) -> dict[str, list[tuple[str, ...]] | str]:
    """For each saving, the overrides of each way to make it, or the reason that it has none."""
    config, options = predictor.job.config, predictor.optimizer_options
    engine, batch = config.engine, config.data.batch_size
    classes = [",".join(level) for level in predictor.block_classes]
    halved = f"data.batch_size={-(-batch // 2)}"
    doubled = f"engine.gradient_accumulation={2 * engine.gradient_accumulation}"
    per_tensor = ("optimizer.foreach=false",)
    changes: dict[str, list[tuple[str, ...]] | str] = {
        "bf16": [("engine.precision=bf16",)],
        "activation checkpointing": [(f"engine.activation_checkpointing=[{c}]",) for c in classes],
        "half the batch, twice the accumulation": [(halved, doubled)],
        "fused optimizer": [("optimizer.fused=true", *per_tensor * bool(options.get("foreach")))],
        "per-tensor optimizer": [per_tensor],
    }
    obstacles = [
        ("bf16", engine.precision == "bf16", "already on"),
        ("activation checkpointing", not classes, "the model has no repeated blocks"),
        ("activation checkpointing", engine.activation_checkpointing, "already on"),
        ("half the batch, twice the accumulation", batch == 1, "the batch is 1"),
        ("fused optimizer", "fused" not in options, "this optimizer has no such option"),
        ("fused optimizer", options.get("fused"), "already on"),
        ("per-tensor optimizer", "foreach" not in options, "this optimizer has no such option"),
    ]
    return changes | {name: reason for name, applies, reason in obstacles if applies}


def what_if(predictor: Predictor) -> list[WhatIf]:
    base = predictor.peak().bytes

    def row(name: str, overrides: tuple[str, ...]) -> WhatIf:
        try:
            return WhatIf(name, overrides, predictor.peak(*overrides).bytes)
        except Exception as error:  # the model may refuse the change in any way
            text = str(error).removesuffix(MEASURE).removeprefix("command line: ").strip()
            cause = text.partition("\n")[0][:100] or type(error).__name__
            return WhatIf(name, overrides, None, f"fails: {cause}")

    def size(own: WhatIf) -> float:
        return own.peak_bytes or float("inf")

    rows = [
        WhatIf(name, (), None, ways)
        if isinstance(ways, str)
        else min((row(name, way) for way in ways), key=size)
        for name, ways in _changes(predictor).items()
    ]
    usable = [own for own in rows if own.peak_bytes is not None]
    if {"fused optimizer", "per-tensor optimizer"} <= {own.name for own in usable}:
        usable.pop()

    def combined(parts: Sequence[WhatIf]) -> WhatIf:
        return row("best combination", tuple(itertools.chain(*(own.overrides for own in parts))))

    # A change that saves nothing alone may save once another has moved the peak, so all start in.
    for idle in [own for own in usable if size(own) >= base]:
        without = [own for own in usable if own is not idle]
        if size(combined(without)) <= size(combined(usable)):
            usable = without
    best = min([combined(usable), *rows], key=size)
    if best in rows:  # some of them get in each other's way
        fewer = (itertools.combinations(usable, count) for count in range(2, len(usable)))
        best = min([best, *map(combined, itertools.chain(*fewer))], key=size)
    return [*rows, WhatIf("best combination", best.overrides, best.peak_bytes)]

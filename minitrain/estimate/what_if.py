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


Ways = list[tuple[str, ...]] | str  # the overrides of each way to save, or why there is none
_FUSED, _PER_TENSOR = "fused optimizer", "per-tensor optimizer"


def _ways(overrides: list[tuple[str, ...]], *obstacles: tuple[object, str]) -> Ways:
    return next((reason for applies, reason in obstacles if applies), overrides)


def _changes(predictor: Predictor) -> dict[str, Ways]:
    config, options = predictor.job.config, predictor.optimizer_options
    engine, batch = config.engine, config.data.batch_size
    safe = (sorted(set(level) - predictor.stateful) for level in predictor.block_classes)
    classes = [",".join(level) for level in safe if level]
    per_tensor, lacking = ("optimizer.foreach=false",), "this optimizer has no such option"
    return {
        "bf16": _ways([("engine.precision=bf16",)], (engine.precision == "bf16", "already on")),
        "activation checkpointing": _ways(
            [(f"engine.activation_checkpointing=[{names}]",) for names in classes],
            (engine.activation_checkpointing, "already on"),
            (not predictor.block_classes, "the model has no repeated blocks"),
            (not classes, "its blocks would update their buffers twice"),
        ),
        "half the batch, twice the accumulation": _ways(
            [predictor.resized(-(-batch // 2), 2 * engine.gradient_accumulation)],
            (batch == 1, "the batch is 1"),
        ),
        _FUSED: _ways(
            [("optimizer.fused=true", *(per_tensor if options.get("foreach") else ()))],
            (options.get("fused"), "already on"),
            ("fused" not in options, lacking),
        ),
        _PER_TENSOR: _ways([per_tensor], ("foreach" not in options, lacking)),
    }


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
    if any(own.name == _FUSED for own in usable):
        usable = [own for own in usable if own.name != _PER_TENSOR]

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

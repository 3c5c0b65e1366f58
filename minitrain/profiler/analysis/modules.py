"""Figures for each module, its children included."""

import functools
import re
from dataclasses import dataclass

from minitrain.profiler.analysis.peak import Peak


@dataclass(slots=True)
class ModuleFigures:
    at_peak_bytes: int = 0
    parameters_bytes: int = 0
    gradients_bytes: int = 0
    optimizer_state_bytes: int = 0
    kept_bytes: int = 0  # the most that forward had left for backward at once
    forward_peak_bytes: int | None = None  # the rise over the live bytes at its start
    backward_peak_bytes: int | None = None


@functools.lru_cache(maxsize=2**16)
def lineage(module: str | None) -> tuple[str, ...]:
    """The root (an empty name), then each ancestor, then the module itself."""
    if module is None:
        return ()
    return (*lineage(module.rpartition(".")[0]), module) if module else ("",)


def fold(module: str) -> str:
    """`h.3.mlp` becomes `h.*.mlp`. A last number stays: a Sequential's layers are not alike."""
    return re.sub(r"(?<![^.])\d+(?=\.)|(?<=\.)\d+$(?<!\*\.\d)", "*", module, count=1)


def module_figures(peak: Peak) -> dict[str, ModuleFigures]:
    """By module name; the whole model is the empty name."""
    figures: dict[str, ModuleFigures] = {}

    def of(name: str) -> ModuleFigures:
        return figures.get(name) or figures.setdefault(name, ModuleFigures())

    for block in peak.blocks:
        for name in lineage(block.module):
            of(name).at_peak_bytes += block.bytes
    for category, field in _FIELDS.items():
        for name, size in _most_at_once(peak, category).items():
            setattr(of(name), field, size)
    for name, field, rise in _rises(peak):
        setattr(of(name), field, max(rise, getattr(of(name), field) or 0))
    return figures


_FIELDS = {
    "parameters": "parameters_bytes",
    "gradients": "gradients_bytes",
    "optimizer_state": "optimizer_state_bytes",
    "activations": "kept_bytes",
}


def _most_at_once(peak: Peak, category: str) -> dict[str, int]:
    changes = []
    for block in peak.trace.blocks:
        if block.category == category and block.module is not None and not block.recomputed:
            changes.append((block.start, block.bytes, block.module))
            if block.end is not None:
                changes.append((block.end, -block.bytes, block.module))
    live: dict[str, int] = {}
    most: dict[str, int] = {}
    for _, change, module in sorted(changes):
        for name in lineage(module):
            size = live[name] = live.get(name, 0) + change
            if size > most.get(name, 0):
                most[name] = size
    return most


def _rises(peak: Peak) -> list[tuple[str, str, int]]:
    rises, spans = [], peak.trace.spans
    starts: dict[tuple[str, str], int] = {}  # of the stretches that are still open
    for span in [*spans, None]:
        start = len(peak.curve) if span is None else span.start
        field = f"{'forward' if span and span.kind == 'forward' else 'backward'}_peak_bytes"
        running = [(name, field) for name in lineage(span and span.module)]
        for key in [key for key in starts if key not in running]:
            stretch = peak.curve[starts.pop(key) - 1 : start]
            rises.append((*key, max(stretch) - stretch[0]))
        for key in running:
            starts.setdefault(key, start)
    return rises

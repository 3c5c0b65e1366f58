"""Figures for each module, its children included."""

import functools
import re
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Any

from minitrain.profiler.analysis.peak import Peak
from minitrain.profiler.run.records import Span, Trace, lineage


@dataclass(slots=True)
class ModuleFigures:
    at_peak_bytes: int = 0
    parameters_bytes: int = 0
    gradients_bytes: int | None = 0  # None if they are part of an ancestor's flat buffer
    optimizer_state_bytes: int = 0
    kept_bytes: int = 0  # the most that forward had left for backward at once
    forward_peak_bytes: int | None = None  # the rise over the live bytes at its start
    backward_peak_bytes: int | None = None


def fold(module: str) -> str:
    """`h.3.mlp` becomes `h.*.mlp`. A bare `3` stays: a Sequential's layers are not alike."""
    return re.sub(r"(?<![^.])\d+(?=\.)|(?<=\.)\d+$", "*", module, count=1)


def layer_kinds(trace: Trace) -> dict[str, frozenset[Hashable]]:
    """The parameter shapes and forward ops of each bare layer in a list, such as `net.0`."""
    modules = {block.module for block in trace.blocks if block.module}
    parents = {name for module in modules for name in lineage(module)[:-1]}
    kinds: dict[str, set[Hashable]] = {m: set() for m in modules - parents if fold(m)[-1] == "*"}
    for block in trace.blocks:
        if block.module in kinds and block.category == "parameters":
            kinds[block.module].add(tuple(block.shape or ()))
        elif block.module in kinds and "::" in (block.op or ""):
            kinds[block.module].add(block.op)
    return {module: frozenset(kind) for module, kind in kinds.items()}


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
    # A gradient with no parameter of its size beside it is one buffer for several, as under FSDP.
    sizes = {(b.module, b.bytes) for b in peak.trace.blocks if b.category == "parameters"}
    gradients = (b for b in peak.trace.blocks if b.category == "gradients")
    flat = {b.module for b in gradients if (b.module, b.bytes) not in sizes}
    for name, own in figures.items():
        if own.parameters_bytes and not own.gradients_bytes and flat.intersection(lineage(name)):
            own.gradients_bytes = None
    for name, field, rise in _rises(peak):
        setattr(of(name), field, max(rise, getattr(of(name), field) or 0))
    return figures


_FIELDS = {
    "parameters": "parameters_bytes",
    "gradients": "gradients_bytes",
    "optimizer_state": "optimizer_state_bytes",
    "activations": "kept_bytes",
}


def kept_by_groups(peak: Peak, groups: dict[str, Hashable]) -> dict[Hashable, int]:
    """`groups` has the group of each module that is in one."""

    @functools.cache
    def owners(module: str) -> set[Hashable]:
        return {groups[name] for name in lineage(module) if name in groups}

    return _most_at_once(peak, "activations", owners)


def _most_at_once(
    peak: Peak, category: str, owners: Callable[[str], Iterable[Any]] = lineage
) -> dict[Any, int]:
    changes = []
    for block in peak.trace.blocks:
        if block.category == category and block.module is not None and not block.recomputed:
            changes.append((block.start, block.bytes, block.module))
            if block.end is not None:
                changes.append((block.end, -block.bytes, block.module))
    live: dict[Any, int] = {}
    most: dict[Any, int] = {}
    for _, change, module in sorted(changes):
        for name in owners(module):
            size = live[name] = live.get(name, 0) + change
            if size > most.get(name, 0):
                most[name] = size
    return most


def _rises(peak: Peak) -> list[tuple[str, str, int]]:
    rises, spans = [], peak.trace.spans
    called = {span.module for span in spans}
    ends = [*(span.start for span in spans[1:]), len(peak.curve)]
    # The first and last moment of each stretch that is still open, and whose call keeps it open.
    stretches: dict[tuple[str, str], tuple[int, int, str]] = {}
    for span, end in zip([*spans, Span(0, None, "")], [*ends, 0], strict=False):
        field = f"{'forward' if span.kind == 'forward' else 'backward'}_peak_bytes"
        running = lineage(span.module)
        for key, (first, last, caller) in list(stretches.items()):
            if key[1] != field or caller not in running:
                stretch = peak.curve[first - 1 : last]
                rises.append((*key, max(stretch) - stretch[0]))
                del stretches[key]
        caller = ""
        for name in running:
            # A ModuleList is never called, so it lasts from its first item to its last.
            caller = name if name in called else caller
            first = stretches.get((name, field), (span.start,))[0]
            stretches[name, field] = first, end, caller
    return rises

"""The terminal's table of modules, in which repeated blocks share a row."""

from collections import Counter
from collections.abc import Hashable

from minitrain.profiler.analysis.modules import (
    ModuleFigures,
    fold,
    kept_by_groups,
    layer_kinds,
    module_figures,
)
from minitrain.profiler.analysis.peak import NO_MODULE, Peak, module_label
from minitrain.sizes import format_size


def module_rows(peak: Peak) -> list[tuple[str, ...]]:
    """A shared row's sizes are of all its blocks, and its peaks are the highest among them."""
    figures = module_figures(peak)
    names = {module_label(name): name for name in figures}
    own, kinds = peak.modules, layer_kinds(peak.trace)
    groups: dict[tuple[str, Hashable], list[str]] = {}
    for label in own | names:
        groups.setdefault((fold(label), kinds.get(label)), []).append(label)
    patterns, rows = Counter(folded for folded, _ in groups), []
    kept = kept_by_groups(
        peak, {names[n]: key for key in groups for n in groups[key] if n in names}
    )
    for (folded, kind), labels in groups.items():
        if own.keys().isdisjoint(labels):
            continue
        members: list[ModuleFigures] = [figures[names[n]] for n in labels if n != NO_MODULE]
        sizes = [
            sum(own.get(label, 0) for label in labels),
            kept.get((folded, kind), 0) if members else None,
            *(
                max((p for m in members if (p := getattr(m, field)) is not None), default=None)
                for field in ("forward_peak_bytes", "backward_peak_bytes")
            ),
        ]
        name = folded if patterns[folded] == 1 else _numbered(folded, labels)
        rows.append((f"{name} ({len(labels)})" if len(labels) > 1 else labels[0], sizes))
    rows.sort(key=lambda row: -(row[1][0] or 0))
    return [(name, *("-" if s is None else format_size(s) for s in sizes)) for name, sizes in rows]


def _numbered(folded: str, labels: list[str]) -> str:
    """`net.{0,2,4}`, where `net.*` would also cover layers of another kind."""
    before, _, after = folded.partition("*")
    numbers = [label.removeprefix(before).removesuffix(after) for label in labels]
    numbers.sort(key=lambda number: (len(number), number))
    shown = numbers[:4] + ["..."] * (len(numbers) > 4)
    return f"{before}{{{','.join(shown)}}}{after}"

"""What changed between two runs, or two traced steps."""

import math
from collections.abc import Callable
from typing import Any

from minitrain.errors import UsageError
from minitrain.profiler.analysis.peak import NO_MODULE, Peak, module_label, total_by
from minitrain.profiler.analysis.summary import Summary
from minitrain.profiler.run.records import FORMAT, Block
from minitrain.sizes import format_size, parse_size

NO_LINE = "(no line)"
_GROUPS: dict[str, Callable[[Block], str]] = {
    "categories": lambda block: block.category,
    "modules": lambda block: module_label(block.module),
    "sources": lambda block: block.source or NO_LINE,
}


def diff(
    base_bytes: int | None, new_bytes: int | None, base: Peak | None, new: Peak | None
) -> dict[str, Any]:
    """What `diff --json` prints. The lists are empty unless both sides have a trace."""
    result: dict[str, Any] = {
        "format": FORMAT,
        "peak_bytes": {"base": base_bytes, "new": new_bytes},
    }
    for group, key in _GROUPS.items():
        before = total_by(base.blocks, key) if base and new else {}
        after = total_by(new.blocks, key) if base and new else {}
        sizes = {name: (before.get(name, 0), after.get(name, 0)) for name in before | after}
        rows = [{"name": n, "base": b, "new": a, "change": a - b} for n, (b, a) in sizes.items()]
        result[group] = sorted(rows, key=lambda row: -abs(row["change"]))
    return result | {"notes": []}


def diff_runs(base: Summary, new: Summary) -> dict[str, Any]:
    """Compares the runs' peaks, and their highest traced steps."""
    # Without counters, a trace's peak is the only one there is.
    peaks = [own.peak_bytes or (own.peak.bytes if own.peak else None) for own in (base, new)]
    result = diff(peaks[0], peaks[1], base.peak, new.peak)
    for name, own, size in (("base", base, peaks[0]), ("new", new, peaks[1])):
        if own.status != "finished":
            result["notes"].append(f"The {name} run's status is {own.status.replace('_', ' ')}.")
        if own.peak is None:
            result["notes"].append(f"The {name} run has no trace, so there is no breakdown.")
        elif size and own.peak.bytes < 0.99 * size:
            result["notes"].append(
                f"The {name} run's breakdown is of step {own.peak.trace.step}, which peaks at "
                f"{format_size(own.peak.bytes)}: its highest step was not traced."
            )
    return result


def gate(changes: dict[str, Any], new_status: str, threshold: str) -> str | None:
    """Why the new run fails `--fail-above`, or None if it passes."""
    base, new = changes["peak_bytes"]["base"], changes["peak_bytes"]["new"]
    allowed = _allowed_growth(threshold, base or 0)
    if new_status == "out_of_memory":  # its peak stopped short of what it needed
        return "FAILED: the new run ran out of memory."
    if base is None or new is None:
        raise UsageError("--fail-above needs a peak in both runs, and one has none.")
    if new - base <= allowed:
        return None
    text = f"FAILED: the peak grew by {format_size(new - base)}, more than {threshold}."
    for group, label, nameless in (("modules", "module", NO_MODULE), ("sources", "line", NO_LINE)):
        grown = (row for row in changes[group] if row["change"] > 0 and row["name"] != nameless)
        if row := next(grown, None):
            text += f" The {label} that grew most: {row['name']} (+{format_size(row['change'])})."
    return text


def _allowed_growth(threshold: str, base_bytes: int) -> float:
    """The bytes that `2%` or `10MiB` allows."""
    text = threshold.strip()
    try:
        if text.endswith("%"):
            share = float(text[:-1])
            if 0 <= share < math.inf:
                return base_bytes * share / 100
        else:
            return 0 if text.rstrip(" bB") == "0" else parse_size(text)
    except ValueError:
        pass
    raise UsageError(
        f"--fail-above takes a share such as 2% or a size such as 10MiB, not {text!r}."
    )

"""Whether a diff passes `--fail-above`."""

import math
import re
from typing import Any

from minitrain.errors import UsageError
from minitrain.profiler.analysis.diff import NO_LINE
from minitrain.profiler.analysis.peak import NO_MODULE
from minitrain.sizes import format_size, parse_size

_UNFINISHED = {"out_of_memory": "ran out of memory", "failed": "failed", "cut_off": "was cut off"}


def gate(changes: dict[str, Any], base_need: int, new_status: str, threshold: str) -> str | None:
    """Why the new run fails, or None if it passes. A base that ran out had a need past its peak."""
    base, new = changes["peak_bytes"]["base"], changes["peak_bytes"]["new"]
    base = base and max(base, base_need)
    allowed = _allowed_growth(threshold, base or 0)
    if new_status in _UNFINISHED:  # its peak stopped short of what it needed
        return f"FAILED: the new run {_UNFINISHED[new_status]}."
    if base is None or new is None:
        raise UsageError("--fail-above needs a peak in both runs, and one has none.")
    if new - base <= allowed:
        return None
    unit = " bytes" * threshold.strip().isdecimal()
    text = f"FAILED: the peak grew by {format_size(new - base)}, more than {threshold}{unit}."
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
            return 0 if re.fullmatch(r"(?i)0\s*([kmgt]i?)?b?", text) else parse_size(text)
    except ValueError:
        pass
    raise UsageError(
        f"--fail-above takes a share such as 2% or a size such as 10MiB, not {text!r}."
    )

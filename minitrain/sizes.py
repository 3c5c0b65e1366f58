"""Sizes in bytes, to and from text."""

import math
import re

from minitrain.errors import UsageError


def parse_size(size: int | float | str) -> int:
    """Bytes in `8GiB`, `8 GB` or `8589934592`. GB is 10^9 and GiB is 2^30."""
    from pydantic import ByteSize, TypeAdapter  # slow to import, and `show` never needs it

    text = str(int(size) if isinstance(size, float) and math.isfinite(size) else size).strip()
    # ByteSize ignores what follows the first unit, so it would read "1,5GB" as one byte.
    if re.fullmatch(r"\d*\.?\d+\s*([kmgt]i?)?b|\d+", text, re.IGNORECASE):
        parsed = int(TypeAdapter(ByteSize).validate_python(text))
        if parsed > 0:
            return parsed
    raise UsageError(f"{size!r} is not a size. Write it as 8GiB, 8GB or a number of bytes.")


def format_size(size: float | None) -> str:
    if size is None:
        return "n/a"
    for unit, scale in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if abs(size) >= scale:
            return f"{size / scale:.{2 if unit == 'GiB' else 1}f} {unit}"
    return f"{size:.0f} B"

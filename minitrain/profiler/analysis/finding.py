"""A finding, and the margins and wording that all rules share."""

import os.path
from dataclasses import dataclass

NOTABLE_BYTES = 2**16
_NOTABLE_SHARE = 0.1  # of the peak
OWN_PHASES = ("data", "forward", "backward", "optimizer", "other")  # the rest are the user's


@dataclass(frozen=True, slots=True)
class Finding:
    kind: str
    bytes: int | None
    source: str | None
    message: str


def file_name(source: str) -> str:
    """Without its folders, but for the package of an `__init__.py`, which alone says nothing."""
    folder, name = os.path.split(source)
    return os.path.join(os.path.basename(folder), name) if name.startswith("__init__.py") else name


def short_source(source: str) -> str:
    return file_name(source) if os.path.isabs(source) else source


def at(source: str | None) -> str:
    return f" at {short_source(source)}" if source else ""


def step_name(step: int, mode: str) -> str:
    return f"step {step}" if mode == "train" else f"test step {step}"


def notable(size: float, whole: float) -> bool:
    return size >= max(NOTABLE_BYTES, _NOTABLE_SHARE * whole)

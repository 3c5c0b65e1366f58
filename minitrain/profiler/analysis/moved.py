"""Recognise a source line that an edit has moved, by what it allocates."""

import difflib
import re

from minitrain.profiler.analysis.finding import file_name
from minitrain.profiler.analysis.modules import fold
from minitrain.profiler.run.records import Trace

_CELL = re.compile(r"In\[\d+]")
_Lines = dict[int, frozenset[tuple[str, str | None]]]  # the modules and ops of each line of a file


def moved_lines(base: Trace, new: Trace) -> dict[str, str]:
    """What to call each of `base`'s lines whose number means another line in `new`."""
    if base.mode != new.mode:  # training and evaluation do the same ops on other lines
        return {}
    before, after = _files(base), _files(new)
    names = {}
    for file, now in _successors(before, after).items():
        pairs = _align(before[file], after[now]) or {line: line for line in before[file]}
        for line in before[file]:
            old = f"{file}:{line}"
            names[old] = f"{now}:{pairs[line]}" if line in pairs else f"{old} (in base)"
    return {old: name for old, name in names.items() if name != old}


def _successors(before: dict[str, _Lines], after: dict[str, _Lines]) -> dict[str, str]:
    """The new name of each file: its own, or else the one of its kind that does most of its work.

    A notebook's cell has a new number in each run, and a file's folder depends on where it ran.
    """
    found = {file: file for file in before.keys() & after.keys() if not _CELL.fullmatch(file)}
    old, new = (
        {file: frozenset().union(*own[file].values()) for file in own.keys() - found.keys()}
        for own in (before, after)
    )
    pairs = ((a, b) for a in old for b in new if _kind(a) == _kind(b))
    shared = [(len(old[a] & new[b]), a == b, a, b) for a, b in pairs]
    for count, _, file, now in sorted(shared, reverse=True):
        if count and file not in found and now not in found.values():
            found[file] = now
    return found


def _kind(file: str) -> str:
    return "a cell" if _CELL.fullmatch(file) else file_name(file)


def _files(trace: Trace) -> dict[str, _Lines]:
    files: dict[str, _Lines] = {}
    for source, module, op in {(b.source, b.module, b.op) for b in trace.blocks if b.source}:
        file, _, number = source.rpartition(":")
        if number.isdecimal():
            lines, line = files.setdefault(file, {}), int(number)
            lines[line] = lines.get(line, frozenset()) | {(fold(module or ""), op)}
    return files


def _align(before: _Lines, after: _Lines) -> dict[int, int]:
    """The new number of each old line. Empty unless that fits better than the numbers do."""
    old, new = sorted(before), sorted(after)
    matcher = difflib.SequenceMatcher(
        None, [before[line] for line in old], [after[line] for line in new], autojunk=False
    )
    pairs: dict[int, int] = {}
    for kind, old_from, old_to, new_from, new_to in matcher.get_opcodes():
        if kind in ("equal", "replace"):  # a line that was edited keeps its place among the others
            pairs.update(zip(old[old_from:old_to], new[new_from:new_to], strict=False))
    moved = sum(len(before[line] & after[now]) for line, now in pairs.items())
    unmoved = sum(len(before[line] & after[line]) for line in before.keys() & after.keys())
    shifted = sum(line != now for line, now in pairs.items())  # one alone may be another branch
    wrapper = len(before) == len(after) == 1 and moved > 1  # one line calls all the layers
    return pairs if moved > unmoved and (shifted > 1 or wrapper) else {}

"""The parts that terminal reports are made of, for 80 columns."""

import itertools
import re
from collections.abc import Iterable, Sequence
from typing import Any, TextIO

from rich.console import Console
from rich.table import Table
from rich.text import Text

from minitrain.printable import plain
from minitrain.profiler.analysis.finding import Finding, file_name
from minitrain.profiler.analysis.modules import fold
from minitrain.profiler.analysis.peak import Peak
from minitrain.profiler.run.records import FAILURE_TENSORS, Block, Failure, Rank, Step
from minitrain.profiler.views import text
from minitrain.profiler.views.advice import failure_advice
from minitrain.profiler.views.module_rows import module_rows
from minitrain.sizes import format_size

_WIDTH = 80
ROWS = 8
_CHART_ROWS, _CHART_COLUMNS = 4, 64
_SHORT_DTYPES = {"bfloat": "bf", "float": "f", "uint": "u", "int": "i"}
_BREAK = "\x1f"  # rich may end a line after it, and gives it no width


class Printer:
    """Everything goes through `Text`, so that no name is ever read as markup."""

    def __init__(self, file: TextIO | None = None) -> None:
        # In a notebook, rich would make an output of each line.
        self._console = Console(file=file, width=_WIDTH, highlight=False, force_jupyter=False)
        self.blocks = " ▁▂▃▄▅▆▇█" if self._console.encoding.startswith("utf") else " ...:::##"

    def line(self, line: str = "", style: str = "") -> None:
        for wrapped in Text(plain(line), style).wrap(self._console, _WIDTH, overflow="fold"):
            wrapped.rstrip()
            self._console.print(wrapped, style=style)

    def heading(self, heading: str) -> None:
        self.line()
        self.line(heading, "bold")

    def table(self, header: Sequence[str], rows: Iterable[Sequence[str]], align: str) -> None:
        """`align` has an l or an r for each column; an L may wrap to fit."""
        table = Table(box=None, padding=(0, 0, 0, 2), header_style="dim", show_header=any(header))
        for name, side in zip(header, align, strict=True):
            justify: Any = "right" if side == "r" else "left"
            table.add_column(name, justify=justify, no_wrap=side != "L", overflow="fold")
        for row in rows:
            table.add_row(*(Text(_breakable(plain(cell))) for cell in row))
        with self._console.capture() as captured:
            self._console.print(table)
        lines = captured.get().replace(_BREAK, "").splitlines()
        self._console.file.write("".join(f"{line.rstrip()}\n" for line in lines))

    def categories(self, sizes: dict[str, int]) -> None:
        total = sum(sizes.values()) or 1
        rows = [
            (name, format_size(size), f"{size / total:.0%}", self.blocks[-1] * (40 * size // total))
            for name, size in sorted(sizes.items(), key=lambda pair: -pair[1])
            if size
        ]
        self.table([""] * 4, rows, "lrrl")

    def tensors(self, blocks: list[Block], cut: bool = False) -> None:
        """Tensors that differ only in which repeated block they belong to share a row.

        If the list was `cut`, there may be more of its smallest size.
        """
        groups: dict[tuple[Any, ...], list[Block]] = {}
        for block in blocks:
            category = block.category + " (recomputed)" * block.recomputed
            place = (fold(block.module or ""), _op(block), file_name(block.source or ""))
            groups.setdefault((block.bytes, _shape(block), category, place), []).append(block)
        rows = []
        for (size, shape, category, place), alike in itertools.islice(groups.items(), ROWS):
            module = alike[0].module if len({b.module for b in alike}) == 1 else place[0]
            more = "+" * (cut and size == blocks[-1].bytes)
            count = f"{len(alike)}{more} x " if len(alike) > 1 or more else ""
            where = " ".join(filter(None, (module, *place[1:])))
            rows.append((count + format_size(size), shape, category, where))
        self.table(("size", "tensor", "category", "module, op and line"), rows, "rLLL")

    def findings(self, findings: list[Finding]) -> None:
        for finding in findings:
            self.line()
            self.line(finding.message, "yellow")

    def failure(self, number: int | None, failure: Failure, rank: Rank) -> None:
        self.line()
        self.line(text.failure_sentence(number, failure, rank.start.limit_bytes), "bold red")
        if failure.categories:
            self.heading("Live at that moment")
            self.categories(failure.categories)
            self.line()
            self.tensors(failure.tensors, len(failure.tensors) == FAILURE_TENSORS)
        if advice := failure_advice(failure, rank):
            self.line()
            self.line(advice, "yellow")

    def peak(self, peak: Peak, title: str) -> None:
        self.heading(title)
        self.categories(peak.categories)
        if recomputed := peak.recomputed_bytes:
            self.line(f"  Checkpointing recomputed {format_size(recomputed)} during backward.")
        self.heading("Modules, by their own bytes at the peak")
        header = ("module", "at the peak", "kept by fwd", "fwd peak", "bwd peak")
        self.table(header, module_rows(peak)[:ROWS], "Lrrrr")
        self.heading("Largest tensors at the peak")
        self.tensors(peak.blocks)

    def chart(self, steps: list[Step]) -> None:
        counted = all(step.peak_bytes is not None for step in steps)
        sizes = [(step.peak_bytes if counted else step.process_bytes) or 0 for step in steps]
        columns = min(len(sizes), _CHART_COLUMNS)
        edges = [len(sizes) * column // columns for column in range(columns + 1)]
        bars = [max(sizes[start:end]) for start, end in itertools.pairwise(edges)]
        top, repeat = max(bars) or 1, min(4, _CHART_COLUMNS // columns)
        self.heading(f"{'Peak' if counted else 'Process memory'} over the steps")
        for row in reversed(range(_CHART_ROWS)):
            heights = (round(8 * _CHART_ROWS * bar / top) - 8 * row for bar in bars)
            label = format_size(top) if row == _CHART_ROWS - 1 else "" if row else "0"
            cells = "".join(self.blocks[max(0, min(8, height))] * repeat for height in heights)
            self.line(f"{label:>12} {cells}")
        first, last = f"step {steps[0].step}", steps[-1].step if len(steps) > 1 else ""
        self.line(f"{'':12} {first} {last:>{max(0, columns * repeat - len(first) - 1)}}")


def _breakable(cell: str) -> str:
    """A name or shape that is wider than its column wraps between its parts."""
    first, space, rest = cell.partition(" ")
    return re.sub(r"[./,](?!py:)", rf"\g<0>{_BREAK}", first) + space + rest


def _shape(block: Block) -> str:
    dtype = block.dtype or ""
    for long, short in _SHORT_DTYPES.items():
        dtype = dtype.replace(long, short)
    return dtype + ("" if block.shape is None else f"[{','.join(map(str, block.shape))}]")


def _op(block: Block) -> str | None:
    return block.op and block.op.removeprefix("aten::")

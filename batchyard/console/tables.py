"""Lay out tables for the terminal: their width, and one format for the numbers of a column."""

import math
import os
import re
import shutil
import sys
import textwrap
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal

from batchyard.console.messages import as_text

GAP = "  "
_NUMBER = re.compile(r"-?(0|[1-9]\d*)(\.\d+)?(e[-+]?\d{1,2})?")
_FIGURE = re.compile(r"[-+]?[\d,.]+( MB| to -?[\d.]+)?")
_NARROWEST_TEXT = 8


@dataclass(frozen=True)
class Column:
    """A table's column, with its cells as text."""

    heading: str
    cells: list[str]
    is_number: bool = False
    # A heading above this column and its neighbours.
    group: str = ""
    # The rows that hold the best value.
    best: frozenset[int] = frozenset()

    @property
    def width(self) -> int:
        return max(map(text_width, (*self.heading.split("\n"), *self.cells)))


def terminal_width() -> float:
    """Return the columns that output may fill. A pipe or a file has no limit, unless `$COLUMNS` sets one."""
    return shutil.get_terminal_size().columns if sys.stdout.isatty() or "COLUMNS" in os.environ else math.inf


def text_width(text: str) -> int:
    """Count the terminal cells that a text takes: two for a Chinese character, and none for an accent."""
    if text.isascii():
        return len(text)
    return sum(
        1 + (unicodedata.east_asian_width(character) in "WF") - bool(unicodedata.combining(character))
        for character in text
    )


def padded(text: str, width: int, *, to_the_right: bool = False) -> str:
    space = " " * (width - text_width(text))
    return space + text if to_the_right else text + space


def one_line(value: object) -> str:
    """Return a value as the text of a cell, with no line break, tab or control character."""
    return "" if value is None else as_text(" ".join(str(value).replace("\t", " ").splitlines()))


def table_width(columns: Sequence[Column]) -> int:
    return sum(column.width + len(GAP) for column in columns) - len(GAP)


def with_folded_heading(column: Column) -> Column:
    """Break a heading that is wider than its cells into lines, after each `_` or `.` where needed."""
    lines, widest = [""], max(map(text_width, column.cells))
    for part in (parts := re.split(r"(?<=[_.])", column.heading)):
        if lines[-1] and len(lines[-1] + part) > max(widest, *map(len, parts)):
            lines.append("")
        lines[-1] += part
    return replace(column, heading="\n".join(lines))


def shortened(column: Column, width: float) -> Column:
    """Cut the middle out of the cells that are wider than `width`, since names and paths differ at both ends."""

    def cut(text: str) -> str:
        kept, short = int(min(width, len(text))), text
        while text_width(short) > max(width, _NARROWEST_TEXT):
            short, kept = f"{text[: kept - kept // 2]}…{text[len(text) - kept // 2 :]}", kept - 1
        return short

    return replace(column, cells=list(map(cut, column.cells)))


def lines_of(columns: Sequence[Column]) -> list[str]:
    """Return the lines of a table. Headings of several lines are aligned at their last."""
    depth = max(column.heading.count("\n") for column in columns)
    texts = []
    for column in columns:
        cells, width = [*[""] * depth, *column.heading.split("\n")][-depth - 1 :] + column.cells, column.width
        texts.append([padded(cell, width, to_the_right=column.is_number) for cell in cells])
    return [GAP.join(row).rstrip() for row in zip(*texts, strict=True)]


def print_table(rows: Iterable[Sequence[object]], headings: Sequence[str] = (), indent: str = "") -> None:
    """Print rows with their columns aligned, numbers to the right. An empty column is left out.

    Nothing is cut or folded, so that commands and paths can be pasted.
    """
    columns = []
    for place, values in enumerate(zip(*rows, strict=True)):
        if any(cells := list(map(one_line, values))):
            is_number = all(_FIGURE.fullmatch(cell) for cell in cells if cell)
            columns.append(Column(headings[place] if headings else "", cells, is_number))
    for line in lines_of(columns)[0 if headings else 1 :] if columns else ():
        print(indent + line)


def short_heading(key: str, keys: Sequence[str]) -> str:
    """Return a key's last part, such as `learning_rate`, if that is clear among `keys`, and else the whole key."""
    last = key.rpartition(".")[2]
    is_clear = last not in ("name", "path") and len(last) > 3 and sum(one.endswith(last) for one in keys) == 1
    return last if is_clear else key


def wrapped(text: str, width: float) -> str:
    """Break a sentence between its words, and indent the lines after the first."""
    if text_width(text) <= width:
        return text
    return textwrap.fill(text, int(width), subsequent_indent=GAP, break_long_words=False, break_on_hyphens=False)


def number_format(values: Iterable[float], digits: int = 4) -> str:
    """Return one format for a column, which gives its largest number `digits` significant digits and its smallest two.

    A column that also holds an outlier, such as a loss that exploded, keeps three digits of its middle number.
    """
    numbers = [value for value in values if math.isfinite(value)]
    sizes = sorted(abs(value) for value in numbers if value)
    if not sizes or all(isinstance(value, int) for value in numbers):
        return ",.0f"
    if sizes[0] < 1e-4 and sizes[-1] < 1:
        return ".1e"

    def decimals(size: float, digits: int) -> int:
        return digits - 1 - math.floor(math.log10(float(f"{size:.{digits}g}")))

    middle = sizes[(len(sizes) - 1) // 2]
    wanted = (decimals(sizes[-1], digits), decimals(middle, min(digits, 3)), decimals(sizes[0], min(digits, 2)))
    return f",.{min(7, max(0, *wanted))}f"


def settings_column(heading: str, cells: list[str]) -> Column:
    """Make the column of a setting. If all its values are numbers, they get one format and lose no digit."""
    if not all(_NUMBER.fullmatch(cell) for cell in cells if cell):
        return Column(heading, cells)
    numbers = {cell: Decimal(cell).normalize() for cell in cells if cell}
    # Text such as a version, where 1.1 is not 1.10.
    if len(set(numbers.values())) < len(numbers):
        return Column(heading, cells)
    if any("e" in cell for cell in numbers):
        style = f".{max(len(number.as_tuple().digits) for number in numbers.values()) - 1}e"
    else:
        style = f".{max((len(cell.partition('.')[2]) for cell in numbers), default=0)}f"
    return Column(heading, [format(numbers[cell], style) if cell else "" for cell in cells], is_number=True)

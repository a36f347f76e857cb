"""A report as text, for the terminal and as Markdown."""

import re
from collections.abc import Iterator, Sequence

from batchyard.report.grids import Column, Grid, grouped, split_mark
from batchyard.report.scores import scores_grid
from batchyard.report.tables import Table

_GAP = "  "
_MARKDOWN_SIGNS = re.compile(r"[\\`*\[\]<>|&~$#!@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.")


def _grids(tables: Sequence[Table], tests_anew: bool) -> Iterator[Grid]:
    for table in tables:
        yield table.main_grid()
        # Of one test set, the runs' own table says as much.
        if (found := table.comparison) and (tests_anew or (len(found.sets) > 1 and found.is_dense)):
            yield scores_grid(table, tests_anew=tests_anew)


def as_text(tables: Sequence[Table], width: float, *, tests_anew: bool = False) -> str:
    parts = []
    for grid in _grids(tables, tests_anew):
        parts += ["\n".join(_lines(block)) for block in grid.blocks(lambda one: len(_padded(one)[0] + _GAP), width)]
        parts.append("\n".join(map(_one_line, grid.caption)))
    return "\n\n".join(filter(None, parts))


def _lines(block: Sequence[Column]) -> Iterator[str]:
    groups = {}
    for place, group in enumerate(grouped(block)):
        rows = [_GAP.join(row) for row in zip(*map(_padded, group), strict=True)]
        title = _one_line(group[0].group)
        groups[place] = [row.rjust(len(title)) for row in (title.center(len(rows[0])), *rows)]
    lines = (_GAP.join(row).rstrip() for row in zip(*groups.values(), strict=True))
    yield from filter(None, [next(lines)])
    yield from lines


def _one_line(text: str) -> str:
    return re.sub(r"[\t\n]", " ", text)


def _padded(column: Column) -> list[str]:
    cells = [_one_line(cell) for cell in (column.heading, *column.cells)]
    if column.is_number and any(split_mark(cell)[1] for cell in cells):
        cells = [cell if split_mark(cell)[1] else f"{cell} " for cell in cells]
    width = max(map(len, cells))
    return [cell.rjust(width) if column.is_number else cell.ljust(width) for cell in cells]


def markdown_text(text: str) -> str:
    return _MARKDOWN_SIGNS.sub(r"\\\g<0>", _one_line(text).strip())


def markdown_grid(grid: Grid) -> str:
    def cells(column: Column) -> list[str]:
        texts = (
            f"**{markdown_text(cell)}**" if n in column.best else markdown_text(cell)
            for n, cell in enumerate(column.cells)
        )
        return [markdown_text(f"{column.group} {column.heading}"), "---:" if column.is_number else "---", *texts]

    rows = "\n".join(f"| {' | '.join(row)} |" for row in zip(*map(cells, grid.columns), strict=True))
    return "\n\n".join(filter(None, [rows, "\n".join(f"- {markdown_text(note)}" for note in grid.caption)]))


def as_markdown(tables: Sequence[Table], *, tests_anew: bool = False) -> str:
    return "\n\n".join(map(markdown_grid, _grids(tables, tests_anew))) + "\n"

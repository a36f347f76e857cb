"""A report as text, for the terminal and as Markdown."""

import re
from collections.abc import Iterator, Sequence

from batchyard.console.tables import GAP, Column, one_line, padded, shortened, text_width, wrapped
from batchyard.report.grids import Grid, grouped, split_mark
from batchyard.report.scores import scores_grid
from batchyard.report.tables import Table

_MARKDOWN_SIGNS = re.compile(r"[\\`*\[\]<>|&~$#!@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.")


def _grids(tables: Sequence[Table], tests_anew: bool) -> Iterator[Grid]:
    for table in tables:
        yield table.main_grid()
        # With only one test set, the main table already shows all the scores.
        if (found := table.comparison) and (tests_anew or (len(found.sets) > 1 and found.is_dense)):
            yield scores_grid(table, tests_anew=tests_anew)


def as_text(tables: Sequence[Table], width: float, *, tests_anew: bool = False) -> str:
    parts = []
    for grid in _grids(tables, tests_anew):
        # A long name or value must leave space for the figures.
        lead, figures = ([_narrowed(column, width / 3) for column in own] for own in (grid.lead, grid.figures))
        blocks = Grid(grid.title, lead, figures).blocks(lambda one: text_width(_padded(one)[0] + GAP), width + len(GAP))
        parts += ["\n".join(_lines(block)) for block in blocks]
        parts.append("\n".join(wrapped(one_line(note), width) for note in grid.caption))
    return "\n\n".join(filter(None, parts))


def _narrowed(column: Column, width: float) -> Column:
    return column if column.is_number or column.heading == "id" else shortened(column, width)


def _lines(block: Sequence[Column]) -> list[str]:
    groups = []
    for group in grouped(block):
        rows = [GAP.join(row) for row in zip(*map(_padded, group), strict=True)]
        title = one_line(group[0].group)
        groups.append([row.rjust(len(title)) for row in (title.center(len(rows[0])), *rows)])
    titles, *lines = (GAP.join(row).rstrip() for row in zip(*groups, strict=True))
    return [titles, *lines] if titles else lines


def _padded(column: Column) -> list[str]:
    cells = [one_line(cell) for cell in (column.heading, *column.cells)]
    if column.is_number and any(split_mark(cell)[1] for cell in cells):
        cells = [cell if split_mark(cell)[1] else f"{cell} " for cell in cells]
    width = max(map(text_width, cells))
    return [padded(cell, width, to_the_right=column.is_number) for cell in cells]


def markdown_text(text: str) -> str:
    return _MARKDOWN_SIGNS.sub(r"\\\g<0>", one_line(text).strip())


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

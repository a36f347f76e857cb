"""A table as cells of text, which every format can lay out."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from batchyard.console.tables import Column

# The marks after a score that is significantly better, or worse, than the baseline's.
BETTER, WORSE = "†", "‡"


@dataclass(frozen=True)
class Grid:
    title: str
    # The columns that say what a row is.
    lead: list[Column]
    figures: list[Column]
    # What a reader must know of the figures, in sentences.
    caption: list[str] = field(default_factory=list)

    @property
    def columns(self) -> list[Column]:
        return self.lead + self.figures

    def blocks(self, width_of: Callable[[Column], int], max_width: float) -> list[list[Column]]:
        """Split a table into blocks of at most `max_width`. Each repeats the lead, and a group stays together."""
        blocks = [list(self.lead)]
        for group in grouped(self.figures):
            for piece in [group] if group[0].group else [[column] for column in group]:
                if len(blocks[-1]) > len(self.lead) and sum(map(width_of, blocks[-1] + piece)) > max_width:
                    blocks.append(list(self.lead))
                blocks[-1] += piece
        return blocks


def grouped(columns: Sequence[Column]) -> list[list[Column]]:
    """Group the neighbouring columns that have the same group heading."""
    return [list(group) for _, group in itertools.groupby(columns, lambda column: column.group)]


def split_mark(cell: str) -> tuple[str, str]:
    """Split a cell into its number and its mark of significance."""
    return (cell[:-1], cell[-1]) if cell.endswith((BETTER, WORSE)) else (cell, "")

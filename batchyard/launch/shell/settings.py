"""The settings of `action=command`."""

import re
from typing import Self

from pydantic import model_validator

from batchyard.launch.shell.launcher_text import launches_in
from batchyard.spec.section import Text
from batchyard.spec.settings import Settings

# The variable that holds each section's path.
PATH_VARIABLES = {"model": "BATCHYARD_MODEL", "data": "BATCHYARD_DATA"}


class CommandSpec(Settings):
    line: Text | None = None
    """What bash runs on every rank, or once a node if it has a launcher such as torchrun. See [scripts](scripts.md)."""
    resumes: bool = False
    """The line finds its own checkpoints, so end it before the time limit and run it again."""
    maximize: Text | None = None
    """The figure in the line's result.json whose highest value wins `best:`."""
    minimize: Text | None = None
    """The figure in the line's result.json whose lowest value wins `best:`."""

    OUTSIDE_ID = ("resumes", "maximize", "minimize")
    NAMES_RUNS = ("line",)

    @model_validator(mode="after")
    def _has_one_figure(self) -> Self:
        if self.maximize and self.minimize:
            raise ValueError("takes maximize or minimize, not both")
        return self

    def shell_line(self) -> str | None:
        return self.line

    def reads(self) -> list[str]:
        return [section for section, name in PATH_VARIABLES.items() if re.search(rf"\b{name}\b", self.line or "")]

    def starts_ranks(self) -> bool:
        return bool(launches_in(self.line or ""))

    def ranked_by(self) -> str | None:
        return f"max:{self.maximize}" if self.maximize else self.minimize and f"min:{self.minimize}"

"""How a rank or an attempt ended."""

from dataclasses import dataclass
from typing import Literal

Kind = Literal[
    "done",
    "stopped",  # on request, with its work saved
    "cancelled",
    "error",  # in the code or the data, so that another try would end the same way
    "fault",  # of the machine, and so worth another try
]


@dataclass(frozen=True)
class Outcome:
    kind: Kind
    reason: str = ""
    rank: int | None = None
    time: float = 0.0
    # A later attempt follows without the user doing anything.
    goes_on: bool = False
    # Slurm's name for the one node that a fault points to.
    node: str | None = None
    # The ranks never got connected, which is seldom cured by trying again.
    is_unconnected: bool = False

    def describe(self) -> str:
        where = f" on {self.node}" if self.node else ""
        return self.reason if self.rank is None else f"rank {self.rank}{where}: {self.reason}"


def first_cause(outcomes: list[Outcome]) -> Outcome | None:
    """Return the rank's outcome that explains the others, as one rank's error breaks its peers' connections."""
    causes = [outcome for outcome in outcomes if outcome.kind != "done"]
    return min(causes, key=lambda outcome: (outcome.kind != "error", outcome.time), default=None)

"""What a metric that judges each sentence by itself is given."""

from dataclasses import dataclass, field
from typing import NamedTuple

from batchyard.spec.spec import PlannedSpec


class Sentences(NamedTuple):
    """One system's, aligned. Where there are no sources or no references, each of them is None."""

    sources: tuple[str | None, ...]
    hypotheses: tuple[str, ...]
    references: tuple[str | None, ...]


@dataclass(frozen=True)
class OutsideRuns:
    """The keys of a spec that learned metrics read, for a command that has no spec."""

    metric_models: dict[str, str] = field(default_factory=dict)
    fingerprints: dict[str, str] = field(default_factory=dict)
    environments: dict[str, str] = field(default_factory=dict)
    root: str = "."


Judges = PlannedSpec | OutsideRuns

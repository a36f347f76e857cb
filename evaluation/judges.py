"""The inputs of the metrics that score each sentence separately: COMET, and a user's own function."""

from dataclasses import dataclass, field
from typing import NamedTuple

from batchyard.spec.spec import PlannedSpec


class Sentences(NamedTuple):
    """One system's translations, aligned with their sources and references. A missing one of those is None."""

    sources: tuple[str | None, ...]
    hypotheses: tuple[str, ...]
    references: tuple[str | None, ...]


@dataclass(frozen=True)
class OutsideRuns:
    """The settings that learned metrics read from a spec, for commands such as `score` that have no spec."""

    metric_models: dict[str, str] = field(default_factory=dict)
    fingerprints: dict[str, str] = field(default_factory=dict)
    environments: dict[str, str] = field(default_factory=dict)
    root: str = "."


# Where a learned metric finds its checkpoint and its Python environment.
Judges = PlannedSpec | OutsideRuns

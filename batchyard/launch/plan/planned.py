"""The result of planning: runs with their ids and dependencies, and the problems found on the way."""

import dataclasses
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from batchyard.launch.choice import Choice
from batchyard.launch.compose.composer import Point
from batchyard.runs.folder import Root, Run
from batchyard.spec.errors import Problem
from batchyard.spec.spec import PlannedSpec


@dataclass(frozen=True)
class PlannedRun:
    id: str
    spec: PlannedSpec
    # The swept values that tell it from the other runs of its sweep.
    point: str = ""
    # The runs that must complete first.
    after: tuple[str, ...] = ()
    # For a follow-up (`then`), the run whose job it shares.
    follows: str | None = None
    # After `best:`, what the spec is for each candidate.
    choice: Choice | None = None
    # Its name in a pipeline.
    entry: str | None = None

    @property
    def run(self) -> Run:
        return Root(Path(self.spec.root)).run(self.id)

    @property
    def possible_specs(self) -> Sequence[PlannedSpec]:
        return list(self.choice.specs.values()) if self.choice else [self.spec]


@dataclass
class Plan:
    # Each run comes after those that it waits for.
    runs: list[PlannedRun] = dataclasses.field(default_factory=list)
    problems: list[Problem] = dataclasses.field(default_factory=list)
    # Points with the id of an earlier one. They are checked, and not run.
    repeats: list[PlannedRun] = dataclasses.field(default_factory=list)
    # The name by which commands find the whole submission.
    name: str | None = None
    resumes: bool = False

    def add_sweep(self, planned: Iterable[tuple[Point, Sequence[PlannedRun]]]) -> None:
        """Add each point's runs, and warn of points that repeat another. A point repeats one with the same last run."""
        runs = {run.id: run for run in self.runs}
        # The point that first led to each run, and the keys in which later ones differ from it to no effect.
        origins: dict[str, Point] = {}
        idle_keys: set[str] = set()
        points = repeated = 0
        for point, found in planned:
            points += 1
            if found and (origin := origins.setdefault(found[-1].id, point)) is not point:
                self.repeats += found
                idle_keys |= {key for key in {*point, *origin} if point.get(key) != origin.get(key)}
                repeated += 1
            for run in found:
                runs.setdefault(run.id, run)
        if repeated and "repeats" not in self.repeats[-1].spec.skip_checks:
            cause = f", as {' or '.join(sorted(idle_keys))} changes no result here" if idle_keys else ""
            reason = f"{repeated:,} of the {points:,} points would repeat another and are left out{cause}"
            fix = "To repeat a run, sweep a seed that it reads, or params.repeat."
            self.problems.append(Problem("", None, reason, fix, "repeats", "warning"))
        self.runs = list(runs.values())


def swept_keys(points: Sequence[Point]) -> list[str]:
    """List the keys in which the points differ."""
    named = {key: None for point in points for key in point}
    return [key for key in named if any(point.get(key) != points[0].get(key) for point in points)]


def label_of(values: Point) -> str:
    return " ".join(f"{key}={value}" for key, value in values.items())

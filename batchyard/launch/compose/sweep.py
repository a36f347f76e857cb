"""Expand a command line, and an experiment's grid and rows, into points."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from batchyard.launch.compose.composer import Composer, Point
from batchyard.launch.compose.overrides import DELETE, Axis, parse_override, parse_value
from batchyard.launch.compose.rows import read_rows
from batchyard.spec import keys
from batchyard.spec.data import INPUT_KEYS
from batchyard.spec.errors import Problem, Refused
from batchyard.spec.spec import SweepSpec


class _Sweep(NamedTuple):
    """The axes and rows that one experiment sweeps over."""

    experiment: Point
    axes: list[Axis]
    rows: list[Point]
    max_points: Any

    @property
    def size(self) -> int:
        return len(self.rows) * math.prod(axis.count for axis in self.axes)


def parse_overrides(overrides: Sequence[str], composer: Composer) -> dict[str, Axis]:
    """Parse overrides into an axis for each key. The last one for a key wins, and all errors are reported together."""
    axes, problems = {}, list[Problem]()
    for override in overrides:
        try:
            axis = parse_override(override, composer.groups)
            axes[axis.key] = axis
        except Refused as refusal:
            problems += refusal.problems
    if problems:
        raise Refused(*problems)
    return axes


def expand(overrides: Sequence[str], composer: Composer) -> list[Point]:
    """Return a command's points: each experiment's grid, times its rows, times the overrides, which win over both."""
    return points_of(parse_overrides(overrides, composer), composer)


def points_of(typed: dict[str, Axis], composer: Composer) -> list[Point]:
    """Return the points for overrides that are already parsed. This removes `experiment` from `typed`."""
    experiments = typed.pop("experiment", None)
    chosen = [{"experiment": name} for name in experiments.values()] if experiments else [{}]
    sweeps = [_sweep_of(experiment, typed, composer) for experiment in chosen]
    limits = [sweep.max_points for sweep in sweeps if isinstance(sweep.max_points, int)]
    limit = max(limits, default=SweepSpec.model_fields["max_points"].default)
    refuse_too_many(sum(sweep.size for sweep in sweeps), limit, "sweep.max_points")
    for axis in (experiments, *(axis for sweep in sweeps for axis in sweep.axes)):
        if axis and not axis.count:
            raise Refused(Problem(axis.key, None, "sweeps over no values, so nothing would run"))
    return [point for sweep in sweeps for point in _points(sweep, typed, composer)]


def refuse_too_many(points: int, limit: int, key: str) -> None:
    if points > limit:
        reason = f"this sweep has {points:,} points, above the limit of {limit:,}"
        raise Refused(Problem(key, limit, reason, "Sweep fewer values, or raise the limit."))


def _sweep_of(experiment: Point, typed: dict[str, Axis], composer: Composer) -> _Sweep:
    tree = composer.base(experiment) if experiment else {}
    for key, axis in typed.items():
        if key.partition(".")[0] == "sweep":
            tree = keys.without(tree, key) if axis.first is DELETE else keys.with_value(tree, key, axis.first)
    axes = _grid_axes(keys.get(tree, "sweep.grid"), composer) | typed
    rows = keys.get(tree, "sweep.rows")
    rows = read_rows(composer.place_of(rows) if isinstance(rows, str) else rows, composer.groups)
    return _Sweep(experiment, list(axes.values()), rows, keys.get(tree, "sweep.max_points"))


def _points(sweep: _Sweep, typed: dict[str, Axis], composer: Composer) -> Iterator[Point]:
    experiment, axes, rows, _ = sweep
    inputs = {f"data.{key}" for key in INPUT_KEYS}
    replaced = inputs if inputs & typed.keys() else set()
    seen = set()
    for row in rows:
        for values in itertools.product(*(axis.values() for axis in axes)):
            point = dict(zip((axis.key for axis in axes), values, strict=True))
            point |= {key: value for key, value in row.items() if key not in typed}
            if own := point.keys() - typed.keys():
                changed = composer.changed_groups({**experiment, **{key: point[key] for key in typed}})
                dropped = {key for key in own if key in replaced or key.partition(".")[0] in changed}
                point = {key: value for key, value in point.items() if key not in dropped}
                # Points that differed only in a dropped key are now the same.
                if dropped and repr(point) in seen:
                    continue
                seen.add(repr(point))
            yield {**experiment, **point}


def _grid_axes(grid: Any, composer: Composer) -> dict[str, Axis]:
    axes = {}
    for key, values in keys.leaves(grid) if isinstance(grid, dict) else ():
        key = key.lstrip("+")
        if isinstance(values, str):
            axes[key] = parse_value(key, values, composer.groups)
        else:
            axes[key] = Axis.of(key, values if isinstance(values, list) else [values])
    return axes

"""Turn points into runs: validated, with their files located, a place on the cluster, and an id."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from batchyard.data_tools.inputs import is_held_out_by
from batchyard.hpc_tech.placement import place
from batchyard.launch.compose.composer import Composer, Point
from batchyard.launch.compose.overrides import Typed
from batchyard.launch.compose.sweep import expand
from batchyard.launch.own_code.finding import with_code
from batchyard.launch.plan import inputs
from batchyard.launch.plan.identity import run_id
from batchyard.launch.plan.inheritance import inherit, inherit_from
from batchyard.launch.plan.rehearsal import rehearsal_of
from batchyard.runs.folder import Root, Run
from batchyard.spec import keys
from batchyard.spec.actions import ActionSpec
from batchyard.spec.cluster import Placement
from batchyard.spec.errors import Problem, Refused
from batchyard.spec.section import Section
from batchyard.spec.spec import FORMAT_VERSION, PlannedSpec, Spec
from batchyard.spec.validation import validate

# What a follow-up run takes from the command line of the run before it.
_FOLLOW_UP_KEYS = ("generation", "metrics", "env", "model.precision", "model.attention")
_SHARED_WITH_FOLLOW_UP = (
    "cluster", "resources", "recovery", "root", "budget", "rehearse", "skip_checks", "dry_run", "wait", "fresh",
)  # fmt: skip
# A config may be a copy of an older run's spec.
_AS_A_NEW_RUN = {"format_version": FORMAT_VERSION}
# Left out of a point, each would be copied for it by pydantic.
_DEFAULT_SECTIONS = {
    name: field.default for name, field in Spec.model_fields.items() if isinstance(field.default, Section)
}


@dataclass(frozen=True)
class PlannedRun:
    id: str
    spec: PlannedSpec
    # The values that tell it from the other runs of its sweep.
    point: str = ""
    # The run that must complete first.
    after: str | None = None
    # The run that tokenizes for it, in a job of its own.
    prepared_by: str | None = None

    @property
    def run(self) -> Run:
        return Root(Path(self.spec.root)).run(self.id)


@dataclass
class Plan:
    runs: list[PlannedRun] = dataclasses.field(default_factory=list)
    problems: list[Problem] = dataclasses.field(default_factory=list)
    # Points with the id of an earlier one. They are checked, and not run.
    repeats: list[PlannedRun] = dataclasses.field(default_factory=list)


class Planner:
    def __init__(self) -> None:
        self.composer = Composer()
        # By the id of the raw section, which the entry keeps alive. Points share sections, so each is validated once.
        self._sections: dict[int, tuple[Any, Section]] = {}
        self._placements: dict[tuple[int, int, bool], tuple[Spec, Placement]] = {}

    def plan(self, words: Sequence[str]) -> Plan:
        points, plan = expand(words, self.composer), Plan()
        swept = [key for key in {key: None for point in points for key in point} if _varies(key, points)]
        runs: dict[str, PlannedRun] = {}
        # The point that first led to each run, and the keys in which later ones differ from it to no effect.
        origins: dict[str, Point] = {}
        idle_keys: set[str] = set()
        repeated = 0
        for point in points:
            label = " ".join(f"{key}={point[key]}" for key in swept if key in point)
            try:
                found = self._runs_of(point, label, plan.problems)
            except Refused as refusal:
                plan.problems += refusal.problems
                continue
            if found and (origin := origins.setdefault(found[-1].id, point)) is not point:
                plan.repeats += found
                idle_keys |= {key for key in swept if point.get(key) != origin.get(key)}
                repeated += 1
            for run in found:
                runs.setdefault(run.id, run)
        if repeated and "repeats" not in plan.repeats[0].spec.skip_checks:
            cause = f", as {' or '.join(sorted(idle_keys))} changes no result here" if idle_keys else ""
            reason = f"{repeated:,} of the {len(points):,} points would repeat another and are left out{cause}"
            fix = "To repeat a run, sweep a seed that it reads, or params.repeat."
            plan.problems.append(Problem("", None, reason, fix, "repeats", "warning"))
        plan.runs = list(runs.values())
        return plan

    def spec_of(self, tree: keys.Tree, problems: list[Problem]) -> PlannedSpec | None:
        """Adds what is wrong to `problems`, and goes on as far as it can."""
        spec = self._validated(tree, problems)
        return self._planned(spec, problems) if spec else None

    def _runs_of(self, point: Point, label: str, problems: list[Problem]) -> list[PlannedRun]:
        """The point's run, with any that tokenizes before it or follows it. Points may share all but the last."""
        tree = self.composer.compose(point) | _AS_A_NEW_RUN
        if (valid := self._validated(tree, problems)) is None:
            return []
        spec = with_code(self._planned(self._inherit(valid, point) if valid.inherit else valid, problems))
        ahead = self._ahead(spec, tree)
        run = PlannedRun(run_id(spec), spec, label, prepared_by=ahead.id if ahead else None)
        follow_up = self._follow_up(run, tree, point, problems) if spec.then else None
        return [found for found in (ahead, run, follow_up) if found]

    def _inherit(self, spec: Spec, point: Point) -> Spec:
        is_default = spec.model.name == keys.get(self.composer.base({}), "model.name")
        return inherit(spec, point, has_default_model=is_default and not point.keys() & {"model", "model.name"})

    def _validated(self, tree: keys.Tree, problems: list[Problem]) -> Spec | None:
        known = {name: self._sections[id(raw)][1] for name, raw in tree.items() if id(raw) in self._sections}
        spec, found = validate(_DEFAULT_SECTIONS | tree | known)
        problems += found
        for name, raw in tree.items() if not found else ():
            if isinstance(raw, dict) and isinstance(section := getattr(spec, name), Section):
                self._sections[id(raw)] = (raw, section)
        return spec

    def _planned(self, spec: Spec, problems: list[Problem]) -> PlannedSpec:
        spec = rehearsal_of(spec) if spec.rehearse else spec
        if spec.action.uses is not None and self._has_another_functions_uses(spec.action):
            spec = spec.model_copy(update={"action": spec.action.model_copy(update={"uses": None})})
        return PlannedSpec.model_construct(**dict(spec) | inputs.locate(spec, problems), placement=self._place(spec))

    def _has_another_functions_uses(self, action: ActionSpec) -> bool:
        """A function that a user puts in place of an action's own may read any key."""
        if action.is_shipped or action.name not in self.composer.groups["action"]:
            return False
        listed = self.composer.base({"action": action.name})["action"]
        return listed.get("run") != action.run and listed.get("uses") == action.uses

    def _place(self, spec: Spec) -> Placement:
        key = (id(spec.cluster), id(spec.resources), spec.rehearse)
        if key not in self._placements:
            self._placements[key] = (spec, place(spec.resources, spec.cluster, debug=spec.rehearse))
        return self._placements[key][1]

    def _ahead(self, spec: PlannedSpec, tree: keys.Tree) -> PlannedRun | None:
        if not (own := next(filter(None, (section.run_ahead(spec) for section in spec.sections.values())), None)):
            return None
        own |= {"action": self.composer.compose({"action": own["action"]})["action"], "fresh": False}
        own = (
            {name: tree[name] for name in (*_SHARED_WITH_FOLLOW_UP, "env") if name in tree}
            | own
            | {"cluster": tree["cluster"] | own["cluster"]}
        )
        # What is wrong with the data or the model is reported for the run itself.
        found = self.spec_of(own, [])
        return PlannedRun(run_id(found), found) if found else None

    def _follow_up(
        self, first: PlannedRun, tree: keys.Tree, point: Point, problems: list[Problem]
    ) -> PlannedRun | None:
        """It runs in the job of the run before it, so it has that run's resources."""
        values = {key: value for key, value in point.items() if key.startswith(_FOLLOW_UP_KEYS)}
        try:
            own = self.composer.compose({"experiment": first.spec.then, **values, "model.name": Typed(first.id)})
        except Refused as refusal:
            raise Refused(*(dataclasses.replace(problem, key="then") for problem in refusal.problems)) from None
        if not first.spec.leaves_model:
            raise Refused(Problem("then", first.spec.then, f"action={first.spec.action.name} leaves no model for it"))
        own = {name: section for name, section in own.items() if name not in _SHARED_WITH_FOLLOW_UP}
        own |= {name: tree[name] for name in _SHARED_WITH_FOLLOW_UP if name in tree} | {"then": None, **_AS_A_NEW_RUN}
        # The run is not there to be located yet, so its id goes in last.
        if (valid := self._validated(keys.without(own, "model.name"), problems)) is None:
            return None
        valid = inherit_from(valid, values, first.id, first.spec)
        if is_held_out_by(valid.data, first.id) and not first.spec.data.validation:
            fix = "Give data.validation, or an experiment with its own test set."
            raise Refused(Problem("then", first.spec.then, "would find no held-out pairs", fix))
        if valid.sweep.grid or valid.sweep.rows:
            fix = "Sweep generation.* on the command line, or submit it once the runs are done."
            raise Refused(Problem("then", first.spec.then, "is itself a sweep", fix))
        spec = with_code(self._planned(valid, problems))
        spec = spec.model_copy(update={"model": spec.model.model_copy(update={"name": first.id})})
        return PlannedRun(run_id(spec), spec, first.point, after=first.id)


def _varies(key: str, points: list[Point]) -> bool:
    return any(point.get(key) != points[0].get(key) for point in points)

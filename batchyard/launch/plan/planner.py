"""Turn the command line's overrides into a plan."""

from collections.abc import Sequence

from batchyard.launch.compose.composer import Composer, Point
from batchyard.launch.compose.pipeline import split_pipelines
from batchyard.launch.compose.sweep import expand
from batchyard.launch.plan.identity import run_id
from batchyard.launch.plan.planned import Plan, PlannedRun, label_of, swept_keys
from batchyard.launch.plan.runs import with_added_runs
from batchyard.launch.plan.specs import SpecPlanner
from batchyard.spec.errors import Problem, Refused


class Planner(SpecPlanner):
    def __init__(self, composer: Composer | None = None) -> None:
        super().__init__(composer or Composer())

    def plan(self, overrides: Sequence[str]) -> Plan:
        points = expand(overrides, self.composer)
        single, pipelines = split_pipelines(points, self.composer)
        plan, swept = Plan(), swept_keys(single)
        plan.add_sweep((point, self._runs_of(point, swept, plan.problems)) for point in single)
        names = {run.spec.name for run in plan.runs}
        for own in pipelines:
            from batchyard.launch.plan.pipeline import add_pipeline

            add_pipeline(plan, own, self)
            names |= {self.composer.unresolved(point).get("name") or point.get("experiment") for point in own}
        plan.name = str(name) if len(names) == 1 and (name := names.pop()) else None
        return plan

    def _runs_of(self, point: Point, swept: Sequence[str], problems: list[Problem]) -> list[PlannedRun]:
        try:
            tree = self.composer.compose(point)
            if (spec := self.new_spec(tree, point, problems, {})) is None:
                return []
            run = PlannedRun(run_id(spec), spec, label_of({key: point[key] for key in swept if key in point}))
            return with_added_runs(self, run, tree, point, problems)[0]
        except Refused as refusal:
            problems += refusal.problems
            return []

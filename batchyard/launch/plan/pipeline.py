"""Plan a pipeline: join each named run to those that it takes from."""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from batchyard.launch.choice import Choice
from batchyard.launch.compose.composer import Point
from batchyard.launch.compose.pipeline import Entry, Reference, entries_of, in_entry
from batchyard.launch.compose.sweep import refuse_too_many
from batchyard.launch.plan.best import deciding_metric
from batchyard.launch.plan.kept_out import KeptOut
from batchyard.launch.plan.planned import Plan, PlannedRun, label_of, swept_keys
from batchyard.launch.plan.runs import chosen_run, specs_up_to, with_added_runs
from batchyard.launch.plan.specs import SpecPlanner
from batchyard.spec.data import INPUT_KEYS
from batchyard.spec.errors import Problem, Refused, has_error
from batchyard.spec.spec import PlannedSpec


@dataclass(frozen=True)
class _Node:
    """A run of a pipeline, and the earlier runs that lead to it."""

    run: PlannedRun
    # The ids of the runs that lead to it, by their names in the pipeline.
    lineage: Mapping[str, str]
    swept: Point
    # The run, and those that `then` and `prepare.ahead` add to it.
    runs: Sequence[PlannedRun]


def add_pipeline(plan: Plan, points: Sequence[Point], specs: SpecPlanner) -> None:
    entries, kept_out = entries_of(points, specs.composer), KeptOut()
    # Keeping a test set out of a run changes its id, and so the ids of all that follow.
    own = _Pipeline(specs, kept_out).plan(entries)
    while not has_error(own.problems) and kept_out.find_overlaps(own.runs):
        own = _Pipeline(specs, kept_out).plan(entries)
    known = {run.id for run in plan.runs}
    plan.runs += [run for run in own.runs if run.id not in known]
    plan.problems += [*own.problems, *kept_out.warnings]
    plan.repeats += own.repeats


class _Pipeline:
    def __init__(self, specs: SpecPlanner, kept_out: KeptOut) -> None:
        self._specs, self._kept_out, self._plan = specs, kept_out, Plan()
        # By name, and then by the number of the point in the command line's sweep.
        self._nodes: dict[str, dict[int, list[_Node]]] = {}
        self._runs: dict[str, dict[str, PlannedRun]] = {}

    def plan(self, entries: Mapping[str, Sequence[Entry]]) -> Plan:
        for name, own in entries.items():
            problems: list[Problem] = []
            nodes = self._nodes_of(name, own, problems)
            self._runs[name] = {node.run.id: node.run for node in nodes}
            for other, theirs in self._runs.items():
                if other != name and theirs.keys() & self._runs[name].keys():
                    problems.append(Problem("", None, f"{name} and {other} are the same run", "Leave one of them out."))
            self._plan.add_sweep((node.swept, node.runs) for node in nodes)
            self._plan.problems += (in_entry(name, problem) for problem in problems)
        return self._plan

    def _nodes_of(self, name: str, entries: Sequence[Entry], problems: list[Problem]) -> list[_Node]:
        """Plan the runs of one name. Points that differ only in the keys of other names share a node."""
        swept, nodes = swept_keys([entry.point for entry in entries]), dict[Any, _Node | None]()
        by_number = self._nodes[name] = {}
        for entry in entries:
            for taken in self._joins(entry):
                if (key := (repr(entry.point), *(node.run.id for node in taken.values()))) not in nodes:
                    try:
                        nodes[key] = self._node(entry, taken, swept, problems)
                    except Refused as refusal:
                        nodes[key] = None
                        problems += refusal.problems
                if node := nodes[key]:
                    by_number.setdefault(entry.number, []).append(node)
                    refuse_too_many(len(nodes), node.run.spec.sweep.max_points, "sweep.max_points")
        return list(filter(None, nodes.values()))

    def _joins(self, entry: Entry) -> Iterator[dict[str, _Node]]:
        """Yield each way to take one run for every `from:` reference, such that they agree on the runs before them."""
        names = list(dict.fromkeys(found.name for found in entry.references if found.kind == "from"))
        for nodes in itertools.product(*(self._nodes[name].get(entry.number, ()) for name in names)):
            lineage = {name: run_id for node in nodes for name, run_id in node.lineage.items()}
            if all(node.lineage.items() <= lineage.items() for node in nodes):
                yield dict(zip(names, nodes, strict=True))

    def _node(
        self, entry: Entry, taken: Mapping[str, _Node], swept: Sequence[str], problems: list[Problem]
    ) -> _Node | None:
        values: dict[str, Any] = {key: entry.point[key] for key in swept if key in entry.point}
        for name, node in taken.items():
            # A key that an earlier run has swept to another value is prefixed with that run's name.
            own = node.swept.items()
            values = {f"{name}.{key}" if values.get(key, one) != one else key: one for key, one in own} | values
        given = {f"from:{name}": node.run for name, node in taken.items()}
        metric, cases = self._cases(entry, given)
        if not cases:
            # The candidates' own problems have been reported.
            return None
        entry, specs = self._kept_out.added_to(entry), {}
        for case, sources in cases.items():
            for reference in entry.references:
                _check_reference(reference, sources[str(reference)][1])
            ids = {text: run.id for text, (run, _) in sources.items()}
            earlier = {key: one for run, spec in sources.values() for key, one in specs_up_to(run, spec).items()}
            if (spec := self._specs.new_spec(entry.tree_with(ids), entry.point, problems, earlier)) is None:
                return None
            if spec.model.random_weights and spec.model.run_name in earlier:
                raise Refused(Problem("model.random_weights", "true", "would throw away the model that it takes"))
            specs[case] = spec
        ordered = [run_id for name in entry.after for run_id in self._runs[name]]
        after = dict.fromkeys([*(run.id for sources in cases.values() for run, _ in sources.values()), *ordered])
        run = chosen_run(Choice(metric, specs), label_of(values), list(after), ordered)
        run = dataclasses.replace(run, entry=entry.name)
        runs, run = with_added_runs(self._specs, run, entry.tree, entry.point, problems)
        lineage = {name: run_id for node in taken.values() for name, run_id in node.lineage.items()}
        return _Node(run, lineage | {entry.name: run.id}, values, runs)

    def _cases(
        self, entry: Entry, given: Mapping[str, PlannedRun]
    ) -> tuple[str, dict[str, dict[str, tuple[PlannedRun, PlannedSpec]]]]:
        """Return the deciding metric, and for each run that may win `best:`, what the entry's references then mean.

        Without a choice there is one case, whose key is "".
        """
        sources = {text: (run, run.spec) for text, run in given.items()}
        best = {found.name: found for found in entry.references if found.kind == "best"}
        if len(best) > 1:
            fix = "Choose one of them in a run before this one."
            raise Refused(Problem("", None, f"{entry.name} takes the best of both {' and '.join(best)}", fix))
        for name, reference in best.items():
            candidates = list(self._runs[name].values())
            metric = deciding_metric(reference, [run.spec for run in candidates]) if len(candidates) > 1 else ""
            return metric, {run.id: sources | {str(reference): (run, run.spec)} for run in candidates}
        for reference in entry.references:
            # What this run inherits through its model may depend on a choice before it.
            if reference.key == "model.name" and (choice := (run := given[str(reference)]).choice):
                cases = {case: sources | {str(reference): (run, spec)} for case, spec in choice.specs.items()}
                return choice.metric, cases
        return "", {"": sources}


def _check_reference(reference: Reference, earlier: PlannedSpec) -> None:
    section, _, key = reference.key.partition(".")
    if reference.key == "model.name":
        reason = "" if earlier.leaves_model else f"{reference.name} leaves no model"
    elif section == "data" and key.rpartition(".")[2] in (*INPUT_KEYS, "validation", "exclude"):
        reason = "" if earlier.leaves_data else f"{reference.name} leaves no data"
    elif section in ("model", "data", "prompt", "deepspeed"):
        reason = "is read before the queue, when that run has left nothing yet"
    else:
        return
    if reason:
        raise Refused(Problem(reference.key, str(reference), reason))

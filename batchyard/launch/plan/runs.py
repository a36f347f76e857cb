"""Plan the runs of one point: its own, any that must come before it, and those that `then` adds."""

import dataclasses
from collections.abc import Iterator, Sequence

from batchyard.launch.choice import Choice
from batchyard.launch.compose.composer import Point
from batchyard.launch.compose.overrides import Typed
from batchyard.launch.plan.identity import run_id
from batchyard.launch.plan.planned import PlannedRun
from batchyard.launch.plan.specs import Earlier, SpecPlanner
from batchyard.spec import keys
from batchyard.spec.errors import Problem, Refused
from batchyard.spec.spec import PlannedSpec

# What a follow-up takes from the command line of the run before it.
_FOLLOW_UP_KEYS = ("generation", "metrics", "env", "model.precision", "model.attention", "trainer.seed")
# The keys that added runs have in common with the point's own run.
_SHARED = (
    "cluster", "resources", "recovery", "root", "budget", "rehearse", "skip_checks", "dry_run", "wait", "fresh",
)  # fmt: skip


def with_added_runs(
    specs: SpecPlanner, run: PlannedRun, tree: keys.Tree, point: Point, problems: list[Problem]
) -> tuple[list[PlannedRun], PlannedRun]:
    """Return all of a point's runs in order, and its own run, which now waits for any run added before it."""
    if ahead := _run_ahead(specs, run, tree):
        run = dataclasses.replace(run, after=(*run.after, ahead.id))
    return [*filter(None, [ahead]), run, *_follow_ups(specs, run, tree, point, problems)], run


def specs_up_to(run: PlannedRun, spec: PlannedSpec | None = None) -> Earlier:
    """Return the specs of a run and of all runs before it, by id. `spec` picks one of its possible specs."""
    spec = spec or run.spec
    return {**spec.awaited, run.id: spec}


def chosen_run(choice: Choice, point: str, after: Sequence[str], ordered_after: Sequence[str] = ()) -> PlannedRun:
    """Return the run that will take one of these specs. If they are all equal, it has no choice to make."""
    first = next(iter(choice.specs.values()))
    if all(spec.model_dump() == first.model_dump() for spec in list(choice.specs.values())[1:]):
        return PlannedRun(run_id(first, after=ordered_after), first, point, tuple(after))
    run = PlannedRun(run_id(first, choice, ordered_after), first, point, tuple(after), choice=choice)
    return dataclasses.replace(run, spec=choice.spec(run.run.root))


def _run_ahead(specs: SpecPlanner, run: PlannedRun, tree: keys.Tree) -> PlannedRun | None:
    """Return the run that must come first, such as one that prepares the data, if a section asks for one."""
    spec = run.spec
    # A large corpus is prepared ahead also where no `prepare` key is set.
    sections = (*spec.sections.values(), spec.prepare)  # type: ignore[attr-defined]
    if not (own := next(filter(None, (section.run_ahead(spec) for section in sections)), None)):
        return None
    own |= {"action": specs.composer.compose({"action": own["action"]})["action"], "fresh": False}
    own |= {"cluster": tree["cluster"] | own["cluster"]}
    # What is wrong with the data or the model is reported for the run itself.
    found = specs.spec_of({name: tree[name] for name in (*_SHARED, "env") if name in tree} | own, [], spec.awaited)
    return PlannedRun(run_id(found), found, after=run.after, entry=run.entry) if found else None


def _follow_ups(
    specs: SpecPlanner, run: PlannedRun, tree: keys.Tree, point: Point, problems: list[Problem]
) -> Iterator[PlannedRun]:
    """Yield the runs that `then` adds. They run in the job of the run before them, and so have its resources."""
    own_sections = run.spec.action.settings
    passed: list[str] = []
    while then := run.spec.then:
        if then in passed:
            raise Refused(Problem("then", passed[0], f"never ends: {' then '.join([*passed, then])}"))
        passed.append(then)
        try:
            # Only the follow-up has a use for the keys of its action's own sections.
            sections = keys.get(specs.composer.base({"experiment": then}), "action.settings") or ()
            taken = (*_FOLLOW_UP_KEYS, *(f"{name}." for name in sections if name not in own_sections))
            values = {key: value for key, value in point.items() if key.startswith(taken)}
            own = specs.composer.compose({"experiment": then, **values, "model.name": Typed(run.id)})
        except Refused as refusal:
            raise Refused(*(dataclasses.replace(problem, key="then") for problem in refusal.problems)) from None
        if not run.spec.leaves_model:
            raise Refused(Problem("then", then, f"action={run.spec.action.name} leaves no model for it"))
        if keys.get(own, "sweep.grid") or keys.get(own, "sweep.rows") or own.get("pipeline"):
            reason = f"is itself a {'pipeline' if own.get('pipeline') else 'sweep'}"
            raise Refused(Problem("then", then, reason, "Sweep generation.* on the command line, or write a pipeline."))
        if (seed := keys.get(tree, "trainer.seed")) is not None and keys.get(own, "trainer.seed") is None:
            own = keys.with_value(own, "trainer.seed", seed)
        own = {name: section for name, section in own.items() if name not in _SHARED}
        own |= {name: tree[name] for name in (*_SHARED, "name") if name in tree}
        cases = run.choice or Choice("", {"": run.spec})
        found = {key: specs.new_spec(own, values, problems, specs_up_to(run, one)) for key, one in cases.specs.items()}
        if not (planned := {name: spec for name, spec in found.items() if spec}):
            return
        later = chosen_run(Choice(cases.metric, planned), run.point, [run.id])
        yield (run := dataclasses.replace(later, follows=run.id, entry=run.entry))

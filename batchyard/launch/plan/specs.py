"""Turn a composed config into a planned spec: validated, with its files located and a place on the cluster."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from batchyard.hpc_tech.placement import place
from batchyard.launch.compose.composer import Composer, Point
from batchyard.launch.own_code.finding import with_code
from batchyard.launch.plan import inputs
from batchyard.launch.plan.cooldown import branch_off
from batchyard.launch.plan.inheritance import inherit
from batchyard.launch.plan.rehearsal import rehearsal_of
from batchyard.runs.folder import Root
from batchyard.spec import keys
from batchyard.spec.actions import ActionSpec
from batchyard.spec.cluster import Placement
from batchyard.spec.errors import Problem
from batchyard.spec.section import Section
from batchyard.spec.spec import FORMAT_VERSION, PlannedSpec, Spec
from batchyard.spec.validation import validate

# The runs of the same submission that a spec takes from, and those before them, by id.
Earlier = Mapping[str, PlannedSpec]
# Passed to pydantic explicitly, which would otherwise copy each default section for each point.
_DEFAULT_SECTIONS = {
    name: field.default for name, field in Spec.model_fields.items() if isinstance(field.default, Section)
}


class SpecPlanner:
    """Turns configs into planned specs. Its methods add what is wrong to `problems`, and go on as far as they can."""

    def __init__(self, composer: Composer) -> None:
        self.composer = composer
        # By the id of the raw section, which the entry keeps alive. Points share sections, so each is validated once.
        self._sections: dict[int, tuple[Any, Section]] = {}
        self._placements: dict[tuple[int, int, bool, bool], tuple[Spec, Placement]] = {}
        self._located: dict[tuple[object, ...], tuple[Spec, keys.Tree, list[Problem]]] = {}

    def spec_of(self, tree: keys.Tree, problems: list[Problem], earlier: Earlier | None = None) -> PlannedSpec | None:
        """Plan a config that needs nothing more from its point, such as a stored one."""
        spec = self._validated(tree, problems)
        return self._planned(spec, problems, earlier or {}) if spec else None

    def new_spec(self, tree: keys.Tree, point: Point, problems: list[Problem], earlier: Earlier) -> PlannedSpec | None:
        """Plan a new run, with what it inherits and the fingerprint of its code."""
        # A config may be a copy of an older run's spec.
        if (spec := self._validated(tree | {"format_version": FORMAT_VERSION}, problems)) is None:
            return None
        if spec.trainer.cooldown_steps and not spec.action.ignores("trainer"):
            spec = branch_off(spec, point, earlier)
        elif spec.inherit:
            is_default = spec.model.name == keys.get(self.composer.base({}), "model.name")
            is_default = is_default and not point.keys() & {"model", "model.name"}
            spec = inherit(spec, point, earlier, has_default_model=is_default)
        return with_code(self._planned(spec, problems, earlier))

    def _validated(self, tree: keys.Tree, problems: list[Problem]) -> Spec | None:
        known = {name: self._sections[id(raw)][1] for name, raw in tree.items() if id(raw) in self._sections}
        spec, found = validate(_DEFAULT_SECTIONS | tree | known)
        problems += found
        for name, raw in tree.items() if not found else ():
            # What the action reads may follow from this point's values.
            is_shared = name != "action" or not (spec and any(one.reads() for one in spec.own_sections))
            if is_shared and isinstance(raw, dict) and isinstance(section := getattr(spec, name), Section):
                self._sections[id(raw)] = (raw, section)
        return spec

    def _planned(self, spec: Spec, problems: list[Problem], earlier: Earlier) -> PlannedSpec:
        spec = rehearsal_of(spec) if spec.rehearse else spec
        if spec.action.uses is not None and self._has_another_functions_uses(spec.action):
            spec = spec.model_copy(update={"action": spec.action.model_copy(update={"uses": None})})
        located = self._locate(spec, problems, earlier)
        return PlannedSpec.model_construct(**dict(spec) | located, placement=self._place(spec), awaited=dict(earlier))

    def _locate(self, spec: Spec, problems: list[Problem], earlier: Earlier) -> keys.Tree:
        """Locate a spec's inputs, once for all points that share the sections which name files."""
        if earlier or spec.action.locate:
            return inputs.locate(spec, problems, earlier)
        sections = (spec.action, spec.model, spec.data, spec.prompt, spec.deepspeed, spec.cluster, *spec.own_sections)
        if (key := (*map(id, sections), spec.root, spec.dry_run, *spec.skip_checks)) not in self._located:
            found: list[Problem] = []
            self._located[key] = (spec, inputs.locate(spec, found, earlier), found)
        problems += self._located[key][2]
        return self._located[key][1]

    def _has_another_functions_uses(self, action: ActionSpec) -> bool:
        """Return whether `action.uses` is left over from a function that the user replaced. Theirs may read any key."""
        if action.is_shipped or action.name not in self.composer.groups["action"]:
            return False
        listed = self.composer.base({"action": action.name})["action"]
        return listed.get("run") != action.run and listed.get("uses") == action.uses

    def _place(self, spec: Spec) -> Placement:
        once_a_node = any(section.starts_ranks() for section in spec.own_sections)
        key = (id(spec.cluster), id(spec.resources), spec.rehearse, once_a_node)
        if key not in self._placements:
            placement = place(spec.resources, spec.cluster, debug=spec.rehearse, once_a_node=once_a_node)
            self._placements[key] = (spec, placement)
        return self._placements[key][1]


def as_it_starts(spec: PlannedSpec) -> PlannedSpec:
    """Return the spec without the awaited runs that have completed, so that checks look at their real files."""
    root = Root(Path(spec.root))
    if not (completed := {run_id for run_id in spec.awaited if root.run(run_id).is_completed()}):
        return spec
    if spec.model.run_name in completed:
        inputs.bring_back_model(spec, root)
    return spec.model_copy(update={"awaited": {key: one for key, one in spec.awaited.items() if key not in completed}})

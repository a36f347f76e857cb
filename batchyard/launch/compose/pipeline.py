"""Expand a pipeline into the points of its named runs, each with the shared keys that apply to it."""

import contextlib
import dataclasses
import graphlib
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from batchyard.launch.compose.composer import Composer, Point
from batchyard.launch.compose.overrides import DELETE, Axis, Typed
from batchyard.launch.compose.sweep import points_of
from batchyard.spec import keys
from batchyard.spec.actions import SHARED_SECTIONS, ActionSpec, settings_class
from batchyard.spec.errors import Problem, Refused, nearest
from batchyard.spec.settings import Settings
from batchyard.spec.spec import Spec
from batchyard.spec.validation import unknown_key

_REFERENCE = re.compile(r"(from|best):([\w-]+)(@[0-9]+)?")
_IN_TEXT = re.compile(r"(?<![^\s='\"])(from|best):([\w-]+)")
# Keys that are not shared with a pipeline's runs: they describe a single run, or the pipeline as a whole.
_NEVER_SHARED = ("action", "inherit", "then")
_OF_THE_PIPELINE = ("experiment", "pipeline", "name", "sweep.grid", "sweep.rows")
# Setting a key of the first set also overrides every key of the second that a lower layer has set.
_OVERRIDDEN_TOGETHER = (
    ({"model", "model.name"}, {"model", "model.name", "model.revision"}),
    ({"data", "data.path", "data.sources"}, {"data.path", "data.source", "data.target", "data.sources"}),
    ({"data.source", "data.target"}, {"data.path", "data.sources"}),
    ({"prompt"}, {"prompt.name"}),
)


@dataclass(frozen=True)
class Reference:
    """A `from:NAME` or `best:NAME` reference to another run of the pipeline, and the key that holds it."""

    key: str
    kind: str
    name: str

    def __str__(self) -> str:
        return f"{self.kind}:{self.name}"


@dataclass(frozen=True)
class Entry:
    """One of a pipeline's named runs, at one point of the sweep."""

    name: str
    # The index of the command's sweep point. References connect only the entries with the same index.
    number: int
    point: Point
    tree: keys.Tree
    after: tuple[str, ...]

    @property
    def references(self) -> list[Reference]:
        texts = _texts_naming_runs(self.tree).items()
        inner = (Reference(key, *found) for key, text in texts for found in _IN_TEXT.findall(text))
        return list(dict.fromkeys([*_references(self.tree), *inner]))

    def tree_with(self, ids: Mapping[str, str]) -> keys.Tree:
        """Return the config with each reference replaced by its run id, as a user would type it for a single run."""

        def replaced(key: str, value: Any) -> Any:
            if isinstance(value, dict):
                return {name: replaced(key, item) for name, item in value.items()}
            if isinstance(value, list):
                return [replaced(key, item) for item in value]
            if not (isinstance(value, str) and (found := _REFERENCE.fullmatch(value))):
                return value
            run_id = ids[f"{found[1]}:{found[2]}"]
            return Typed(f"run:{run_id}" if key == "data" else run_id + (found[3] or ""))

        sections = {reference.key.partition(".")[0] for reference in self.references}
        tree = self.tree | {name: replaced(name, self.tree[name]) for name in sections}
        for key, text in _texts_naming_runs(self.tree).items():
            tree = keys.with_value(tree, key, Typed(_IN_TEXT.sub(lambda found: f"run:{ids[found[0]]}", text)))
        return tree


def split_pipelines(points: Sequence[Point], composer: Composer) -> tuple[list[Point], list[list[Point]]]:
    """Split points into those that are single runs, and a list for each pipeline."""
    by_experiment: dict[Any, list[Point]] = {}
    for point in points:
        by_experiment.setdefault(point.get("experiment"), []).append(point)
    single, pipelines = [], []
    for experiment, own in by_experiment.items():
        is_typed = any(key.partition(".")[0] == "pipeline" for key in {key for point in own for key in point})
        if is_typed or (experiment and composer.base({"experiment": experiment}).get("pipeline")):
            pipelines.append(own)
        else:
            single += own
    return single, pipelines


def entries_of(points: Sequence[Point], composer: Composer) -> dict[str, list[Entry]]:
    """Return each run name's entries, ordered so that a name comes after all that it waits for."""
    entries: dict[str, list[Entry]] = {}
    offered, applied, problems = dict[str, Any](), set[str](), list[Problem]()
    for number, point in enumerate(points):
        shared = _shared_keys(point, composer)
        offered |= shared
        for name, (written, typed) in _definitions(point, composer).items():
            try:
                applying = _shared_keys_for(shared, written, typed, composer)
                own = _overlaid(_overlaid(applying, written), typed)
                entries.setdefault(name, []).extend(_expanded(name, number, own, composer))
                applied |= applying.keys()
            except Refused as refusal:
                problems += (in_entry(name, problem) for problem in refusal.problems)
    if problems := problems or [_unused_key(key, value) for key, value in offered.items() if key not in applied]:
        raise Refused(*problems)
    return {name: entries[name] for name in _in_order(entries)}


def in_entry(name: str, problem: Problem) -> Problem:
    """Prefix a problem's key with `pipeline.NAME`, unless the key belongs to the whole pipeline."""
    if not problem.key or problem.key.partition(".")[0] in ("pipeline", "cluster", "root", "budget", "skip_checks"):
        return problem
    return dataclasses.replace(problem, key=f"pipeline.{name}.{problem.key}")


def _is_under(key: str, parents: Sequence[str]) -> bool:
    return any(key == parent or key.startswith(f"{parent}.") for parent in parents)


def _flat(tree: keys.Tree) -> dict[str, Any]:
    """Flatten sections into `section.key`. Deeper mappings stay whole, since their own keys may hold dots."""
    flat: dict[str, Any] = {}
    for name, value in tree.items():
        flat |= {f"{name}.{key}": item for key, item in value.items()} if isinstance(value, dict) else {name: value}
    return flat


def _shared_keys(point: Point, composer: Composer) -> dict[str, Any]:
    """Return the keys outside `pipeline`, which its runs share. The command line's win over the pipeline file's."""
    written: dict[str, Any] = {}
    if point.get("experiment"):
        groups = composer.groups_chosen_by(point)
        others = _flat(composer.base({**groups, **point, "experiment": None}))
        written = {key: value for key, value in _flat(composer.base(point)).items() if others.get(key) != value}
        written = groups | written
    return {key: value for key, value in _overlaid(written, point).items() if not _is_under(key, _OF_THE_PIPELINE)}


def _definitions(point: Point, composer: Composer) -> dict[str, tuple[Point, Point]]:
    """Return each run's keys by its name: those in the pipeline's file, and the `pipeline.NAME.KEY` overrides."""
    listed = composer.base(point).get("pipeline") or {}
    typed: dict[str, dict[str, Any]] = {}
    for key, value in point.items():
        section, name, inner = (*key.split(".", 2), "", "")[:3]
        if section == "pipeline" and inner:
            typed.setdefault(name, {})[inner] = value
        elif section == "pipeline" and (name or "pipeline" not in composer.groups):
            listed = keys.merged(listed, {name: value} if name else value)
    if not isinstance(listed, dict):
        raise Refused(Problem("pipeline", None, "must map each run's name to its keys", "See docs/pipelines.md."))
    found: dict[str, tuple[Point, Point]] = {}
    for name in dict.fromkeys([*listed, *typed]):
        key, written, own = f"pipeline.{name}", listed.get(name, {}), typed.get(name, {})
        if written is None or written is DELETE:
            continue
        if not re.fullmatch(r"[\w-]+", str(name)):
            raise Refused(Problem(key, None, "not a valid name", "Use letters, digits, dashes and underscores."))
        if not isinstance(written, dict):
            raise Refused(Problem(key, written, "must hold the run's keys", f"Write: {{experiment: {written}}}"))
        if not any(part.partition(".")[0] in ("experiment", "action") for part in (*written, *own)):
            fix = "" if name in listed else nearest(name, map(str, listed))
            reason = "says neither its experiment nor its action" if name in listed else "the pipeline has no such run"
            raise Refused(Problem(key, None, reason, fix or "Give it an experiment or an action."))
        found[str(name)] = (_flat(written), own)
    if not found:
        raise Refused(Problem("pipeline", None, "has no runs"))
    return found


def _not_overridden(lower: Point, higher: Collection[str]) -> dict[str, Any]:
    """Return the keys of `lower` that no key in `higher` overrides. Mappings stay, so that they can be merged."""
    decided = {key for deciding, others in _OVERRIDDEN_TOGETHER if not deciding.isdisjoint(higher) for key in others}
    return {key: value for key, value in lower.items() if isinstance(value, dict) or key not in {*decided, *higher}}


def _overlaid(lower: Point, higher: Point) -> dict[str, Any]:
    """Return the keys of both layers, where `higher` wins and mappings are merged."""
    return _not_overridden(lower, higher) | {key: keys.merged(lower.get(key), value) for key, value in higher.items()}


def _shared_keys_for(shared: Point, written: Point, typed: Point, composer: Composer) -> Point:
    """Return the shared keys that apply to one run: those that it uses and does not set itself."""
    own = {key: value for key, value in _overlaid(written, typed).items() if key != "after"}
    tree = composer.unresolved(own)
    try:
        action = ActionSpec.model_validate(tree.get("action"))
    except ValueError:
        # Planning reports what is wrong with the action.
        return shared
    translates = "trainer.eval_translations"
    used = action.used_keys(translates=bool(shared.get(translates) or keys.get(tree, translates)))
    if action.uses is None:
        used = (*action.reads, *action.settings, *(() if action.is_shipped else SHARED_SECTIONS))
    for name, kind in _own_settings(tree).items():
        with contextlib.suppress(ValueError):
            used += tuple(kind.model_validate(tree.get(name) or {}).reads())
    # A key that a reference or the run's own sweep sets counts as set by the run.
    taken = {found.key for found in _references(tree)}
    decided = {*taken, *_swept_by(written), *(["model.random_weights"] if "model.name" in taken else [])}

    def applies(key: str) -> bool:
        section = key.partition(".")[0]
        is_general = section in Spec.model_fields and section not in (*SHARED_SECTIONS, *_NEVER_SHARED)
        return is_general or _is_under(key, used) or f"${{{key}}}" in str(tree)

    return {key: value for key, value in _not_overridden(shared, {*decided, *written}).items() if applies(key)}


def _swept_by(written: Point) -> Iterator[str]:
    rows = written.get("sweep.rows")
    for swept in (written.get("sweep.grid"), *(rows if isinstance(rows, list) else ())):
        yield from (key for key, _ in keys.leaves(swept or {}))


def _unused_key(key: str, value: Any) -> Problem:
    value = None if value is DELETE else value
    if not keys.types_of(key):
        return unknown_key(key, value)
    reason = "applies to none of the pipeline's runs: each sets it itself, or does not use it"
    return Problem(key, value, reason, f"Set it for one, as pipeline.NAME.{key}.")


def _expanded(name: str, number: int, own: dict[str, Any], composer: Composer) -> Iterator[Entry]:
    after = own.pop("after", None)
    after = () if after is None or after is DELETE else after if isinstance(after, list) else [after]
    for point in points_of({key: Axis.of(key, [value]) for key, value in own.items()}, composer):
        tree = composer.compose(point)
        if tree.get("pipeline"):
            raise Refused(Problem("experiment", tree["experiment"], "is itself a pipeline", "List its runs here."))
        yield Entry(name, number, point, tree | {"name": name}, tuple(map(str, after)))


def _references(value: Any, key: str = "") -> Iterator[Reference]:
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _references(item, f"{key}.{name}".lstrip(".")) if key or name != "sweep" else ()
    elif isinstance(value, list):
        for item in value:
            yield from _references(item, key)
    elif isinstance(value, str) and (found := _REFERENCE.fullmatch(value)):
        yield Reference(key, found[1], found[2])


def _own_settings(tree: keys.Tree) -> dict[str, type[Settings]]:
    names = own if isinstance(own := keys.get(tree, "action.settings"), dict) else ()
    return {name: kind for name in names if (kind := settings_class(name))}


def _texts_naming_runs(tree: keys.Tree) -> dict[str, str]:
    """Return, by key, the texts that have a reference to a run's folder inside them, as a shell line may."""
    named = [f"{name}.{key}" for name, kind in _own_settings(tree).items() for key in kind.NAMES_RUNS]
    named += [f"env.{name}" for name in env] if named and isinstance(env := tree.get("env"), dict) else []
    return {key: text for key in named if isinstance(text := keys.get(tree, key), str) and _IN_TEXT.search(text)}


def _in_order(entries: Mapping[str, Sequence[Entry]]) -> list[str]:
    """Sort the run names so that each follows those that it waits for, and otherwise as they are written."""
    needs: dict[str, dict[str, Problem]] = {name: {} for name in entries}
    for entry in (entry for own in entries.values() for entry in own):
        named = [(found.name, found.key, str(found)) for found in entry.references]
        for other, key, value in (*named, *((other, "after", other) for other in entry.after)):
            problem = Problem(key, value, "the pipeline has no such run", nearest(other, entries))
            needs[entry.name][other] = in_entry(entry.name, problem)
    if unknown := [problem for own in needs.values() for other, problem in own.items() if other not in entries]:
        raise Refused(*unknown)
    try:
        graphlib.TopologicalSorter(needs).prepare()
    except graphlib.CycleError as error:
        circle = " waits for ".join(reversed(error.args[1]))
        raise Refused(Problem("pipeline", None, f"{circle}, so none could start")) from None
    ordered: list[str] = []
    while len(ordered) < len(needs):
        ordered.append(next(name for name, own in needs.items() if name not in ordered and own.keys() <= {*ordered}))
    return ordered

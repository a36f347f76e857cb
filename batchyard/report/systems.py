"""Scores by system and test set, however they were spread over runs."""

import dataclasses
import itertools
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from batchyard.report.columns import plain
from batchyard.report.entries import Entry
from batchyard.report.labels import Labels, short_path
from batchyard.report.scored_on import Scored
from batchyard.report.settings import RUN_IN_TEXT, TEMPLATES, Settings
from batchyard.runs.rates import finite
from batchyard.spec.metrics import CAVEATS, METRICS
from batchyard.spec.model import split_step

# The keys that follow from the test set, or say where it was translated, and so do not tell systems apart.
_OF_THE_TEST = (
    "data.", "resources.", "cluster", "metric", "baseline", "name", "experiment",
    "prompt.backward_templates", "prompt.shot_pairs", "prompt.examples", "generation.batch_size",
)  # fmt: skip
# A paper's row may have a template and a model for each language pair.
_BY_PAIR = (TEMPLATES, "model.name")
_STEP = "model.step"


@dataclass(eq=False)
class System:
    """A row of the table of scores: one model, or models that were trained alike, with all their evaluations."""

    settings: Settings
    entries: list[Entry] = field(default_factory=list)
    # Its scores, by the digest of a test set and the metric.
    scores: dict[tuple[str, str], Scored] = field(default_factory=dict)

    def value(self, digest: str, metric: str) -> float | None:
        return finite(part.metrics.get(metric)) if (part := self.scores.get((digest, metric))) else None

    def on(self, digest: str) -> Scored | None:
        """Return the system's figures on a test set, if it was scored on that."""
        return next((part for (own, _), part in self.scores.items() if own == digest), None)

    @property
    def is_trained(self) -> bool:
        return _is_trained(self.settings)

    def has_run(self, run_id: str) -> bool:
        return any(run.id == run_id for entry in self.entries for run in entry.runs)

    def agrees_with(self, other: "System") -> bool:
        """Tell whether two systems have the same score wherever both have one."""
        return all(self.value(*cell) == other.value(*cell) for cell in self.scores.keys() & other.scores.keys())


@dataclass(frozen=True)
class Comparison:
    """The scores of several systems on several test sets."""

    # Baselines come first.
    systems: list[System]
    labels: Labels
    # The title of each test set, by its digest.
    sets: dict[str, str]
    metrics: list[str]
    # The system that the others are tested against. Without one, a run may hold a test against its own baseline.
    baseline: System | None

    def label(self, system: System) -> str:
        return self.labels.of(self.systems.index(system))

    def by_step(self) -> dict[str, list[tuple[int, System]]]:
        """Return each training's evaluated checkpoints in the order of their steps, under the training's label."""
        checkpoints, trainings = defaultdict(list), {}
        for system in (system for system in self.systems if _STEP in system.settings):
            own = _without(system.settings, (_STEP,))
            if "model.name" in own:
                own["model.name"] = split_step(own["model.name"])[0]
            trainings[key := repr(sorted(own.items()))] = own
            checkpoints[key].append((system.settings[_STEP], system))
        labels = Labels(list(trainings.values()), [steps[0][1].entries[0].id for steps in checkpoints.values()])
        return {labels.of(n): sorted(steps, key=lambda at: at[0]) for n, steps in enumerate(checkpoints.values())}

    @property
    def is_dense(self) -> bool:
        """Whether most systems were scored on most sets."""
        filled = sum(system.on(digest) is not None for system in self.systems for digest in self.sets)
        return 2 * filled > len(self.systems) * len(self.sets)


def compare(entries: Sequence[Entry], shown: Sequence[str], baseline_id: str | None) -> Comparison | None:
    """Arrange the entries' scores by system, or return None if there are none.

    `shown` names the action's own metrics, which count as scores too.
    """
    parts = [part for entry in entries for part in entry.scored]
    found = dict.fromkeys(name for part in parts for name in part.metrics if _is_score(name, part.metrics, shown))
    metrics = [name for name in dict.fromkeys((*METRICS, *found)) if name in found]
    if not metrics:
        return None
    systems = [system for group in _by_recipe(entries) for system in _systems(group, metrics)]
    within = _baselines_within(systems)
    untrained = [system for system in systems if not system.is_trained and len(systems) > 1]
    candidates = [one for one in systems if one.has_run(baseline_id)][:1] if baseline_id else within or untrained
    baseline = candidates[0] if len(candidates) == 1 else None
    systems = list(dict.fromkeys([*filter(None, [baseline]), *within, *systems]))
    labels = Labels([system.settings for system in systems], [system.entries[0].id for system in systems])
    return Comparison(systems, labels, _titles(parts), metrics, baseline)


def _is_score(name: str, metrics: dict[str, Any], shown: Sequence[str]) -> bool:
    is_known = name in METRICS or name in shown or f"{name}_signature" in metrics
    return is_known and type(metrics[name]) in (int, float)


def _without(settings: Settings, left_out: tuple[str, ...]) -> Settings:
    """Return the settings whose keys start with none of `left_out`."""
    return {key: value for key, value in settings.items() if not key.startswith(left_out)}


def _only(settings: Settings, kept: tuple[str, ...]) -> Settings:
    """Return the settings whose keys start with one of `kept`."""
    return {key: value for key, value in settings.items() if key.startswith(kept)}


def _is_trained(settings: Settings) -> bool:
    return "peft" in settings or bool(RUN_IN_TEXT.search(str(settings.get("model.name"))))


def _by_recipe(entries: Sequence[Entry]) -> list[list[Entry]]:
    """Group the evaluations of one model, or of models that were trained alike, one for each language pair."""
    alike = defaultdict(list)
    for entry in (entry for entry in entries if entry.scored):
        own = _without(entry.settings, (*_OF_THE_TEST, *_BY_PAIR, "trained."))
        origin = entry.settings.get("trained.model.name", entry.settings.get("model.name"))
        alike[repr((sorted(own.items()), origin, _is_trained(entry.settings)))].append(entry)
    groups = list(alike.values())
    for key in _BY_PAIR:
        groups = [part for group in groups for part in _split(group, key)]
    return groups


def _split(group: list[Entry], key: str) -> list[list[Entry]]:
    """Split a group by a key's values, unless each value has language pairs of its own."""
    parts = defaultdict(list)
    for entry in group:
        parts[repr(entry.settings.get(key))].append(entry)
    pairs = [{scored.languages for entry in part for scored in entry.scored} for part in parts.values()]
    is_one_each = all(one.isdisjoint(other) for one, other in itertools.combinations(pairs, 2))
    return [group] if is_one_each else list(parts.values())


def _systems(group: list[Entry], metrics: Sequence[str]) -> list[System]:
    """Merge a group's evaluations into one system, or into more where two of them disagree on a score."""
    found: list[System] = []
    for entry in group:
        scores = {(part.digest, name): part for part in entry.scored for name in metrics if name in part.metrics}
        new = System(entry.settings, [entry], scores)
        if system := next((system for system in found if system.agrees_with(new)), None):
            system.settings = {key: value for key, value in system.settings.items() if entry.settings.get(key) == value}
            system.entries.append(entry)
            # A result that holds its baseline says more.
            for cell, part in scores.items():
                if cell not in system.scores or f"{cell[1]}_baseline" in part.metrics:
                    system.scores[cell] = part
        else:
            found.append(new)
    for system in found:
        left_out = _OF_THE_TEST if len(found) == 1 else ("data.", "name")
        system.settings = _without(system.settings, left_out) | {"name": _name(system)}
    return found


def _name(system: System) -> str:
    """Name a system after the run that trained it, else after its evaluation, else after its model."""
    settings = system.settings
    if name := settings.get("trained.name") or settings.get("name"):
        return name
    origin = settings.get("trained.model.name") or settings.get("model.name") or system.entries[0].id
    return _model_name(origin) + " tuned" * ("trained.model.name" in settings)


def _model_name(name: str) -> str:
    return short_path(name) if name.startswith("/") else name.rpartition("/")[2]


def _baselines_within(systems: list[System]) -> list[System]:
    """Return a system for each baseline that runs have scored beside their own model.

    Where the baseline also has an evaluation of its own, that system is used.
    """
    found: list[System] = []
    for system in systems:
        scores = {
            (digest, name): _of_baseline(part, name)
            for (digest, name), part in system.scores.items()
            if f"{name}_baseline" in part.metrics
        }
        if not scores:
            continue
        origins = {_model_name(part.baseline or "baseline") for part in scores.values()}
        name = origins.pop() if len(origins) == 1 else "baseline"
        new = System({"name": name} | _only(system.settings, ("generation.", "prompt.")), system.entries[:1], scores)
        namesakes = (one for one in (*found, *systems) if one is not system and one.settings["name"] == name)
        same = next((one for one in namesakes if _may_be_same(one, new)), None)
        covering = (one for one in systems if one is not system and one.scores.keys() >= scores.keys())
        same = same or next((one for one in covering if one.agrees_with(new)), new)
        same.scores = scores | same.scores
        found.append(same)
    return list(dict.fromkeys(found))


def _may_be_same(one: System, other: System) -> bool:
    """Tell whether two systems have equal scores, or where they share no test set, were decoded alike."""
    if one.scores.keys() & other.scores.keys():
        return one.agrees_with(other)
    return _only(one.settings, ("generation.",)) == _only(other.settings, ("generation.",))


def _of_baseline(part: Scored, name: str) -> Scored:
    """Return the baseline's figures in a run's result, as if they were a run's own."""
    ends = {"": "_baseline", "_std": "_baseline_std", "_signature": "_signature"}
    figures = {name + own: part.metrics.get(name + stored) for own, stored in ends.items()}
    figures |= {own: part.metrics[f"{own}_baseline"] for own in CAVEATS if f"{own}_baseline" in part.metrics}
    # The runs of a mean may have a baseline each.
    runs = [_of_baseline(one, name) for one in part.runs] if figures[f"{name}_std"] else []
    return dataclasses.replace(part, metrics=figures, side="baseline", runs=runs)


def _titles(parts: Sequence[Scored]) -> dict[str, str]:
    """Title each test set by its name or its languages, and by more where two titles would be the same."""
    first: dict[str, Scored] = {}
    for part in parts:
        if part.digest not in first or (part.name and not first[part.digest].name):
            first[part.digest] = part
    titles = {digest: part.name or "-".join(part.languages) or part.file for digest, part in first.items()}
    counts, seen = Counter(titles.values()), Counter[str]()
    for digest, part in first.items():
        if counts[titles[digest]] > 1:
            titles[digest] = f"{part.name or part.file} {'-'.join(part.languages)}".strip()
    counts = Counter(titles.values())
    for digest, title in titles.items():
        seen[title] += 1
        titles[digest] = plain(f"{title} ({seen[title]})" if counts[title] > 1 else title)
    return titles

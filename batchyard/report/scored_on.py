"""Name what a run was scored on by its content, so that only scores of one test set are ranked."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from batchyard.data_tools.corpus import without_places
from batchyard.data_tools.inputs import RUN_PREFIX, file_of
from batchyard.data_tools.mixture import Mixture
from batchyard.runs import files
from batchyard.runs.folder import Run
from batchyard.spec.digest import json_digest
from batchyard.spec.spec import PlannedSpec


@dataclass(frozen=True)
class Scored:
    """A run's figures on one test set, or the mean of several runs'."""

    run: Run
    # The test set's name, which is empty where the run had only one.
    name: str
    file: str
    digest: str
    # The source and target languages. Running text has none.
    languages: tuple[str, ...]
    metrics: dict[str, Any]
    # The model whose figures are NAME_baseline.
    baseline: str | None = None
    # The field of a prediction that has this system's translation.
    side: str = "hypothesis"
    runs: list["Scored"] = field(default_factory=list)

    def rows(self) -> list[dict[str, Any]]:
        """Read the predictions on this test set, with this system's translation as `hypothesis`."""
        rows = (row for row in _predictions(self.run) if row.get("set", self.name) == self.name and self.side in row)
        return [{"source": "", "reference": ""} | row | {"hypothesis": row[self.side]} for row in rows]


def aligned(*parts: Scored) -> list[list[dict[str, Any]]]:
    """Return several systems' predictions on one test set, all in the order of the first's."""
    first, *others = [part.rows() for part in parts]
    order = sorted(range(len(first)), key=lambda place: _pair(first[place]))
    places = sorted(range(len(first)), key=order.__getitem__)
    others = [sorted(rows, key=_pair) if len(rows) == len(first) else [] for rows in others]
    return [first, *([rows[place] for place in places] if rows else [] for rows in others)]


def scored_sets(run: Run, spec: PlannedSpec, sets: Sequence[dict[str, Any]], baseline: str | None) -> list[Scored]:
    """Return a run's figures on each test set, with the set's languages and the digest of its content."""
    by_set, mixture, found = _pairs_by_set(run), Mixture(spec.data), []
    has_data = "data" in spec.action.reads
    whole = scored_on(run, spec) if has_data and not by_set else None
    for metrics in sets:
        name = str(metrics.get("name", ""))
        data = mixture.data_of_set(name)
        languages = mixture.languages_of_set(name) if has_data and data.task == "translation" else ()
        path = (*data.inputs, "")[0] if has_data else ""
        file = "held out" if path.startswith(RUN_PREFIX) else Path(path).stem
        digest = _digest(by_set.get(name) or by_set.get("None") or [name, whole])
        found.append(Scored(run, name, file, digest, languages, metrics, baseline))
    return found


def _predictions(run: Run) -> list[dict[str, Any]]:
    return [row for row in files.read_json_lines(run.predictions_file) if isinstance(row, dict)]


def _pair(row: dict[str, Any]) -> str:
    return json.dumps([row.get("source"), row.get("reference")])


def _pairs_by_set(run: Run) -> dict[str, list[str]]:
    sets: dict[str, list[str]] = {}
    for row in _predictions(run):
        sets.setdefault(str(row.get("set")), []).append(_pair(row))
    return {name: sorted(pairs) for name, pairs in sets.items()}


def _digest(content: Any) -> str:
    return json_digest(content, 12)


def scored_on(run: Run, spec: PlannedSpec) -> str | None:
    """Return a digest that two runs share only if they were scored on the same examples, or None for no scores."""
    content = _content(run, spec) if run.is_completed() else None
    return _digest(content) if content else None


def _content(run: Run, spec: PlannedSpec) -> Any:
    data = spec.data
    if sets := _pairs_by_set(run):
        # Several sets are averaged, so their grouping counts, and their names do not.
        return sorted(sets.values())
    if held_out := _lines(run.validation_file):
        return [held_out, data.source_lang, data.target_lang, data.both_directions]
    for own in filter(None, (section.scored_on() for section in spec.own_sections)):
        return [spec.fingerprints, own]
    if "data" not in spec.fingerprints:
        return None
    # The runs of a sweep hold out the same text under different ids.
    of_run = (data.path or "").startswith(RUN_PREFIX) and _lines(file_of(str(data.path), str(run.root.dir)))
    return [of_run or spec.fingerprints["data"], without_places(data)]


def _lines(path: Path) -> list[str]:
    return sorted(path.read_text(encoding="utf-8", errors="replace").split("\n")) if path.is_file() else []

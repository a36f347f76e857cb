"""Name what a run was scored on by its content, so that only scores of one test set are ranked."""

import hashlib
import json
from pathlib import Path
from typing import Any

from batchyard.data_tools.corpus import without_places
from batchyard.data_tools.inputs import RUN_PREFIX, file_of
from batchyard.runs import files
from batchyard.runs.folder import Run
from batchyard.spec.spec import PlannedSpec


def scored_on(run: Run, spec: PlannedSpec) -> str | None:
    """A digest that two runs share only if they were scored on the same examples. None if nothing was scored."""
    content = _content(run, spec) if run.is_completed() else None
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:12] if content else None


def _content(run: Run, spec: PlannedSpec) -> Any:
    data = spec.data
    if rows := [row for row in files.read_json_lines(run.predictions_file) if isinstance(row, dict)]:
        # Several sets are averaged, so their grouping counts, and their names do not.
        sets: dict[str, list[str]] = {}
        for row in rows:
            sets.setdefault(str(row.get("set")), []).append(json.dumps([row.get("source"), row.get("reference")]))
        return sorted(map(sorted, sets.values()))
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

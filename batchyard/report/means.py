"""Merge the runs that differ only in some keys, such as the seed, into their mean and deviation."""

import dataclasses
import functools
import json
import math
import re
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from batchyard.report.entries import Entry
from batchyard.report.settings import RUN_IN_TEXT, differing, settings_of
from batchyard.runs.folder import Run
from batchyard.spec.digest import json_digest
from batchyard.spec.errors import Problem, Refused, nearest
from batchyard.spec.metrics import CAVEATS, METRICS
from batchyard.spec.storage import load_spec

Figures = dict[str, Any]
# Most fingerprints are named after their section. These sections have another.
_SECOND_FINGERPRINTS = {"model": "base", "data": "data_folder"}


def averaged(entries: Sequence[Entry], keys: Sequence[str]) -> list[Entry]:
    """Merge the entries that differ only in `keys` into their means. A run that has not completed stays as it is."""

    @functools.cache
    def recipe(run: Run) -> str:
        """Return a digest of a run's settings without `keys`. A run that they name counts by its own digest."""
        try:
            spec = load_spec(run.spec_file)
        except Refused:
            return run.id
        settings = {key: value for key, value in settings_of(spec, run).items() if key not in (*keys, "name")}

        def of_named(found: re.Match[str]) -> str:
            return found[0] if found[0] == run.id else recipe(run.root.run(found[0]))

        text = json.dumps(settings, sort_keys=True)
        # A file may change under its name. What came from a run, or from one of the keys, is meant to differ.
        varied = {key.partition(".")[0] for key, value in settings.items() if RUN_IN_TEXT.search(str(value))}
        varied |= {key.partition(".")[0] for key in keys}
        varied |= {_SECOND_FINGERPRINTS[section] for section in varied & _SECOND_FINGERPRINTS.keys()}
        content = sorted(item for item in spec.fingerprints.items() if item[0] not in varied)
        return json_digest([RUN_IN_TEXT.sub(of_named, text), content], 64)

    groups: dict[Any, list[Entry]] = defaultdict(list)
    for entry in entries:
        is_whole = entry.run and entry.state == "completed"
        tested_on = tuple(part.digest for part in entry.scored)
        groups[(recipe(entry.run), tested_on) if is_whole else entry.id].append(entry)
    _check(keys, entries, list(groups.values()))
    return [_merged(group, keys) for group in groups.values()]


def _check(keys: Sequence[str], entries: Sequence[Entry], groups: list[list[Entry]]) -> None:
    known = {key for entry in entries for key in entry.settings}
    if unknown := [key for key in keys if key not in known]:
        raise Refused(*(Problem("--mean-over", key, "no run has this key", nearest(key, known)) for key in unknown))
    if all(len(group) == 1 for group in groups):
        kinds = dict.fromkeys(entry.kind for entry in entries)
        found = {key for kind in kinds for key in differing([one.settings for one in entries if one.kind == kind])}
        fix = f"The runs differ in {', '.join(sorted(found))}." if found else ""
        raise Refused(Problem("--mean-over", ",".join(keys), "no two completed runs differ in this alone", fix))


def _merged(group: list[Entry], keys: Sequence[str]) -> Entry:
    first = min(group, key=lambda entry: str(entry.settings.get("model.name")))
    settings = {key: value for key, value in first.settings.items() if key not in keys}
    if first.state != "completed":
        return first
    notes = [note for entry in group for note in entry.notes]
    if len(group) > len({repr([entry.settings.get(key) for key in keys]) for entry in group}):
        notes.append(f"several runs in its mean have the same {', '.join(keys)}")
    scored = [
        dataclasses.replace(parts[0], metrics=mean_of([part.metrics for part in parts]), runs=list(parts))
        for parts in zip(*(entry.scored for entry in group), strict=True)
    ]
    return dataclasses.replace(
        group[0],
        settings=settings,
        members=group,
        notes=notes,
        metrics=mean_of([entry.metrics for entry in group]),
        sets=_mean_rows([entry.sets for entry in group], "name"),
        steps=_mean_rows([entry.steps for entry in group], "step"),
        scored=scored,
        gpu_use=[],
    )


def _mean_rows(tables: Sequence[Iterable[Figures]], key: str) -> list[Figures]:
    """Average the rows that every run has."""
    by_key = [{row.get(key): row for row in rows} for rows in tables]
    return [mean_of([rows[at] for rows in by_key]) for at in by_key[0] if all(at in rows for rows in by_key)]


def mean_of(runs: Sequence[Figures]) -> Figures:
    """Return each figure's mean, with the sample's standard deviation as NAME_std."""
    if len(runs) == 1:
        return runs[0]
    found: Figures = {}
    for name in (name for name in runs[0] if all(name in run for run in runs)):
        values, (stem, _, ending) = [run[name] for run in runs], name.rpartition("_")
        is_number = all(type(value) in (int, float) for value in values)
        if stem in runs[0] and ending in ("low", "high", "std"):
            continue
        if stem in runs[0] and ending == "p":
            # A gain counts as significant only if it is in every run.
            signs = {run.get(f"{stem}_difference", 0) > 0 for run in runs}
            found[name] = max(values) if is_number and len(signs) == 1 else 1.0
        elif name.removesuffix("_baseline") in CAVEATS:
            found[name] = max(values) if is_number else None
        elif all(value == values[0] for value in values) and not (name in METRICS and is_number):
            found[name] = values[0]
        elif is_number and all(map(math.isfinite, values)):
            found |= {name: statistics.fmean(values), f"{name}_std": statistics.stdev(values)}
        elif is_number:
            found[name] = math.nan
        elif ending == "signature":
            found[name] = " and ".join(dict.fromkeys(map(str, values)))
    return found

"""Compute a run's id: its experiment's name, and a hash of everything that changes its result or its timing."""

import functools
import itertools
import re
from collections.abc import Sequence
from pathlib import Path

from batchyard.data_tools.corpus import without_places
from batchyard.launch.choice import Choice
from batchyard.launch.own_code.kept import has_other_code
from batchyard.runs.folder import Root, Run
from batchyard.spec import keys
from batchyard.spec.digest import json_digest
from batchyard.spec.spec import PlannedSpec

_HASH_LENGTH = 10
_ALWAYS = (
    "action.name", "cluster.name", "cluster.partition", "params", "env", "rehearse", "fingerprints",
    "placement.nodes", "placement.gpus_per_node", "placement.ranks_per_node", "placement.cpus_per_rank",
    "placement.node.gpu", "cluster.gpu_type",
)  # fmt: skip
# A file counts by its content, not its path: each key is left out of the hash once the key beside it is set.
_REPLACED_BY_CONTENT = {
    "model.name": "fingerprints.model",
    "model.tokenizer": "fingerprints.tokenizer",
    "prompt.name": "prompt.templates",
    "prompt.language": "prompt.templates",
    "prompt.examples": "prompt.shot_pairs",
}


def run_id(spec: PlannedSpec, choice: Choice | None = None, after: Sequence[str] = ()) -> str:
    """Return a run's id. It ends in a number if a run with the same hash exists but cannot be reused.

    `after` are runs that it waits for and takes nothing from. They are not in the hash, but if they change, it runs
    again.
    """
    digest = json_digest(_identity(spec), _HASH_LENGTH)
    if choice:
        cases = {candidate: json_digest(_identity(own), _HASH_LENGTH) for candidate, own in choice.specs.items()}
        digest = json_digest({"best": choice.metric, "of": cases}, _HASH_LENGTH)
    name = re.sub(r"[^\w.-]+", "-", spec.experiment or spec.action.name).strip(".-")[:60] or "run"
    plain = f"{name}-{digest}"
    if not spec.fresh and not after and "code" not in spec.fingerprints:
        return plain

    def is_another(run: Run) -> bool:
        if spec.fresh or not run.dir.exists():
            return run.dir.exists()
        waited = {earlier for attempt in run.attempts() if (claim := attempt.claim()) for earlier in claim["after"]}
        return ("code" in spec.fingerprints and has_other_code(run)) or not waited.issuperset(after)

    root, numbered = Root(Path(spec.root)), (f"{plain}-{number}" for number in itertools.count(2))
    return next(run.id for run in map(root.run, itertools.chain([plain], numbered)) if not is_another(run))


def _identity(spec: PlannedSpec) -> keys.Tree:
    """Return the values of a spec that its id is a hash of.

    Defaults and batchyard's own module names are left out, so that a release can add keys and move code.
    """
    action = spec.action
    counted = action.used_keys(translates=bool(spec.trainer.eval_translations))
    counted += tuple(spec.sections) if action.uses is None else ()
    values = spec.model_dump(mode="json", include=_as_tree(*_ALWAYS, *counted), exclude_defaults=True)
    # A checkpoint counts by its fingerprint.
    values.pop("metric_models", None)
    values = keys.without(values, "trainer.run_name")
    values["action"]["run"] = action.run.partition(":")[2] if action.is_shipped else action.run
    if "data" in spec.fingerprints and not spec.data.random_examples:
        # Each format splits the data, and limits its examples and translations, in its own way.
        values["format_version"] = spec.format_version
    if "data" in spec.fingerprints and "data" in values:
        values["data"] = {key: value for key, value in without_places(spec.data).items() if key in values["data"]}
    replaced = dict(_REPLACED_BY_CONTENT)
    for name, section in spec.sections.items():
        replaced |= {f"{name}.{key}": f"{name}.{content}" for key, content in section.READ_INTO.items()}
        replaced |= {f"{name}.{key}": f"fingerprints.{content}" for key, content in section.FINGERPRINTED.items()}
        values = functools.reduce(keys.without, (f"{name}.{key}" for key in section.OUTSIDE_ID), values)
    for place, content in replaced.items():
        # A run's id also says how its model came about, which an evaluation reports on.
        if keys.get(values, content) and (place != "model.name" or Path(str(spec.model.name)).is_absolute()):
            values = keys.without(values, place)
    return {name: section for name, section in values.items() if section != {}}


@functools.cache
def _as_tree(*names: str) -> keys.Tree:
    # A whole section comes after any of its keys, and replaces it.
    return functools.reduce(lambda tree, name: keys.with_value(tree, name, True), sorted(names, reverse=True), {})

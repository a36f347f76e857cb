"""A run's id: its experiment, and a hash of all that changes its result or its timing."""

import functools
import hashlib
import itertools
import json
import re
from pathlib import Path

from batchyard.data_tools.corpus import without_places
from batchyard.launch.own_code.kept import has_other_code
from batchyard.runs.folder import Root
from batchyard.spec import keys
from batchyard.spec.spec import PlannedSpec

_ALWAYS = (
    "action.name", "cluster.name", "cluster.partition", "params", "env", "rehearse", "fingerprints",
    "placement.nodes", "placement.gpus_per_node", "placement.ranks_per_node", "placement.cpus_per_rank",
    "placement.node.gpu", "cluster.gpu_type",
)  # fmt: skip
# For an action that does not say what it uses.
_ANY_USE = ("model", "data", "prompt", "peft", "deepspeed", "trainer", "generation", "metrics")
# A file counts by its content, not its place: each key here is left out once the other stands for it.
_STOOD_FOR = {
    "model.name": "fingerprints.model",
    "model.tokenizer": "fingerprints.tokenizer",
    "prompt.name": "prompt.templates",
    "prompt.language": "prompt.templates",
    "prompt.examples": "prompt.shot_pairs",
}


def run_id(spec: PlannedSpec) -> str:
    digest = hashlib.sha256(json.dumps(_identity(spec), sort_keys=True).encode()).hexdigest()[:10]
    name = re.sub(r"[^\w.-]+", "-", spec.experiment or spec.action.name).strip(".-")[:60] or "run"
    plain = f"{name}-{digest}"
    if not spec.fresh and "code" not in spec.fingerprints:
        return plain
    root, candidates = Root(Path(spec.root)), (f"{plain}-{number}" for number in itertools.count(2))
    runs = map(root.run, itertools.chain([plain], candidates))
    return next(run.id for run in runs if not (run.dir.exists() if spec.fresh else has_other_code(run)))


def _identity(spec: PlannedSpec) -> keys.Tree:
    """Defaults and batchyard's own module names are left out, so that a release can add keys and move code."""
    action = spec.action
    counted = (*_ANY_USE, *spec.sections) if action.uses is None else (*action.reads, *action.uses, *action.settings)
    if action.uses and "trainer" in action.uses and spec.trainer.eval_translations:
        counted = (*counted, "generation", "metrics")
    values = spec.model_dump(mode="json", include=_as_tree(*_ALWAYS, *counted), exclude_defaults=True)
    values["action"]["run"] = action.run.partition(":")[2] if action.is_shipped else action.run
    if "data" in spec.fingerprints and not spec.data.random_examples:
        # Each format splits the data, and limits its examples and translations, in its own way.
        values["format_version"] = spec.format_version
    if "data" in spec.fingerprints and "data" in values:
        values["data"] = {key: value for key, value in without_places(spec.data).items() if key in values["data"]}
    stood_for = dict(_STOOD_FOR)
    for name, section in spec.sections.items():
        stood_for |= {f"{name}.{key}": f"{name}.{content}" for key, content in section.READ_INTO.items()}
        stood_for |= {f"{name}.{key}": f"fingerprints.{content}" for key, content in section.FINGERPRINTED.items()}
        values = functools.reduce(keys.without, (f"{name}.{key}" for key in section.OUTSIDE_ID), values)
    for place, content in stood_for.items():
        # A run's id also says how its model came about, which an evaluation reports on.
        if keys.get(values, content) and (place != "model.name" or Path(str(spec.model.name)).is_absolute()):
            values = keys.without(values, place)
    return {name: section for name, section in values.items() if section != {}}


@functools.cache
def _as_tree(*names: str) -> keys.Tree:
    # A whole section comes after any of its keys, and replaces it.
    return functools.reduce(lambda tree, name: keys.with_value(tree, name, True), sorted(names, reverse=True), {})

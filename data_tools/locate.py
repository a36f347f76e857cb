"""Settle a spec's data when its run is planned: where its inputs are, and what its task is."""

import functools
from collections.abc import Callable

from batchyard.data_tools import inputs
from batchyard.data_tools.readers import task_of
from batchyard.runs.folder import Root
from batchyard.spec import keys
from batchyard.spec.data import INPUT_KEYS, DataSpec, Input
from batchyard.spec.paths import absolute
from batchyard.spec.spec import Spec


def locate_data(spec: Spec, root: Root) -> DataSpec:
    data = spec.data

    def located(name: str) -> str:
        if name.startswith(inputs.RUN_PREFIX):
            run = name.removeprefix(inputs.RUN_PREFIX)
            # A follow-up's run does not exist yet.
            return inputs.RUN_PREFIX + (root.matching(run)[0] if len(root.matching(run)) == 1 else run)
        return str(absolute(name)) if inputs.is_path(name) else name

    data = data if data.random_examples else with_places(data, located)
    return data.model_copy(update={"task": _task_of(data.model_dump_json(exclude={"max_length"}), str(root.dir))})


def with_places(data: DataSpec, change: Callable[[str], str]) -> DataSpec:
    """Give the data with `change` applied to the name of each input."""

    def places(source: Input) -> keys.Tree:
        return {key: change(name) for key in INPUT_KEYS if (name := getattr(source, key))}

    changes = places(data)
    if data.sources:
        changes["sources"] = [source.model_copy(update=places(source)) for source in data.sources]
    if data.validation_inputs:
        changes["validation"] = [change(name) for name in data.validation_inputs]
    changes["exclude"] = [change(str(source.path)) for source in data.excluded_sources] or None
    return data.model_copy(update=changes)


@functools.lru_cache(maxsize=64)
def _task_of(data_json: str, root: str) -> str:
    return task_of(DataSpec.model_validate_json(data_json), root)

"""Resolve a spec's data when its run is planned: where its inputs are, and what its task is."""

from collections.abc import Callable, Collection, Mapping

from batchyard.data_tools import inputs
from batchyard.data_tools.mixture import Mixture
from batchyard.data_tools.readers import task_of
from batchyard.runs.folder import Root
from batchyard.runs.names import ids_meant
from batchyard.spec import keys
from batchyard.spec.data import INPUT_KEYS, DataSpec, Input, SourceSpec
from batchyard.spec.errors import Problem, Refused
from batchyard.spec.memo import remembered
from batchyard.spec.model import split_step
from batchyard.spec.paths import absolute
from batchyard.spec.spec import PlannedSpec, Spec

# A mixture's task is the first of these that one of its sources has.
_MAIN_TASKS = ("translation", "chat", "completion", "text")


def locate_data(spec: Spec, root: Root, awaited: Mapping[str, PlannedSpec]) -> DataSpec:
    """Return the data with its inputs' full names and its tasks. Data that only a script can read stays at `auto`."""

    def located(name: str) -> str:
        if name.startswith(inputs.RUN_PREFIX):
            run = split_step(name.removeprefix(inputs.RUN_PREFIX))[0]
            fitting = [] if run in awaited else ids_meant(root, run)
            return inputs.RUN_PREFIX + (fitting[0] if len(fitting) == 1 else run)
        return str(absolute(name)) if inputs.is_path(name) else name

    data = spec.data if spec.data.random_examples else with_places(spec.data, located)
    try:
        data = _with_awaited_tasks(data, awaited) if data.names_any(awaited) else data
        found = _with_tasks_once(data, str(root.dir))
    except Refused:
        if spec.shell_line:
            return data
        raise
    if spec.format_version > 1:
        _refuse_unlike_sources(data, str(root.dir))
    tasks = zip(data.sources or (), found.sources or (), strict=True)
    sources = [source.model_copy(update={"task": other.task}) for source, other in tasks]
    return data.model_copy(update={"task": found.task, "sources": sources or None})


def _with_awaited_tasks(data: DataSpec, awaited: Mapping[str, PlannedSpec]) -> DataSpec:
    """Give each source that an earlier run has yet to write that run's task, as there is no file to read it from."""

    def task(key: str, source: SourceSpec) -> str | None:
        earlier = awaited.get((source.path or "").removeprefix(inputs.RUN_PREFIX))
        if earlier is None or source.task or data.task != "auto":
            return source.task
        if (earlier.action.data_file and not data.preferences) or len(Mixture(earlier.data).tasks) > 1:
            reason = f"cannot be told from what {earlier.name} has not written yet"
            raise Refused(Problem(f"{key}.task", None, reason, "Set it to translation, chat, completion or text."))
        return earlier.data.task

    if not data.sources:
        return data.model_copy(update={"task": task("data", data.all_sources[0]) or data.task})
    tasks = (task(f"data.sources.{index}", source) for index, source in enumerate(data.sources))
    sources = [source.model_copy(update={"task": own}) for source, own in zip(data.sources, tasks, strict=True)]
    return data.model_copy(update={"sources": sources})


def without_awaited(data: DataSpec, awaited: Collection[str]) -> DataSpec | None:
    """Return the part of the data that can be read before the `awaited` runs have finished, if there is any."""
    missing = {inputs.RUN_PREFIX + run_id for run_id in awaited}
    if not (sources := [source for source in data.all_sources if missing.isdisjoint(source.inputs)]):
        return None
    changes = {
        "sources": sources if data.sources else None,
        "validation": data.validation if missing.isdisjoint(data.validation_inputs) else None,
        "exclude": [source.path for source in data.excluded_sources if source.path not in missing] or None,
    }
    return data.model_copy(update=changes)


def with_tasks(data: DataSpec, root: str) -> DataSpec:
    """Return the data with no task left at `auto`. A source names its own where that is not the data's."""
    tasks = [task_of(part, root) for part in Mixture(data).parts.values()]
    if not data.sources or len(tasks) != len(data.sources):
        return data.model_copy(update={"task": tasks[0]})
    main = data.task if data.task in tasks else min(tasks, key=_MAIN_TASKS.index)
    own = (None if task == main else task for task in tasks)
    sources = [source.model_copy(update={"task": task}) for source, task in zip(data.sources, own, strict=True)]
    return data.model_copy(update={"task": main, "sources": sources})


def _refuse_unlike_sources(data: DataSpec, root: str) -> None:
    """Refuse a source of another kind beside translation pairs: it could be read as pairs, but that is seldom meant."""
    if data.task != "translation" or len(data.sources or ()) < 2:
        return
    auto = data.model_copy(update={"task": "auto"})
    found = _with_tasks_once(auto, root)
    for index, (source, read) in enumerate(zip(data.sources or (), found.sources or (), strict=True)):
        if found.task == "translation" and read.task and not source.task:
            reason = f"holds {read.task} data, and would be learned as translation"
            fix = f"Give this source task: {read.task}, or task: translation if that is meant."
            raise Refused(Problem(f"data.sources.{index}", source.path, reason, fix))


def with_places(data: DataSpec, change: Callable[[str], str]) -> DataSpec:
    """Return the data with `change` applied to the name of each input."""

    def places(source: Input) -> keys.Tree:
        return {key: change(name) for key in INPUT_KEYS if (name := getattr(source, key))}

    changes = places(data)
    if data.sources:
        changes["sources"] = [source.model_copy(update=places(source)) for source in data.sources]
    if data.validation_inputs:
        changes["validation"] = [change(name) for name in data.validation_inputs]
    changes["exclude"] = [change(str(source.path)) for source in data.excluded_sources] or None
    return data.model_copy(update=changes)


def _with_tasks_once(data: DataSpec, root: str) -> DataSpec:
    """Call `with_tasks` once for all the points of a sweep, since it opens the files."""
    return _with_tasks(data.model_dump_json(exclude={"max_length"}), root)


@remembered
def _with_tasks(data_json: str, root: str) -> DataSpec:
    return with_tasks(DataSpec.model_validate_json(data_json), root)

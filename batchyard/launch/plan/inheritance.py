"""The `inherit` key: a run's model is scored as it was trained."""

from batchyard.data_tools.inputs import RUN_PREFIX, SAMPLE_PREFIX
from batchyard.data_tools.rendering import language_names
from batchyard.launch.compose.composer import Point
from batchyard.launch.plan.inputs import find_run, root_of
from batchyard.models.locate import as_trained
from batchyard.spec.data import DataSpec, PromptSpec
from batchyard.spec.spec import PlannedSpec, Spec
from batchyard.spec.storage import load_spec

_MODEL_KEYS = ("name", "revision", "tokenizer", "attention", "random_weights")
_DATA_KEYS = ("source_lang", "target_lang", "both_directions", "max_length")


def inherit(spec: Spec, point: Point, *, has_default_model: bool) -> Spec:
    """From the run that the model names, or else from the one whose held-out pairs are the test set."""
    root, path = root_of(spec), spec.data.path or ""
    if run_id := spec.model.name and find_run(spec.model.name, root):
        return inherit_from(spec, point, run_id, load_spec(root.run(run_id).spec_file))
    found = root.matching(path.removeprefix(RUN_PREFIX)) if path.startswith(RUN_PREFIX) else []
    if len(found) != 1:
        return spec
    trained = load_spec(root.run(found[0]).spec_file)
    if has_default_model:
        # This is the run's baseline, so it is the model that the run started from.
        base = {name: getattr(trained.model, name) for name in _MODEL_KEYS if f"model.{name}" not in point}
        spec = spec.model_copy(update={"model": spec.model.model_copy(update=base)})
    return inherit_from(spec, point, found[0], trained)


def inherit_from(spec: Spec, point: Point, run_id: str, trained: PlannedSpec) -> Spec:
    """The command line still wins, and so does any test set but a sample."""
    run_id, trained = as_trained(run_id, trained, root_of(spec))
    if trained.data.task != "translation" or spec.data.task == "text":
        return spec
    data, prompt = spec.data, spec.prompt
    if "data" in spec.inherit and "data" not in point:
        data = _data(data, point, run_id, trained.data)
    if "prompt" in spec.inherit and not point.keys() & {"prompt", "prompt.name", "prompt.language", "prompt.templates"}:
        prompt = _prompt(prompt, point, trained)
    return spec.model_copy(update={"data": data, "prompt": prompt})


def _data(own: DataSpec, point: Point, run_id: str, trained: DataSpec) -> DataSpec:
    values = {name: getattr(trained, name) for name in _DATA_KEYS}
    if own.path and own.path.startswith(SAMPLE_PREFIX):
        values["path"] = RUN_PREFIX + run_id
    return own.model_copy(update={name: value for name, value in values.items() if f"data.{name}" not in point})


def _prompt(own: PromptSpec, point: Point, trained: PlannedSpec) -> PromptSpec:
    values = dict(trained.prompt)
    values["language_names"] = language_names(trained.prompt, trained.data) | (own.language_names or {})
    # What was read for other settings is read again.
    other_language = point.get("data.source_lang", trained.data.source_lang) != trained.data.source_lang
    if other_language or "prompt.variants" in point:
        values["templates"] = values["backward_templates"] = None
    if other_language or point.keys() & {"prompt.shots", "prompt.examples"}:
        values["shot_pairs"] = None
    return own.model_copy(update={name: value for name, value in values.items() if f"prompt.{name}" not in point})

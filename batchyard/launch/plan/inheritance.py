"""Apply the `inherit` key, so that a model is evaluated with the prompt and languages that it was trained with."""

from collections.abc import Mapping

from batchyard.data_tools.inputs import RUN_PREFIX, SAMPLE_PREFIX
from batchyard.data_tools.mixture import Mixture
from batchyard.data_tools.readers.preferences import task_of_columns
from batchyard.data_tools.rendering import language_names
from batchyard.launch.compose.composer import Point
from batchyard.launch.plan.inputs import find_run, root_of, task_of
from batchyard.models.locate import as_trained, model_maker
from batchyard.runs.folder import Root
from batchyard.runs.names import ids_meant
from batchyard.spec.data import DataSpec, PromptSpec, SourceSpec
from batchyard.spec.errors import Problem, Refused
from batchyard.spec.model import split_step
from batchyard.spec.spec import PlannedSpec, Spec
from batchyard.spec.storage import load_spec

_MODEL_KEYS = ("name", "revision", "tokenizer", "attention", "random_weights")
_DATA_KEYS = ("source_lang", "target_lang", "both_directions", "max_length")


def inherit(spec: Spec, point: Point, earlier: Mapping[str, PlannedSpec], *, has_default_model: bool) -> Spec:
    """Fill in a spec from the run that `model.name` names, or else from the run whose held-out pairs it tests on."""
    root, name = root_of(spec), spec.model.run_name
    if name and (run_id := name if name in earlier else find_run(name, root)):
        trained = earlier.get(run_id) or load_spec(root.run(run_id).spec_file)
    elif found := _run_of(spec.data.path, root, earlier):
        run_id, trained = found
        if has_default_model:
            # This is the run's baseline, so it is the model that the run started from.
            base = {name: getattr(trained.model, name) for name in _MODEL_KEYS if f"model.{name}" not in point}
            spec = spec.model_copy(update={"model": spec.model.model_copy(update=base)})
    else:
        return _with_turns_of_outputs(spec, point, earlier)
    run_id, trained = as_trained(run_id, trained, root)
    # A script's prompt is not known, so that of the run whose model it took stands for it.
    while trained.shell_line and "model" in trained.action.reads and (maker := model_maker(trained, root)):
        run_id, trained = as_trained(str(trained.model.name), maker, root)
    spec = _with_turns_of_outputs(_inherit_from(spec, point, run_id, trained), point, earlier)
    return spec if trained.data.task == "translation" else _with_turns(spec, point, trained.prompt, earlier)


def _run_of(path: str | None, root: Root, earlier: Mapping[str, PlannedSpec]) -> tuple[str, PlannedSpec] | None:
    """Return the id and spec of the run that a `data.path` names, if it names exactly one."""
    if not (path and path.startswith(RUN_PREFIX)):
        return None
    name = split_step(path.removeprefix(RUN_PREFIX))[0]
    found = [name] if name in earlier else ids_meant(root, name)
    return (found[0], earlier.get(found[0]) or load_spec(root.run(found[0]).spec_file)) if len(found) == 1 else None


def _with_turns_of_outputs(spec: Spec, point: Point, earlier: Mapping[str, PlannedSpec]) -> Spec:
    """Give preference pairs the chat template and system turn that their outputs were written under."""
    for source in spec.data.all_sources if spec.data.preferences else ():
        _, writer = _run_of(source.path, root_of(spec), earlier) or ("", None)
        # A model that was taught to translate keeps its own prompt, whichever model wrote the outputs.
        if writer and writer.action.data_file and not (spec.prompt.templates and writer.data.task == "translation"):
            spec = _with_turns(spec, point, writer.prompt, earlier)
    return spec


def _with_turns(spec: Spec, point: Point, other: PromptSpec, earlier: Mapping[str, PlannedSpec]) -> Spec:
    """Copy another run's use of the chat template and its system turn, as far as the spec's data can have them."""
    if "prompt" not in spec.inherit or not (other.chat_template or other.system):
        return spec
    own, task = spec.prompt, task_of(spec, earlier)
    if other.chat_template and "prompt.chat_template" not in point and task != "text":
        own = own.model_copy(update={"chat_template": True})
    if (own.chat_template or task == "chat") and "prompt.system" not in point:
        own = own.model_copy(update={"system": own.system or other.system})
    return spec.model_copy(update={"prompt": own})


def _inherit_from(spec: Spec, point: Point, run_id: str, trained: PlannedSpec) -> Spec:
    """Copy a translation run's data and prompt settings. Overrides win, and so does any test set but a sample."""
    if trained.data.task != "translation" or spec.data.task == "text":
        return spec
    data, prompt, mixture = spec.data, spec.prompt, Mixture(trained.data)
    pairs = {
        name: (part, mixture.prompt_of(name, trained.prompt))
        for name, part in mixture.parts.items()
        if part.task == "translation"
    }

    def nearest_pair(source_lang: object, target_lang: object) -> tuple[DataSpec, PromptSpec]:
        """Return the data and prompt of the training source in these languages, or else of the closest one."""
        return min(
            pairs.values(), key=lambda one: (one[0].target_lang != target_lang, one[0].source_lang != source_lang)
        )

    main = nearest_pair(point.get("data.source_lang"), point.get("data.target_lang", trained.data.target_lang))
    if "data" in spec.inherit and "data" not in point:
        data = _data(data, point, run_id, main[0])
    _refuse_unclear_pairs(data)
    # Validation files belong to no source, and format 1 did not record which held out what.
    is_by_source = len(mixture.parts) > 1 and trained.format_version > 1 and not trained.data.validation_inputs
    if is_by_source and data.path == RUN_PREFIX + run_id and not (data.subset or data.sources):
        own = {name: part.model_dump(include={"source_lang", "target_lang"}) for name, (part, _) in pairs.items()}
        sources = [SourceSpec(path=data.path, name=name, subset=name, **own[name]) for name in pairs]
        data = data.model_copy(update={"path": None, "sources": sources})
    if "prompt" in spec.inherit and not point.keys() & {"prompt", "prompt.name", "prompt.language", "prompt.templates"}:
        prompt = _prompt(prompt, point, *main)
        if data.is_mixed:
            sources = list(data.sources or ())
            for index, part in enumerate(Mixture(data).parts.values()):
                like = pairs.get(part.subset or "") or nearest_pair(part.source_lang, part.target_lang)
                languages = {"data.source_lang": part.source_lang, "data.target_lang": part.target_lang}
                inherited = _prompt(spec.prompt, {**point, **languages}, *like) if part.task == "translation" else None
                sources[index] = sources[index].model_copy(update={"prompt": sources[index].prompt or inherited})
            data = data.model_copy(update={"sources": sources})
    return spec.model_copy(update={"data": data, "prompt": prompt})


def _refuse_unclear_pairs(data: DataSpec) -> None:
    """Refuse preference pairs that may be translations, and that a translator would learn without its prompt."""
    for index, part in enumerate(Mixture(data).parts.values() if data.preferences else ()):
        if part.task == "auto" and part.columns and not task_of_columns(part.columns, part):
            key = f"data.sources.{index}" if data.sources else "data"
            reason = f"does not say whether {part.columns[0]} holds sentences to translate or whole prompts"
            fix = f"Set {key}.task=translation for the model's own prompt, or else to completion or chat."
            raise Refused(Problem(f"{key}.columns", part.columns, reason, fix))


def _data(own: DataSpec, point: Point, run_id: str, trained: DataSpec) -> DataSpec:
    values = {name: getattr(trained, name) for name in _DATA_KEYS}
    # A source with no target cannot be turned round.
    values["both_directions"] &= not own.optional_target
    # What a run held out has no rejected replies.
    if own.path and own.path.startswith(SAMPLE_PREFIX) and not own.preferences:
        values["path"] = RUN_PREFIX + run_id
    return own.model_copy(update={name: value for name, value in values.items() if f"data.{name}" not in point})


def _prompt(own: PromptSpec, point: Point, data: DataSpec, trained: PromptSpec) -> PromptSpec:
    values = dict(trained)
    values["language_names"] = language_names(trained, data) | (own.language_names or {})
    # Templates and shots that were read for other settings must be read again.
    other_source, other_target = (
        point.get(f"data.{key}", getattr(data, key)) != getattr(data, key) for key in ("source_lang", "target_lang")
    )
    if other_source or "prompt.variants" in point:
        values["templates"] = values["backward_templates"] = None
    other_shots = "prompt.examples" in point or ("prompt.shots" in point and own.shots != trained.shots)
    if other_source or other_target or other_shots:
        values["shot_pairs"] = None
    return own.model_copy(update={name: value for name, value in values.items() if f"prompt.{name}" not in point})

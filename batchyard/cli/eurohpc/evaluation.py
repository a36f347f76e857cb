"""Convert a eurohpc-llm-bench evaluation experiment into batchyard's settings."""

from pathlib import Path

from batchyard.cli.eurohpc.experiment import DATA_KEYS, Experiment, Settings
from batchyard.cli.eurohpc.project import Project
from batchyard.spec.errors import Problem, Refused, nearest

_QUANTIZATION = {"fp4": "4bit", "np4": "4bit", "nf4": "4bit", "fp8": "8bit"}
_SAMPLING = ("temperature", "top_k", "top_p")


def settings(experiment: Experiment, project: Project, overridden: set[str]) -> Settings:
    """Return the experiment's values under batchyard's keys. `overridden` has the keys that the user has typed."""
    if metrics := [name.lower() for name in experiment.take_list("metrics")]:
        experiment.note("metrics", "the original scores characters as words, so its figures are not comparable")
    return {
        "action": "evaluation",
        **_model(experiment, project, overridden),
        **_data(experiment, project, overridden),
        **_prompt(experiment, project),
        **_generation(experiment),
        "metrics": metrics or None,
    }


def _model(experiment: Experiment, project: Project, overridden: set[str]) -> Settings:
    model = project.model(experiment.take("model") if "model.name" in overridden else experiment.require("model"))
    tokenizer, quantization = project.model(experiment.take("tokenizer")), experiment.take("quantization")
    if quantization and (quantization := str(quantization)) not in _QUANTIZATION:
        raise Refused(Problem("quantization", quantization, "not a choice", nearest(quantization, _QUANTIZATION)))
    if quantization == "fp4":
        experiment.note("quantization", "no equivalent: 4-bit weights are NF4")
    return {
        "model.name": model,
        "model.tokenizer": None if tokenizer == model else tokenizer,
        "model.quantization": _QUANTIZATION.get(quantization),
    }


def _data(experiment: Experiment, project: Project, overridden: set[str]) -> Settings:
    most, split = experiment.take("max_examples", 0), experiment.take("split", "validation")
    found = {
        "data.task": "translation",
        "data.source_lang": experiment.take("start_lang"),
        "data.target_lang": experiment.take("dest_lang"),
        "data.max_length": experiment.take("max_length", 512),
        "data.max_examples": None if most in (0, -1) else most,
    }
    labels = experiment.take_list("datasets")
    if overridden & DATA_KEYS:
        return found
    experiment.require("datasets")
    sources = [{"name": Path(label).name, "path": project.dataset(label)} for label in labels]
    # The original's default split applies to its saved datasets. A plain file has no splits.
    splits = [None if Path(source["path"]).is_file() else split for source in sources]
    if len(sources) == 1:
        return {"data.path": sources[0]["path"], "data.split": splits[0], **found}
    if all(splits):
        return {"data.sources": sources, "data.split": split, **found}
    sources = [source | ({"split": name} if name else {}) for source, name in zip(sources, splits, strict=True)]
    return {"data.sources": sources, **found}


def _prompt(experiment: Experiment, project: Project) -> Settings:
    name, formatter = experiment.take("prompts"), experiment.take("model_formatter")
    if formatter:
        experiment.note("model_formatter", "the model's own chat template is used in its place")
    is_random = experiment.is_on("randomize_prompts")
    if not is_random and experiment.take("randomize_prompts") is not None:
        experiment.note("randomize_prompts", "the first template is used, where the original takes each in turn")
    return {
        "prompt.name": name and str(project.find(str(name), "PROMPTS_DIR", ".yml", ".yaml") or name),
        "prompt.language": experiment.take("instruct_lang"),
        "prompt.variants": "random" if is_random else "first",
        "prompt.chat_template": bool(formatter) or None,
    }


def _generation(experiment: Experiment) -> Settings:
    samples = experiment.is_on("do_sample")
    for name in _SAMPLING:
        if experiment.take(name) is not None and not samples:
            experiment.note(name, "has no effect without do_sample")
    if experiment.take("num_return_sequences", 1) != 1:
        experiment.note("num_return_sequences", "no equivalent: one translation is made, as only the first is scored")
    return {
        "generation.batch_size": experiment.take("batch_size"),
        "generation.max_new_tokens": experiment.take("max_length", 512),
        "generation.do_sample": samples or None,
        **{f"generation.{name}": experiment.take(name) for name in _SAMPLING if samples},
    }

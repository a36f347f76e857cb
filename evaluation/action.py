"""The `evaluation` action: translate test sets and score them, or measure perplexity on text."""

import functools
import gc
import statistics
from collections.abc import Callable, Iterator
from typing import Any

from batchyard.data_tools.corpus import submitted_corpus
from batchyard.data_tools.examples import Example
from batchyard.data_tools.mixture import Mixture
from batchyard.data_tools.tokenizing import Encoder
from batchyard.evaluation import perplexity
from batchyard.evaluation.base_model import with_base_model
from batchyard.evaluation.scores import compare, score
from batchyard.evaluation.sharing import share_out
from batchyard.evaluation.translator import Translation, Translator
from batchyard.hpc_tech import devices
from batchyard.models.attention import why_unsuited
from batchyard.models.loading import load_for_inference
from batchyard.models.overflow import watch_for_overflow
from batchyard.models.overlap import seen_in_training
from batchyard.models.source import ModelSource
from batchyard.runs import files
from batchyard.runs.context import Context
from batchyard.spec.errors import RunError
from batchyard.spec.spec import PlannedSpec


def evaluate_gain(spec: PlannedSpec, context: Context) -> dict[str, Any]:
    return evaluate(spec, context, base=with_base_model(spec))


def evaluate(spec: PlannedSpec, context: Context, base: PlannedSpec | None = None) -> dict[str, Any]:
    context.begin("starting")
    device = devices.connect(spec, context)
    source = ModelSource(spec).open(needs_hub=base is not None and not ModelSource(base).is_here)
    corpus = submitted_corpus(spec, split=False)
    encoder = Encoder(source.load_tokenizer(), spec.prompt, spec.data, format_version=spec.format_version)

    def load(source: ModelSource) -> Any:
        model = load_for_inference(source, device, devices.resolve_precision(spec.model.precision, device))
        watch_for_overflow(model)
        if context.rank == 0 and (unsuited := why_unsuited(model)):
            print(f"Batches are padded: {unsuited}.")
        return model

    examples = list(encoder.without_shots(corpus))
    if spec.data.task == "text":
        sets = perplexity.measure(load(source), encoder, examples, context)
    else:
        sources = [source, ModelSource(base).open()] if base else [source]
        loaders: list[Callable[[], Any]] = [functools.partial(load, one) for one in sources]
        sets = _translate_and_score(loaders, encoder, examples, spec, context)
    if context.rank != 0:
        return {}
    dropped = corpus.dropped + encoder.dropped
    for reason, count in dropped.items():
        print(f"Left out: {count:,} {reason}.")
    seen = seen_in_training(spec, examples)
    for row in sets:
        row["seen_in_training"] = seen.among(one for one in examples if _set_of(one, corpus.mixture) == row["name"])
    return _combined(sets, spec) | {"seen_in_training": seen.among(examples), "dropped": dict(dropped)}


def _combined(sets: list[dict[str, Any]], spec: PlannedSpec) -> dict[str, Any]:
    """Of several test sets: each one's own figures, and the plain mean of their scores."""
    if len(sets) == 1:
        return {key: value for key, value in sets[0].items() if key != "name"}
    names = ("perplexity", "bits_per_byte") if spec.data.task == "text" else spec.metrics
    scores = [key for name in names for key in (name, f"{name}_baseline", f"{name}_difference") if key in sets[0]]
    totals = {key: sum(row[key] for row in sets) for key, value in sets[0].items() if isinstance(value, int)}
    return totals | {name: statistics.fmean(row[name] for row in sets) for name in scores} | {"sets": sets}


def _translate_and_score(
    loaders: list[Callable[[], Any]], encoder: Encoder, examples: list[Example], spec: PlannedSpec, context: Context
) -> list[dict[str, Any]]:
    """A second model is the baseline. Its items are numbered on from the first's, and one model is loaded at a time."""
    if not examples:
        raise RunError("every test pair is shown in the prompt as a few-shot example. Name others as prompt.examples.")
    count, prompts, loaded = len(examples), encoder.prompt_ids(examples), dict[int, Any]()
    mixture = Mixture(spec.data)
    names = [_set_of(example, mixture) for example in examples]
    sets = {name: [index for index, other in enumerate(names) if other == name] for name in dict.fromkeys(names)}

    def translate(indices: list[int]) -> Iterator[tuple[int, Translation]]:
        if (number := indices[0] // count) not in loaded:
            loaded.clear()
            # A model's modules refer to each other, so its memory is not freed by itself.
            gc.collect()
            with context.busy("loading the model"):
                loaded[number] = loaders[number]()
        origin, overruns = examples[indices[0] % count].origin, "positions" in spec.skip_checks
        translator = Translator(loaded[number], encoder, spec.generation, origin=origin, graphs=True, overruns=overruns)
        yield from translator.translate({index: examples[index % count] for index in indices})

    # The longest first: a lack of memory shows at once, and the last ones to finish are short.
    groups = [sorted(members, key=lambda index: -len(prompts[index])) for members in sets.values()]
    groups = [[number * count + index for index in group] for number in range(len(loaders)) for group in groups]
    found = share_out(groups, spec.generation.batch_size, translate, context)
    if context.rank != 0:
        return []

    context.begin("scoring")
    translations = [Translation(*found[index]) for index in range(count)]
    baseline = [Translation(*found[index]).text for index in range(count, len(found))]
    rows = [
        {"source": example.source, "reference": example.target, "hypothesis": translation.text}
        | ({"set": name} if len(sets) > 1 else {})
        | ({"baseline": baseline[index]} if baseline else {})
        for index, (example, translation, name) in enumerate(zip(examples, translations, names, strict=True))
    ]
    files.write_text(context.run.predictions_file, files.as_json_lines(rows))
    if cut_short := sum(translation.cut_short for translation in translations):
        given = spec.generation.max_new_tokens
        limit = f"generation.max_new_tokens={given}" if given else "several times their source's length"
        print(f"warning: {cut_short:,} translations had not ended at {limit}.")

    def scores_of(members: list[int]) -> dict[str, Any]:
        language = mixture.languages_of(examples[members[0]])[1]
        hypotheses, references = ([rows[index][side] for index in members] for side in ("hypothesis", "reference"))
        counts = {"examples": len(members), "cut_short": sum(translations[index].cut_short for index in members)}
        if baseline:
            before = [baseline[index] for index in members]
            return counts | compare(before, hypotheses, [references], spec.metrics, language)
        return counts | score(hypotheses, [references], spec.metrics, language)

    return [{"name": name, **scores_of(members)} for name, members in sets.items()]


def _set_of(example: Example, mixture: Mixture) -> str:
    direction = "-".join(mixture.languages_of(example)) if mixture.data_of(example.origin).both_directions else ""
    return " ".join(filter(None, (example.origin, direction)))

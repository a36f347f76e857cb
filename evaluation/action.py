"""The `evaluation` action: translate test sets and score them, or measure perplexity on text."""

import statistics
from collections.abc import Iterator
from typing import Any

from batchyard.data_tools.corpus import submitted_corpus
from batchyard.data_tools.examples import Example
from batchyard.data_tools.mixture import Mixture
from batchyard.evaluation import perplexity
from batchyard.evaluation.base_model import baseline_of, with_gain
from batchyard.evaluation.baseline_settings import BaselineSpec
from batchyard.evaluation.own_metrics import try_own_metrics
from batchyard.evaluation.scores import compare, score
from batchyard.evaluation.shared_translations import SharedTranslations
from batchyard.evaluation.sharing import share_out
from batchyard.evaluation.system import System, set_of, warn_of_cut_short
from batchyard.evaluation.translator import Translation
from batchyard.hpc_tech import devices
from batchyard.models.overlap import seen_in_training
from batchyard.models.source import ModelSource
from batchyard.runs import files
from batchyard.runs.context import Context
from batchyard.spec.errors import RunError
from batchyard.spec.spec import PlannedSpec


def evaluate_gain(spec: PlannedSpec, context: Context) -> dict[str, Any]:
    return evaluate(with_gain(spec), context)


def evaluate(spec: PlannedSpec, context: Context) -> dict[str, Any]:
    context.begin("starting")
    device, base = devices.connect(spec, context), baseline_of(spec)
    source = ModelSource(spec).open(needs_hub=base is not None and not ModelSource(base).is_here)
    corpus, system = submitted_corpus(spec, split=False), System(source, device, context)
    examples = list(system.without_shots(corpus))
    if spec.data.task == "text":
        sets = perplexity.measure(system.model, system.encoder, examples, context)
    else:
        try_own_metrics(spec, examples)
        tokenizer = system.tokenizer if BaselineSpec.of(spec).is_ancestor else None
        other = System(ModelSource(base).open(), device, context, tokenizer) if base else None
        sets = _translate_and_score(system, other, examples, spec, context)
    if context.rank != 0:
        return {}
    dropped = corpus.dropped + system.dropped
    for reason, count in dropped.items():
        print(f"Left out: {count:,} {reason}.")
    seen = seen_in_training(spec, examples)
    for row in sets:
        row["seen_in_training"] = seen.among(one for one in examples if set_of(one, corpus.mixture) == row["name"])
    named = {"baseline": base.model.name} if base else {}
    return _combined(sets, spec) | named | {"seen_in_training": seen.among(examples), "dropped": dict(dropped)}


def _combined(sets: list[dict[str, Any]], spec: PlannedSpec) -> dict[str, Any]:
    """Of several test sets: each one's own figures, and the plain mean of their scores."""
    if len(sets) == 1:
        return {key: value for key, value in sets[0].items() if key != "name"}
    names = ("perplexity", "bits_per_byte") if spec.data.task == "text" else spec.metrics
    scores = [key for name in names for key in (name, f"{name}_baseline", f"{name}_difference") if key in sets[0]]
    totals = {key: sum(row[key] for row in sets) for key, value in sets[0].items() if isinstance(value, int)}
    return totals | {name: statistics.fmean(row[name] for row in sets) for name in scores} | {"sets": sets}


def _translate_and_score(
    system: System, other: System | None, examples: list[Example], spec: PlannedSpec, context: Context
) -> list[dict[str, Any]]:
    """`other` is the baseline. Its items are numbered on from the system's, and one model is loaded at a time."""
    if not examples:
        raise RunError("every test pair is shown in the prompt as a few-shot example. Name others as prompt.examples.")
    count, mixture, shared = len(examples), Mixture(spec.data), other and SharedTranslations(other)
    names = [set_of(example, mixture) for example in examples]
    sets = {name: [index for index, other in enumerate(names) if other == name] for name in dict.fromkeys(names)}

    def translate(indices: list[int]) -> Iterator[tuple[int, Translation]]:
        own, translating = {index: examples[index % count] for index in indices}, system.outputs
        if shared and indices[0] >= count:
            system.unload()
            translating = shared.outputs
        yield from ((index, outputs[0]) for index, outputs in translating(own))

    groups = system.groups(examples)
    groups += [[count + index for index in group] for group in (other.groups(examples) if other else ())]
    found = share_out(groups, spec.generation.batch_size, translate, context)
    for one in filter(None, (system, other)):
        one.unload()
    if shared and (reused := sum(context.peers.gather(shared.reused))) and context.rank == 0:
        print(f"{reused:,} of the baseline's {count:,} translations were made by another run.")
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
    warn_of_cut_short(translations, spec)
    warn_of_cut_short([Translation(*found[index]) for index in range(count, len(found))], spec, " of the baseline")

    def scores_of(members: list[int]) -> dict[str, Any]:
        language = mixture.languages_of(examples[members[0]])[1]
        hypotheses, references = ([rows[index][side] for index in members] for side in ("hypothesis", "reference"))
        counts = {"examples": len(members), "cut_short": sum(translations[index].cut_short for index in members)}
        given: dict[str, Any] = {"sources": [rows[index]["source"] for index in members], "spec": spec}
        if baseline:
            before = [baseline[index] for index in members]
            return counts | compare(before, hypotheses, [references], spec.metrics, language, **given)
        return counts | score(hypotheses, [references], spec.metrics, language, **given)

    return [{"name": name, **scores_of(members)} for name, members in sets.items()]

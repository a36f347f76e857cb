"""The `evaluation` action: translate a test set and score it."""

from pathlib import Path
from typing import Any

from batchyard.data_tools.corpus import load_submitted_corpus
from batchyard.data_tools.tokenizing import prompt_ids
from batchyard.evaluation.scores import score
from batchyard.evaluation.translator import Translator
from batchyard.hpc_tech import devices
from batchyard.models.loading import ModelSource
from batchyard.runs import files
from batchyard.runs.context import Context
from batchyard.spec.spec import PlannedSpec


def evaluate(spec: PlannedSpec, context: Context) -> dict[str, Any]:
    context.begin("starting")
    device = devices.connect(spec, context)
    corpus, source = load_submitted_corpus(spec, split=False), ModelSource(spec)
    tokenizer = source.load_tokenizer()
    model = source.load_model(device, devices.resolve_precision(spec.model.precision, device)).to(device).eval()
    prompts = list(prompt_ids(corpus.examples, tokenizer, spec.prompt, spec.data))
    hypotheses = _translate_all(Translator(model, tokenizer, spec.generation), prompts, spec, context)
    if context.rank != 0:
        return {}

    context.begin("scoring")
    for reason, count in corpus.dropped.items():
        print(f"Left out: {count:,} {reason}.")
    rows = [
        {"source": example.source, "reference": example.target, "hypothesis": hypothesis}
        for example, hypothesis in zip(corpus.examples, hypotheses, strict=True)
    ]
    files.write_text(context.run.predictions_file, files.as_json_lines(rows))
    return {"examples": len(rows), **score(hypotheses, [[example.target for example in corpus.examples]], spec.metrics)}


def _translate_all(translator: Translator, prompts: list[list[int]], spec: PlannedSpec, context: Context) -> list[str]:
    """Batches are the same on any number of ranks, and each is on disk as soon as it is done."""
    size, ranks = spec.generation.batch_size, context.world_size
    order = sorted(range(len(prompts)), key=lambda index: -len(prompts[index]))
    batches = [order[start : start + size] for start in range(0, len(order), size)]

    folder = context.run.checkpoints_dir
    folder.mkdir(exist_ok=True)
    done = context.peers.gather(_read_finished(folder) if context.rank == 0 else None)[0]
    if done and context.rank == 0:
        print(f"Going on after {len(done)} of {len(batches)} batches.")
    context.resume_from(len(done))
    remaining = [number for number in range(len(batches)) if number not in done]
    mine, own_file = {}, folder / f"translations-{context.attempt.number}-{context.rank}.jsonl"
    for start in range(0, len(remaining), ranks):
        context.stop_if_asked()
        for number in remaining[start : start + ranks][context.rank :: ranks]:
            mine[number] = translator.translate([prompts[index] for index in batches[number]], batch_number=number)
            files.append_json_lines(own_file, [{"batch": number, "hypotheses": mine[number]}])
        finished = min(len(done) + start + ranks, len(batches))
        context.saved(finished, throttled=True)
        context.step_done(finished, len(batches))

    for part in context.peers.gather(mine):
        done |= part
    by_index = {
        index: text for number, texts in done.items() for index, text in zip(batches[number], texts, strict=True)
    }
    return [by_index[index] for index in range(len(prompts))]


def _read_finished(folder: Path) -> dict[int, list[str]]:
    rows = (row for path in folder.glob("translations-*.jsonl") for row in files.read_json_lines(path))
    return {row["batch"]: row["hypotheses"] for row in rows}

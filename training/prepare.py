"""The `prepare` action: tokenize data, merge an adapter or quantize a model, without using GPU hours."""

from collections.abc import Iterator
from typing import Any

from batchyard.data_tools.checks import check_data
from batchyard.models.ancestry import record_maker
from batchyard.models.checks import check_installed, check_model
from batchyard.models.lengths import Lengths
from batchyard.models.positions import usable_positions
from batchyard.models.source import ModelSource
from batchyard.models.trial import check_tokenizer
from batchyard.runs import files
from batchyard.runs.context import Context
from batchyard.spec.errors import Interrupted, Problem
from batchyard.spec.spec import PlannedSpec
from batchyard.training.prepare_settings import PrepareSpec


def prepare(spec: PlannedSpec, context: Context) -> dict[str, Any]:
    source = ModelSource(spec).open()
    return _save_model(source, context) if PrepareSpec.of(spec).saves_model else _tokenize(source, context)


def _tokenize(source: ModelSource, context: Context) -> dict[str, Any]:
    from batchyard.data_tools.token_cache import TokenCache, counts, describe

    def on_progress(examples: int) -> None:
        is_stopping = context.should_stop()
        context.saved(examples, throttled=not is_stopping)
        if is_stopping:
            raise Interrupted

    context.begin("tokenizing")
    manifest = TokenCache(source.spec, source.load_tokenizer(), usable_positions(source.spec)).fill(on_progress)
    print(describe(manifest))
    return counts(manifest) | {"tokens": manifest["tokens"]}


def _save_model(source: ModelSource, context: Context) -> dict[str, Any]:
    import torch

    from batchyard.hpc_tech import devices
    from batchyard.models.loading import load_merged, load_model, quantized
    from batchyard.models.work import parameter_counts

    context.begin("loading the model")
    spec, device = source.spec, devices.connect(source.spec, context)
    # Merge in fp32, since 16 bits would round a small update away, and on the CPU, since that may not fit a GPU.
    if source.base:
        model = load_merged(source, torch.float32)
    else:
        model = load_model(source, torch.device("cpu"), "auto", quantization=None)
    if spec.model.precision != "auto":
        model = model.to(devices.DTYPES[spec.model.precision])
    if bits := PrepareSpec.of(spec).quantize:
        model = quantized(model, bits, device)
    context.begin("saving the model")
    files.remove_folder(context.run.model_dir)
    with files.new_folder(context.run.model_dir) as folder:
        model.save_pretrained(folder)
        files.follow_umask(folder)
        record_maker(folder, context.run)
        source.load_tokenizer().save_pretrained(folder)
    size = sum(path.stat().st_size for path in context.run.model_dir.iterdir())
    return {"parameters": parameter_counts(model)[0], "model_gib": size / 2**30}


def check(spec: PlannedSpec) -> Iterator[Problem]:
    yield from check_installed("train", "torch", "transformers", "peft")
    yield from check_model(spec, needs_gpu=False)
    if (ranks := spec.placement.ranks) > 1:
        fix = "Set resources.nodes=1 and resources.gpus_per_node=0."
        yield Problem("resources", None, f"prepare is one process, and {ranks} ranks are asked for", fix)
    if spec.data.random_examples:
        yield Problem("data.random_examples", spec.data.random_examples, "random tokens need no preparing")
    elif not PrepareSpec.of(spec).saves_model:
        summary, problems = check_data(spec, split=True)
        lengths = Lengths(spec, summary, split=True)
        yield from (*problems, *lengths.check(), *check_tokenizer(spec, summary), *lengths.describe())
    if PrepareSpec.of(spec).quantize:
        yield from check_installed("qlora", "bitsandbytes")
    if PrepareSpec.of(spec).merge and (source := ModelSource(spec)).folder and not source.base:
        yield Problem("prepare.merge", "true", f"{spec.model.name} is not an adapter", "Name one as model.name.")

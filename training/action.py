"""The `training` and `finetuning` actions."""

import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from batchyard.data_tools.examples import Example
from batchyard.data_tools.random_tokens import RandomExamples
from batchyard.data_tools.rendering import special_tokens
from batchyard.data_tools.token_cache import TokenCache, counts, describe
from batchyard.data_tools.tokenizing import Encoder, TokenizedDataset
from batchyard.hpc_tech import devices
from batchyard.models.attention import why_unsuited
from batchyard.models.fusing import fuse
from batchyard.models.kernels import drop_wrong_sdpa_kernels
from batchyard.models.overlap import seen_in_validation
from batchyard.models.positions import usable_positions
from batchyard.models.source import ModelSource
from batchyard.runs.checkpoints import Checkpoints
from batchyard.runs.context import Context
from batchyard.spec.errors import RunError
from batchyard.spec.spec import PlannedSpec
from batchyard.training import resharding, trackers
from batchyard.training.arguments import training_arguments
from batchyard.training.cooldown import parent_checkpoint
from batchyard.training.micro_batch import settle_micro_batch
from batchyard.training.model import stop_where_replies_end, trainable_model
from batchyard.training.run_trainer import RunTrainer


@dataclass(frozen=True)
class _Data:
    examples: TokenizedDataset
    held_out: TokenizedDataset | None
    longest: int
    mean_length: float
    counts: dict[str, Any]
    tokenizer: Any = None
    end_tokens: Sequence[int] = ()
    held_out_by_source: dict[str, Any] = field(default_factory=dict)


def train(spec: PlannedSpec, context: Context) -> dict[str, Any]:
    context.begin("starting")
    return train_with(RunTrainer, spec, context, devices.connect(spec, context))


def train_with(
    make_trainer: Callable[..., RunTrainer], spec: PlannedSpec, context: Context, device: torch.device
) -> dict[str, Any]:
    """Tokenize, train, validate and save, once the ranks are connected.

    `make_trainer` takes the arguments of `RunTrainer`.
    """
    precision = devices.resolve_precision(spec.model.precision, device)
    source = ModelSource(spec).open()
    data = _random_data(source) if spec.data.random_examples else _tokenized_data(source, context)
    choice = settle_micro_batch(source, context, device, data.longest, data.mean_length)
    trackers.point_at(context.run, spec)

    checkpoints = Checkpoints(context, keep=spec.trainer.save_total_limit, stays=spec.trainer.keeps)
    checkpoint = checkpoints.latest_whole()
    context.resume_from(checkpoint.step if checkpoint else 0)
    if checkpoint is None and spec.first_step:
        checkpoint = checkpoints.of_another_run(parent_checkpoint(spec))
    with resharding.readable_here(checkpoint, spec, context) as (resume_dir, universal):
        # These come before the model: under ZeRO-3 they make `from_pretrained` partition the weights as they load.
        arguments = training_arguments(
            spec, device, precision, checkpoints.staging_dir, recompute=choice.recompute, universal=universal
        )
        model = trainable_model(source, device, precision)
        stop_where_replies_end(model, data.end_tokens)
        drop_wrong_sdpa_kernels(model.config, device, devices.DTYPES[precision])
        if not spec.trainer.torch_compile:
            fuse(model, device, devices.DTYPES[precision], partitioned=spec.deepspeed.stage == 3)
        unsuited = "NEFTune's noise depends on a row's length" if arguments.neftune_noise_alpha else why_unsuited(model)
        if unsuited and context.rank == 0:
            print(f"Batches are padded, not padding-free: {unsuited}.")
        trainer = make_trainer(
            spec,
            context,
            checkpoints,
            choice=choice,
            packed=not unsuited,
            model=model,
            args=arguments,
            train_dataset=data.examples,
            eval_dataset=data.held_out or None,
            processing_class=data.tokenizer,
        )
        trainer.validator.by_source = data.held_out_by_source
        trainer.recovery.train(resume_dir)

    metrics = {"steps": trainer.state.global_step, **data.counts, **trainer.recorder.summary()}
    metrics |= trainer.validator.closing_scores()
    if not spec.learns_noise:
        context.begin("saving the model")
        metrics |= trainer.validator.keep_model()
    return metrics | (seen_in_validation(spec) if data.held_out and context.rank == 0 else {})


def _last_tokens_by_source(spec: PlannedSpec, tokenizer: Any) -> set[int]:
    """Return the token that each source's replies end with. A sample of the examples may miss a small source."""
    encoder = Encoder(tokenizer, spec.prompt, spec.data, format_version=spec.format_version)
    turns = (("user", "a"), ("assistant", "b"))
    names = [name for name, renderer in encoder.renderers.items() if renderer.task != "text"]
    try:
        encoded = encoder.encode(Example("a", "b", False, turns, origin=name) for name in names)
        return {int(one.ids[-1]) for _, one in encoded}
    except RunError:
        # The chat template refuses a conversation of only these two turns.
        return set()


def _tokenized_data(source: ModelSource, context: Context) -> _Data:
    tokenizer = source.load_tokenizer()
    cache, manifest = TokenCache(source.spec, tokenizer, usable_positions(source.spec)), None
    if context.rank == 0:
        with context.busy("tokenizing"):
            manifest = cache.fill()
        print(describe(manifest))
        if manifest["held_out"]:
            _copy(cache.held_out_file, context.run.validation_file)
    manifest = context.peers.gather(manifest)[0]
    mean_length = manifest["tokens"] / manifest["examples"]
    trained, held_out = cache.examples()
    scored = {"eval_tokens": int(held_out.lengths(np.arange(len(held_out))).sum())} if held_out else {}
    # A block of running text is cut anywhere, so its last token is no end token.
    last = set() if source.spec.data.task == "text" else trained.last_tokens()
    last |= _last_tokens_by_source(source.spec, tokenizer)
    ends = sorted((special_tokens(tokenizer).keys() & last) - {tokenizer.bos_token_id})
    totals, by_source = counts(manifest) | scored, cache.held_out_by_source()
    return _Data(trained, held_out, manifest["longest"], mean_length, totals, tokenizer, ends, by_source)


def _copy(source: Path, target: Path) -> None:
    Path(shutil.copyfile(source, target.with_name(f".{target.name}"))).replace(target)


def _random_data(source: ModelSource) -> _Data:
    data = source.spec.data
    assert data.random_examples
    name, revision = source.weights
    config = transformers.AutoConfig.from_pretrained(name, revision=revision).get_text_config()
    examples = RandomExamples(data.random_examples, data.block_length, config.vocab_size)
    return _Data(examples, None, data.block_length, data.block_length, {"examples": len(examples)})

"""The `training` and `finetuning` actions."""

from collections import Counter
from typing import Any

import torch
import transformers

from batchyard.data_tools.corpus import load_submitted_corpus
from batchyard.data_tools.tokenizing import Tokenized, tokenize
from batchyard.hpc_tech import devices
from batchyard.models.loading import ModelSource
from batchyard.runs import files
from batchyard.runs.checkpoints import Checkpoints
from batchyard.runs.context import Context
from batchyard.spec.errors import RunError
from batchyard.spec.spec import PlannedSpec
from batchyard.training import resharding
from batchyard.training.arguments import training_arguments
from batchyard.training.recovery import RecoveringTrainer


def train(spec: PlannedSpec, context: Context) -> dict[str, Any]:
    context.begin("starting")
    device = devices.connect(spec, context)
    precision = devices.resolve_precision(spec.model.precision, device)
    source = ModelSource(spec)
    tokenizer = source.load_tokenizer()
    examples, held_out, dropped = _prepare_examples(spec, context, tokenizer)

    checkpoints = Checkpoints(context, keep=spec.trainer.save_total_limit)
    checkpoint = checkpoints.latest_whole()
    context.resume_from(checkpoint.step if checkpoint else 0)
    with resharding.readable_here(checkpoint, spec, context) as (resume_dir, universal):
        # Before the model: under ZeRO-3 the arguments make `from_pretrained` partition the weights as they load.
        arguments = training_arguments(spec, device, precision, checkpoints.staging_dir, universal=universal)
        model = _build_model(spec, source, device, precision)
        trainer = RecoveringTrainer(
            spec,
            context,
            checkpoints,
            model=model,
            args=arguments,
            train_dataset=examples,
            eval_dataset=held_out or None,
            processing_class=tokenizer,
        )
        trainer.train(resume_from_checkpoint=resume_dir)

    metrics = {"steps": trainer.state.global_step, "examples": len(examples), "dropped_examples": dropped}
    metrics |= trainer.closing_losses()
    _save_model(trainer, context)
    return metrics


def _prepare_examples(
    spec: PlannedSpec, context: Context, tokenizer: Any
) -> tuple[list[Tokenized], list[Tokenized], int]:
    corpus, limit = load_submitted_corpus(spec, split=True), spec.data.max_length
    tokenized = [tokenize(part, tokenizer, spec.prompt, spec.data) for part in (corpus.examples, corpus.validation)]
    examples, held_out = ([example for example in part if len(example.ids) <= limit] for part in tokenized)
    if not examples:
        shortest = min(len(example.ids) for example in tokenized[0])
        raise RunError(f"no example fits data.max_length={limit}; the shortest has {shortest} tokens. Raise it.")
    too_long = sum(map(len, tokenized)) - len(examples) - len(held_out)
    dropped = corpus.dropped + Counter({f"longer than data.max_length={limit}": too_long})
    if context.rank == 0:
        print(f"Training on {len(examples):,} examples, with {len(held_out):,} held out.")
        for reason, count in dropped.items():
            print(f"Left out: {count:,} {reason}.")
        if corpus.validation and spec.data.task == "translation":
            languages = (spec.data.source_lang, spec.data.target_lang)
            pairs = (dict(zip(languages, example, strict=True)) for example in corpus.validation)
            files.write_text(context.run.validation_file, files.as_json_lines(pairs))
    return examples, held_out, dropped.total()


def _build_model(spec: PlannedSpec, source: ModelSource, device: torch.device, precision: str) -> Any:
    transformers.set_seed(spec.trainer.seed)
    # DeepSpeed keeps master weights of its own, and a frozen model needs none.
    master_weights = spec.peft.method == "none" and spec.deepspeed.config is None
    model = source.load_model(device, precision, master_weights=master_weights)
    if spec.peft.method == "none":
        return model
    import peft

    # Again, because loading draws random numbers under some layouts and not under others.
    transformers.set_seed(spec.trainer.seed)
    options = spec.peft.model_dump(exclude={"method"}, exclude_none=True)
    config = peft.LoraConfig(task_type="CAUSAL_LM", revision=spec.model.revision, **options)
    # Under DeepSpeed all weights share one dtype, and the engine holds the adapter's fp32 copy.
    return peft.get_peft_model(model, config, autocast_adapter_dtype=spec.deepspeed.config is None)


def _save_model(trainer: RecoveringTrainer, context: Context) -> None:
    context.begin("saving the model")
    unfinished = context.run_dir / ".model"
    trainer.save_final_model(unfinished)
    if context.rank == 0:
        files.remove_folder(context.run.model_dir)
        unfinished.rename(context.run.model_dir)
    context.peers.barrier()

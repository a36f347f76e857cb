"""Choose the micro-batch size from the device's memory, and keep that choice from one attempt to the next."""

import dataclasses
import math
from dataclasses import dataclass

import psutil
import torch

from batchyard.models.checks import model_shape
from batchyard.models.memory import pass_bytes
from batchyard.models.source import ModelSource, folder_of
from batchyard.runs import files
from batchyard.runs.context import Context
from batchyard.runs.out_of_memory import is_out_of_memory
from batchyard.spec.memo import forget
from batchyard.training.memory_checks import memory_settings

# A larger micro-batch is no faster per token.
_MOST_TOKENS = {"cpu": 768, "cuda": 16384}
# With a smaller one, a GPU idles.
_LEAST_TOKENS_ON_GPU = 1024
# Sending gradients once a step is worth smaller micro-batches, down to this size.
_LEAST_TOKENS_BESIDE_SUMS = 4096
# The estimate counts tensors alone. The allocator, CUDA and NCCL need memory as well.
_USABLE_SHARE = 0.75


@dataclass(frozen=True)
class Choice:
    """The micro-batch size and the ways of saving memory that a run trains with."""

    # The most tokens in a micro-batch, or None where the user limits its examples instead.
    tokens: int | None
    # Whether activation checkpointing is on.
    recompute: bool
    # Whether ZeRO-2's ranks keep a step's gradients until its last micro-batch.
    sums_locally: bool = False


def settle_micro_batch(
    source: ModelSource, context: Context, device: torch.device, longest: int, mean: float
) -> Choice:
    """Return the same choice on all ranks, for examples whose lengths in tokens are `longest` and `mean`."""
    if device.type == "cuda":
        capacity = torch.cuda.get_device_properties(device).total_memory
    else:
        capacity = psutil.virtual_memory().total // source.spec.placement.ranks_per_node
    # All ranks must split a step in the same way, also where their devices differ.
    capacity = min(context.peers.gather(capacity))
    choice = _settle(source, context, device.type, capacity, longest, mean) if context.rank == 0 else None
    return context.peers.gather(choice)[0]


def _settle(source: ModelSource, context: Context, kind: str, capacity: int, longest: int, mean: float) -> Choice:
    trainer, path = source.spec.trainer, context.run_dir / "micro_batch.json"
    machine = {"ranks": context.world_size, "memory_gib": round(capacity / 2**30)}
    asked = [trainer.micro_batch_tokens, trainer.per_device_train_batch_size, trainer.activation_checkpointing]
    # `resume` may change these keys. The earlier choice, and whether it ran out of memory, then no longer apply.
    record = files.read_json(path) or {}
    record = record if record.get("asked") == asked else {}
    is_same = record.get("machine") == machine
    choice = Choice(**record["choice"]) if is_same else _choose(source, kind, capacity, longest)

    before = context.run.attempt(context.attempt.number - 1).outcome()
    if record and before and is_out_of_memory(before.reason) and not trainer.micro_batch_tokens:
        share = trainer.global_batch_size / context.world_size * mean
        choice = _smaller(choice, share, longest, may_recompute=trainer.activation_checkpointing is None)
        print("The last attempt ran out of memory, so this one uses less.")
    files.write_json(path, {"machine": machine, "asked": asked, "choice": dataclasses.asdict(choice)})
    size = f"{choice.tokens:,} tokens" if choice.tokens else f"{trainer.per_device_train_batch_size} examples"
    print(f"A micro-batch holds up to {size}{', with activation checkpointing' * choice.recompute}.")
    if choice.sums_locally:
        print("Each rank sums its gradients, and sends them once a step.")
    return choice


def _smaller(choice: Choice, share: float, longest: int, *, may_recompute: bool) -> Choice:
    """Return a choice that needs less memory, after `choice` ran out of it.

    It halves the tokens that a micro-batch really held. A rank's `share` of a step may have kept those far below the
    limit.
    """
    tokens = choice.tokens and max(longest, int(min(choice.tokens, share)) // 2)
    return Choice(tokens, choice.recompute or (may_recompute and tokens in (None, longest)))


def _choose(source: ModelSource, kind: str, capacity: int, longest: int) -> Choice:
    spec, trainer = source.spec, source.spec.trainer
    # The model may have been downloaded since it was last looked for.
    forget(folder_of)
    shape, examples = model_shape(spec), trainer.per_device_train_batch_size

    def fits(tokens: float, recompute: bool, sums_locally: bool = False) -> bool:
        if shape is None:
            return tokens <= max(longest, _LEAST_TOKENS_ON_GPU) and not sums_locally
        base = memory_settings(spec, shape, longest, on_gpu=kind == "cuda")
        trial = dataclasses.replace(base, micro_batch=tokens / longest, recompute=recompute, sums_locally=sums_locally)
        return pass_bytes(shape, trial) <= _USABLE_SHARE * capacity

    step_tokens = math.ceil(trainer.global_batch_size / spec.placement.ranks) * longest
    given = trainer.micro_batch_tokens or (examples and examples * longest)
    least = max(longest, min(step_tokens, given or (_LEAST_TOKENS_ON_GPU if kind == "cuda" else 0)))
    recompute = trainer.activation_checkpointing
    if recompute is None:
        recompute = shape is not None and not fits(least, recompute=False)
    beside_sums = least if given else max(least, min(step_tokens, _LEAST_TOKENS_BESIDE_SUMS, _MOST_TOKENS[kind]))
    sums_locally = spec.deepspeed.stage == 2 and spec.placement.ranks > 1 and fits(beside_sums, recompute, True)
    if given:
        return Choice(trainer.micro_batch_tokens, recompute, sums_locally)
    tokens = _MOST_TOKENS[kind]
    while tokens > longest and not fits(tokens, recompute, sums_locally):
        tokens = tokens * 7 // 8
    return Choice(max(tokens, longest), recompute, sums_locally)

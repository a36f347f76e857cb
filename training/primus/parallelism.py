"""Check that the degrees of parallelism, the batch sizes and the pipeline fit the GPUs and each other.

Megatron-LM, TorchTitan and Primus enforce the same rules, but only minutes into a job.
"""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass

from batchyard.spec import keys
from batchyard.spec.errors import Problem, Refused, nearest

_LAYOUT, _PIPELINE = "pipeline_model_parallel_layout", "pipeline_model_parallel_size"
_VIRTUAL, _LAYERS_PER_VIRTUAL = "num_virtual_stages_per_pipeline_rank", "num_layers_per_virtual_pipeline_stage"
_UNEVEN_SPLITS = (
    "decoder_first_pipeline_num_layers",
    "decoder_last_pipeline_num_layers",
    "decoder_pipeline_manual_split_list",
    "hybrid_override_pattern",
)
# How many virtual stages on each GPU each of Primus's own schedules needs. None means any number.
_SCHEDULES = {
    "1f1b-interleaved": None,
    **dict.fromkeys(("1f1b", "zero-bubble", "zero-bubble-heuristic"), 1),
    **dict.fromkeys(("zbv-formatted", "v-half", "v-min"), 2),
}


@dataclass(frozen=True)
class _Settings:
    tree: keys.Tree

    def get(self, key: str) -> object:
        return keys.get(self.tree, key)

    def count(self, key: str, default: int = 1) -> int:
        value = self.get(key)
        if value is None:
            return default
        if type(value) is not int or value < 1:
            raise Refused(self.problem(key, "must be a whole number above 0"))
        return value

    def problem(self, key: str, reason: str, fix: str = "") -> Problem:
        return Problem(f"primus.options.{key}", self.get(key), reason, fix, "parallelism")

    def check_multiple(self, key: str, factor: int, of: str) -> Iterator[Problem]:
        """Yield a problem unless the key's value is a multiple of `factor`, which `of` explains.

        An unset key passes.
        """
        if (value := self.count(key, 0)) % factor:
            fix = f"Try {value + -value % factor}."
            yield self.problem(key, f"is no multiple of {factor}, which is {of}", fix)


def _uneven(gpus: int, **degrees: int) -> Problem:
    """Return the problem that the GPUs cannot be divided by these degrees of parallelism."""
    product = " × ".join(f"{name.replace('_', ' ')} {degree}" for name, degree in degrees.items())
    fix = "Change a degree, resources.nodes or resources.gpus_per_node."
    return Problem("primus.options", None, f"{gpus} GPUs do not divide into {product}", fix, "parallelism")


def check_parallelism(backend: str, settings: keys.Tree, gpus: int) -> Iterator[Problem]:
    try:
        yield from (_check_megatron if backend == "megatron" else _check_torchtitan)(_Settings(settings), gpus)
    except Refused as refusal:
        yield from refusal.problems


def _check_megatron(settings: _Settings, gpus: int) -> Iterator[Problem]:
    tensor, pipeline = settings.count("tensor_model_parallel_size"), settings.count(_PIPELINE)
    context, expert = settings.count("context_parallel_size"), settings.count("expert_model_parallel_size")
    if gpus % (tensor * pipeline * context):
        raise Refused(_uneven(gpus, tensor=tensor, pipeline=pipeline, context=context))
    if gpus % ((expert_tensor := settings.count("expert_tensor_parallel_size", tensor)) * expert * pipeline):
        yield _uneven(gpus, expert=expert, expert_tensor=expert_tensor, pipeline=pipeline)
    if (heads := settings.count("num_attention_heads", 0)) % tensor:
        yield settings.problem("tensor_model_parallel_size", f"does not divide the model's {heads} attention heads")
    if (experts := settings.count("num_experts", 0)) % expert:
        yield settings.problem("expert_model_parallel_size", f"does not divide the model's {experts} experts")
    elif expert > 1 and not experts and settings.get("num_layers"):
        yield settings.problem("expert_model_parallel_size", "the model has no experts", "Set it to 1.")
    if context > 1:
        yield from settings.check_multiple("seq_length", 2 * context, "twice the context degree")
    if settings.count("seq_length", 0) > (positions := settings.count("max_position_embeddings", 0)) > 0:
        yield settings.problem("seq_length", f"exceeds max_position_embeddings, which is {positions}", "Raise that.")
    if pipeline > 1 and settings.get("use_torch_fsdp2"):
        yield settings.problem(_PIPELINE, "FSDP2 has no pipeline", "Set primus.options.use_torch_fsdp2=false.")

    data, micro = gpus // (tensor * pipeline * context), settings.count("micro_batch_size")
    virtual = _virtual_stages(settings, pipeline)
    if virtual > 1 and pipeline == 1:
        yield settings.problem(_PIPELINE, f"must be above 1 for {virtual} virtual stages")
    factor, of = micro * data, f"the micro-batch {micro} × {data} data-parallel ranks"
    if settings.get("patch_primus_pipeline"):
        yield from _check_schedule(settings, virtual)
    elif virtual > 1 and not (settings.get("patch_zero_bubble") or settings.get("microbatch_group_size_per_vp_stage")):
        factor, of = factor * pipeline, f"{of} × {pipeline} interleaved pipeline ranks"
    yield from settings.check_multiple("global_batch_size", factor, of)


def _virtual_stages(settings: _Settings, pipeline: int) -> int:
    """Return how many pipeline stages each GPU holds. Raises `Refused` if the layers cannot be split that way."""
    given = [key for key in (_LAYOUT, _VIRTUAL, _LAYERS_PER_VIRTUAL) if settings.get(key) is not None]
    if len(given) > 1:
        raise Refused(settings.problem(given[1], f"cannot be given beside {given[0]}", "Set one of them to null."))
    layers = settings.count("num_layers", 0)
    if given == [_LAYOUT]:
        return _stages_of_layout(settings, pipeline, layers) // pipeline
    if not layers or any(map(settings.get, _UNEVEN_SPLITS)):
        return settings.count(_VIRTUAL)
    layers += sum(bool(settings.get(f"account_for_{part}_in_pipeline_split")) for part in ("embedding", "loss"))
    if layers % (pipeline * (factor := settings.count(given[0]) if given else 1)):
        reason = f"{layers} layers do not divide into {pipeline}" + f" × {factor}" * bool(given)
        raise Refused(settings.problem(_PIPELINE, reason, f"Change it, or give a {_LAYOUT}."))
    return layers // pipeline // factor if given == [_LAYERS_PER_VIRTUAL] else factor


def _stages_of_layout(settings: _Settings, pipeline: int, layers: int) -> int:
    """Check a `pipeline_model_parallel_layout`, and return its number of stages.

    In a layout, E is the embedding, t a layer, m a multi-token layer, L the loss, and | ends a stage.
    """
    text = str(settings.get(_LAYOUT)).replace(",", "")
    for repetition in (r"\(([^()]+)\)\*(\d{1,3})", r"([EtmL|])\*(\d{1,3})"):
        text = re.sub(repetition, lambda match: match[1] * int(match[2]), text)
    stages = text.count("|") + 1
    if not re.fullmatch(r"Et*m*L", text.replace("|", "")):
        fix = "Write it like \"'Et*3|(t*4|)*2,t*3,L'\": without the inner quotes, its commas make a sweep."
        raise Refused(settings.problem(_LAYOUT, "is not one E, then layers, then one L", fix))
    if stages % pipeline:
        raise Refused(settings.problem(_LAYOUT, f"its {stages} stages do not divide among {pipeline} pipeline ranks"))
    if layers and text.count("t") != layers:
        raise Refused(settings.problem(_LAYOUT, f"holds {text.count('t')} layers, and the model has {layers}"))
    return stages


def _check_schedule(settings: _Settings, virtual: int) -> Iterator[Problem]:
    schedule = str(settings.get("pp_algorithm") or "1f1b-interleaved")
    if schedule not in _SCHEDULES:
        yield settings.problem("pp_algorithm", "no such schedule", nearest(schedule, _SCHEDULES))
    elif _SCHEDULES[schedule] not in (None, virtual):
        yield settings.problem("pp_algorithm", f"needs {_SCHEDULES[schedule]} stages on each GPU, and has {virtual}")


def _check_torchtitan(settings: _Settings, gpus: int) -> Iterator[Problem]:
    def degree(kind: str) -> int:
        return settings.count(f"parallelism.{kind}_degree")

    tensor, pipeline, context = (degree(f"{kind}_parallel") for kind in ("tensor", "pipeline", "context"))
    degrees = {
        "replicate": degree("data_parallel_replicate"),
        "tensor": tensor,
        "pipeline": pipeline,
        "context": context,
    }
    shard, left_over = divmod(gpus, math.prod(degrees.values()))
    # -1 takes the GPUs that the other degrees leave.
    if settings.get("parallelism.data_parallel_shard_degree") not in (None, -1):
        degrees["shard"] = degree("data_parallel_shard")
    if left_over or degrees.get("shard", shard) != shard:
        raise Refused(_uneven(gpus, **degrees))
    expert, expert_tensor = degree("expert_parallel"), degree("expert_tensor_parallel")
    if expert > 1 and shard * context * tensor % (expert * expert_tensor):
        yield _uneven(
            gpus, replicate=degrees["replicate"], pipeline=pipeline, expert=expert, expert_tensor=expert_tensor
        )
    if context > 1:
        yield from settings.check_multiple(
            "training.seq_len", 2 * context * tensor, "2 × the context × the tensor degree"
        )
    else:
        yield from settings.check_multiple("training.seq_len", tensor, "the tensor degree")
    if pipeline > 1:
        micro = settings.count("parallelism.pipeline_parallel_microbatch_size")
        yield from settings.check_multiple("training.local_batch_size", micro, "the pipeline's micro-batch")
    if settings.get("training.global_batch_size") != -1:
        data, local = shard * degrees["replicate"], settings.count("training.local_batch_size")
        of = f"the local batch {local} × {data} data-parallel ranks"
        yield from settings.check_multiple("training.global_batch_size", local * data, of)

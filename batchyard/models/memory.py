"""Estimate one rank's peak memory in training and in inference. docs/checks.md gives the measured error."""

import re
from dataclasses import dataclass

from batchyard.models.shape import ModelShape
from batchyard.spec.memo import remembered
from batchyard.spec.model import PeftSpec

GIB = 2**30
DEFAULT_BUCKET_SIZE = 5e8
# Four bits come with a byte of scale for every 64 weights.
_QUANTIZED_BYTES = {"4bit": 0.5 + 1 / 64, "8bit": 1}
# On a GPU the loss takes this many logits at a time, and capped scores are made for this many of an example's queries.
LOSS_CHUNK, CAPPED_QUERIES = 1 << 25, 512


@dataclass(frozen=True)
class MemorySettings:
    """All that memory depends on, besides the model."""

    ranks: int
    # In examples of `length` tokens.
    micro_batch: float
    length: int
    half_precision: bool = True
    # None without DeepSpeed.
    zero_stage: int | None = None
    offload_optimizer: bool = False
    offload_parameters: bool = False
    # Elements in each of DeepSpeed's two gradient buffers.
    bucket_size: float = DEFAULT_BUCKET_SIZE
    # Whether a rank under ZeRO-2 sums all of a step's gradients before it sends them.
    sums_locally: bool = False
    # Whether the user's config has ZeRO-2 or 3 accumulate gradients in 16 bits.
    half_gradients: bool = False
    recompute: bool = False
    eager_attention: bool = False
    # None when all weights are trained.
    adapter_parameters: int | None = None
    quantization: str | None = None
    optimizer_bytes: int = 8


def matches_target(module: str, targets: list[str] | str) -> bool:
    """Return whether PEFT adapts a module: a list holds the ends of names, and a string is a pattern for the whole."""
    if isinstance(targets, str):
        return re.fullmatch(targets, module) is not None
    return any(module == target or module.endswith(f".{target}") for target in targets)


def adapter_parameters(shape: ModelShape, peft: PeftSpec) -> int:
    targets = peft.target_modules
    return peft.r * _adapted_width(shape, targets if isinstance(targets, str) else tuple(targets))


@remembered
def _adapted_width(shape: ModelShape, targets: str | tuple[str, ...]) -> int:
    if targets == "all-linear":
        return sum(map(sum, shape.linears.values()))
    wanted = targets if isinstance(targets, str) else list(targets)
    return sum(sum(sizes) for name, sizes in shape.matrices.items() if matches_target(name, wanted))


@remembered
def peak_bytes(shape: ModelShape, settings: MemorySettings) -> float:
    """Estimate a rank's peak in training: in a micro-batch, or in the optimizer step once activations are freed."""
    at_update = _weights(shape, settings) + _training_state(shape, settings) + _update(shape, settings)
    return max(pass_bytes(shape, settings), at_update)


def pass_bytes(shape: ModelShape, settings: MemorySettings) -> float:
    """Estimate the peak in a forward and backward pass. Accumulation holds all activations and gradients at once."""
    return _weights(shape, settings) + _training_state(shape, settings) + _activations(shape, settings)


def offloaded_bytes(shape: ModelShape, settings: MemorySettings) -> float:
    """Count what one rank keeps in the host's memory. An offloaded optimizer has fp32 weights and gradients there."""
    optimizer = _trained(shape, settings) * (8 + settings.optimizer_bytes) if settings.offload_optimizer else 0
    return (optimizer + (shape.parameters * _width(settings) if settings.offload_parameters else 0)) / settings.ranks


def inference_bytes(shape: ModelShape, settings: MemorySettings, new_tokens: int) -> float:
    """Estimate the peak in inference: a KV cache and one position's logits with `new_tokens`, or else all logits."""
    width = _width(settings)
    weights = _weights(shape, settings) if settings.quantization else shape.parameters * width
    layer = settings.length * width * (4 * shape.hidden + 3 * shape.intermediate)
    cache = (settings.length + new_tokens) * width * 2 * shape.layers * shape.kv_width if new_tokens else 0
    logits = (1 if new_tokens else settings.length) * width * shape.vocabulary
    return weights + settings.micro_batch * (cache + max(layer, logits))


def _weights(shape: ModelShape, settings: MemorySettings) -> float:
    width = _width(settings)
    if settings.quantization:
        others = shape.parameters - shape.quantizable
        return shape.quantizable * _QUANTIZED_BYTES[settings.quantization] + others * width
    if settings.zero_stage is None and settings.adapter_parameters is None:
        # fp32 weights, and the copy that autocast keeps for the backward pass.
        return shape.parameters * (6 if settings.half_precision and not settings.recompute else 4)
    if settings.zero_stage == 3:
        # Layers are gathered ahead of use, up to DeepSpeed's default of 1e9 live parameters.
        gathered = min(shape.parameters, 1e9) * width
        return gathered + (0 if settings.offload_parameters else shape.parameters * width / settings.ranks)
    return shape.parameters * width


def _trained(shape: ModelShape, settings: MemorySettings) -> int:
    return settings.adapter_parameters or shape.parameters - (shape.quantizable if settings.quantization else 0)


def _update(shape: ModelShape, settings: MemorySettings) -> float:
    """Count the fp32 copy of 16-bit gradients in DeepSpeed's optimizer step. ZeRO-3 copies any, up to 1e9 at a time."""
    has_fp32_gradients = settings.zero_stage == 2 and not settings.half_gradients
    if settings.zero_stage is None or settings.offload_optimizer or has_fp32_gradients:
        return 0
    share = _trained(shape, settings) / (settings.ranks if settings.zero_stage else 1)
    return 4 * (min(share, 1e9) if settings.zero_stage == 3 else share)


def _training_state(shape: ModelShape, settings: MemorySettings) -> float:
    adapter, trained = settings.adapter_parameters or 0, _trained(shape, settings)
    width = _width(settings)
    if settings.zero_stage is None:
        # DDP's buckets are a second copy of the gradients.
        return 4 * adapter + trained * ((8 if settings.ranks > 1 else 4) + settings.optimizer_bytes)
    buckets = 2 * width * min(trained, settings.bucket_size)
    if settings.zero_stage < 2 or settings.sums_locally:
        gradients: float = trained * (4 if settings.sums_locally else width)
    elif settings.offload_optimizer:
        gradients = 0
    else:
        gradients = (width if settings.half_gradients else 4) * trained / settings.ranks
    if settings.offload_optimizer:
        return width * adapter + buckets + gradients
    # Master weights and the optimizer's moments.
    optimizer = trained * (4 + settings.optimizer_bytes) / (settings.ranks if settings.zero_stage >= 1 else 1)
    return width * adapter + buckets + gradients + optimizer


def _activations(shape: ModelShape, settings: MemorySettings) -> float:
    """Add what the layers keep for the backward pass to the most that the head or one layer needs at a time."""
    tokens, width, kept = settings.micro_batch * settings.length, _width(settings), _kept_by_layer(shape, settings)
    # The gradients inside the feed-forward block, or a block of capped scores with theirs.
    working = width * 3 * shape.intermediate
    if shape.family and shape.family.caps_scores:
        working = max(working, width * 4 * shape.heads * min(settings.length, CAPPED_QUERIES))
    if settings.recompute:
        kept, working = _residual_width(settings) * shape.hidden, working + kept
    return tokens * shape.layers * kept + max(tokens * working, _head(shape, settings))


def _kept_by_layer(shape: ModelShape, settings: MemorySettings) -> float:
    """Count the bytes that a layer keeps of each token, with the fused norms and gates of `fusing.py`."""
    family, hidden, width = shape.family, shape.hidden, _width(settings)
    attention = 2 * (shape.query_width + shape.kv_width)
    if family is None or not family.fused:
        # Transformers' own norms work in fp32, and its gate keeps the activation too.
        kept = 16 * hidden + width * (2 * hidden + attention + 4 * shape.intermediate)
    else:
        kept = family.norms_before * (_residual_width(settings) + width) * hidden + family.norms_after * width * hidden
        kept += width * (attention + 3 * shape.intermediate)
    if family and family.norms_heads:
        kept += width * (shape.query_width + shape.kv_width)
    if settings.eager_attention and family is None:
        kept += (4 + width) * shape.heads * settings.length
    if settings.quantization and settings.adapter_parameters:
        # PEFT gives each adapter a copy of its input, and the quantized layers keep none.
        kept += width * 3 * hidden
    return kept


def _head(shape: ModelShape, settings: MemorySettings) -> float:
    """Count the logits, which their gradient overwrites, and beside them the head's gradient or the loss's chunks."""
    # Padded logits are picked from, and their gradient is spread out again.
    copies = shape.family.logit_copies if shape.family else 3
    logits = settings.micro_batch * settings.length * shape.vocabulary
    gradient = 0 if settings.adapter_parameters else shape.vocabulary * shape.hidden * _width(settings)
    return copies * logits * _width(settings) + max(gradient, 8 * min(logits, LOSS_CHUNK))


def _width(settings: MemorySettings) -> int:
    return 2 if settings.half_precision else 4


def _residual_width(settings: MemorySettings) -> int:
    """Return the bytes of a hidden state's element, which follow the embedding's."""
    return 4 if settings.zero_stage is None and settings.adapter_parameters is None else _width(settings)

"""Load the model that a run trains, and set which of its weights learn and in which precision."""

import re
import warnings
from collections.abc import Sequence
from typing import Any

import torch
import transformers

from batchyard.hpc_tech.devices import DTYPES
from batchyard.models.loading import is_quantized, load_model, merged, parts_beside_text
from batchyard.models.source import ModelSource
from batchyard.spec.spec import PlannedSpec


def trainable_model(source: ModelSource, device: torch.device, precision: str) -> Any:
    spec, quantization = source.spec, source.quantization
    # fp32 weights keep small updates from vanishing. DeepSpeed has its own, and frozen weights need none.
    own_masters, is_adapted = spec.deepspeed.config is None, spec.peft.method != "none"
    dtype = torch.float32 if own_masters and not is_adapted and not quantization else DTYPES[precision]
    # PEFT asks the Hub at each save whether the vocabulary has changed, which it never has here.
    warnings.filterwarnings("ignore", "Could not find a config file in")
    transformers.set_seed(spec.trainer.seed)
    model = load_model(source, device, dtype, quantization=quantization, trains=True)
    if is_adapted and not source.base:
        model = _with_new_adapter(model, spec)
    elif source.base and not is_adapted:
        model = merged(model).requires_grad_()
    if is_adapted:
        # PEFT saves these with the adapter, in every checkpoint.
        config = model.active_peft_config
        config.base_model_name_or_path, config.revision = source.weights[0], source.as_base().as_revision()
    if is_quantized(model) and not is_adapted:
        # Trainer refuses a quantized model with no adapter. What is not quantized can be trained all the same.
        model.is_quantized = False
    # Parts such as a vision tower would get no gradients, and DDP would wait for them.
    for part in parts_beside_text(model).values():
        part.requires_grad_(False)
    for weight in model.parameters():
        if weight.requires_grad and own_masters:
            weight.data = weight.data.float()
    return model


def stop_where_replies_end(model: Any, tokens: Sequence[int]) -> None:
    """Add the tokens that replies end with to the model's end tokens, so that generation stops there in any tool."""
    own = model.generation_config.eos_token_id
    own = own if isinstance(own, list) else [] if own is None else [own]
    if new := [token for token in tokens if token not in own]:
        model.generation_config.eos_token_id = [*own, *new]


def _with_new_adapter(model: Any, spec: PlannedSpec) -> Any:
    import peft

    # Seed again, because loading draws random numbers under some layouts and not under others.
    transformers.set_seed(spec.trainer.seed)
    options = spec.peft.model_dump(exclude={"method"}, exclude_none=True)
    if parts := parts_beside_text(model):
        # PEFT takes a list of suffixes or one pattern for whole names, and only a pattern can hold both.
        own = spec.peft.exclude_modules or []
        patterns = [own] if isinstance(own, str) else [rf"(.*\.)?{re.escape(end)}" for end in own]
        options["exclude_modules"] = "|".join([*patterns, *(rf"{re.escape(name)}(\..*)?" for name in parts)])
    config = peft.LoraConfig(task_type="CAUSAL_LM", **options)
    # Under DeepSpeed all weights share one dtype, and the engine holds the adapter's fp32 copy.
    return peft.get_peft_model(model, config, autocast_adapter_dtype=spec.deepspeed.config is None)

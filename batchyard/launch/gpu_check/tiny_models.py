"""Build tiny models of real architectures, with random weights."""

from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers

VOCABULARY = 512
# Settings that make each architecture's special features matter, such as soft caps low enough to change the logits.
_OWN_SETTINGS: dict[str, dict[str, Any]] = {
    "gemma2": {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0, "query_pre_attn_scalar": 8},
    "gemma3_text": {"layer_types": ["sliding_attention", "full_attention"]},
    "cohere2": {"layer_types": ["sliding_attention", "full_attention"]},
    "gpt2": {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0, "scale_attn_by_inverse_layer_idx": True},
    "qwen2": {"use_sliding_window": True, "max_window_layers": 1},
    "mamba": {"state_size": 4},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
}
_WINDOWED = ("mistral", "gemma2", "gemma3_text", "cohere2", "qwen2", "phi3")


def tiny(model_type: str, hidden: int = 32) -> Any:
    """Build a two-layer model with four heads, eager attention, and a window shorter than a sentence."""
    sizes: dict[str, Any] = {"hidden_size": hidden, "num_hidden_layers": 2, "vocab_size": VOCABULARY}
    sizes["initializer_range"] = 0.1 * (32 / hidden) ** 0.5
    if model_type != "mamba":
        sizes |= {"num_attention_heads": 4, "max_position_embeddings": 1024}
    if model_type not in ("gpt2", "mamba"):
        sizes |= {"intermediate_size": 2 * hidden, "num_key_value_heads": 2, "head_dim": hidden // 4}
    sizes |= {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1}
    sizes |= _OWN_SETTINGS.get(model_type, {}) | ({"sliding_window": 9} if model_type in _WINDOWED else {})
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    # Norm weights start at one, which would hide a kernel that forgets to multiply by them.
    for name, weight in model.named_parameters():
        if "norm" in name:
            weight.data += 0.1 * torch.randn_like(weight)
    return model


def save_tiny_llama(folder: Path, hidden: int) -> None:
    """Save a tiny Llama that a run can use as `model.name`, with a tokenizer that has one token for each byte."""
    tiny("llama", hidden).save_pretrained(folder)
    pieces = ["<s>", "</s>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    special = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **special).save_pretrained(folder)

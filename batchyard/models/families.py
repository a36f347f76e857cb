"""The architectures that run padding-free, and what the fast paths and the memory estimate know of each."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Family:
    """How a family's layers differ from Llama's. tests/models/test_packing.py compares each with Transformers."""

    # The prefix of its class names in Transformers, if `fusing.py` can fuse its norms and gates, and its kind of norm.
    fused: str | None = None
    norm: Literal["llama", "gemma", "cohere"] = "llama"
    # How many norms a layer applies to the residual stream, and to its blocks' outputs.
    norms_before: int = 2
    norms_after: int = 0
    norms_heads: bool = False
    # How many tensors of the logits' size exist at one time. Scaling or capping them makes more.
    logit_copies: int = 1
    caps_scores: bool = False
    # Whether its saved layers have the names of Llama's seven projections.
    llama_names: bool = True
    # The default for a config without `tie_word_embeddings`.
    ties_embeddings: bool = False


# By Transformers' `model_type`.
FAMILIES = {
    "cohere": Family("Cohere", "cohere", norms_before=1, logit_copies=2, ties_embeddings=True),
    "cohere2": Family("Cohere2", "cohere", norms_before=1, logit_copies=2, ties_embeddings=True),
    "gemma": Family(ties_embeddings=True),
    "gemma2": Family("Gemma2", "gemma", norms_after=2, logit_copies=3, caps_scores=True, ties_embeddings=True),
    "gemma3_text": Family("Gemma3", "gemma", norms_after=2, norms_heads=True, ties_embeddings=True),
    "gpt2": Family(llama_names=False, ties_embeddings=True),
    "granite": Family("Granite", logit_copies=2),
    "llama": Family("Llama"),
    "mistral": Family("Mistral"),
    "olmo2": Family(norms_heads=True),
    "phi3": Family(llama_names=False),
    "qwen2": Family("Qwen2"),
    "qwen3": Family("Qwen3", norms_heads=True),
    "smollm3": Family("SmolLM3", ties_embeddings=True),
}

"""Fail on logits that are not finite, instead of scoring what follows from them."""

from typing import Any

import torch

from batchyard.spec.errors import RunError


def refuse_overflow(logits: torch.Tensor) -> None:
    """Raise `RunError` for a NaN, whose argmax is the first token and would be scored as an empty translation."""
    if not logits.amax().isfinite():
        fix = "If its weights are sound, they overflow in this precision: set model.precision to bf16 or fp32."
        raise RunError(f"the model's outputs are not finite in {logits.dtype}. {fix}")


def watch_for_overflow(model: Any) -> None:
    """Check every pass, except one that a CUDA graph captures: whoever replays that checks its output."""

    def check(head: Any, inputs: Any, logits: torch.Tensor) -> None:
        if not (logits.is_cuda and torch.cuda.is_current_stream_capturing()):
            refuse_overflow(logits)

    model.get_output_embeddings().register_forward_hook(check)

"""Compare padding-free training, fused layers and greedy decoding with Transformers' padded computation in fp32.

No 16-bit result can equal fp32, so a fast path passes if its error is at most twice Transformers' own in that
precision.
"""

import contextlib
import copy
import io
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import peft
import torch
from torch.nn import functional

from batchyard.data_tools.tokenizing import Tokenized
from batchyard.launch.doctor import Finding
from batchyard.launch.gpu_check.tiny_models import VOCABULARY, tiny
from batchyard.models.decoding import decode_greedily
from batchyard.models.fusing import fuse
from batchyard.models.kernels import drop_wrong_sdpa_kernels
from batchyard.models.likelihood import Likelihood

# The shipped models' families with their real head sizes, since a kernel is compiled for each size.
_HEAD_WIDTHS = {"llama": 64, "mistral": 128, "qwen3": 128, "cohere": 128, "gemma2": 256}
_TIMES_PLAIN_ERROR, _FP32_ERROR = 2, 1e-4
_NEW_TOKENS = 24


def check_fast_paths(device: torch.device, dtype: torch.dtype) -> Iterator[Finding]:
    examples = _examples()
    for family, width in _HEAD_WIDTHS.items():
        model = tiny(family, hidden=4 * width if device.type == "cuda" else 32).to(device)
        lora = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
        adapted = peft.get_peft_model(copy.deepcopy(model), lora)
        adapted.activation_checkpointing_enable()
        # A fast path that falls back to a slower one prints a line, which becomes a warning. The fallback is then
        # checked.
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            drop_wrong_sdpa_kernels(model.config, device, dtype)
            errors = {
                "training": _training_errors(model, examples, dtype),
                "LoRA": _training_errors(adapted, examples, dtype),
                "decoding": _decoding_errors(model, examples, dtype),
            }
        yield from (Finding("fast paths", "warning", f"{family}: {line}") for line in printed.getvalue().splitlines())
        # Written so that a NaN fails.
        wrong = [name for name, (ours, plain) in errors.items() if not ours <= _TIMES_PLAIN_ERROR * plain + _FP32_ERROR]
        listed = ", ".join(f"{name} {ours:.1e} ({plain:.1e})" for name, (ours, plain) in errors.items())
        text = f"{family}: errors against fp32, with Transformers' own: {listed}."
        if wrong:
            text += f" Do not trust {' or '.join(wrong)} here. Try another build of torch, or model.precision=fp32."
        yield Finding("fast paths", "error" if wrong else "ok", text)


def _examples() -> list[Tokenized]:
    """Make examples that share prefixes, from a few tokens long to longer than a kernel's block."""
    random = np.random.default_rng(0)
    prefixes = [random.integers(2, VOCABULARY, size) for size in (1, 12, 140)]
    rows = [np.r_[prefix, random.integers(2, VOCABULARY, size)] for prefix in prefixes for size in (3, 20, 150)]
    return [Tokenized(ids.astype(np.int32), np.arange(len(ids)) >= len(ids) // 2) for ids in rows]


def _training_errors(model: Any, examples: Sequence[Tokenized], dtype: torch.dtype) -> tuple[float, float]:
    """Return the relative error against fp32 of our training step, and that of Transformers'.

    Each is the error of the token losses or of the gradients, whichever is larger.
    """
    exact = _losses_and_gradients(model, examples, torch.float32, fast=False)

    def error(*, fast: bool) -> float:
        found = _losses_and_gradients(model, examples, dtype, fast=fast)
        distances = [(part - truth).norm() / truth.norm() for part, truth in zip(found, exact, strict=True)]
        return float(torch.stack(distances).max())

    return error(fast=True), error(fast=False)


def _losses_and_gradients(
    model: Any, examples: Sequence[Tokenized], dtype: torch.dtype, *, fast: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    # As in a run: trained weights are in fp32 under autocast, and frozen ones in 16 bits.
    model, device = copy.deepcopy(model).train(), model.device
    for weight in model.parameters():
        weight.data = weight.data if weight.requires_grad else weight.data.to(dtype)
    if fast:
        fuse(model, device, dtype)
    likelihood = Likelihood(model, device, packed=fast)
    with likelihood.active():
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            if fast:
                losses = likelihood.losses(model, examples)
            else:
                logits, labels, _ = likelihood.padded_logits(model, examples)
                losses = functional.cross_entropy(logits.float(), torch.tensor(labels, device=device), reduction="none")
        losses.sum().backward()
    return losses.detach(), torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.requires_grad])


@torch.no_grad()
def _decoding_errors(model: Any, examples: Sequence[Tokenized], dtype: torch.dtype) -> tuple[float, float]:
    """Return our decoder's error and Transformers', both measured in logits against fp32.

    Ours is the furthest that a token which we chose lies below the best token. Theirs is the largest error in any
    logit. The tokens themselves cannot be compared: rounding decides between near ties, and all later tokens follow
    from that.
    """
    prompts = {index: [0, 7, 8, 9, *example.ids.tolist()] for index, example in enumerate(examples)}
    plain = copy.deepcopy(model).to(dtype).eval()
    fuse(ours := copy.deepcopy(plain), model.device, dtype)
    shortfalls, errors = [], []
    limits: dict[str, Any] = {
        "max_new_tokens": dict.fromkeys(prompts, _NEW_TOKENS),
        "ends": range(1, VOCABULARY, 16),
        "never_first": [],
    }
    for index, tokens in decode_greedily(ours, prompts, slots=4, graphs=True, **limits):
        ids = torch.tensor([prompts[index] + tokens], device=model.device)
        exact, rounded = (one(input_ids=ids[:, :-1]).logits[0, -len(tokens) :] for one in (model, plain))
        shortfalls.append((exact.amax(1) - exact.gather(1, ids[0, -len(tokens) :, None])[:, 0]).max())
        errors.append((exact - rounded).abs().max())
    return float(torch.stack(shortfalls).max()), float(torch.stack(errors).max())

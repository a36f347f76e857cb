"""Test a GPU's fused kernels against the plain computation before a job relies on them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

# Rounding to 16 bits gives under a third of this.
_MOST_ERROR = 0.03
_FUSED = {
    "flash": (SDPBackend.FLASH_ATTENTION, torch.backends.cuda.enable_flash_sdp),
    "memory-efficient": (SDPBackend.EFFICIENT_ATTENTION, torch.backends.cuda.enable_mem_efficient_sdp),
}


def agree(fast: Callable[..., torch.Tensor], plain: Callable[..., torch.Tensor], inputs: Sequence[Any]) -> bool:
    """Return whether two functions give the same output, and the same gradient for each input."""
    results = []
    # The identity hooks keep these tensors from activation checkpointing, which may be recording the caller.
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(lambda kept: kept, lambda kept: kept):
        leaves = [part.detach().requires_grad_() for part in inputs]
        for way in (fast, plain):
            output = way(*leaves).float()
            results.append([output.detach(), *torch.autograd.grad(output.square().sum(), leaves)])
    return all(
        (found.float() - expected).norm() < _MOST_ERROR * expected.float().norm()
        for found, expected in zip(*results, strict=True)
    )


@functools.cache
def rms_norm_works(device: torch.device, dtype: torch.dtype, width: int) -> bool:
    """Return whether torch's fused norm equals its formula at this width, in `dtype` and in fp32."""

    def fused(states: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        return functional.rms_norm(states, (width,), weight, 1e-6)

    def plain(states: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        return weight * states.float() * (states.float().square().mean(-1, keepdim=True) + 1e-6).rsqrt()

    rows = torch.randn(151, width, generator=torch.Generator().manual_seed(0))
    works = all(
        agree(fused, plain, [rows[1:].to(device, each), rows[0].to(device, each)]) for each in {dtype, torch.float32}
    )
    if not works:
        print(
            f"Norms of width {width} are not fused: torch's kernel gives other results than the plain computation here."
        )
    return works


def drop_wrong_sdpa_kernels(config: Any, device: torch.device, dtype: torch.dtype) -> None:
    """Turn off each of SDPA's fused kernels that differs from its math kernel on this model's heads.

    Some have been silently wrong on ROCm, with a mask above all.
    """
    config = config.get_text_config()
    if device.type != "cuda" or not (heads := getattr(config, "num_attention_heads", None)):
        return
    width = getattr(config, "head_dim", None) or config.hidden_size // heads
    for name, (backend, enable) in _FUSED.items():
        if not all(_is_right(backend, *case) for case in _cases(device, dtype, width)):
            print(f"SDPA's {name} kernel is turned off: it gives other results than the plain computation here.")
            enable(False)


def _cases(device: torch.device, dtype: torch.dtype, width: int) -> list[tuple[list[torch.Tensor], dict[str, Any]]]:
    """Make SDPA's arguments for causal attention, for grouped heads, and for a mask as a shared prefix needs."""
    random = torch.Generator().manual_seed(0)
    query, key, value = torch.randn(3, 2, 4, 150, width, generator=random).to(device, dtype)
    mask = torch.full((37, 150), torch.finfo(dtype).min, dtype=dtype, device=device).triu(114).expand(2, 1, -1, -1)
    return [
        ([query, key, value], {"is_causal": True}),
        ([query, key[:, :2], value[:, :2]], {"is_causal": True, "enable_gqa": True}),
        ([query[:, :, :37], key, value], {"attn_mask": mask}),
    ]


def _is_right(backend: SDPBackend, inputs: list[torch.Tensor], options: dict[str, Any]) -> bool:
    def among(*backends: SDPBackend) -> Callable[..., torch.Tensor]:
        return sdpa_kernel(list(backends))(lambda *parts: functional.scaled_dot_product_attention(*parts, **options))

    # SDPA takes the math kernel for a case that the fused one does not support.
    return agree(among(backend, SDPBackend.MATH), among(SDPBackend.MATH), inputs)

"""Accumulate gradients on each rank, so that ZeRO-2 reduces them once a step and not after every micro-batch."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch


@contextlib.contextmanager
def summed_locally(engine: Any) -> Iterator[None]:
    """Sum the gradients of this block's micro-batches in fp32, then reduce them and take the optimizer's step."""
    sums: dict[torch.Tensor, torch.Tensor] = {}

    def add(weight: Any) -> None:
        # A gradient that is left on the weight would be summed in 16 bits.
        sums[weight] = sums[weight].add_(weight.grad) if weight in sums else weight.grad.float()
        weight.grad = None

    with engine.coalesce_grad_reduction(), contextlib.ExitStack() as hooks:
        for weight in engine.module.parameters():
            if weight.requires_grad:
                hooks.enter_context(weight.register_post_accumulate_grad_hook(add))
        try:
            yield
            for weight in list(sums):
                weight.grad = sums.pop(weight).to(weight.dtype)
        except BaseException:
            # On exit DeepSpeed reduces any gradients that are left, and would wait for the other ranks forever.
            engine.zero_grad()
            raise
    engine.set_gradient_accumulation_boundary(True)
    engine.step()

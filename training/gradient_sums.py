"""Sum a step's gradients on each rank, so that ZeRO-2 sends them once a step and not after every pass."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch


@contextlib.contextmanager
def summed_locally(engine: Any) -> Iterator[None]:
    """Sum the gradients of the passes inside in fp32, and then reduce them and take the optimizer's step."""
    sums: dict[torch.Tensor, torch.Tensor] = {}

    def add(weight: Any) -> None:
        # Left on the weight, it would be summed in 16 bits.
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
            # DeepSpeed reduces what is left on the way out, which no other rank would join.
            engine.zero_grad()
            raise
    engine.set_gradient_accumulation_boundary(True)
    engine.step()

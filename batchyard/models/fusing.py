"""Fuse a model's norms, gates and LoRA layers: the same arithmetic, with less memory traffic and fewer activations."""

import functools
import types
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from batchyard.models.families import FAMILIES
from batchyard.models.kernels import rms_norm_works

# By their class in Transformers: the function, and its gradient given the output's and the input.
_ACTIVATIONS = {
    "SiLUActivation": (functional.silu, torch.ops.aten.silu_backward),
    "GELUTanh": tuple(
        functools.partial(function, approximate="tanh") for function in (functional.gelu, torch.ops.aten.gelu_backward)
    ),
}


def fuse(model: Any, device: torch.device, dtype: torch.dtype, *, partitioned: bool = False) -> None:
    """Replace the forward methods of the norms, gates and LoRA layers that are written in a known way.

    `partitioned` leaves LoRA alone for ZeRO-3, which gathers a weight only when its own module is called.
    """
    known = [family for family in FAMILIES.values() if family.fused]
    gated = {f"{family.fused}MLP" for family in known}
    by_style = {"llama": _llama_norm, "gemma": _gemma_norm, "cohere": _cohere_norm}
    norms = {f"{family.fused}{kind}Norm": by_style[family.norm] for family in known for kind in ("RMS", "Layer")}
    for module in model.modules():
        kind = type(module).__name__
        if kind in norms and rms_norm_works(device, dtype, getattr(module.weight, "ds_shape", module.weight.shape)[-1]):
            module.forward = functools.partial(_normalize, norms[kind], module)
        elif kind in gated and type(module.act_fn).__name__ in _ACTIVATIONS:
            module.forward = types.MethodType(_feed_forward, module)
        elif _is_plain_lora(module) and not partitioned:
            module.forward = types.MethodType(_adapt, module)


def _normalize(norm: Callable[..., torch.Tensor], module: Any, states: torch.Tensor) -> torch.Tensor:
    """Apply a norm, and return autocast's dtype, or each layer that reads it would keep a 16-bit copy of its own."""
    kind = states.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else states.dtype
    # Autocast would compute it on an fp32 copy.
    with torch.autocast(kind, enabled=False):
        return norm(module, states, module.weight.to(states.dtype)).to(dtype)


def _llama_norm(module: Any, states: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    if states.is_cpu and states.dtype == torch.float32:
        return _RmsNorm.apply(states, weight, module.variance_epsilon)
    return functional.rms_norm(states, weight.shape, weight, module.variance_epsilon)


def _gemma_norm(module: Any, states: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    if states.dtype == torch.float32:
        return functional.rms_norm(states, weight.shape, 1 + weight, module.eps)
    # In 16 bits, adding one to the weight would round most of it away.
    normalized = functional.rms_norm(states, weight.shape, None, module.eps)
    return torch.addcmul(normalized, normalized, weight)


def _cohere_norm(module: Any, states: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    if weight.dim() > 1:
        # The norm of queries and keys has weights for each head.
        return type(module).forward(module, states)
    return functional.layer_norm(states, weight.shape, weight, None, module.variance_epsilon)


class _RmsNorm(torch.autograd.Function):
    """A fused RMS norm for the CPU, since PyTorch has one only for GPUs."""

    @staticmethod
    def forward(context: Any, states: torch.Tensor, weight: torch.Tensor, epsilon: float) -> torch.Tensor:
        scale = (torch.linalg.vector_norm(states, dim=-1, keepdim=True).square() / len(weight) + epsilon).rsqrt()
        context.save_for_backward(states, weight, scale)
        return (states * scale).mul_(weight)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None, None]:
        states, weight, scale = context.saved_tensors
        # Use layer norm's kernel with a mean of zero, then add back the term that it subtracts for centring.
        wanted = [True, context.needs_input_grad[1], False]
        of_states, of_weight, _ = torch.ops.aten.native_layer_norm_backward(
            gradient, states, weight.shape, torch.zeros_like(scale), scale, weight, None, wanted
        )
        return of_states.add_((gradient @ weight).unsqueeze(-1) * scale / len(weight)), of_weight, None


def _feed_forward(module: Any, states: torch.Tensor) -> torch.Tensor:
    activation = _ACTIVATIONS[type(module.act_fn).__name__]
    return module.down_proj(_Gate.apply(module.gate_proj(states), module.up_proj(states), *activation))


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, gate: torch.Tensor, values: torch.Tensor, activate: Any, derive: Any) -> torch.Tensor:
        context.save_for_backward(gate, values)
        context.activate, context.derive = activate, derive
        return activate(gate).mul_(values)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, None, None]:
        gate, values = context.saved_tensors
        return context.derive(gradient, gate).mul_(values), context.activate(gate).mul_(gradient), None, None


def _is_plain_lora(module: Any) -> bool:
    if type(module).__module__ != "peft.tuners.lora.layer" or type(module.base_layer) is not torch.nn.Linear:
        return False
    (name,) = module.active_adapters
    return not module.lora_variant and module.lora_B[name].bias is None


def _adapt(module: Any, states: torch.Tensor) -> torch.Tensor:
    """Run a LoRA layer with one `addmm`, instead of making, scaling and adding an update of the output's width."""
    (name,) = module.active_adapters
    flat, down, up = states.flatten(0, -2), module.lora_A[name], module.lora_B[name].weight
    output = module.base_layer(flat)
    if output.dtype != up.dtype and not torch.is_autocast_enabled(states.device.type):
        flat = flat.to(up.dtype)
    narrow = (down(module.lora_dropout[name](flat)) * module.scaling[name]).to(output.dtype)
    return output.addmm_(narrow, up.T.to(output.dtype)).unflatten(0, states.shape[:-1])

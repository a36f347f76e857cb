"""Count the floating-point operations of a forward and backward pass, from a loaded model's weights."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from batchyard.data_tools.packing import shared_length
from batchyard.data_tools.tokenizing import Tokenized
from batchyard.models.loading import parts_beside_text


def _shape(weight: Any) -> tuple[int, ...]:
    """Return a weight's shape as it was before ZeRO partitioned it or 4-bit storage flattened it."""
    quantized = getattr(weight, "quant_state", None)
    return tuple(quantized.shape if quantized is not None else getattr(weight, "ds_shape", weight.shape))


def parameter_counts(model: Any) -> tuple[int, int]:
    """Return the numbers of all parameters and of the trainable ones."""
    sizes = [(math.prod(_shape(weight)), weight.requires_grad) for weight in model.parameters()]
    return sum(size for size, _ in sizes), sum(size for size, trained in sizes if trained)


@dataclass(frozen=True)
class Work:
    """A model's FLOPs in training. Padding and recomputation do not count, and a shared prefix counts once."""

    per_token: float
    per_learned_token: float
    # By sliding window (0 for none): the FLOPs for one query and one key, summed over the layers with that window.
    per_pair: dict[int, float]

    @classmethod
    def of(cls, model: Any) -> "Work":
        config, head = model.config.get_text_config(), set(model.get_output_embeddings().modules())
        experts = getattr(config, "num_local_experts", None) or getattr(config, "num_experts", None)
        active_share = getattr(config, "num_experts_per_tok", 1) / experts if experts else 1
        totals = {False: 0.0, True: 0.0}
        idle = {module for part in parts_beside_text(model).values() for module in part.modules()}
        for name, module in model.named_modules():
            multiplies = module not in idle and not isinstance(module, torch.nn.Embedding)
            for weight in module.parameters(recurse=False) if multiplies else ():
                if len(shape := _shape(weight)) >= 2:
                    # A multiply and an add each for the output, the input's gradient, and the weight's own.
                    share = active_share if ".experts" in name else 1
                    totals[module in head] += math.prod(shape) * share * (6 if weight.requires_grad else 4)
        per_pair: dict[int, float] = {}
        if heads := getattr(config, "num_attention_heads", None):
            width = heads * (getattr(config, "head_dim", None) or config.hidden_size // heads)
            window = getattr(config, "sliding_window", None) or 0
            for kind in getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers:
                if kind in ("full_attention", "sliding_attention"):
                    reach = window if kind == "sliding_attention" else 0
                    per_pair[reach] = per_pair.get(reach, 0) + 12 * width
        return cls(totals[False], totals[True], per_pair)

    def of_batch(self, examples: Sequence[Tokenized], *, packed: bool) -> float:
        if not examples:
            return 0.0
        ids = [example.ids for example in examples]
        shared = [0, *(shared_length(*pair) if packed else 0 for pair in itertools.pairwise(ids))]
        # For each token that is computed, how many keys it has.
        seen = np.concatenate([np.arange(start + 1, len(own)) for start, own in zip(shared, ids, strict=True)])
        learned = sum(np.count_nonzero(example.learned) for example in examples)
        pairs = sum(cost * (seen.clip(max=reach) if reach else seen).sum() for reach, cost in self.per_pair.items())
        return float(len(seen) * self.per_token + learned * self.per_learned_token + pairs)

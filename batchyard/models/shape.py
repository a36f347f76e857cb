"""A model's size and modules, read from its config and the headers of its weights."""

import functools
import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from batchyard.models.families import FAMILIES, Family
from batchyard.models.locate import weight_files
from batchyard.runs import files
from batchyard.spec.memo import remembered

_MAX_HEADER_BYTES = 100_000_000


@dataclass(frozen=True, eq=False)
class ModelShape:
    # None for an architecture that gets padded batches.
    family: Family | None
    layers: int
    hidden: int
    # The feed-forward width that a token passes through: in a mixture of experts, that of its active experts.
    intermediate: int
    heads: int
    query_width: int
    kv_width: int
    vocabulary: int
    positions: int | None
    tensors: dict[str, tuple[int, ...]]

    @functools.cached_property
    def parameters(self) -> int:
        return sum(math.prod(shape) for shape in self.tensors.values())

    @functools.cached_property
    def matrices(self) -> dict[str, tuple[int, ...]]:
        """The shapes of the two-dimensional weights, by module name."""
        return {name.removesuffix(".weight"): shape for name, shape in self.tensors.items() if len(shape) == 2}

    @functools.cached_property
    def linears(self) -> dict[str, tuple[int, ...]]:
        """The matrices inside the layers: what `all-linear` adapts."""
        return {name: shape for name, shape in self.matrices.items() if any(map(str.isdigit, name.split(".")))}

    @functools.cached_property
    def quantizable(self) -> int:
        """Count the weights that bitsandbytes quantizes. Transformers stacks experts in a form that it leaves alone."""
        return sum(math.prod(shape) for name, shape in self.linears.items() if ".experts." not in name)


def read_header(path: Path) -> dict[str, tuple[int, ...]]:
    """Return the tensor shapes in a safetensors file. Raises ValueError for a file that is cut short.

    The safetensors library would need torch or numpy for this.
    """
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        if length > _MAX_HEADER_BYTES:
            raise ValueError("it is not a safetensors file; a clone made without Git LFS looks like this")
        tensors = {name: entry for name, entry in json.loads(file.read(length)).items() if name != "__metadata__"}
    expected = 8 + length + max((entry["data_offsets"][1] for entry in tensors.values()), default=0)
    if (size := path.stat().st_size) != expected:
        raise ValueError(f"it has {size} bytes instead of {expected}")
    return {name: tuple(entry["shape"]) for name, entry in tensors.items()}


def _llama_tensors(
    layers: int, hidden: int, intermediate: int, experts: int, query_width: int, kv_width: int
) -> dict[str, tuple[int, ...]]:
    attention = {"q": query_width, "k": kv_width, "v": kv_width, "o": query_width}
    block = {f"self_attn.{name}_proj": (width, hidden) for name, width in attention.items()}
    places = [f"mlp.experts.{number}" for number in range(experts)] or ["mlp"]
    block |= {f"{place}.{name}_proj": (intermediate, hidden) for place in places for name in ("gate", "up", "down")}
    return {f"model.layers.{layer}.{name}.weight": shape for layer in range(layers) for name, shape in block.items()}


def shape_from_config(config: dict[str, Any], tensors: dict[str, tuple[int, ...]] | None = None) -> ModelShape | None:
    """Return a model's shape, or None if its config names sizes otherwise. Without `tensors`, layers are Llama's."""
    family = FAMILIES.get(str(config.get("model_type")))
    config = config.get("text_config") or config

    def size(*names: str) -> int:
        return next((config[name] for name in names if isinstance(config.get(name), int)), 0)

    layers, hidden = size("num_hidden_layers", "n_layer"), size("hidden_size", "n_embd")
    heads, vocabulary = size("num_attention_heads", "n_head"), size("vocab_size")
    if not (layers and hidden and heads and vocabulary):
        return None
    experts = size("num_local_experts", "num_experts", "n_routed_experts")
    intermediate = (experts and size("moe_intermediate_size")) or size("intermediate_size", "n_inner") or 4 * hidden
    head_width = size("head_dim") or hidden // heads
    widths = (heads * head_width, (size("num_key_value_heads") or heads) * head_width)
    if not tensors:
        is_tied = config.get("tie_word_embeddings", family and family.ties_embeddings)
        tables = ("model.embed_tokens",) if is_tied else ("model.embed_tokens", "lm_head")
        tensors = _llama_tensors(layers, hidden, intermediate, experts, *widths)
        tensors |= {f"{name}.weight": (vocabulary, hidden) for name in tables}
    intermediate *= (experts and size("num_experts_per_tok")) or 1
    return ModelShape(family, layers, hidden, intermediate, heads, *widths, vocabulary, positions_in(config), tensors)


def positions_in(config: dict[str, Any]) -> int | None:
    """Return the most tokens that a model was made for. Recurrent ones have no such limit."""
    config = config.get("text_config") or config
    return config.get("max_position_embeddings") or config.get("n_positions")


@remembered
def read_tensors(folder: Path) -> dict[str, tuple[int, ...]]:
    """Return the shapes of a model's tensors, or none if its weights are absent, damaged or not safetensors."""
    try:
        paths = [path for path in weight_files(folder) if path.suffix == ".safetensors"]
        return {name: shape for path in paths for name, shape in read_header(path).items()}
    except (OSError, ValueError):
        return {}


@remembered
def read_shape(folder: Path) -> ModelShape | None:
    return shape_from_config(files.read_json(folder / "config.json") or {}, read_tensors(folder))

"""Attention for a padding-free batch. The rest of a layer treats each token alone, so it needs no change."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import transformers
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from batchyard.data_tools.packing import Row, pack
from batchyard.data_tools.tokenizing import Tokenized
from batchyard.models.families import FAMILIES
from batchyard.models.kernels import agree
from batchyard.models.memory import CAPPED_QUERIES

_NAME = "batchyard"
# Examples share a call to the kernel while their padding wastes less than this share. A GPU prefers few calls.
_PADDING_ALLOWED = {"cpu": 0.15, "cuda": 0.5}


@dataclass(frozen=True)
class Settings:
    """The attention arguments of one layer."""

    layer: int
    scale: float | None
    dropout: float
    window: int | None
    softcap: float | None


def why_unsuited(model: Any) -> str | None:
    config = model.config
    if config.model_type not in FAMILIES:
        return f"the {config.model_type} architecture may mix tokens outside of attention"
    rope = str((getattr(config, "rope_parameters", None) or {}).get("rope_type"))
    if rope in ("dynamic", "longrope") or getattr(config, "use_bidirectional_attention", False):
        return "this model's attention depends on the length of its whole input"
    return None


@contextlib.contextmanager
def by_layout(model: Any) -> Iterator[None]:
    """Within this context, the model takes a `layout` argument, whose `attend` method computes attention."""
    transformers.AttentionInterface.register(_NAME, _attend)
    before, model.config._attn_implementation = model.config._attn_implementation, _NAME
    try:
        yield
    finally:
        model.config._attn_implementation = before


@torch.compiler.disable
def _attend(
    module: Any, query: Any, key: Any, value: Any, mask: None, *, layout: Any, **asked: Any
) -> tuple[Any, None]:
    window, softcap = asked.get("sliding_window"), asked.get("softcap")
    settings = Settings(module.layer_idx, asked.get("scaling"), asked.get("dropout", 0.0), window, softcap)
    # Each as (tokens, heads, width). Under autocast the rotation leaves queries and keys in fp32.
    kind = value.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else value.dtype
    query, key, value = (states[0].transpose(0, 1).to(dtype) for states in (query, key, value))
    return layout.attend(query, key, value, settings).unsqueeze(0), None


def to_device(array: Any, device: torch.device) -> torch.Tensor:
    return torch.as_tensor(array).to(device, non_blocking=True)


def causal_mask(positions: torch.Tensor, keys: int, window: int | None, dtype: torch.dtype) -> torch.Tensor:
    """Return an additive causal mask for queries at these (example, token) positions."""
    behind = positions[:, None, :, None] - torch.arange(keys, device=positions.device)
    hidden = (behind < 0) | (behind >= window) if window else behind < 0
    return torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, torch.finfo(dtype).min)


def padded_attention(query: Any, key: Any, value: Any, mask: Any, settings: Settings) -> torch.Tensor:
    """Compute attention on tensors of shape (examples, heads, tokens, width). With no mask it is causal."""
    repeats = query.shape[1] // key.shape[1]
    # Of a GPU's fused kernels only flash takes grouped heads. It takes no mask, and is on the GPUs that have bf16.
    if repeats > 1 and (settings.softcap or (query.is_cuda and (mask is not None or query.dtype != torch.bfloat16))):
        key, value, repeats = key.repeat_interleave(repeats, 1), value.repeat_interleave(repeats, 1), 1
    if not settings.softcap:
        return functional.scaled_dot_product_attention(
            query, key, value, mask, settings.dropout, mask is None, scale=settings.scale, enable_gqa=repeats > 1
        )
    # Scaled inside the product, which saves a pass over the scores each way.
    scale = (settings.scale or query.shape[-1] ** -0.5) / settings.softcap
    scores = torch.baddbmm(query.new_empty(()), query.flatten(0, 1), key.flatten(0, 1).mT, beta=0, alpha=scale)
    scores = scores.tanh_().unflatten(0, query.shape[:2])
    # Softmax sums in fp32 whatever its dtype.
    weights = torch.add(mask, scores, alpha=settings.softcap).softmax(-1, value.dtype)
    return functional.dropout(weights, settings.dropout) @ value


def _group_attention(query: Any, key: Any, value: Any, mask: Any, group: "_Group", settings: Settings) -> torch.Tensor:
    """Attend within one group. Capped scores are recomputed in the backward pass, as in a fused kernel."""
    if not settings.softcap:
        return padded_attention(query, key, value, mask, settings)
    outputs, options = [], {"use_reentrant": False, "preserve_rng_state": bool(settings.dropout)}
    for number, queries in enumerate(query.split(CAPPED_QUERIES, 2)):
        rows = slice(number * CAPPED_QUERIES, (number + 1) * CAPPED_QUERIES)
        seen = slice(int(group.positions[:, rows].max()) + 1)
        block = (queries, key[:, :, seen], value[:, :, seen], mask[:, :, rows, seen])
        outputs.append(checkpoint(padded_attention, *block, settings, **options))
    return torch.cat(outputs, 2)


def _gather(states: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
    """Select rows by way of fp32: a shared token's gradient sums hundreds of examples, which 16 bits would round."""
    return (states.float() if states.requires_grad else states).index_select(0, index).to(states.dtype)


class RowLayout:
    """Attention over a padding-free batch: each token sees its own example, with its shared prefix, and no other."""

    def __init__(self, row: Row, device: torch.device) -> None:
        self._row, self._device = row, device
        self._masks: dict[tuple[int | None, bool], list[torch.Tensor | None]] = {}

    def attend(self, query: Any, key: Any, value: Any, settings: Settings) -> torch.Tensor:
        fits_flash = query.is_cuda and not (settings.softcap or settings.dropout)
        if fits_flash and _flash_works(query.device, query.dtype, query.shape[1], *key.shape[1:]):
            return self.by_flash(query, key, value, settings)
        return self.by_groups(query, key, value, settings)

    def by_flash(self, query: Any, key: Any, value: Any, settings: Settings) -> torch.Tensor:
        """Attend with variable-length flash attention, whose causal mask aligns the last query with the last key."""
        paths, bounds, longest = self._flash_indices
        if any(self._row.shared):
            key, value = _gather(key, paths), _gather(value, paths)
        window = {"window_size_left": settings.window - 1, "window_size_right": 0} if settings.window else {}
        # The operator behind `varlen_attn`, whose own arguments differ in each of torch 2.10, 2.11 and 2.13.
        return torch.ops.aten._flash_attention_forward(
            query, key, value, *bounds, *longest, 0.0, True, False, scale=settings.scale, **window
        )[0]

    @functools.cached_property
    def _flash_indices(self) -> tuple[torch.Tensor, list[torch.Tensor], list[int]]:
        keys = np.array([len(path) for path in self._row.paths])
        lengths = (keys - self._row.shared, keys)
        bounds = [to_device(np.cumsum([0, *sizes], dtype=np.int32), self._device) for sizes in lengths]
        return to_device(np.concatenate(self._row.paths), self._device), bounds, [int(max(s)) for s in lengths]

    def by_groups(self, query: Any, key: Any, value: Any, settings: Settings) -> torch.Tensor:
        """Attend with SDPA on padded groups of similar length, so that the work is not quadratic in the whole row."""
        groups, query_index, key_index, restore = self._group_indices

        def spread(states: torch.Tensor, index: torch.Tensor | None, sizes: list[int]) -> list[torch.Tensor]:
            parts = (states if index is None else _gather(states, index)).split(sizes)
            return [
                part.unflatten(0, (len(group.positions), -1)).transpose(1, 2)
                for part, group in zip(parts, groups, strict=True)
            ]

        key_sizes = [len(group.positions) * group.keys for group in groups]
        inputs = zip(
            spread(query, query_index, [group.positions.size for group in groups]),
            spread(key, key_index, key_sizes),
            spread(value, key_index, key_sizes),
            self._masks_for(settings, query.dtype),
            groups,
            strict=True,
        )
        outputs = [_group_attention(*parts, settings).transpose(1, 2).flatten(0, 1) for parts in inputs]
        joined = torch.cat(outputs) if len(outputs) > 1 else outputs[0]
        return joined if restore is None else joined.index_select(0, restore)

    def _masks_for(self, settings: Settings, dtype: torch.dtype) -> list[torch.Tensor | None]:
        window, kind = settings.window, (settings.window, bool(settings.softcap))
        if kind not in self._masks:
            self._masks[kind] = [
                causal_mask(to_device(group.positions, self._device), group.keys, window, dtype)
                if settings.softcap or group.positions[:, 0].any() or (window and window < group.keys)
                else None
                for group in self._group_indices[0]
            ]
        return self._masks[kind]

    @functools.cached_property
    def _group_indices(self) -> tuple[list["_Group"], Any, Any, Any]:
        """The groups, and the indices that gather queries, gather keys and restore the order. None changes nothing."""
        row, groups, queries, keys, own = self._row, [], [], [], []
        for members in _like_lengths(row.paths, row.shared, _PADDING_ALLOWED[self._device.type]):
            lengths = np.array([len(row.paths[member]) for member in members])[:, None]
            shared = np.array([row.shared[member] for member in members])[:, None]
            # Padding repeats an example's last token. Causality hides it as a key, and as a query it is dropped.
            wanted = shared + np.arange((lengths - shared).max())
            paths = np.stack([np.pad(row.paths[m], (0, lengths.max() - len(row.paths[m])), "edge") for m in members])
            groups.append(_Group(np.minimum(wanted, lengths - 1), paths.shape[1]))
            queries.append(np.take_along_axis(paths, groups[-1].positions, 1).ravel())
            keys.append(paths.ravel())
            own.append((wanted < lengths).ravel())
        query_index, kept = np.concatenate(queries), np.flatnonzero(np.concatenate(own))
        restore = kept[np.argsort(query_index[kept])]
        plain = np.arange(len(row.ids))
        moves_queries, key_index = not np.array_equal(query_index, plain), np.concatenate(keys)
        return (
            groups,
            to_device(query_index, self._device) if moves_queries else None,
            None if np.array_equal(key_index, plain) else to_device(key_index, self._device),
            to_device(restore, self._device) if moves_queries else None,
        )


@dataclass(frozen=True)
class _Group:
    positions: np.ndarray
    keys: int


def _like_lengths(paths: Sequence[np.ndarray], shared: Sequence[int], allowed: float) -> list[list[int]]:
    groups: list[list[int]] = []
    most_queries = most_keys = needed = 0
    for index in sorted(range(len(paths)), key=lambda index: shared[index] - len(paths[index])):
        queries, keys = len(paths[index]) - shared[index], len(paths[index])
        most_keys, needed = max(most_keys, keys), needed + queries * keys
        if not groups or needed < (1 - allowed) * (len(groups[-1]) + 1) * most_queries * most_keys:
            groups.append([])
            most_queries, most_keys, needed = queries, keys, queries * keys
        groups[-1].append(index)
    return groups


@functools.cache
def _flash_works(device: torch.device, dtype: torch.dtype, heads: int, key_heads: int, width: int) -> bool:
    """Return whether flash attention agrees with SDPA here. Support and mask alignment differ by GPU and build."""
    if dtype == torch.float32:
        return False
    examples = [Tokenized(np.r_[:20, size : 2 * size], np.arange(20 + size) > 0) for size in (30, 70, 150)]
    row, random = pack(examples), torch.Generator().manual_seed(0)
    layout = RowLayout(row, device)
    states = [torch.randn(len(row.ids), count, width, generator=random) for count in (heads, key_heads, key_heads)]

    def with_and_without_window(way: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
        return lambda *parts: torch.cat([way(*parts, Settings(0, None, 0, window, None)) for window in (0, 40)])

    flash, plain = map(with_and_without_window, (layout.by_flash, layout.by_groups))
    try:
        if agree(flash, plain, [part.to(device, dtype) for part in states]):
            return True
        print("Attention uses SDPA: flash attention gives other results here.")
    except RuntimeError as error:
        print(f"Attention uses SDPA: flash attention does not run here ({str(error).splitlines()[0]}).")
    return False

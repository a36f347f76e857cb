"""Refuse an adapter that could not learn to stop, as its base never learned the token that ends a reply."""

import contextlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from batchyard.models import locate
from batchyard.models.memory import matches_target
from batchyard.models.source import ModelSource
from batchyard.spec.errors import Problem
from batchyard.spec.spec import PlannedSpec

# The head's rows for untrained tokens lie within this share of their length. A trained row is about its length away.
_ALIKE = 0.02
# A tied head has no tensor of its own.
_HEADS = (re.compile(r"(.*\.)?(lm_head|embed_out)\.weight"), re.compile(r"(.*\.)?(embed_tokens|wte)\.weight"))
_STORED_AS = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}


def check_end_tokens(spec: PlannedSpec, ends: Mapping[int, str], special: Sequence[int]) -> Iterator[Problem]:
    source, peft = ModelSource(spec), spec.peft
    trains_head = "lm_head" in (peft.modules_to_save or ()) or (
        peft.target_modules != "all-linear" and matches_target("lm_head", peft.target_modules)
    )
    if peft.method == "none" or trains_head or source.base or spec.model.random_weights or not source.folder:
        return
    if spec.model.run_name in spec.awaited:
        # The run before it may teach the token.
        return
    rows = _rows_of_head(source.folder, special)
    for token in ends.keys() & rows.keys():
        own = rows[token]
        if alike := sum(((row - own) ** 2).sum() <= _ALIKE**2 * (own**2).sum() for row in rows.values()) - 1:
            reason = (
                f"has never learned {ends[token]}, which ends a reply: its frozen row is that of {alike} other tokens"
            )
            fix = "Add peft.modules_to_save=[lm_head], or start from the instruction-tuned model."
            yield Problem("model.name", spec.model.name, reason, fix, "end-token")


def _rows_of_head(folder: Path, tokens: Sequence[int]) -> dict[int, Any]:
    """Read these tokens' rows of the output head. The safetensors library would need torch for weights in bf16."""
    import numpy as np

    with contextlib.suppress(OSError, ValueError, KeyError):
        tensors: dict[str, tuple[Path, int, Any]] = {}
        for path in (path for path in locate.weight_files(folder) if path.suffix == ".safetensors"):
            with path.open("rb") as file:
                header = json.loads(file.read(length := int.from_bytes(file.read(8), "little")))
            tensors |= {name: (path, 8 + length, entry) for name, entry in header.items()}
        for path, start, entry in (tensors[name] for head in _HEADS for name in tensors if head.fullmatch(name)):
            offset, shape = start + entry["data_offsets"][0], tuple(entry["shape"])
            rows = np.memmap(path, _STORED_AS[entry["dtype"]], "r", offset, shape)[[t for t in tokens if t < shape[0]]]
            # bf16 is the upper half of fp32.
            rows = (rows.astype("<u4") << 16).view("<f4") if entry["dtype"] == "BF16" else rows.astype("<f4")
            return dict(zip(tokens, rows, strict=False))
    return {}

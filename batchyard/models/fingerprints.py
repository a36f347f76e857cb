"""Fingerprint every byte of a model or of other large files, whatever their path."""

import json
import os
from collections.abc import Iterable
from pathlib import Path

import xxhash

from batchyard.data_tools import findings
from batchyard.models import format_1, locate
from batchyard.runs import files
from batchyard.runs.folder import Run

# What loading may read. A note or a log that is left beside the weights must not make them another model.
_TOKENIZER_FILES = (
    "config.json", "*tokenizer*", "*vocab*", "merges.txt", "added_tokens.json", "special_tokens_map.json", "*.model",
    "*.spm", "*.tiktoken", "tekken.json", "bpe.codes", "dict.txt", "emoji.json", "normalizer.json", "byte_maps.json",
    "word_*.json", "chat_template.*", "additional_chat_templates/*", "tokenization_*.py",
)  # fmt: skip
_MODEL_FILES = (
    *_TOKENIZER_FILES, "*.safetensors", "pytorch_model*.bin", "adapter_model.bin", "*.index.json", "params.json",
    "adapter_config.json", "generation_config.json", "*processor_config.json", "*quant*_config.json",
    "configuration_*.py", "modeling_*.py",
)  # fmt: skip
# These count by their settings, since `fetch` and the mending of a purged model write them anew.
_REWRITTEN = ("config.json", "adapter_config.json")
_WORTH_REMEMBERING_BYTES = 1_000_000
_RECORD = "model_fingerprint.json"


def of_model(folder: Path, root: str, *, remember: bool) -> str:
    return of_files({*_matching(folder, _MODEL_FILES), *locate.weight_files(folder)}, root, remember=remember)


def of_tokenizer(folder: Path, root: str, *, remember: bool) -> str:
    return of_files(_matching(folder, _TOKENIZER_FILES), root, remember=remember)


def of_files(paths: Iterable[Path], root: str, *, remember: bool) -> str:
    """Hash these files' names and content. With `remember`, large files' hashes are cached under the root."""
    parts = sorted((path.name, _of_file(path, root, remember)) for path in paths)
    return xxhash.xxh3_128_hexdigest(json.dumps(parts).encode())


def is_model(folder: Path, fingerprint: str, root: str, *, remember: bool) -> bool:
    """Return whether the folder still holds the model that had this fingerprint."""
    if format_1.is_sampled(fingerprint):
        return format_1.sample_model(folder) == fingerprint
    return of_model(folder, root, remember=remember) == fingerprint


def record_model(run: Run) -> None:
    """Record the fingerprint of a run's saved model, so that a later change to it is noticed."""
    if run.model_dir.is_dir():
        files.write_json(run.dir / _RECORD, of_model(run.model_dir, str(run.root.dir), remember=True))


def recorded_model(run: Run) -> str | None:
    return files.read_json(run.dir / _RECORD)


def _matching(folder: Path, patterns: Iterable[str]) -> set[Path]:
    found = (path for pattern in patterns for path in folder.glob(pattern))
    # Hidden files are not staged.
    return {path for path in found if not path.name.startswith(".") and not os.path.isdir(path)}  # noqa: PTH112


def _of_file(path: Path, root: str, remember: bool) -> str:
    """Hash one file. One that cannot be read gets a fixed value, and the model check reports it."""
    try:
        if not path.is_file():
            return "missing"
        if path.name in _REWRITTEN and isinstance(settings := files.read_json(path), dict):
            # Where an adapter's base lies changes no result.
            return json.dumps(settings | {"base_model_name_or_path": None}, sort_keys=True)
        key = ("xxh3_128", str(path.resolve()))
        return findings.file_digest(path, xxhash.xxh3_128, key, root, remember, _WORTH_REMEMBERING_BYTES)
    except OSError:
        return "unreadable"

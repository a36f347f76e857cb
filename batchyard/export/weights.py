"""Write a model's full weights and its tokenizer, so that Transformers loads them without PEFT."""

from pathlib import Path
from typing import Any

import torch
import transformers

from batchyard.export.subject import Subject
from batchyard.hpc_tech.devices import DTYPES
from batchyard.models.ancestry import record_maker
from batchyard.models.loading import keep_published_settings, load_merged, load_model
from batchyard.runs import files

_TOKENS = ("bos_token_id", "eos_token_id", "pad_token_id")


def write_model(subject: Subject, folder: Path, precision: str) -> Any:
    """Write the weights, with any adapter merged in, and the tokenizer. Return the tokenizer."""
    source = subject.source.open()
    if source.base:
        model = load_merged(source, DTYPES[precision])
    else:
        model = load_model(source, torch.device("cpu"), DTYPES[precision], quantization=source.saved_quantization)
    tokenizer = source.load_tokenizer()
    if subject.last.data.task == "translation":
        # Drop the base model's sampling and penalties, since the translations were scored without them.
        tokens = {name: getattr(model.generation_config, name) for name in _TOKENS}
        model.generation_config = transformers.GenerationConfig(**tokens)
    # Training turns the KV cache off.
    model.config.use_cache = model.generation_config.use_cache = True
    keep_published_settings(model.generation_config)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    files.follow_umask(folder)
    record_maker(folder, subject.run)
    for path in folder.glob("*config.json"):
        if (public := _without_paths(config := files.read_json(path))) != config:
            files.write_json(path, public)
    return tokenizer


def _without_paths(config: Any) -> Any:
    """Return a config without the absolute paths that it, or any part of it, was loaded from."""
    if not isinstance(config, dict):
        return config
    path_keys = {key for key in config if key.endswith(("_path", "_file", "_dir")) and str(config[key]).startswith("/")}
    return {key: _without_paths(value) for key, value in config.items() if key not in path_keys}

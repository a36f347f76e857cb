"""Find a model's files from a Hub id, a folder or a run's id, without the network."""

import functools
import hashlib
import os
import re
from pathlib import Path

from batchyard.runs import files
from batchyard.runs.folder import Root, Run
from batchyard.spec.spec import PlannedSpec
from batchyard.spec.storage import load_spec

_CONFIGS = ("config.json", "adapter_config.json")
_SAMPLE_BYTES = 1 << 16


def source_run(name: str, root: Root) -> Run | None:
    run = root.run(name)
    return run if "/" not in name and os.path.isdir(run.dir) else None  # noqa: PTH112


def as_trained(run_id: str, spec: PlannedSpec, root: Root) -> tuple[str, PlannedSpec]:
    """For a merged or quantized copy, the run that it was made from; for any other run, that run."""
    while spec.action.name == "prepare" and (earlier := source_run(str(spec.model.name), root)):
        run_id, spec = earlier.id, load_spec(earlier.spec_file)
    return run_id, spec


def local_folder(name: str, root: Root, revision: str | None = None) -> Path | None:
    """None for a Hub model that has not been downloaded."""
    if Path(name).is_absolute():
        return Path(name)
    if run := source_run(name, root):
        return run.model_dir
    return _in_hub_cache(name, revision)


def _in_hub_cache(name: str, revision: str | None) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    try:
        found = [try_to_load_from_cache(name, config, revision=revision) for config in _CONFIGS]
    except ValueError:
        return None
    return next((Path(path).parent for path in found if isinstance(path, str)), None)


def adapter_base(folder: Path | None) -> str | None:
    config = files.read_json(folder / "adapter_config.json") if folder else None
    return config.get("base_model_name_or_path") if config else None


def base_here(folder: Path | None) -> str | None:
    """Name an adapter's base, also where the root that holds them both has been moved."""
    base = adapter_base(folder)
    inside = re.search(r".*/(runs/[^/]+/.+|staged/inputs/.+)", base or "")
    if folder and base and inside and not Path(base).exists():
        return next((str(found) for root in folder.parents if (found := root / inside[1]).is_dir()), base)
    return base


def weight_files(folder: Path) -> list[Path]:
    """Every shard that the folder should hold, whether it is there or not."""
    for name in ("model.safetensors", "adapter_model.safetensors", "pytorch_model.bin", "adapter_model.bin"):
        if index := files.read_json(folder / f"{name}.index.json"):
            return [folder / shard for shard in sorted(set(index["weight_map"].values()))]
        if (folder / name).exists():
            return [folder / name]
    return []


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).exists() for name in ("tokenizer.json", "tokenizer.model", "spiece.model", "vocab.json"))


def is_whole(folder: Path | None) -> bool:
    weights = weight_files(folder) if folder else []
    return bool(folder and weights and all(path.exists() for path in weights) and has_tokenizer(folder))


def fingerprint(folder: Path) -> str:
    """Changes when a model is retrained in place. Weights are sampled, since reading them all takes minutes."""
    paths = [
        path
        for path in (*sorted(folder.glob("*.json")), *sorted(folder.glob("*.jinja")), *weight_files(folder))
        if path.is_file()
    ]
    return _fingerprint(tuple((path, path.stat().st_size, path.stat().st_mtime_ns) for path in paths))


@functools.cache
def _fingerprint(stamped: tuple[tuple[Path, int, int], ...]) -> str:
    digest = hashlib.sha256()
    for path, size, _ in stamped:
        digest.update(f"{path.name} {size}".encode())
        with path.open("rb") as file:
            for offset in range(0, size, max(_SAMPLE_BYTES, size // 64)):
                file.seek(offset)
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()[:16]

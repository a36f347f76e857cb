"""Find a model's files from a Hub id, a folder or a run's id, without the network."""

import os
import re
from pathlib import Path

from batchyard.runs import files
from batchyard.runs.folder import ENDS_LIKE_A_RUN, Root, Run
from batchyard.spec.model import split_step
from batchyard.spec.spec import PlannedSpec
from batchyard.spec.storage import load_spec

# A repository has one of these, whether it holds a model, an adapter or only a tokenizer.
CONFIGS = ("config.json", "adapter_config.json", "tokenizer_config.json")


def is_hub_id(name: str) -> bool:
    is_run = "/" not in name and ENDS_LIKE_A_RUN.search(name)
    return bool(re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name)) and not is_run and not os.path.isdir(name)  # noqa: PTH112


def is_commit(revision: str | None) -> bool:
    return bool(re.fullmatch(r"[0-9a-f]{40}", revision or ""))


def source_run(name: str, root: Root) -> Run | None:
    """Return the run that an id or `RUN@STEP` names, if it is there."""
    run = root.run(split_step(name)[0])
    return run if "/" not in name and os.path.isdir(run.dir) else None  # noqa: PTH112


def model_maker(spec: PlannedSpec, root: Root) -> PlannedSpec | None:
    """Return the spec of the run that `model.name` is the id of, whether it is there yet or not."""
    if earlier := spec.awaited.get(spec.model.run_name):
        return earlier
    return load_spec(run.spec_file) if (run := source_run(str(spec.model.name), root)) else None


def as_trained(run_id: str, spec: PlannedSpec, root: Root) -> tuple[str, PlannedSpec]:
    """Return the id and spec of the run that a merged or quantized copy was made from, or else of the run itself."""
    while spec.action.copies and (earlier := model_maker(spec, root)):
        run_id, spec = spec.model.run_name, earlier
    return run_id, spec


def local_folder(name: str, root: Root, revision: str | None = None) -> Path | None:
    """Return a model's folder on this machine, or None for a Hub model that has not been downloaded."""
    if Path(name).is_absolute():
        return Path(name)
    if run := source_run(name, root):
        return run.model_at(split_step(name)[1])
    return _in_hub_cache(name, revision)


def _in_hub_cache(name: str, revision: str | None) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    try:
        found = [try_to_load_from_cache(name, config, revision=revision) for config in CONFIGS]
    except ValueError:
        return None
    return next((Path(path).parent for path in found if isinstance(path, str)), None)


def adapter_base(folder: Path | None) -> str | None:
    config = files.read_json(folder / "adapter_config.json") if folder else None
    return config.get("base_model_name_or_path") if config else None


def base_here(folder: Path | None) -> str | None:
    """Return the name of an adapter's base, even if the root that holds them both has been moved."""
    base = adapter_base(folder)
    inside = re.search(r".*/(runs/[^/]+/.+|staged/inputs/.+)", base or "")
    if folder and base and inside and not Path(base).exists():
        return next((str(found) for root in folder.parents if (found := root / inside[1]).is_dir()), base)
    return base


def weight_files(folder: Path) -> list[Path]:
    """Return every weight file that the folder should hold, whether it is there or not."""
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


def is_downloaded(folder: Path | None) -> bool:
    """Return whether a folder has all the weights and a tokenizer. An adapter may leave the tokenizer to its base."""
    return is_whole(folder) or bool(folder and adapter_base(folder) and weight_files(folder))

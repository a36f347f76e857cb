"""Read Parquet files, `save_to_disk` folders and Hub datasets. Their libraries are optional, and slow to import."""

import contextlib
import importlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from batchyard.data_tools.readers import hub_subsets
from batchyard.data_tools.readers.reading import SPLITS, Reading, Records
from batchyard.spec.errors import RunError, nearest
from batchyard.spec.memo import remembered

_BATCH = 1024


def _library(name: str, needed_for: object) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise RunError(f"reading {needed_for} needs {name}. Install it with: pip install '.[data]'") from None


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__


def _records(batches: Iterable[Any], total: int, reading: Reading) -> Records:
    count = 0
    reading.follow(lambda: count / max(total, 1))
    for batch in batches:
        records = batch.to_pylist()
        padded = [field.name for field in batch.schema if "struct<" in str(field.type) and field.name != "translation"]
        for name in padded if reading.format_version > 1 else ():
            for record in records:
                record[name] = _without_nulls(record[name])
        count += batch.num_rows
        yield from enumerate(records, count - batch.num_rows + 1)


def _without_nulls(value: Any) -> Any:
    """Remove the keys whose value is null, at any depth.

    Arrow gives each object in a column the keys of all the others, so a tool call would have every tool's arguments.
    """
    if isinstance(value, dict):
        return {key: _without_nulls(inner) for key, inner in value.items() if inner is not None}
    return [_without_nulls(inner) for inner in value] if isinstance(value, list) else value


def parquet_records(path: Path, reading: Reading) -> Records:
    parquet = _library("pyarrow.parquet", path)
    with reading.open(path) as file:
        try:
            table = parquet.ParquetFile(file, pre_buffer=False)
            yield from _records(table.iter_batches(_BATCH, use_threads=False), table.metadata.num_rows, reading)
        except ValueError as error:
            raise RunError(f"{path} is not a whole Parquet file: {_first_line(error)}.") from None


def is_saved_dataset(folder: Path) -> bool:
    return (folder / "dataset_dict.json").is_file() or (folder / "state.json").is_file()


def saved_dataset(folder: Path) -> Any:
    datasets = _library("datasets", folder)
    try:
        return datasets.load_from_disk(str(folder))
    except (OSError, ValueError, KeyError, IndexError) as error:
        raise RunError(f"{folder} is not a whole save_to_disk folder: {_first_line(error)}.") from None


@remembered
def would_download(name: str) -> bool:
    """Tell whether a dataset is on the Hub and not yet in the cache.

    If the Hub does not confirm the id this is False, so that reading it gives the usual refusal.
    """
    from huggingface_hub import constants, repo_exists

    if Path(constants.HF_HUB_CACHE, f"datasets--{name.replace('/', '--')}").is_dir():
        return False
    try:
        return repo_exists(name, repo_type="dataset")
    except Exception:
        return False


def hub_dataset(name: str, subset: str | None) -> Any:
    """Load a dataset from the Hub. It stays in Hugging Face's cache, where a job without a network finds it."""
    if isinstance(found := _ask_hub(name, subset), Exception):
        fix = "Check the path, or the id and data.subset; a gated dataset needs `hf auth login`."
        raise RunError(f"{name} is not a file, and cannot be loaded from the Hub ({_first_line(found)}). {fix}")
    return found


@remembered
def _ask_hub(name: str, subset: str | None) -> Any:
    """Return the loaded dataset or the exception, so that a failure is cached too: it may have taken a timeout."""
    datasets = _library("datasets", name)
    try:
        return datasets.load_dataset(name, subset)
    except Exception as error:
        # Offline, `datasets` does not look at what `hf download` fetched.
        with contextlib.suppress(Exception):
            return _from_snapshot(datasets, name, subset)
        return error


def cached_snapshot(name: str, subset: str | None, revision: str | None = None) -> tuple[str, Any]:
    """Return a repository's folder in the Hub's cache, which may hold only this subset, and the subset's files."""
    from huggingface_hub import snapshot_download, try_to_load_from_cache

    card = try_to_load_from_cache(name, hub_subsets.CARD, repo_type="dataset", revision=revision)
    subsets = hub_subsets.subsets_in(Path(card)) if isinstance(card, str) else {}
    files = hub_subsets.own_files(subsets, subset) if subset else None
    patterns = hub_subsets.download_patterns(files) if files else None
    options: dict[str, Any] = {"revision": revision, "local_files_only": True, "allow_patterns": patterns}
    return snapshot_download(name, repo_type="dataset", **options), files


def _from_snapshot(datasets: Any, name: str, subset: str | None) -> Any:
    folder, files = cached_snapshot(name, subset)
    # Unless it is given the files, `datasets` looks for those of the card's first subset.
    return datasets.load_dataset(folder, subset, data_files=files)


def dataset_records(dataset: Any, name: str, reading: Reading) -> Records:
    if isinstance(dataset, dict):
        given = reading.source.split
        usual = (*SPLITS[reading.purpose], *(dataset if len(dataset) == 1 else ()))
        split = given or next((split for split in usual if split in dataset), reading.purpose)
        if split not in dataset:
            raise RunError(f"{name} has no split called {split}. Set data.split. {nearest(split, map(str, dataset))}")
        dataset = dataset[split]
    return _records(dataset.with_format("arrow").iter(_BATCH), len(dataset), reading)

"""Find the files of one subset of a Hub dataset, from the `configs` in its card."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

CARD = "README.md"
_DESCRIPTIONS = (CARD, ".huggingface.yaml", "dataset_infos.json")
_HEADER = re.compile(r"\s*---[ \t]*\n(.*?)\n---", re.S)


def subsets_in(card: Path) -> dict[str, dict[str, Any]]:
    """Return the settings of each subset that a dataset card lists, by the subset's name."""
    try:
        header = _HEADER.match(card.read_text(encoding="utf-8-sig"))
        return {str(entry["config_name"]): entry for entry in yaml.safe_load(header[1])["configs"]} if header else {}
    except (ValueError, LookupError, TypeError, yaml.YAMLError):
        return {}


def own_files(subsets: dict[str, dict[str, Any]], subset: str) -> Any:
    """Return the subset's `data_files`, or None if `datasets` could not read it without the other subsets' files."""
    if subset not in subsets or any(entry.get("data_dir") or not entry.get("data_files") for entry in subsets.values()):
        return None
    files = subsets[subset]["data_files"]
    return None if any("://" in path for path in _paths(files)) else files


def download_patterns(files: Any) -> list[str]:
    """Return the Hub client's patterns that download these `data_files`. In its patterns, * also crosses folders."""
    return [*_DESCRIPTIONS, *(path.removeprefix("./").replace("**/", "*") for path in _paths(files))]


def _paths(files: Any) -> Iterator[str]:
    if isinstance(files, list):
        for entry in files:
            yield from _paths(entry)
    elif isinstance(files, dict):
        yield from _paths(files.get("path", []))
    else:
        yield str(files)

"""Fingerprint the content of a spec's data, whatever its path."""

import hashlib
import os
from pathlib import Path

from batchyard.data_tools import findings, inputs
from batchyard.data_tools.readers import arrow, format_of, selection, shards
from batchyard.runs.files import under
from batchyard.runs.folder import Root
from batchyard.spec.data import DataSpec, SourceSpec
from batchyard.spec.digest import json_digest
from batchyard.spec.errors import RunError
from batchyard.spec.spec import Spec

_WORTH_REMEMBERING_BYTES = 10_000_000


def fingerprint(data: DataSpec, root: str, *, remember: bool = False) -> str:
    def hashed(source: SourceSpec) -> str:
        mark = "not " * (source in data.excluded_sources)
        return mark + " ".join(_hash_input(name, source.subset, root, remember) for name in source.inputs)

    return hashlib.sha256("|".join(map(hashed, data.read_sources)).encode()).hexdigest()[:16]


def folder_fingerprint(spec: Spec, data: DataSpec, root: Root) -> dict[str, str]:
    """Fingerprint the names and content of all files in a line's folder of data, since a script may read any.

    The fingerprint of other data covers only the files that batchyard's readers take.
    """
    folder = Path(data.path) if spec.shell_line and data.path and os.path.isabs(data.path) else None  # noqa: PTH117
    if not (folder and os.path.isdir(folder)) or arrow.is_saved_dataset(folder):  # noqa: PTH112
        return {}
    own = [path for path in under(folder) if path.suffix != ".lock"]
    if root.dir.is_relative_to(folder):
        own = [path for path in own if not path.is_relative_to(root.dir)]
    paths = sorted(path for path in own if path.is_file() and os.access(path, os.R_OK))
    digests = {str(path.relative_to(folder)): _digest_of(path, str(root.dir), not spec.dry_run) for path in paths}
    return {"data_folder": json_digest(digests, 16)}


def _digest_of(path: Path, root: str, remember: bool) -> str:
    """Return a file's SHA-256. With `remember`, that of a large file is cached under the root."""
    return findings.file_digest(path, "sha256", ("sha256", str(path)), root, remember, _WORTH_REMEMBERING_BYTES)


def _hash_input(name: str, subset: str | None, root: str, remember: bool) -> str:
    # A run's id already stands for the content of what it held out.
    if name.startswith(inputs.RUN_PREFIX):
        return name
    try:
        return ",".join(_digest_of(path, root, remember) + role for path, role in _files_of(name, subset, root))
    except (OSError, RunError):
        return f"unreadable {name}"


def _files_of(name: str, subset: str | None, root: str) -> list[tuple[Path, str]]:
    """Return an input's files, each with the part of its name that decides how it is read, such as its suffix."""
    if inputs.is_hub_id(name):
        by_split = arrow.hub_dataset(name, subset).cache_files
        files = [Path(file["filename"]) for split in sorted(by_split) for file in by_split[split]]
        return [(file, format_of(file)) for file in files]
    path = inputs.file_of(name, root)
    if arrow.is_saved_dataset(path):
        # `datasets` leaves what it computes from a dataset in that dataset's folder.
        return [(file, "") for file in sorted(path.rglob("*.arrow")) if not file.name.startswith("cache-")]
    if not (anchor := shards.anchor_of(path)).is_dir():
        return [(anchor, format_of(path) if path == anchor else f"/{path.relative_to(anchor)}")]
    if not (files := [file for file in shards.on_disk(path) if not shards.is_note(file)]):
        raise FileNotFoundError(path)
    return [(file, shards.kind_of(file) + selection.split_of(file, path)) for file in files]

"""A fingerprint of the data's content, wherever it lies."""

import functools
import hashlib
from pathlib import Path

from batchyard.data_tools import findings, inputs, waiting
from batchyard.data_tools.readers import arrow, format_of
from batchyard.spec.data import DataSpec, SourceSpec
from batchyard.spec.errors import RunError

_WORTH_REMEMBERING_BYTES = 10_000_000


def fingerprint(data: DataSpec, root: str, *, remember: bool = False) -> str:
    def hashed(source: SourceSpec) -> str:
        mark = "not " * (source in data.excluded_sources)
        return mark + " ".join(_hash_input(name, source.subset, root, remember) for name in source.inputs)

    return hashlib.sha256("|".join(map(hashed, data.read_sources)).encode()).hexdigest()[:16]


def _hash_input(name: str, subset: str | None, root: str, remember: bool) -> str:
    # A run's id already stands for the content of what it held out.
    if name.startswith(inputs.RUN_PREFIX):
        return name
    try:
        # The same bytes under another suffix are other examples.
        paths = _files_of(name, subset, root)
        return ",".join(_hash_file(path, _stamp(path), root, remember) + format_of(path) for path in paths)
    except (OSError, RunError):
        return f"unreadable {name}"


def _files_of(name: str, subset: str | None, root: str) -> list[Path]:
    if inputs.is_hub_id(name):
        by_split = arrow.hub_dataset(name, subset).cache_files
        return [Path(file["filename"]) for split in sorted(by_split) for file in by_split[split]]
    path = inputs.file_of(name, root)
    if not arrow.is_saved_dataset(path):
        return [path]
    # `datasets` leaves what it computes from a dataset in that dataset's folder.
    return sorted(file for file in path.rglob("*.arrow") if not file.name.startswith("cache-"))


def _stamp(path: Path) -> tuple[int, ...]:
    """The change time shows an edit also where the modification time was put back."""
    status = path.stat()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


@functools.cache
def _hash_file(path: Path, stamp: tuple[int, ...], root: str, remember: bool) -> str:
    key, is_large = ["sha256", str(path), stamp], (size := stamp[0]) >= _WORTH_REMEMBERING_BYTES
    if is_large and (known := findings.recall(key, root)):
        return str(known)
    if not path.is_file():
        raise OSError("a pipe could be read only once")
    with path.open("rb") as file, waiting.shown(f"Fingerprinting {path.name}", lambda: file.tell() / (size or 1)):
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    if is_large and remember:
        findings.remember(key, root, digest)
    return digest

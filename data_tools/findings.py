"""Cache the results of slow checks under ROOT/cache/checked."""

import contextlib
import hashlib
from pathlib import Path
from typing import Any

from batchyard.data_tools import waiting
from batchyard.runs import files
from batchyard.runs.folder import Root
from batchyard.spec.digest import json_digest
from batchyard.spec.memo import remembered

# Part of every key. Raise it when a finding changes its form.
_VERSION = 5


def _file(key: Any, root: str) -> Path:
    return Root(Path(root)).cache_dir / "checked" / f"{json_digest([_VERSION, key], 24)}.json"


def recall(key: Any, root: str) -> Any:
    with contextlib.suppress(OSError):
        return files.read_json(_file(key, root))


def remember(key: Any, root: str, value: Any) -> None:
    """Cache a JSON value. Errors are ignored, since another check reports a root that cannot be written."""
    with contextlib.suppress(OSError):
        (path := _file(key, root)).parent.mkdir(parents=True, exist_ok=True)
        files.write_json(path, value)


def file_digest(path: Path, algorithm: Any, key: tuple[str, str], root: str, keep: bool, least_bytes: int) -> str:
    """Hash a file, unless it is unchanged since it was last hashed. With `keep`, a large file's hash is cached."""
    status = path.stat()
    # The change time shows an edit even if the modification time was put back.
    stamp = (status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    return _file_digest(path, algorithm, (*key, stamp), root, keep, least_bytes)


@remembered
def _file_digest(path: Path, algorithm: Any, key: Any, root: str, keep: bool, least_bytes: int) -> str:
    is_large = (size := path.stat().st_size) >= least_bytes
    if is_large and (known := recall(key, root)):
        return str(known)
    if not path.is_file():
        raise OSError("a pipe could be read only once")
    with path.open("rb") as file, waiting.shown(f"Fingerprinting {path.name}", lambda: file.tell() / (size or 1)):
        digest = hashlib.file_digest(file, algorithm).hexdigest()
    if is_large and keep:
        remember(key, root, digest)
    return digest

"""Find the files behind a data key, and fingerprint them.

Besides paths, `sample:NAME` is a corpus shipped with batchyard, and `run:ID` is the pairs that a run held out.
"""

import functools
import hashlib
from pathlib import Path

from batchyard.runs.folder import Root
from batchyard.spec.data import DataSpec

SAMPLES_DIR = Path(__file__).parent / "samples"
SAMPLE_PREFIX, RUN_PREFIX = "sample:", "run:"


def sample_names() -> dict[str, Path]:
    return {SAMPLE_PREFIX + path.stem: path for path in SAMPLES_DIR.iterdir() if path.suffix in (".tsv", ".txt")}


def is_path(name: str) -> bool:
    return not name.startswith((SAMPLE_PREFIX, RUN_PREFIX))


def file_of(name: str, root: str) -> Path:
    if name.startswith(RUN_PREFIX):
        return Root(Path(root)).run(name.removeprefix(RUN_PREFIX)).validation_file
    return Path(name) if is_path(name) else sample_names().get(name, SAMPLES_DIR / name)


def fingerprint(data: DataSpec, root: str) -> str:
    """Of the content, wherever it lies. A run's id already stands for the content of what it held out."""
    parts = [
        " ".join(name if name.startswith(RUN_PREFIX) else _content_hash(name, root) for name in names)
        for names in (data.inputs, data.validation_inputs)
    ]
    return hashlib.sha256("|".join(parts).encode()).hexdigest()[:16]


def _content_hash(name: str, root: str) -> str:
    path = file_of(name, root)
    try:
        status = path.stat()
        return _hash_file(path, status.st_size, status.st_mtime_ns)
    except OSError:
        return f"unreadable {name}"


@functools.cache
def _hash_file(path: Path, size: int, modified_ns: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()

"""Estimate a corpus's size, and decide whether a submission reads only a sample of it."""

import contextlib
import itertools
from pathlib import Path

from batchyard.data_tools import inputs
from batchyard.data_tools.mixture import Mixture
from batchyard.data_tools.readers import Reading, archives, arrow, compression, read_examples, shards
from batchyard.spec.data import DataSpec, SourceSpec
from batchyard.spec.errors import RunError
from batchyard.spec.memo import remembered

# Short pairs are the slowest to read, and this many bytes of them take well under a login node's limit.
LARGE_BYTES = 200_000_000
# About how much text grows when it is unpacked.
_UNPACKED = 4
_FIRST_EXAMPLES = 100


def is_large(data: DataSpec, root: str) -> bool:
    """Return whether a pass over the training data would read more than a login node should."""
    # A sweep's points share the answer, which may take listing thousands of shards.
    return not data.random_examples and _is_large(data.model_dump_json(exclude={"max_length"}), root)


@remembered
def _is_large(data_json: str, root: str) -> bool:
    data = DataSpec.model_validate_json(data_json)
    parts = zip(data.all_sources, Mixture(data).parts.values(), strict=False)
    return sum(bytes_read(source, part, root) for source, part in parts) > LARGE_BYTES


def bytes_read(source: SourceSpec, data: DataSpec, root: str) -> int:
    """Estimate the bytes of text that a pass over one source reads. They are 0 if it cannot be read."""
    with contextlib.suppress(OSError, RunError):
        size = sum(_text_bytes(name, source.subset, root) for name in source.inputs)
        # Line-aligned files are counted to their end, and `top` ranks all.
        if data.max_examples and size > LARGE_BYTES and source.path and not source.top:
            first = read_examples(Reading(source, data, root, counts_lines=False))
            sizes = [example.size for example in itertools.islice(first, _FIRST_EXAMPLES)]
            return min(size, data.max_examples * sum(sizes) // max(len(sizes), 1))
        return size
    return 0


def stored_bytes(file: Path) -> int:
    """Return the size of a file, also of one inside an archive."""
    anchor = shards.anchor_of(file)
    member = (archives.members(anchor) or {}).get(file) if anchor != file else None
    return archives.size_of(member) if member else file.stat().st_size


def _text_bytes(name: str, subset: str | None, root: str) -> int:
    if inputs.is_hub_id(name):
        by_split = arrow.hub_dataset(name, subset).cache_files
        files = [Path(file["filename"]) for split in by_split.values() for file in split]
    elif arrow.is_saved_dataset(path := inputs.file_of(name, root)):
        files = list(path.rglob("*.arrow"))
    else:
        files = shards.files_of(path)
    return sum(stored_bytes(file) * (_UNPACKED if _is_packed(file) else 1) for file in files)


def _is_packed(file: Path) -> bool:
    return file.suffix.lower() == ".parquet" or bool(compression.SUFFIX.search(file.name.lower()))

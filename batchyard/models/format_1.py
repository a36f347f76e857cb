"""Model fingerprints for runs of format 1, which sampled the files and recorded no base folder in adapters."""

import contextlib
import hashlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from batchyard.models import locate
from batchyard.runs.folder import Run
from batchyard.spec.errors import Refused
from batchyard.spec.memo import remembered
from batchyard.spec.storage import load_spec

_DIGITS, _SAMPLE_BYTES, _SAMPLE_RECORDS = 16, 1 << 16, 1024


def is_sampled(fingerprint: str) -> bool:
    return len(fingerprint) == _DIGITS


def sample_model(folder: Path) -> str:
    digest = hashlib.sha256()
    for path in (*sorted(folder.glob("*.json")), *sorted(folder.glob("*.jinja")), *locate.weight_files(folder)):
        with contextlib.suppress(OSError), path.open("rb") as file:
            digest.update(f"{path.name} {(size := path.stat().st_size)}".encode())
            for offset in range(0, size, max(_SAMPLE_BYTES, size // 64)):
                file.seek(offset)
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()[:_DIGITS]


def sample_arrays(arrays: Iterable[Any]) -> str:
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(str(array.shape).encode())
        digest.update(array[:_SAMPLE_RECORDS].tobytes() + array[-_SAMPLE_RECORDS:].tobytes())
    return digest.hexdigest()[:_DIGITS]


@remembered
def base_fingerprint(adapter: Path) -> str | None:
    """Return the fingerprint of an adapter's base, from the spec of the run that first trained the adapter."""
    run = Run(adapter.parent.parent if adapter.parent.name == "checkpoints" else adapter.parent)
    try:
        spec = load_spec(run.spec_file)
    except (Refused, OSError):
        return None
    start = locate.local_folder(str(spec.model.name), run.root, spec.model.revision)
    if start and start != adapter and locate.adapter_base(start):
        return base_fingerprint(start)
    return spec.fingerprints.get("model") if spec.model.name == locate.adapter_base(adapter) else None

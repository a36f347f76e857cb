"""Cache the results of slow checks under ROOT/cache/checked."""

import contextlib
from pathlib import Path
from typing import Any

from batchyard.runs import files
from batchyard.runs.folder import Root
from batchyard.spec.digest import json_digest

# Part of every key. Raise it when a finding changes its form.
_VERSION = 4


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

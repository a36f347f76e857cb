"""Name a value by its content."""

import hashlib
import json
from typing import Any


def json_digest(value: Any, length: int) -> str:
    """Return the first `length` hex digits of the SHA-256 of a JSON value, whatever the order of its keys.

    Run ids and stored fingerprints are made with it, so its result must never change.
    """
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:length]

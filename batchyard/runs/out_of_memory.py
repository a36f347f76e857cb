"""Recognize an out-of-memory error by its message."""

import re

_MESSAGES = re.compile(r"OutOfMemoryError|^MemoryError|out of memory|can't allocate memory", re.M)


def is_out_of_memory(text: str) -> bool:
    """Return whether an exception's text, a program's output or a recorded reason tells of a lack of memory."""
    return bool(_MESSAGES.search(text))

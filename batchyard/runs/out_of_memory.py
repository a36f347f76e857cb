"""Tell a lack of memory by its words."""

import re

_MESSAGES = re.compile(r"OutOfMemoryError|^MemoryError|out of memory|can't allocate memory", re.M)


def is_out_of_memory(text: str) -> bool:
    """Of an exception's text, a program's output, or the reason that was recorded for either."""
    return bool(_MESSAGES.search(text))

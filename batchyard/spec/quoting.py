"""Write values in Hydra's override grammar, so that KEY=VALUE reads them back unchanged."""

import re
from typing import Any

from hydra.core.override_parser.types import Quote, QuotedString

# Text that Hydra takes for no number or constant, such as a name, a path or `4bit`.
_BARE_TEXT = re.compile(r"(?!(null|true|false|inf|nan)\Z)([A-Z/]|\d+[A-DF-Z])[\w./@:+-]*", re.I | re.A)


def quoted(text: str) -> str:
    """Put text in quotes, so that it stays one value even if it has commas or looks like a number."""
    return QuotedString(text, Quote.double).with_quotes()


def override_value(value: Any) -> str:
    """Write a number, text, list or dict as an override's value, with quotes only where they are needed."""
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{override_value(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ",".join(map(override_value, value)) + "]"
    if isinstance(value, str):
        return value if _BARE_TEXT.fullmatch(value) else quoted(value)
    return "null" if value is None else str(value).lower()

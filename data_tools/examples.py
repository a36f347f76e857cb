"""The example that every reader yields."""

import json
from typing import Any, NamedTuple


class Example(NamedTuple):
    """One example: the model is given `source` and should write `target`. Running text has only a target."""

    source: str
    target: str
    # Whether it is translated from data.target_lang into data.source_lang.
    backward: bool = False
    # A conversation's (role, content) turns. `source` and `target` are then the last user's and assistant's.
    messages: tuple[tuple[str, str], ...] = ()
    held_out: bool = False
    # The name of its source, where there are several.
    origin: str = ""
    # As JSON: a conversation's tools and template variables, and what each turn has besides its role and content.
    details: str = ""
    # In a preference pair, `target` is the chosen reply, and this is the same example with the rejected reply.
    rejected: "Example | None" = None
    # A preference pair's reference translation, if it has one. Nothing may be scored against the chosen reply.
    reference: str = ""

    @property
    def size(self) -> int:
        """The size of all its text, in bytes of UTF-8."""
        text = "".join(content for _, content in self.messages) if self.messages else self.source + self.target
        return len((text + self.details).encode()) + (self.rejected.size if self.rejected else 0)

    def conversation(self) -> tuple[list[dict[str, Any]], list[Any] | None]:
        """Return its messages and its tools, as a chat template takes them."""
        details = json.loads(self.details) if self.details else {"turns": [{}] * len(self.messages), "tools": None}
        turns = zip(self.messages, details["turns"], strict=True)
        return [{"role": role, "content": content, **extras} for (role, content), extras in turns], details["tools"]

    def template_inputs(self) -> tuple[list[Any] | None, dict[str, Any]]:
        """Return a conversation's tools, and its own variables for the chat template."""
        details = json.loads(self.details) if self.details else {}
        return details.get("tools"), details.get("variables", {})

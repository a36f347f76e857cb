"""What every reader makes of a file."""

import json
from typing import Any, NamedTuple


class Example(NamedTuple):
    """`source` is what the model is given, and `target` what it should write. Running text has only a target."""

    source: str
    target: str
    # Translated from data.target_lang into data.source_lang.
    backward: bool = False
    # A conversation's (role, content) turns. `source` and `target` are then the last user's and assistant's.
    messages: tuple[tuple[str, str], ...] = ()
    held_out: bool = False
    # The name of its source, where there are several.
    origin: str = ""
    # As JSON: a conversation's tools and template variables, and what each turn has besides its role and content.
    details: str = ""
    # Of a preference pair, whose `target` is the chosen reply: the same example with the rejected reply.
    rejected: "Example | None" = None
    # Of a preference pair: the reference translation, if it has one. Nothing may be scored against the chosen reply.
    reference: str = ""

    @property
    def size(self) -> int:
        """In bytes of UTF-8."""
        text = "".join(content for _, content in self.messages) if self.messages else self.source + self.target
        return len((text + self.details).encode()) + (self.rejected.size if self.rejected else 0)

    def conversation(self) -> tuple[list[dict[str, Any]], list[Any] | None]:
        """Give its messages and its tools, as a chat template takes them."""
        details = json.loads(self.details) if self.details else {"turns": [{}] * len(self.messages), "tools": None}
        turns = zip(self.messages, details["turns"], strict=True)
        return [{"role": role, "content": content, **extras} for (role, content), extras in turns], details["tools"]

    def template_inputs(self) -> tuple[list[Any] | None, dict[str, Any]]:
        """Give a conversation's tools, and its own variables for the chat template."""
        details = json.loads(self.details) if self.details else {}
        return details.get("tools"), details.get("variables", {})

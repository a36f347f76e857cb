"""The server to measure, and the load to put on it."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from batchyard.spec.section import Count, Duration, Text
from batchyard.spec.settings import Settings


def _listed(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


class ServingSpec(Settings):
    FILES = ("prompts",)
    FINGERPRINTED = {"prompts": "prompts"}

    engine: Literal["transformers", "vllm", "tgi"] = "transformers"
    """The server to start, and the protocol that it speaks."""
    url: Text | None = None
    """A server that is already running. Without it, the job starts one."""
    program: Annotated[list[Text], Field(min_length=1)] | None = None
    """The words that start the engine, where they are not its usual ones."""
    arguments: list[str] = []
    """More of the engine's options. They replace batchyard's of the same name."""
    max_length: Count | None = None
    """Tokens of context. Unset, the engine's."""
    start_timeout: Duration | None = None
    """Unset, 20m for a server that the job starts and 1m for one at `url`."""

    prompts: Text | None = None
    """A text file with one a line, or JSON or JSONL. Unset, 16 model-written ones."""
    chat: bool | None = None
    """Send a prompt as a user's message. Unset, whether the model has a chat template."""
    max_new_tokens: Count = 128
    """A reply may end sooner."""
    concurrency: Annotated[list[Count], Field(min_length=1), BeforeValidator(_listed)] = [1, 4]
    """How many requests are under way at once. All are measured on one server."""
    requests: Count = 16
    """At each concurrency, in each repeat."""
    repeats: Count = 3
    """Rounds at each concurrency."""
    request_timeout: Duration = "5m"
    """A longer request counts as failed."""

    def needed_extras(self) -> set[str]:
        return {"transformers-serve"} if self.engine == "transformers" and not self.url else set()

    def loads_model(self) -> bool:
        return not self.url

"""The `serving` section of a spec: the server to measure, and the load to put on it."""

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
    """The address of a server that is already running. Without it, the job starts one."""
    program: Annotated[list[Text], Field(min_length=1)] | None = None
    """The command that starts the engine, as a list, if it is not the usual one."""
    arguments: list[str] = []
    """More options for the engine. Each replaces batchyard's option of the same name."""
    max_length: Count | None = None
    """The context length in tokens. By default, the engine chooses it."""
    start_timeout: Duration | None = None
    """How long to wait for a healthy server. By default 20m if the job starts it, and 1m for one at `url`."""

    prompts: Text | None = None
    """A text file with one prompt a line, or a JSON or JSONL file. By default, 16 model-written prompts."""
    chat: bool | None = None
    """Send each prompt as a user's chat message. By default, this is on unless the model has no chat template."""
    max_new_tokens: Count = 128
    """The most tokens in a reply."""
    concurrency: Annotated[list[Count], Field(min_length=1), BeforeValidator(_listed)] = [1, 4]
    """How many requests are under way at once. Each value is measured in turn, on the same server."""
    requests: Count = 16
    """How many requests are sent in each round."""
    repeats: Count = 3
    """How many rounds are measured at each concurrency."""
    request_timeout: Duration = "5m"
    """A request that takes longer than this counts as failed."""

    def needed_extras(self) -> set[str]:
        return {"transformers-serve"} if self.engine == "transformers" and not self.url else set()

    def loads_model(self) -> bool:
        return not self.url

"""Build the requests for each server API, and parse the events of its streamed replies."""

from dataclasses import dataclass
from typing import Any

# The environment variable whose value is sent as a bearer token.
KEY_VARIABLE = "SERVING_API_KEY"


@dataclass(frozen=True)
class Event:
    """One event of a streamed reply."""

    # Empty in an event that holds only the role, the usage or the end.
    text: str = ""
    finish_reason: str | None = None
    # The server's count of the tokens in the whole reply.
    tokens: int | None = None


@dataclass(frozen=True)
class Protocol:
    """OpenAI's chat completions or completions API. Decoding is greedy, so that every repeat does the same work."""

    model: str
    max_new_tokens: int
    chat: bool

    @property
    def path(self) -> str:
        return "/v1/chat/completions" if self.chat else "/v1/completions"

    def request(self, prompt: str) -> dict[str, Any]:
        content = {"messages": [{"role": "user", "content": prompt}]} if self.chat else {"prompt": prompt}
        streaming = {"stream": True, "stream_options": {"include_usage": True}}
        return {"model": self.model, **content, "max_tokens": self.max_new_tokens, "temperature": 0, **streaming}

    def read(self, event: dict[str, Any]) -> Event:
        choice = (event.get("choices") or [{}])[0]
        delta = choice.get("delta") or {}
        text = choice.get("text") or delta.get("content") or delta.get("reasoning_content") or delta.get("reasoning")
        return Event(text or "", choice.get("finish_reason"), (event.get("usage") or {}).get("completion_tokens"))


class TgiGeneration(Protocol):
    """TGI's own API for plain text, which is used because TGI's streamed completions have no token count."""

    @property
    def path(self) -> str:
        return "/generate_stream"

    def request(self, prompt: str) -> dict[str, Any]:
        parameters = {"max_new_tokens": self.max_new_tokens, "do_sample": False, "details": True}
        return {"inputs": prompt, "parameters": parameters}

    def read(self, event: dict[str, Any]) -> Event:
        token, details = event["token"], event.get("details") or {}
        text = "" if token["special"] else token["text"]
        return Event(text, details.get("finish_reason"), details.get("generated_tokens"))

"""Apply a model's chat template, after converting the turns to the form that it takes."""

import datetime
import functools
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from batchyard.spec.errors import RunError

# Llama 3's chat template writes today's date, which would make a prompt differ from one day to the next.
_TODAY, _FIXED_DATE = re.compile(r"""strftime_now\((["'])(.*?)\1\)"""), datetime.date(2024, 7, 26)
# Probe texts, which no template writes by itself. They show what a template does with a turn.
ASK, REPLY, REASONING = "Xask", "Xreply", "Xwhy"

Message = dict[str, Any]
Tools = list[Any] | None


class Settings(NamedTuple):
    """What a template is given beside the turns."""

    tools: Tools = None
    thinks: bool = False
    # A record's own variables for the template.
    variables: Mapping[str, Any] = {}


def exchange(ask: str, reply: str, **more: Any) -> list[Message]:
    return [{"role": "user", "content": ask}, {"role": "assistant", "content": reply, **more}]


@functools.lru_cache(maxsize=8)
def with_fixed_date(source: str) -> str:
    return _TODAY.sub(lambda call: repr(_FIXED_DATE.strftime(call[2])), source)


class ChatTemplate:
    def __init__(self, tokenizer: Any) -> None:
        if not tokenizer.chat_template:
            raise RunError(
                "the model has no chat template. Use an instruction-tuned one, or its tokenizer as model.tokenizer."
            )
        if isinstance(tokenizer.chat_template, dict) and "default" not in tokenizer.chat_template:
            names = ", ".join(tokenizer.chat_template)
            raise RunError(
                f"the model has the chat templates {names}, and no default. Save one as chat_template.jinja."
            )
        self._tokenizer = tokenizer

    def apply(self, messages: Sequence[Message], settings: Settings, *, asks: bool) -> str:
        """Render a conversation as text. With `asks`, the text ends in the generation prompt."""
        turns = [_in_parts(one) for one in messages] if self._takes_parts else messages
        try:
            return self.apply_as_given(turns, settings, asks=asks)
        except RunError:
            if not any("tool_calls" in one for one in turns):
                raise
            # DeepSeek's templates join a call's arguments to other text.
            return self.apply_as_given([_with_arguments_as_text(one) for one in turns], settings, asks=asks)

    def tried(self, messages: Sequence[Message], *, asks: bool = False, thinks: bool = False) -> str:
        """Render a probe conversation, or return an empty text if the template refuses it."""
        try:
            return self.apply(messages, Settings(thinks=thinks), asks=asks)
        except RunError:
            return ""

    @functools.cached_property
    def wants_reasoning_apart(self) -> bool:
        """Whether the template has a field for reasoning, and would not move a reply's think block there itself."""
        apart = self.tried(exchange(ASK, REPLY, reasoning_content=REASONING), thinks=True)
        within = self.tried(exchange(ASK, f"<think>\n{REASONING}\n</think>\n\n{REPLY}"), thinks=True)
        return REASONING in apart and apart.count("</think>") != within.count("</think>")

    @functools.cached_property
    def wants_reasoning_within(self) -> bool:
        """Whether the generation prompt opens a think block that only the reply's own text can fill."""
        turns = exchange(ASK, REPLY, reasoning_content=REASONING)
        opens = self.tried(turns[:1], asks=True, thinks=True).rstrip().endswith("<think>")
        return opens and REASONING not in self.tried(turns, thinks=True)

    @functools.cached_property
    def _takes_parts(self) -> bool:
        """Whether the template takes content only as a list of parts, as some templates for images do."""

        def keeps(turns: list[Message]) -> bool:
            try:
                return REPLY in self.apply_as_given(turns, Settings(), asks=False)
            except RunError:
                return False

        return not keeps(exchange(ASK, REPLY)) and keeps([_in_parts(one) for one in exchange(ASK, REPLY)])

    def apply_as_given(self, messages: Sequence[Message], settings: Settings, *, asks: bool) -> str:
        from jinja2 import TemplateError

        # Templates differ in what they call the reasoning, and the switch for it.
        turns = [
            one | dict.fromkeys(("thinking", "reasoning"), one["reasoning_content"])
            if "reasoning_content" in one
            else one
            for one in messages
        ]
        switches = {"enable_thinking": True, "thinking": True} if settings.thinks else {"enable_thinking": False}
        # A model may have a second template, for conversations with tools.
        source = with_fixed_date(self._tokenizer.get_chat_template(tools=settings.tools))
        options = {"tools": settings.tools, "add_generation_prompt": asks, "chat_template": source, "tokenize": False}
        try:
            return self._tokenizer.apply_chat_template(turns, **{**switches, **settings.variables, **options})
        except (TemplateError, TypeError, ValueError, LookupError) as error:
            roles = ", ".join(one["role"] for one in messages)
            raise RunError(f"the model's chat template refuses the turns {roles}: {error}") from None


def _in_parts(message: Message) -> Message:
    return message | {"content": [{"type": "text", "text": message["content"]}]}


def _with_arguments_as_text(message: Message) -> Message:
    calls = [
        call | {"function": function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}}
        for call in message.get("tool_calls", ())
        for function in [call["function"]]
    ]
    return message | {"tool_calls": calls} if calls else message

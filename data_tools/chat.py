"""Put a conversation into the model's chat template, and mark what is learned of it."""

import datetime
import functools
import os
import re
from collections.abc import Sequence
from typing import Any

from batchyard.spec.errors import RunError

# Notes to the tokenizing step, which takes them out: no token may span a CUT, and a reply within a prompt is learned.
MARK = "\ufdd0\ufdef"
CUT, REPLY_BEGINS, REPLY_ENDS = f"{MARK}|", f"{MARK}(", f"{MARK})"
THINK_TAG = re.compile(r"(</?think>)")
_REPLY_MARK = re.compile(f"{MARK}[()]")
# Llama 3's chat template writes today's date, which would make a prompt differ from one day to the next.
_TODAY, _FIXED_DATE = re.compile(r"""strftime_now\((["'])(.*?)\1\)"""), datetime.date(2024, 7, 26)
# In characters: enough of a generation prompt's end to find it again.
_ENDING = 8

Message = dict[str, Any]
Tools = list[Any] | None


class ChatTemplate:
    def __init__(self, tokenizer: Any, special: re.Pattern[str]) -> None:
        if not tokenizer.chat_template:
            raise RunError(
                "the model has no chat template. Use an instruction-tuned one, or its tokenizer as model.tokenizer."
            )
        self._tokenizer, self._special = tokenizer, special

    def render(self, messages: Sequence[Message], tools: Tools = None) -> tuple[str, str]:
        """Give the prompt that generation would get, with its learned replies marked, and the last reply."""
        *earlier, last = messages
        learned = [one["role"] == "assistant" and one.get("weight", 1) for one in earlier]
        marked = [
            _marked(one | {"content": one["content"].strip()}) if is_learned and "tool_calls" not in one else one
            for one, is_learned in zip(earlier, learned, strict=True)
        ]
        opening, completion = self._last_reply(marked, last, tools)
        searched = 0
        for index, message in enumerate(earlier):
            if learned[index] and "tool_calls" in message:
                opening, searched = self._with_call_marked(opening, searched, messages[: index + 1], tools)
        _require_all(opening + completion, messages, tools)
        return opening, completion

    def _last_reply(self, earlier: Sequence[Message], last: Message, tools: Tools) -> tuple[str, str]:
        thinks = "reasoning_content" in last or "</think>" in last["content"]
        opening = self._apply(earlier, tools, asks=True, thinks=thinks)
        if "tool_calls" in last:
            whole = self._apply([*earlier, last], tools, asks=False, thinks=thinks)
            plain_opening, whole = (_REPLY_MARK.sub("", text) for text in (opening, whole))
            reply = whole[len(os.path.commonprefix([plain_opening, whole])) :]  # noqa: RUF071
            return opening if whole.startswith(plain_opening) else whole.removesuffix(reply), reply.rstrip()

        whole = self._apply([*earlier, _marked(last)], tools, asks=False, thinks=thinks)
        ends = [found.end() for found in re.finditer(re.escape(REPLY_ENDS), whole)]
        begins = whole.find(REPLY_BEGINS, ends[-2] if len(ends) > 1 else 0)
        if not ends or begins < 0:
            raise RunError("the model's chat template changes a reply, so that what to learn cannot be told.")
        # What follows the token that ends the turn is never generated.
        end = self._special.search(whole, ends[-1])
        head, reply = whole[:begins], _REPLY_MARK.sub("", whole[begins : end.end()] if end else whole[begins:].rstrip())
        if head.startswith(opening):
            return opening, head[len(opening) :] + reply
        if opening.startswith(head) and reply.startswith(opening[len(head) :]):
            return opening, (head + reply)[len(opening) :]
        if thinks or opening.rfind("<think>") > opening.rfind("</think>"):
            # The prompt's think block is not this reply's, so it is learned as the template writes it.
            return (before := head.rstrip(" ")), head[len(before) :] + reply
        # The template writes the prompt otherwise once a reply follows it. Its space before the reply still counts.
        gap = head.rpartition(opening[-_ENDING:])[2]
        return opening, (gap if gap.isspace() else "") + reply

    def _with_call_marked(self, text: str, start: int, messages: Sequence[Message], tools: Tools) -> tuple[str, int]:
        """Find a tool call by how it reads as the last turn, since a mark inside it would change its form."""
        call = self._last_reply(messages[:-1], messages[-1], tools)[1]
        for wanted in (call, call.rpartition("</think>")[2].lstrip()):
            if (at := text.find(wanted, start)) >= 0:
                marked = f"{text[:at]}{REPLY_BEGINS}{wanted}{REPLY_ENDS}{CUT}"
                return marked + text[at + len(wanted) :], len(marked)
        raise RunError("the model's chat template changes a tool call, so that what to learn cannot be told.")

    @functools.cached_property
    def _source(self) -> str:
        return _TODAY.sub(lambda call: repr(_FIXED_DATE.strftime(call[2])), self._tokenizer.get_chat_template())

    def _apply(self, messages: Sequence[Message], tools: Tools, *, asks: bool, thinks: bool) -> str:
        from jinja2 import TemplateError

        # Templates differ in what they call the reasoning.
        turns = [
            one | dict.fromkeys(("thinking", "reasoning"), one["reasoning_content"])
            if "reasoning_content" in one
            else one
            for one in messages
        ]
        options = {"add_generation_prompt": asks, "enable_thinking": thinks, "chat_template": self._source}
        try:
            return self._tokenizer.apply_chat_template(turns, tools=tools, tokenize=False, **options)
        except (TemplateError, TypeError) as error:
            roles = ", ".join(one["role"] for one in messages)
            raise RunError(f"the model's chat template refuses the turns {roles}: {error}") from None


def _marked(reply: Message) -> Message:
    """Mark a reply's start again after each think tag, as a template may cut it there and keep either part."""
    content = reply["content"]
    text = content.strip()
    marked = re.sub(r"</?think>\s*", lambda tag: tag[0] + REPLY_BEGINS, text)
    content = content.replace(text, f"{REPLY_BEGINS}{marked}{REPLY_ENDS}", 1)
    reasoning = reply.get("reasoning_content")
    return reply | {"content": content} | ({"reasoning_content": REPLY_BEGINS + reasoning.strip()} if reasoning else {})


def _require_all(text: str, messages: Sequence[Message], tools: Tools) -> None:
    """Refuse a template that passes over part of a conversation without a word."""
    last = messages[-1]
    wanted = [("the tools", tool.get("function", tool).get("name", "")) for tool in tools or ()]
    wanted += [("a tool call", call["function"]["name"]) for one in messages for call in one.get("tool_calls", ())]
    wanted += [
        (f"the {one['role']} turn", one["content"]) for one in messages if one["role"] not in ("user", "assistant")
    ]
    wanted += [("the reasoning", last["reasoning_content"])] if "reasoning_content" in last else []
    for what, content in wanted:
        # By its longest word, since a template may quote or escape the text.
        if max(re.findall(r"[A-Za-z0-9]+", content), key=len, default="") not in text:
            raise RunError(
                f"the model's chat template leaves out {what}. Take that out of the data, or use another model."
            )

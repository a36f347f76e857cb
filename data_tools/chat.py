"""Render a conversation in the model's chat template, and mark for the loss all that the model would write itself."""

import functools
import json
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from batchyard.data_tools.chat_template import ASK, REASONING, REPLY, ChatTemplate, Message, Settings, Tools, exchange
from batchyard.spec.errors import RunError

# Marks that the tokenizing step reads and removes. No token may span a CUT. A marked reply inside a prompt counts in
# the loss, with the special token after it.
MARK = "\ufdd0\ufdef"
CUT, REPLY_BEGINS, REPLY_ENDS = f"{MARK}|", f"{MARK}(", f"{MARK})"
THINK_TAG = re.compile(r"(</?think>)")
_REPLY_MARK = re.compile(f"{MARK}[()]")
_MARKED_REPLY = re.compile(f"{re.escape(REPLY_BEGINS)}(.*?){re.escape(REPLY_ENDS)}", re.S)
_THINK_BLOCK = re.compile(r"\s*(?:<think>)?(.*?)</think>\s*", re.S)
# Stands in for `</think>`, so that a template cannot cut the reasoning off there.
_HIDDEN_END = f"</{MARK}think>"
# This many characters of a generation prompt's end are enough to find it again.
_ENDING = 8


class Chat:
    def __init__(self, template: ChatTemplate, special: re.Pattern[str]) -> None:
        self.template, self._special = template, special
        self._last_special = re.compile(rf"(?:{special.pattern})\Z")

    def render(self, messages: Sequence[Message], tools: Tools, variables: Mapping[str, Any]) -> tuple[str, str]:
        """Return the prompt that generation would get, with the replies in the loss marked, and the last reply."""
        *earlier, last = messages = [self._with_reasoning_in_place(one) for one in messages]
        settings = Settings(tools, "reasoning_content" in last or "</think>" in last["content"], variables)
        marked = [
            _marked(one | {"content": one["content"].strip()}) if _is_learned(one) and "tool_calls" not in one else one
            for one in earlier
        ]
        opening, completion = self._last_reply(marked, last, settings)
        _require(_what_is_seen(messages, tools), opening)
        _require(_what_is_written(last), completion)
        if REPLY_BEGINS in opening:
            opening = self._with_whole_replies(opening)
        # Last call first: a call is found by counting its earlier occurrences, which marks would hide.
        for index in reversed(range(len(earlier))):
            if "tool_calls" in earlier[index]:
                opening = self._with_call_marked(opening, marked[:index], earlier[index], settings)
        return opening, completion

    def _with_reasoning_in_place(self, turn: Message) -> Message:
        """Move a reply's reasoning into a field or a think block, whichever the template takes."""
        has_block = "</think>" in turn["content"]
        if turn["role"] != "assistant" or has_block == ("reasoning_content" in turn):
            return turn
        if not has_block:
            if not self.template.wants_reasoning_within:
                return turn
            content = f"<think>\n{turn['reasoning_content'].strip()}\n</think>\n\n{turn['content'].lstrip()}"
            return _without(turn, "reasoning_content") | {"content": content}
        if not (self.template.wants_reasoning_apart and (block := _THINK_BLOCK.match(turn["content"]))):
            return turn
        reasoning = {"reasoning_content": block[1].strip()} if block[1].strip() else {}
        return turn | {"content": turn["content"][block.end() :]} | reasoning

    def _last_reply(self, earlier: Sequence[Message], last: Message, settings: Settings) -> tuple[str, str]:
        opening = self.template.apply(earlier, settings, asks=True)
        head, reply = self._as_last_turn(earlier, last, settings, opening)
        if (block := _THINK_BLOCK.match(last["content"])) and not _has(reply, block[1]):
            # DeepSeek's templates serve a history, and cut the reasoning off even the last reply.
            whole = last | {"content": last["content"].replace("</think>", _HIDDEN_END)}
            head, reply = self._as_last_turn(earlier, whole, settings, opening)
            reply = reply.replace(_HIDDEN_END, "</think>")
        if head.startswith(opening):
            return opening, head[len(opening) :] + reply
        if opening.startswith(head) and reply.startswith(opening[len(head) :]):
            return opening, (head + reply)[len(opening) :]
        is_thinking = opening.rfind("<think>") > opening.rfind("</think>")
        if is_thinking and "</think>" in reply:
            return opening, reply.removeprefix("<think>").lstrip()
        if settings.thinks or is_thinking:
            # The prompt's think block is not this reply's, so it is learned as the template writes it.
            return (before := head.rstrip(" ")), head[len(before) :] + reply
        # The template writes the prompt differently once a reply follows it. Its space before the reply still counts.
        gap = head.rpartition(opening[-_ENDING:])[2]
        return opening, (gap if gap.isspace() else "") + reply

    def _as_last_turn(
        self, earlier: Sequence[Message], last: Message, settings: Settings, opening: str
    ) -> tuple[str, str]:
        """Split the rendered conversation where its last reply begins, and drop what follows that reply's end."""
        if "tool_calls" in last:
            return self._as_last_call(earlier, last, settings, opening)
        whole = self.template.apply([*earlier, _marked(last)], settings, asks=False)
        ends = [found.end() for found in re.finditer(re.escape(REPLY_ENDS), whole)]
        begins = whole.find(REPLY_BEGINS, ends[-2] if len(ends) > 1 else 0)
        if not ends or begins < 0:
            raise RunError("the model's chat template changes a reply, so that what to learn cannot be told.")
        return whole[:begins], _REPLY_MARK.sub("", whole[begins : ends[-1]]) + self._closing(whole[ends[-1] :])

    def _as_last_call(
        self, earlier: Sequence[Message], call: Message, settings: Settings, opening: str
    ) -> tuple[str, str]:
        """Split the rendered conversation where its last turn, a tool call, begins.

        A mark inside a call would change its form, so the split is where the text departs from a plain reply's.
        """
        whole, begins = self.template.apply([*earlier, call], settings, asks=False), len(opening)
        if not whole.startswith(opening):
            plain = _without(call, "tool_calls") | {"content": call["content"] or REPLY}
            begins = _shared(whole, self._as_last_turn(earlier, plain, settings, opening)[0])
        reply = whole[begins:].rstrip()
        if not self._last_special.search(reply):
            reply += self._opens_a_result
        return whole[:begins], reply

    def _closing(self, rest: str) -> str:
        """Return the part of the text after a last reply that the model writes, up to the token that ends its turn."""
        if not (first := self._special.search(rest)):
            # GLM has no such token, and ends a reply by opening the next turn.
            opener = None if rest.strip() else self._special.match(self._after_a_reply)
            return opener[0] if opener else rest.rstrip()
        # Command R closes the reply and then the turn. The end of text that Phi adds after that is left out.
        return rest.rstrip() if self._after_a_reply.startswith(rest.rstrip()) else rest[: first.end()]

    @functools.cached_property
    def _opens_a_result(self) -> str:
        """The special token that opens a tool's result. In a template with no end token, it also ends the call."""
        called = exchange(ASK, "", tool_calls=[{"type": "function", "function": {"name": ASK, "arguments": {}}}])
        whole, longer = (self.template.tried([*called, *more]) for more in ([], [{"role": "tool", "content": REPLY}]))
        found = self._special.match(longer, len(whole)) if longer.startswith(whole) else None
        return found[0] if found else ""

    @functools.cached_property
    def _after_a_reply(self) -> str:
        """What the template writes between a reply and the next question."""
        text = self.template.tried([*exchange(ASK, REPLY), *exchange(ASK, "")[:1]], asks=True)
        return text.partition(REPLY)[2].partition(ASK)[0]

    @functools.cached_property
    def _around_replies(self) -> tuple[list[tuple[str, str]], str]:
        """What the model writes around a reply's text: pairs of a prompt's end and the lead-in, and the closing."""
        leads, closing = [], ""
        for more in ({"reasoning_content": REASONING}, {}):
            turns = exchange(ASK, REPLY, **more)
            opening = self.template.tried(turns[:1], asks=True, thinks=bool(more))
            whole = self.template.tried(turns, thinks=bool(more))
            if whole.startswith(opening):
                lead = re.split(f"{REASONING}|{REPLY}", whole[len(opening) :])[0]
                leads.append((opening.rpartition(ASK)[2][-_ENDING:], lead))
            closing = self._closing(whole.partition(REPLY)[2])
        return leads, self._last_special.sub("", closing)

    def _with_whole_replies(self, text: str) -> str:
        """Widen earlier replies' marks to all that counts in a last reply, such as a space or a channel's name."""
        leads, closing = self._around_replies
        # The replies are at the odd indices, and the texts between them at the even ones.
        parts = _MARKED_REPLY.split(text)
        for index in range(1, len(parts), 2):
            before, reply, after = parts[index - 1 : index + 2]
            lead = next((lead for prompt, lead in leads if before.endswith(prompt + lead)), "")
            ending = closing if after.startswith(closing) else ""
            reply = f"{REPLY_BEGINS}{lead}{reply.replace(REPLY_BEGINS, '')}{ending}{REPLY_ENDS}"
            parts[index - 1 : index + 2] = before.removesuffix(lead), reply, after.removeprefix(ending)
        return "".join(parts)

    def _with_call_marked(self, text: str, earlier: Sequence[Message], call: Message, settings: Settings) -> str:
        """Mark an earlier tool call for the loss. It is found by the text that it would have as the last turn."""
        for form in _forms_in_a_history(call):
            before, written = self._last_reply(earlier, form, settings)
            _require(_what_is_written(_without(form, "reasoning_content")), written)
            if not _is_learned(call):
                return text
            written = self._last_special.sub("", written)
            for wanted in (written, written.rpartition("</think>")[2].lstrip()):
                if "reasoning_content" in form and wanted != written:
                    break
                # The same call may have been made before, or be quoted.
                parts = text.split(wanted, before.count(wanted) + 1)
                if len(parts) == before.count(wanted) + 2:
                    return f"{wanted.join(parts[:-1])}{REPLY_BEGINS}{wanted}{REPLY_ENDS}{parts[-1]}"
        raise RunError("the model's chat template changes a tool call, so that what to learn cannot be told.")


def _is_learned(turn: Message) -> bool:
    return turn["role"] == "assistant" and bool(turn.get("weight", 1))


def _without(turn: Message, key: str) -> Message:
    return {name: value for name, value in turn.items() if name != key}


def _shared(one: str, other: str) -> int:
    return len(os.path.commonprefix([one, other]))  # noqa: RUF071


def _forms_in_a_history(call: Message) -> Iterator[Message]:
    """Yield the forms that a call may take once a reply follows: templates may drop its reasoning, and its text."""
    yield call
    if "reasoning_content" in call:
        yield (call := _without(call, "reasoning_content"))
    if call["content"]:
        yield call | {"content": ""}


def _marked(reply: Message) -> Message:
    """Mark a reply's start and end. The start is marked again after each think tag, where a template may cut."""
    content = reply["content"]
    text = content.strip()
    marked = re.sub(r"</?think>\s*", lambda tag: tag[0] + REPLY_BEGINS, text)
    content = content.replace(text, f"{REPLY_BEGINS}{marked}{REPLY_ENDS}", 1)
    reasoning = reply.get("reasoning_content")
    return reply | {"content": content} | ({"reasoning_content": REPLY_BEGINS + reasoning.strip()} if reasoning else {})


def _what_is_seen(messages: Sequence[Message], tools: Tools) -> Iterator[tuple[str, str, int]]:
    # A tool's name alone may be that of a call.
    described = (tool.get("function") or tool for tool in tools or ())
    yield from (("the tools", str(one.get(key) or ""), 1) for one in described for key in ("name", "description"))
    yield from ((f"the {one['role']} turn", one["content"], 1) for one in messages if one["role"] != "assistant")


def _what_is_written(reply: Message) -> Iterator[tuple[str, str, int]]:
    if "reasoning_content" in reply:
        yield "the reasoning", reply["reasoning_content"], 1
    if "tool_calls" in reply:
        names = Counter(call["function"]["name"] for call in reply["tool_calls"])
        yield from (("a tool call", name, times) for name, times in names.items())
        yield "the text beside a tool call", reply["content"].rpartition("</think>")[2], 1


def _has(text: str, content: str, times: int = 1) -> bool:
    """Return whether `text` has the content, or at least its longest word, since a template may quote or escape it."""
    if times == 1 and content.strip() in text:
        return True
    word = max(re.findall(r"\w+", THINK_TAG.sub(" ", content)), key=len, default="")
    return max(text.count(word), text.count(json.dumps(word)[1:-1])) >= times


def _require(wanted: Iterable[tuple[str, str, int]], text: str) -> None:
    """Refuse a template that silently drops part of a conversation. `wanted` holds (description, content, times)."""
    for what, content, times in wanted:
        if not _has(text, content, times):
            raise RunError(
                f"the model's chat template leaves out {what}. Take that out of the data, or use another model."
            )

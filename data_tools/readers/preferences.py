"""Read a prompt with a chosen and a rejected reply, from the layouts that preference data sets have."""

import os
import re
from typing import Any

from batchyard.data_tools.examples import Example
from batchyard.data_tools.languages import labels_for
from batchyard.data_tools.readers import conversations, generations
from batchyard.data_tools.readers.conversations import LeftOut, text_of
from batchyard.data_tools.readers.reading import Reading
from batchyard.spec.data import DataSpec, Task

_REPLIES = ("chosen", "rejected")
_SOURCES = ("source", "src")
_GENERATED = ("outputs", "scores")
_OPENAI = ("input", "preferred_output", "non_preferred_output")


def candidates(reading: Reading) -> list[tuple[Task, tuple[str, ...]]]:
    """List the columns to look for, each set with its task. The replies come last, and may hold the prompt too."""
    data = reading.data
    found: list[tuple[Task, tuple[str, ...]]] = [("completion", ("prompt", *_REPLIES))]
    found += [("translation", (data.source_lang, *_REPLIES))]
    found += [("chat", (name, *_REPLIES)) for name in ("instruction", "question", "conversations", "messages", "input")]
    # After those, since beside them `source` names where a record came from.
    found += [("translation", (name, *_REPLIES)) for name in _SOURCES]
    found += [("chat", _OPENAI), ("completion", _GENERATED), ("completion", _REPLIES)]
    if named := reading.source.columns:
        found = [(task_of_columns(named, data) or "completion", tuple(named))]
    return [(task if data.task == "auto" else data.task, names) for task, names in found]


def task_of_columns(named: list[str], data: DataSpec) -> Task | None:
    """Return the task of plain texts under `data.columns`, or None if the first one's name does not tell it."""
    first = named[0].strip().casefold()
    if len(named) < 3 or first == "prompt":
        return "completion"
    is_source = first in (*_SOURCES, data.source_lang.casefold()) or labels_for(data.source_lang, named[:1])
    return "translation" if is_source else None


def task_of(record: dict[str, Any], task: Task, names: tuple[str, ...]) -> Task:
    if generations.is_row(record):
        return "chat" if "messages" in record else "translation" if "source_lang" in record else "completion"
    has_turns = any(isinstance(record[name], list | dict) for name in names)
    return "chat" if has_turns or record.get("system") else task


def example_of(record: dict[str, Any], task: Task, names: tuple[str, ...], data: DataSpec) -> Example:
    """Return the chosen example, with the rejected one in it. Raises ValueError or LeftOut if there is no pair."""
    if names == _GENERATED:
        chosen, rejected = _generated(record, task, data)
    else:
        *prompt, better, worse = (record[name] for name in names)
        rest = {name: value for name, value in record.items() if name not in (*names, *_REPLIES)}
        if task == "chat":
            chosen, rejected = (_conversation(names[0], prompt, reply, rest) for reply in (better, worse))
        else:
            chosen, rejected = _plain(prompt, better, worse, task, rest)
        if task == "translation" and (reference := labels_for(data.target_lang, tuple(rest))):
            chosen = chosen._replace(reference=text_of(rest[reference[0]]).strip())
    if not (chosen.target.strip() and rejected.target.strip()):
        raise LeftOut("with an empty side")
    if chosen.conversation()[0][:-1] != rejected.conversation()[0][:-1]:
        raise LeftOut("whose conversations differ before the last reply")
    if (chosen.target.strip(), chosen.details) == (rejected.target.strip(), rejected.details):
        raise LeftOut("whose two replies are the same")
    return chosen._replace(rejected=rejected)


def _generated(record: dict[str, Any], task: Task, data: DataSpec) -> list[Example]:
    if not generations.is_row(record):
        raise ValueError("is no generation run's row, with a source, a reference, text outputs and scores by metric")
    replies = generations.best_and_worst(record, data)
    if task == "chat":
        prompt = record.get("messages", record["source"])
        return [_conversation("", [prompt], reply, record) for reply in replies]
    if task != "translation":
        return [Example(record["source"], generations.as_completion(record, reply)) for reply in replies]
    asked = (data.source_lang, data.target_lang)
    written = (record.get("source_lang", asked[0]), record.get("target_lang", asked[1]))
    if written != asked and not (data.both_directions and written == asked[::-1]):
        raise LeftOut(f"from {written[0]} to {written[1]}, which are not data.source_lang and data.target_lang")
    reference = record["reference"] or ""
    return [Example(record["source"], reply, backward=written != asked, reference=reference) for reply in replies]


def _plain(prompt: list[Any], better: Any, worse: Any, task: Task, rest: dict[str, Any]) -> list[Example]:
    if any(isinstance(cell, list | dict) for cell in (*prompt, better, worse)) or text_of(rest.get("system")).strip():
        raise ValueError("has turns of a conversation, which need a chat template. Set data.task=chat")
    replies = [text_of(better), text_of(worse)]
    if prompt:
        source = text_of(prompt[0])
    else:
        # The prompt is the text that both begin with, up to a word's end.
        shared = re.match(r".*\S(?=\s)", os.path.commonprefix(replies), re.S)  # noqa: RUF071
        if not shared and all(replies):
            raise ValueError("has no prompt, and its two texts do not begin with one. Name all three as data.columns")
        source = shared[0] if shared else ""
        replies = [reply[len(source) :] for reply in replies]
    if task == "translation":
        return [Example(source.strip(), reply.strip()) for reply in replies]
    return [Example(source, reply) for reply in replies]


def _conversation(column: str, prompt: list[Any], reply: Any, rest: dict[str, Any]) -> Example:
    """Join a prompt and a reply, each a text or turns. Only the last reply counts in the loss."""
    if not isinstance(reply, list | dict):
        reply = {"role": "assistant", "content": reply}
    turns = reply if isinstance(reply, list) else [reply]
    before = prompt[0] if prompt else None
    if isinstance(before, dict) and "messages" in before:
        before, rest = before["messages"], rest | before
    if conversations.has_question(turns) and not isinstance(before, list):
        # A whole conversation, beside which some data sets repeat the question as text.
        before = []
    elif column.strip().lower() == "instruction":
        before = list(conversations.alpaca_turns(before, "", rest))[:-1]
    elif not isinstance(before, list):
        before = [{"role": "user", "content": before}]
    elif conversations.begins_with(turns, before):
        before = []
    turns = [*before, *turns]
    return conversations.example_of([*conversations.unlearned(turns[:-1]), *turns[-1:]], rest)

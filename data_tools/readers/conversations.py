"""Turn a conversation into an example, with its record's system turn, tools, reasoning and weights."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from batchyard.data_tools.examples import Example

Message = dict[str, Any]
_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant"}
_ROLES |= dict.fromkeys(("observation", "function", "function_response", "ipython"), "tool")
_KNOWN_ROLES = ("system", "developer", "user", "assistant", "tool")
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_WEIGHT_KEYS = ("weight", "label", "train", "training", "loss")
_TEXT_KEYS = ("text", "content", "value")


class LeftOut(Exception):
    """Raised for a record that gives no example. Its message is the reason under which the record is counted."""


def example_of(turns: Sequence[Any], record: Mapping[str, Any]) -> Example:
    """Return a conversation's example. Raises ValueError for what cannot be trained on as given, or LeftOut."""
    if record.get("chosen") or record.get("rejected"):
        raise ValueError("has chosen and rejected replies, as a preference file does. Use action=preference")
    if media := next((name for name in ("images", "image", "audios", "videos") if record.get(name)), None):
        raise ValueError(f"has {media}, and only text is trained on")
    messages = [_message(turn) for turn in turns]
    if messages and (system := text_of(record.get("system"))).strip():
        if messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": system})
        elif messages[0]["content"].strip() != system.strip():
            raise ValueError("has a system turn, and another text in its column system. Keep one")
    if messages and not (messages[-1]["role"] == "assistant" and messages[-1].get("weight", 1)):
        raise LeftOut("that do not end with a reply to learn")
    last = {message["role"]: message for message in messages}
    reply = last.get("assistant", {"content": ""})
    extras = [{key: value for key, value in one.items() if key not in ("role", "content")} for one in messages]
    tools = [_tool(tool) for tool in _parsed(record.get("tools") or record.get("functions") or None, "tools") or ()]
    details: dict[str, Any] = {"turns": extras, "tools": tools or None}
    if variables := (_parsed(record.get("chat_template_kwargs") or None, "chat_template_kwargs") or [{}])[0]:
        details["variables"] = variables
    return Example(
        last.get("user", {"content": ""})["content"],
        reply["content"] or (json.dumps(reply["tool_calls"], ensure_ascii=False) if "tool_calls" in reply else ""),
        messages=tuple((message["role"], message["content"]) for message in messages),
        details=json.dumps(details, ensure_ascii=False) if tools or variables or any(extras) else "",
    )


def awaits_reply(turns: Sequence[Any]) -> bool:
    return bool(turns) and _message(turns[-1])["role"] != "assistant"


def has_question(turns: Sequence[Any]) -> bool:
    return any(_message(turn)["role"] == "user" for turn in turns)


def begins_with(turns: Sequence[Any], opening: Sequence[Any]) -> bool:
    return list(map(_message, turns[: len(opening)])) == list(map(_message, opening))


def unlearned(turns: Sequence[Any]) -> list[Message]:
    """Return these turns with their replies kept out of the loss, whatever weights they have."""
    return [_turn(turn) | {"weight": 0} for turn in turns]


def refuse_unwanted(record: Mapping[str, Any]) -> None:
    """Raise ValueError for a reply that a file of unpaired preferences marks as one to avoid."""
    for name in ("label", "kto_tag"):
        if record.get(name) is False:
            raise ValueError(
                f"has {name} false, which in a preference file marks a reply to avoid. "
                "Take out such records, or the column if it means something else"
            )


def context_turns(turns: Sequence[Any]) -> list[Any]:
    """Return the turns of a prompt that has a separate completion. Its replies are not in the loss unless weighted."""
    messages = map(_turn, turns)
    return [one | {"weight": 0} if _weight(one, None) is None else one for one in messages]


def alpaca_turns(instruction: Any, output: Any, record: Mapping[str, Any]) -> Iterator[Message]:
    for ask, reply in record.get("history") or ():
        yield from ({"role": "user", "content": ask}, {"role": "assistant", "content": reply})
    parts = (text_of(instruction), text_of(record.get("input")))
    yield {"role": "user", "content": "\n\n".join(part for part in parts if part.strip())}
    yield {"role": "assistant", "content": output}


def text_of(cell: Any) -> str:
    if isinstance(cell, str):
        return cell
    if cell is None:
        return ""
    if type(cell) in (int, float):
        # pandas writes NaN for an empty cell.
        return str(cell) if cell == cell else ""
    raise ValueError(f"has {str(cell)[:40]} where text should be. Name the columns with text as data.columns")


def _turn(turn: Any) -> Message:
    """Return a turn as an object, which a dataset's `Json` column holds as text."""
    if isinstance(turn, str) and turn.startswith("{"):
        (turn, *_) = _parsed(turn, "message") or [None]
    if not (isinstance(turn, dict) and isinstance(turn.get("role", turn.get("from")), str)):
        raise ValueError(f'has {str(turn)[:40]!r} where a message should be: {{"role": ..., "content": ...}}')
    return turn


def _weight(turn: Message, default: int | None = 1) -> Any:
    return next((turn[key] for key in _WEIGHT_KEYS if turn.get(key) is not None), default)


def _message(given: Any) -> Message:
    """Return a turn in the form that chat templates take."""
    turn = _turn(given)
    role, parts = str(turn.get("role", turn.get("from"))).strip().lower(), turn.get("content", turn.get("value"))
    content = _content(parts)
    calls = turn.get("tool_calls") or turn.get("function_call")
    if role in ("function_call", "tool_call"):
        role, content, calls = "assistant", "", content
    if (role := _ROLES.get(role, role)) not in _KNOWN_ROLES:
        raise ValueError(f"has a turn of the role {role[:40]!r}, which is none of {', '.join(_KNOWN_ROLES)}")
    message: Message = {"role": role, "content": content}
    if calls:
        message["tool_calls"] = [_call(call) for call in _parsed(calls, "tool call") or ()]
    if reasoning := next((text_of(turn[key]) for key in _REASONING_KEYS if turn.get(key)), None):
        message["reasoning_content"] = reasoning
    if role == "tool":
        message |= {key: turn[key] for key in ("name", "tool_call_id") if turn.get(key)}
    weight = _weight(turn)
    weights = [_weight(part, weight) for part in parts if isinstance(part, dict)] if isinstance(parts, list) else []
    if role == "assistant" and (turn.get("train_detail") or any(own != weight for own in weights)):
        raise ValueError("has a reply that is to be learned in part. Give the whole reply a weight of 1 or 0")
    if role == "assistant" and weight not in (0, 1):
        raise ValueError(f"has a reply of weight {str(weight)[:40]}, and a reply is learned (1) or not (0)")
    return message | ({"weight": 0} if role == "assistant" and not weight else {})


def _content(content: Any) -> str:
    if not isinstance(content, list):
        return text_of(content)
    parts = [part if isinstance(part, dict) else {"text": part} for part in content]
    if other := next((part["type"] for part in parts if not str(part.get("type", "text")).endswith("text")), None):
        raise ValueError(f"has content of the type {str(other)[:40]!r}, and only text is trained on")
    if unknown := next((part for part in parts if part.keys() - {"type"} and part.keys().isdisjoint(_TEXT_KEYS)), None):
        raise ValueError(f"has the part {str(unknown)[:40]!r}, with no text under `text`")
    return "".join(text_of(next((part[key] for key in _TEXT_KEYS if part.get(key) is not None), "")) for part in parts)


def _parsed(value: Any, what: str) -> list[Any] | None:
    """Return a list of objects, which a record may hold as JSON text."""
    try:
        value = json.loads(value) if isinstance(value, str) else value
        items = value if isinstance(value, list) else [] if value is None else [value]
        items = [json.loads(item) if isinstance(item, str) else item for item in items]
    except ValueError:
        raise ValueError(f"has {str(value)[:40]!r} as its {what}, which is not JSON") from None
    if not all(isinstance(item, dict) for item in items):
        raise ValueError(f"has {str(value)[:40]!r} as its {what}, where JSON objects should be")
    return items or None


def _tool(tool: dict[str, Any]) -> dict[str, Any]:
    """Nest a bare function, as in ShareGPT and OpenAI's older format, under `function`, where templates look."""
    if "function" in tool or "name" not in tool or tool.get("type", "function") != "function":
        return tool
    return {"type": "function", "function": {key: value for key, value in tool.items() if key != "type"}}


def _call(call: dict[str, Any]) -> dict[str, Any]:
    function = call.get("function") or call
    if not isinstance(function, dict) or not function.get("name"):
        raise ValueError("has a tool call that names no function")
    # OpenAI's format has the arguments as text, which a template would quote a second time.
    (arguments, *_) = _parsed(function.get("arguments") or None, "tool call's arguments") or [{}]
    own = {"id": call["id"]} if call.get("id") else {}
    return own | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}

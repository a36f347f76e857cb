"""Make an example of a conversation, with all in its record that has a meaning."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from batchyard.data_tools.examples import Example

Message = dict[str, Any]
_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant"}
_ROLES |= dict.fromkeys(("observation", "function", "function_response", "ipython"), "tool")
_KNOWN_ROLES = ("system", "developer", "user", "assistant", "tool")
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")


class LeftOut(Exception):
    """A record that gives no example. Its text is the reason under which it is counted."""


def example_of(turns: Sequence[Any], record: Mapping[str, Any]) -> Example:
    """Raises ValueError for what cannot be honoured."""
    if record.get("chosen") or record.get("rejected"):
        raise ValueError("has chosen and rejected replies, as a preference file does. Make `chosen` the last turn")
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
    tools = _parsed(record.get("tools") or None, "tools")
    return Example(
        last.get("user", {"content": ""})["content"],
        reply["content"] or (json.dumps(reply["tool_calls"], ensure_ascii=False) if "tool_calls" in reply else ""),
        messages=tuple((message["role"], message["content"]) for message in messages),
        details=json.dumps({"turns": extras, "tools": tools}, ensure_ascii=False) if tools or any(extras) else "",
    )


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


def _message(turn: Any) -> Message:
    """Give a turn in the form that chat templates take."""
    role = turn.get("role", turn.get("from")) if isinstance(turn, dict) else None
    if not isinstance(role, str):
        raise ValueError(f'has {str(turn)[:40]!r} where a message should be: {{"role": ..., "content": ...}}')
    role, content = role.strip().lower(), _content(turn.get("content", turn.get("value")))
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
    weight = next((turn[key] for key in ("weight", "label", "train", "loss") if turn.get(key) is not None), 1)
    if role == "assistant" and weight not in (0, 1):
        raise ValueError(f"has a reply of weight {str(weight)[:40]}, and a reply is learned (1) or not (0)")
    return message | ({"weight": 0} if role == "assistant" and not weight else {})


def _content(content: Any) -> str:
    if not isinstance(content, list):
        return text_of(content)
    parts = [part if isinstance(part, dict) else {"text": part} for part in content]
    if other := next((part["type"] for part in parts if not str(part.get("type", "text")).endswith("text")), None):
        raise ValueError(f"has content of the type {str(other)[:40]!r}, and only text is trained on")
    return "".join(text_of(part.get("text", part.get("content"))) for part in parts)


def _parsed(value: Any, what: str) -> list[Any] | None:
    """Give a list of objects, which a record may hold as JSON text."""
    try:
        value = json.loads(value) if isinstance(value, str) else value
    except ValueError:
        raise ValueError(f"has {value[:40]!r} as its {what}, which is not JSON") from None
    items = value if isinstance(value, list) else [] if value is None else [value]
    if not all(isinstance(item, dict) for item in items):
        raise ValueError(f"has {str(value)[:40]!r} as its {what}, where JSON objects should be")
    return items or None


def _call(call: dict[str, Any]) -> dict[str, Any]:
    function = call.get("function") or call
    if not isinstance(function, dict) or not function.get("name"):
        raise ValueError("has a tool call that names no function")
    # OpenAI's format has the arguments as text, which a template would quote a second time.
    (arguments, *_) = _parsed(function.get("arguments") or None, "tool call's arguments") or [{}]
    own = {"id": call["id"]} if call.get("id") else {}
    return own | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}

"""Read a record as runs of format 1 did, by its chosen columns alone, so that they resume with the same examples."""

from collections.abc import Sequence
from typing import Any

from batchyard.data_tools.examples import Example
from batchyard.data_tools.readers.conversations import text_of

_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant"}


def example_of(cells: Sequence[Any], task: str) -> Example:
    if len(cells) == 2 and not isinstance(cells[0], list):
        turns = [("user", text_of(cells[0])), ("assistant", text_of(cells[1]))]
        if task == "completion":
            return Example(turns[0][1], turns[1][1])
    else:
        given = (turn for cell in cells if cell is not None for turn in (cell if isinstance(cell, list) else [cell]))
        turns = [(_role_of(turn), text_of(turn.get("content", turn.get("value")))) for turn in given]
    last = dict(turns)
    source, target = last.get("user", ""), last.get("assistant", "")
    return Example(source, target, messages=tuple(turns)) if task == "chat" else Example(source.strip(), target.strip())


def _role_of(turn: dict[str, Any]) -> str:
    role = str(turn.get("role", turn.get("from"))).strip().lower()
    return _ROLES.get(role, role)

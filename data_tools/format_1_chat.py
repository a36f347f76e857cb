"""Render a conversation as runs of format 1 did, so that they resume with the same tokens."""

import re
from collections.abc import Sequence

from batchyard.data_tools.chat import REPLY_BEGINS, REPLY_ENDS
from batchyard.data_tools.chat_template import ChatTemplate, Message, Settings
from batchyard.spec.errors import RunError


def render(template: ChatTemplate, special: re.Pattern[str], messages: Sequence[Message]) -> tuple[str, str]:
    earlier = [
        one | {"content": REPLY_BEGINS + one["content"].strip() + REPLY_ENDS}
        if one["role"] == "assistant" and one.get("weight", 1)
        else one
        for one in messages[:-1]
    ]
    opening, reply = template.apply_as_given(earlier, Settings(), asks=True), messages[-1]["content"].strip()
    whole = template.apply_as_given([*earlier, messages[-1]], Settings(), asks=False)
    reply_at = len(opening) if whole.startswith(opening) else whole.rfind(reply)
    if reply_at < 0:
        raise RunError("the model's chat template changes a reply, so that what to learn cannot be told.")
    completion = whole[reply_at:]
    end = special.search(completion, completion.find(reply) + len(reply))
    return opening, completion[: end.end()] if end else completion.rstrip()

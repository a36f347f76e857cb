"""Our ids and learned tokens are those of TRL's training templates, but for what docs/data.md lists."""

import itertools
import re

import pytest

from batchyard.data_tools.chat_template import with_fixed_date
from batchyard.data_tools.readers.conversations import example_of
from batchyard.data_tools.tokenizing import Encoder
from batchyard.spec.data import DataSpec, PromptSpec
from batchyard.spec.errors import RunError

from support.chat_templates import TEMPLATES, chat_tokenizer

pytestmark = pytest.mark.slow

NAMES = sorted(path.name.removesuffix("_training.jinja") for path in TEMPLATES.glob("*_training.jinja"))
LINE = {"type": "object", "properties": {"line": {"type": "integer", "description": "Its number."}}}
TOOLS = [
    {"type": "function", "function": {"name": "bus_times", "description": "Lists departures.", "parameters": LINE}}
]
CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "bus_times", "arguments": {"line": 77}}}


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


ASK, AGAIN = turn("user", "When?"), turn("user", "Where?")
FIRST, SECOND = turn("assistant", "At noon."), turn("assistant", "By the mill.")
CALLS = turn("assistant", "", tool_calls=[CALL])
SHAPES = {
    "one": [ASK, FIRST],
    "system": [turn("system", "Be brief."), ASK, FIRST],
    "several": [ASK, FIRST, AGAIN, SECOND],
    "reasons": [ASK, FIRST | {"reasoning_content": "Timetable."}],
    "reasons twice": [
        ASK,
        FIRST | {"reasoning_content": "Timetable."},
        AGAIN,
        SECOND | {"reasoning_content": "Signpost."},
    ],
    "calls": [ASK, CALLS],
    "gets a result": [ASK, CALLS, turn("tool", "Midday", name="bus_times", tool_call_id=CALL["id"]), FIRST],
}
ALL, NO_EARLIER_THINKING = "|".join(SHAPES), (r"«?<think>[^<]*</think>\n\n«?+(?=.*«)", "«")
# For the rows of the docs' table: templates, shapes, and the edit that makes TRL's text ours. «» is around what is learned.
DIFFERENCES = [
    ("phi3.*|phi4_mini.*", ALL, r"(<\|end\|>»?)\n?«?</s>»$", r"\1»"),
    ("olmo3_instruct.*", ALL, r"<\|im_end\|>»$", "</s>»"),
    ("qwen3(_v2|_.*_2507.*)?", "several|reasons twice|gets a result", *NO_EARLIER_THINKING),
    ("qwen3_(5.*|6)", "several|reasons twice", *NO_EARLIER_THINKING),
    ("gemma4_v(7|8|9|10)", "gets a result", r"<\|channel>thought\n<channel\|>", ""),
    ("glm.*|nemotron.*", "reasons twice", r"«((?:\n?<think>)?</think>(?:(?<=><.think>)\n(?=.*<\|im_end))?)", r"\1«"),
    ("qwen3_thinking_2507", ALL, r"<think>\n\n«</think>", "<think>\n«\n</think>"),
    ("diffusion_gemma", "gets a result", r"(<tool_response\|>)(<\|turn>model\n)«", r"\1«\2"),
]


def marked(tokenizer, ids, learned):
    """Give the text with what is learned marked, and the ids."""
    tokens = [(token, bool(is_learned)) for token, is_learned in zip(ids, learned, strict=True)]
    runs = [(kind, [token for token, _ in run]) for kind, run in itertools.groupby(tokens, lambda token: token[1])]
    return "".join(("«{}»" if kind else "{}").format(tokenizer.decode(run)) for kind, run in runs), list(ids)


def ours(encoder, messages):
    tools = TOOLS if CALLS in messages else None
    ((_, (ids, learned)),) = encoder.encode([example_of(messages, {"tools": tools})])
    return marked(encoder.tokenizer, ids.tolist(), learned)


def trls(tokenizer, name, messages):
    """Give TRL's text and ids, or nothing where its template refuses the conversation or passes over a part."""
    from jinja2 import TemplateError

    turns = [one | {"thinking": one["reasoning_content"]} if "reasoning_content" in one else one for one in messages]
    if re.match("idefics|llava|smolvlm", name):
        turns = [one | {"content": [{"type": "text", "text": one["content"]}]} for one in turns]
    try:
        found = tokenizer.apply_chat_template(
            turns,
            tools=TOOLS if CALLS in messages else None,
            chat_template=with_fixed_date((TEMPLATES / f"{name}_training.jinja").read_text()),
            enable_thinking="reasoning_content" in messages[-1],
            return_assistant_tokens_mask=True,
        )
    except TemplateError:
        return None
    text, ids = marked(tokenizer, found["input_ids"], found["assistant_masks"])
    needed = [*(one["content"] for one in messages), messages[-1].get("reasoning_content", "")]
    if not all(part in text for part in needed + ["departures", "77"] * (CALLS in messages)):
        return None
    # A model stops at its end token, so it never writes the line break after it.
    return text.replace("\n»", "»\n").rpartition("»")[0] + "»", ids


@pytest.fixture(scope="module", params=NAMES)
def case(request, tiny_model):
    tokenizer = chat_tokenizer(tiny_model, request.param)
    # Here the template alone writes a BOS, as in TRL.
    tokenizer.backend_tokenizer.post_processor = None
    return request.param, Encoder(tokenizer, PromptSpec(), DataSpec(task="chat"))


def test_trl_has_its_templates():
    assert len(NAMES) > 50


def test_ids_and_learned_tokens_are_trls(case):
    name, encoder = case
    for shape, messages in SHAPES.items():
        if not (theirs := trls(encoder.tokenizer, name, messages)):
            try:
                text = ours(encoder, messages)[0]
            except RunError:
                continue
            # Only reasoning has another place to go.
            assert re.search(r"<think>\n?«\n?(Timetable|Signpost)\.\n</think>\n\n[^«]*»$", text), shape
            continue
        (text, ids), expected = ours(encoder, messages), theirs[0]
        for names, shapes, pattern, edit in DIFFERENCES:
            if re.fullmatch(names, name) and re.fullmatch(shapes, shape):
                expected = re.sub(pattern, edit, expected, flags=re.S)
        assert text == expected, shape
        assert expected != theirs[0] or ids == theirs[1][: len(ids)], shape


def test_a_reply_of_weight_0_is_the_same_tokens_unlearned(case):
    _, encoder = case
    text, ids = ours(encoder, SHAPES["several"])
    assert text.count("«") == 2
    assert ours(encoder, [ASK, FIRST | {"weight": 0}, AGAIN, SECOND]) == (re.sub("[«»]", "", text, count=2), ids)


def test_trls_own_template_keeps_the_reasoning_of_earlier_replies(tiny_model):
    tokenizer = chat_tokenizer(tiny_model, "qwen3_training")
    text = ours(Encoder(tokenizer, PromptSpec(), DataSpec(task="chat")), SHAPES["reasons twice"])[0]
    assert re.findall(r"«<think>\n(\w+)", text) == ["Timetable", "Signpost"]

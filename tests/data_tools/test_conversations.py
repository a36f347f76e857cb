"""All that a conversation's record holds is learned, seen, counted or refused, under real chat templates."""

import functools
import json
from pathlib import Path

import pytest

from batchyard.data_tools.corpus import Corpus
from batchyard.data_tools.rendering import Renderer
from batchyard.data_tools.tokenizing import Encoder
from batchyard.spec.data import DataSpec, PromptSpec
from batchyard.spec.errors import RunError

from support.chat_templates import TEMPLATES, chat_tokenizer
from support.tiny_model import write_tiny_model
from support.user import read_rows, result

TOOLS = [{"type": "function", "function": {"name": "bus_times", "description": "Lists buses.", "parameters": {}}}]
CALL = {"function": {"name": "bus_times", "arguments": '{"line": 7}'}}


def talk(*turns, **columns):
    """The turns are the user's and the assistant's by turns, unless they are whole messages."""
    roles = ("user", "assistant")
    return columns | {
        "messages": [
            turn if isinstance(turn, dict) else {"role": roles[number % 2], "content": turn}
            for number, turn in enumerate(turns)
        ]
    }


def reply(content, **more):
    return {"role": "assistant", "content": content, **more}


@pytest.fixture
def read(tmp_path):
    def run(*records):
        (path := tmp_path / "a.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
        run.corpus = Corpus(DataSpec(path=str(path), validation=0), "", True)
        return list(run.corpus)

    return run


@pytest.fixture
def tokenizer_with(tiny_model):
    return functools.partial(chat_tokenizer, tiny_model)


def test_other_forms_of_a_conversation_are_the_same_example(read):
    plain = read(
        talk({"role": "system", "content": "Be brief."}, {"role": "user", "content": "Add.\n\n1, 2"}, reply("3"))
    )
    parts = [{"type": "text", "text": "Add.\n\n"}, {"type": "text", "text": "1, 2"}]
    for record in (
        talk(parts, "3", system="Be brief."),
        talk([{"type": "text", "value": "Add.\n\n1, 2"}], "3", system="Be brief.", label=True),
        {"instruction": "Add.", "input": "1, 2", "output": 3, "system": "Be brief."},
        talk("Add.\n\n1, 2", reply("3", weight=1, tool_calls=None), system="Be brief.", tools=""),
    ):
        assert read(record) == plain


def test_other_forms_of_tools_are_the_same_example(read):
    plain = read(talk("a", reply("", tool_calls=[CALL]), tools=TOOLS))
    bare = [tool["function"] for tool in TOOLS]
    for record in (
        talk("a", reply("", function_call=CALL["function"]), functions=bare),
        talk("a", reply("", tool_calls=[json.dumps(CALL)]), tools=[json.dumps(tool) for tool in TOOLS]),
        talk("a", {"from": "function_call", "value": json.dumps(CALL["function"])}, tools=json.dumps(bare)),
    ):
        assert read(record) == plain


@pytest.mark.slow
@pytest.mark.parametrize("as_json", [False, True])
def test_parquet_gives_no_call_the_arguments_of_the_others(read, tmp_path, as_json):
    import datasets

    def called(name, **arguments):
        call = {"function": {"name": name, "arguments": arguments}}
        tool = {"name": name, "parameters": {"properties": {key: {"type": "string"} for key in arguments}}}
        return talk("a", reply("", tool_calls=[call]), tools=[tool])

    records = [called("bus", line="7"), called("ferry", port="Split")]
    features = dict.fromkeys(records[0], datasets.List(datasets.Json()))
    dataset = datasets.Dataset.from_list(records, features=datasets.Features(features) if as_json else None)
    dataset.to_parquet(path := tmp_path / "a.parquet")
    assert list(Corpus(DataSpec(path=str(path), validation=0), "", True)) == read(*records)


@pytest.mark.slow
def test_a_run_of_format_1_goes_on_with_the_tokens_that_it_began_with(read, tokenizer_with):
    tokenizer = tokenizer_with("gptoss")
    encoder = Encoder(tokenizer, PromptSpec(), DataSpec(task="chat"), format_version=1)
    ((_, (ids, is_learned)),) = encoder.encode(read(talk("a", "B.", "c", "D.")))
    assert tokenizer.decode(ids[is_learned]) == "B.<|end|><|channel|>final<|message|>D.<|return|>"


def test_a_conversation_that_ends_with_no_reply_to_learn_is_counted(read):
    assert len(read(talk("a", "b"), talk("a", "b", "c"), talk("a", reply("b", weight=0)))) == 1
    assert read.corpus.dropped == {"that do not end with a reply to learn": 2}


def test_a_run_of_format_1_goes_on_with_the_conversations_that_it_began_with(read):
    read(talk("a", "b", system="s"), talk("a", "b", "c"))
    earlier = Corpus(read.corpus.data, "", True, 1)
    assert [[text for _, text in example.messages] for example in earlier] == [["a", "b"], ["a", "b", "c"]]


@pytest.mark.parametrize(
    ("record", "named"),
    [
        (talk("a", chosen="b", rejected="c"), "preference file"),
        (talk([{"type": "image_url", "image_url": "x"}], "b"), "image_url"),
        (talk({"role": "narrator", "content": "a"}, "b"), "narrator"),
        (talk("a", reply("b", weight=0.5)), "weight 0.5"),
        (talk({"role": "system", "content": "a"}, "b", system="c"), "another text"),
        ({"prompt": "a", "completion": "b", "label": False}, "label false"),
        (talk("a", "b", kto_tag=False), "kto_tag false"),
        (talk("a", reply("b", train_detail=[{"begin_offset": 0, "end_offset": 0, "train": False}])), "in part"),
        (talk("a", reply([{"type": "text", "text": "b", "weight": 0}, {"text": "c"}])), "in part"),
        (talk([{"type": "text", "string": "a"}], "b"), "no text"),
        (talk("a", "b", chat_template_kwargs="low"), "chat_template_kwargs"),
        ({"prompt": "a", "completion": "b", "system": "c"}, "needs a chat template"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(read, record, named):
    with pytest.raises(RunError, match=named):
        read(record)


LATE_SYSTEM = (
    "{% for turn in messages %}{% if turn.role == 'user' %}<|user|>{% if loop.last %}{{ messages[0].content }}{% endif %}"
    "{{ turn.content }}<|reply|>{% elif turn.role == 'assistant' %} {{ turn.content }}</s>{% endif %}{% endfor %}"
)
THOUGHT = "<think>\nWhy.\n</think>\n\n"
CALLED = '<tool_call>\n{"name": "bus_times", "arguments": {"line": 7}}\n</tool_call><|im_end|>'
FINAL = "<|channel|>final<|message|>B.<|return|>"
CASES = [
    ("smollm2", talk("a", reply("Wrong.", weight=0), "c", "Right."), "Wrong.", "Right.<|im_end|>"),
    ("qwen3", talk("a", THOUGHT + "B.", "c", THOUGHT + "D."), "", f"B.<|im_end|>{THOUGHT}D.<|im_end|>"),
    ("qwen3", talk("a", "<think>Why.</think>B."), "", f"{THOUGHT}B.<|im_end|>"),
    ("qwen3", talk("a", reply("B.", reasoning_content="Why.")), "", f"{THOUGHT}B.<|im_end|>"),
    ("qwen3", talk("a", "B.", tools=TOOLS), "Lists buses.", "B.<|im_end|>"),
    ("qwen3", talk("a", reply("", tool_calls=[CALL])), "", CALLED),
    (
        "qwen3",
        talk("a", reply(None, tool_calls=[CALL]), {"role": "tool", "content": "06:10"}, "D."),
        "06:10",
        f"{CALLED}D.<|im_end|>",
    ),
    ("olmo3_think", talk("a", reply("B.", reasoning_content="Why.")), "", "\nWhy.\n</think>\n\nB.</s>"),
    ("smolvlm", talk("a", "B."), "User: a", " B.<end_of_utterance>"),
    ("gptoss", talk("a", "B.", chat_template_kwargs={"reasoning_effort": "low"}), "Reasoning: low", FINAL),
    ("smollm2", {"prompt": talk("a", "B.", "c")["messages"], "completion": [reply("D.")]}, "B.", "D.<|im_end|>"),
    ("olmo3_think", talk("a", "B."), "assistant\nB.", "B.</s>"),
    ("gptoss", talk("a", "an"), "", "<|channel|>final<|message|>an<|return|>"),
    (LATE_SYSTEM, talk("a", "B.", system="Brief."), "Brief.", " B.</s>"),
]


@pytest.mark.slow
@pytest.mark.parametrize(("template", "record", "seen", "learned"), CASES, ids=range(len(CASES)))
def test_what_is_seen_and_what_is_learned(read, tokenizer_with, template, record, seen, learned):
    tokenizer = tokenizer_with(template)
    ((_, (ids, is_learned)),) = Encoder(tokenizer, PromptSpec(), DataSpec(task="chat")).encode(read(record))
    assert tokenizer.decode(ids[is_learned]) == learned
    assert seen in (text := tokenizer.decode(ids)) and text.count("<think>") == text.count("</think>") <= 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("template", "record"),
    [
        ("smollm2", talk("a", "b", tools=TOOLS)),
        ("smollm2", talk("a", reply("b", reasoning_content="Because."))),
        ("gptoss", talk("a", reply("", tool_calls=[CALL, {"name": "ferry_times"}]))),
        ("llama3_1", talk("a", reply("Checking.", tool_calls=[CALL]))),
    ],
)
def test_a_template_that_leaves_something_out_is_refused(read, tokenizer_with, template, record):
    with pytest.raises(RunError, match="chat template leaves out"):
        Renderer(tokenizer_with(template), PromptSpec(), DataSpec(task="chat")).render(*read(record))


def with_template(folder, name):
    write_tiny_model(folder)
    (folder / "chat_template.jinja").write_text((TEMPLATES / f"{name}.jinja").read_text())
    return folder


@pytest.mark.slow
def test_what_the_template_or_the_embeddings_cannot_take_is_refused_before_the_queue(user, tiny_model):
    user.write("a.jsonl", "".join(json.dumps(one) + "\n" for one in (talk("a", "b"), talk("c", "d", system="e"))))
    words = ("action=training", "data.path=a.jsonl", "data.validation=0", "dry_run=true")
    few = write_tiny_model(user.cwd / "few", vocab_size=300)
    models = f"model.name={tiny_model},{with_template(user.cwd / 'gemma', 'gemma')},{few}"
    said = user.run(*words, models, status=2).stderr
    for reason in ("has no chat template", "refuses the turns system, user", "embeddings for only 300"):
        assert reason in said


@pytest.mark.slow
def test_an_adapter_that_could_not_learn_to_stop_is_refused(user, cli):
    from safetensors.numpy import load_file, save_file

    model = with_template(user.cwd / "model", "smollm2")
    user.write("a.jsonl", json.dumps(talk("a", "b")))
    words = ("action=finetuning", f"model.name={model}", "data.path=a.jsonl", "data.validation=0", "dry_run=true")
    cli(*words)
    weights = load_file(model / "model.safetensors")
    weights["model.embed_tokens.weight"][1] = 1.001 * weights["model.embed_tokens.weight"][0]
    save_file(weights, model / "model.safetensors")
    assert "never learned </s>" in cli(*words, status=2).stderr
    cli(*words, "peft.modules_to_save=[lm_head]")
    cli(*words, "peft=none")


@pytest.mark.slow
def test_a_model_an_adapter_and_its_merge_stop_at_the_token_that_was_taught(user, run_here, tokenizer_with):
    model = write_tiny_model(user.cwd / "model")
    tokenizer = tokenizer_with("{% for turn in messages %}{{ turn.content }}<s>{% endfor %}")
    # So that it is a special token with no other job.
    tokenizer.bos_token = "</s>"
    tokenizer.add_tokens(["<s>"], special_tokens=True)
    tokenizer.save_pretrained(model)
    # Transformers refuses to save a temperature without sampling, which some models are published with.
    (model / "generation_config.json").write_text(json.dumps({"eos_token_id": 1, "temperature": 0.9}))
    user.write("a.jsonl", json.dumps(talk("a", "b")))
    user.write("a.txt", "Running text.\n")
    sources = "data.sources=[{name:text,path:a.txt},{name:chat,path:a.jsonl}]"
    words = (f"model.name={model}", sources, "data.validation=0", "trainer.max_steps=1")
    whole, adapter = run_here("action=training", *words), run_here("action=training", *words, "peft=lora")
    merged = run_here("action=prepare", "prepare.merge=true", f"model.name={adapter.name}")
    for run in (whole, adapter, merged):
        saved = json.loads((run / "model/generation_config.json").read_text())
        assert (sorted(saved["eos_token_id"]), saved["temperature"]) == ([0, 1], 0.9)


@pytest.mark.slowest
def test_pairs_in_two_languages_chat_and_text_are_learned_and_scored_each_in_its_own_form(user, cli, run_here):
    model = with_template(user.cwd / "model", "smollm2")
    user.write("hr.tsv", "en\thr\n" + "".join(f"one {n}\tjedan {n}\n" for n in range(20)))
    user.write("de.tsv", "en\tde\n" + "".join(f"two {n}\tzwei {n}\n" for n in range(20)))
    user.write("chat.jsonl", "".join(json.dumps(talk(f"Ask {n}", f"Say {n}")) + "\n" for n in range(20)))
    user.write("text.txt", "".join(f"Redak broj {n}.\n" for n in range(20)))
    user.write("prompts/short.yaml", "en: {any: ['{target_language}? {input} = {output}']}")
    sources = "[{path:hr.tsv},{path:de.tsv,target_lang:de,prompt:short},{path:chat.jsonl},{path:text.txt}]"
    words = (f"model.name={model}", f"data.sources={sources}", "data.validation=0.3", "data.both_directions=true")
    shown = cli("preview", *words, "--limit", "0").stdout
    for form in (
        "English into Croatian.\\nEnglish: one",
        "German? two",
        "English? zwei",
        "user\\nAsk",
        "learns  'Redak",
    ):
        assert form in shown
    assert "would be learned as translation" in cli("experiment=mt-train", *words, status=2).stderr
    assert (
        "de.tsv is read as translation from en to de: 'two 0' → 'zwei 0'"
        in cli("action=training", *words, "dry_run=true").stderr
    )

    training = ("action=training", *words, "trainer.max_steps=2", "trainer.eval_translations=4")
    training += ("generation.max_new_tokens=2", "trainer.global_batch_size=8")
    run = run_here(*training)
    two, scored = (Path(row["dir"]) for row in user.json(*training, "resources.ranks_per_node=2", "then=mt-eval"))
    names = ["loss", "eval_loss", *(f"eval_loss_{name}" for name in ("hr", "de", "chat", "text"))]
    assert [result(two)[name] for name in names] == pytest.approx([result(run)[name] for name in names], abs=1e-4)
    assert [part["name"] for part in result(scored)["sets"]] == ["hr en-hr", "hr hr-en", "de en-de", "de de-en"]
    assert {row["set"] for row in read_rows(scored / "predictions.jsonl") if "zwei" in row["source"]} == {"de de-en"}
    assert (
        "already completed"
        in cli("experiment=mt-eval", f"model.name={two.name}", *training[-2:-1], "resources.ranks_per_node=2").stdout
    )
    user.write("test.tsv", "en\tde\nthree\tdrei\n")
    tested = ("experiment=mt-eval", f"model.name={run.name}", "data.path=test.tsv", "data.target_lang=de")
    assert "German? three" in cli("preview", *tested).stdout

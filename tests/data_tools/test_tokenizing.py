"""What the model sees of an example, and what it learns."""

import datetime
import json

import pytest

from batchyard.data_tools.examples import Example
from batchyard.data_tools.tokenizing import Encoder
from batchyard.spec.data import DataSpec, PromptSpec
from batchyard.spec.errors import RunError

pytestmark = pytest.mark.slow
TEMPLATE = "{source_language}: {input}\n{target_language}: {output}"
PAIRS = [Example('"Yes," he said {output}', "Da\u2028{input}"), Example("null", "čaša")]
CHAT = (
    "{{ bos_token }}{{ strftime_now('%Y') }}{% for turn in messages %}[{{ turn.role }}]\n{{ turn.content | trim }}</s>\n"
    "{% endfor %}{% if add_generation_prompt %}[assistant]\n{% endif %}"
)


@pytest.fixture
def tokenizer(tiny_model):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(tiny_model)


@pytest.fixture
def encode(tokenizer):
    def run(examples, data=None, **prompt):
        """For each example its whole text, and the part that is learned."""
        data = DataSpec(**{"task": "translation", **(data or {})})
        run.encoder = Encoder(tokenizer, PromptSpec(**{"templates": [TEMPLATE], **prompt}), data)
        run.tokens = [tokens for _, tokens in run.encoder.encode(examples)]
        return [(tokenizer.decode(ids), tokenizer.decode(ids[learned])) for ids, learned in run.tokens]

    return run


def assert_generation_sees_the_same_prompt(encode, examples):
    for tokens, prompt in zip(encode.tokens, encode.encoder.prompt_ids(examples), strict=True):
        assert tokens.ids[: len(prompt)].tolist() == prompt
        assert tokens.learned[len(prompt) :].all() and not tokens.learned[len(prompt) - 1]
        assert (prompt[0], prompt.count(0)) == (0, 1)


@pytest.mark.parametrize(("opening", "closing"), [("", ""), ("<s>", "</s>\n")])
def test_only_the_target_and_one_end_token_are_learned_and_braces_stay_text(encode, opening, closing):
    found = encode(PAIRS, templates=[opening + TEMPLATE + closing])
    assert found == [(f"<s>English: {one}\nCroatian: {other}</s>", f" {other}</s>") for one, other, *_ in PAIRS]
    assert_generation_sees_the_same_prompt(encode, PAIRS)


def test_a_token_across_the_boundary_does_not_change_the_prompt(encode):
    examples = [Example("t", "he")]
    assert encode(examples, templates=["A {input}{output}"]) == [("<s>A the</s>", "he</s>")]
    assert_generation_sees_the_same_prompt(encode, examples)


def test_special_tokens_in_a_sentence_stay_text(encode):
    examples = [Example("<s>old</s> new", "staro</s>")]
    assert encode(examples)[0][1] == " staro</s></s>"
    assert encode.tokens[0].ids.tolist().count(1) == 1
    assert_generation_sees_the_same_prompt(encode, examples)


def test_sentencepiece_adds_no_space_where_text_is_encoded_in_pieces():
    from transformers import LlamaTokenizer

    vocabulary = {token: index for index, token in enumerate(["<unk>", "<s>", "</s>", *"▁\n</>sab", "▁b"])}
    tokenizer = LlamaTokenizer(vocabulary, [("▁", "b")])
    for task, example in (("translation", Example("a", "b</s>a")), ("completion", Example("a ", "b"))):
        encoder = Encoder(tokenizer, PromptSpec(templates=["{input} {output}"]), DataSpec(task=task))
        ((_, tokens),) = encoder.encode([example])
        assert (
            "".join(tokenizer.convert_ids_to_tokens(tokens.ids.tolist())).removeprefix("<s>")
            == f"▁a▁{example.target}</s>"
        )


def test_few_shot_pairs_follow_the_direction_and_are_not_trained_on(encode):
    examples = [Example("pas", "dog", backward=True), Example("mačka", "cat", backward=True)]
    templates = {"backward_templates": ["<s>" + TEMPLATE], "shot_pairs": [("cat", "mačka"), ("cow", "krava")]}
    shown = "<s>Croatian: mačka\nEnglish: cat\n\nCroatian: krava\nEnglish: cow\n\n"
    assert encode(examples, **templates) == [(f"{shown}Croatian: pas\nEnglish: dog</s>", " dog</s>")]
    assert encode.encoder.dropped == {"shown in the prompt as a few-shot example": 1}
    assert_generation_sees_the_same_prompt(encode, examples[:1])


def test_variants_are_drawn_by_sentence_and_seed(encode):
    examples, templates = [Example(f"s{n}", "t") for n in range(40)], ["A {input} {output}", "B {input} {output}"]

    def draws(examples, seed):
        return [text[3] for text, _ in encode(examples, templates=templates, seed=seed)]

    assert 10 < draws(examples, 0).count("A") < 30
    assert draws(examples[::-1], 0) == draws(examples, 0)[::-1]
    assert 10 < sum(one == other for one, other in zip(draws(examples, 0), draws(examples, 1), strict=True)) < 30


def test_the_models_chat_template(encode, tokenizer):
    with pytest.raises(RunError, match="no chat template"):
        encode(PAIRS, chat_template=True)
    tokenizer.chat_template = CHAT
    ((text, learned),) = encode(PAIRS[1:], chat_template=True, system="Be brief.", shot_pairs=[("a", "b")])
    turns = "[system]\nBe brief.</s>\n[user]\nEnglish: a\nCroatian:</s>\n[assistant]\nb</s>\n[user]\nEnglish: null\nCroatian:"
    assert (text, learned) == (f"<s>2024{turns}</s>\n[assistant]\nčaša</s>", "čaša</s>")
    assert datetime.date.today().year != 2024
    assert_generation_sees_the_same_prompt(encode, PAIRS[1:])


def test_of_a_conversation_every_reply_is_learned(encode, tokenizer):
    tokenizer.chat_template = CHAT
    turns = (("user", "Hi"), ("assistant", " Bok </s> ti "), ("user", "Bye"), ("assistant", "Zbogom"))
    examples = [Example("Bye", "Zbogom", messages=turns)]
    ((text, learned),) = encode(examples, data={"task": "chat"})
    messages = [{"role": role, "content": content} for role, content in turns]
    assert text[len("<s>2024") :] + "\n" == tokenizer.apply_chat_template(messages, tokenize=False)[len("<s>2024") :]
    assert learned == "Bok </s> ti</s>Zbogom</s>"
    assert_generation_sees_the_same_prompt(encode, examples)


def test_the_settings_that_a_tokenizer_was_saved_with_neither_cut_nor_pad(encode, tokenizer):
    tokenizer.bos_token = None
    expected = encode(PAIRS)
    tokenizer.backend_tokenizer.enable_truncation(5)
    tokenizer.backend_tokenizer.enable_padding(length=200)
    assert encode(PAIRS) == expected


def test_a_long_pair_is_counted_and_never_cut(encode):
    assert len(encode([Example("a", "b"), Example("a", "b " * 50)], data={"max_length": 40})) == 1
    assert encode.encoder.dropped == {"longer than data.max_length=40": 1}


@pytest.mark.parametrize("length", [3, 4, 7, 100])
def test_every_token_of_running_text_is_learned_once(encode, length):
    documents = [Example("", "Prvi redak."), Example("", "Skriven.", held_out=True), Example("", "I drugi.")]
    encode(documents, data={"task": "text", "max_length": length})
    parts = {False: [], True: []}
    for document, (ids, learned) in encode.encoder.encode(documents):
        assert len(ids) <= length and ids[0] == 0 and ids[1] != 0
        parts[document.held_out] += ids[learned].tolist()
    assert list(map(encode.encoder.tokenizer.decode, parts.values())) == ["Prvi redak.</s>I drugi.</s>", "Skriven.</s>"]


def test_preview(cli, user, tiny_model):
    user.write("pairs.tsv", "en\thr\none\tjedan\ntwo\tdva\nlonely\t\nthree\ttri\n")
    words = ("preview", f"model.name={tiny_model}", "data.path=pairs.tsv", "data.validation=0")
    done = cli(*words, "data.both_directions=true", "prompt.language=hr", "--limit", "0", "--json")
    rows = json.loads(done.stdout)
    assert [row["source"] for row in rows] == ["one", "jedan", "two", "dva", "three", "tri"]
    assert all(row["labels"][0] == -100 and row["labels"][-2:] == row["input_ids"][-2:] for row in rows)
    assert "Left out: 1 with an empty side" in done.stderr
    shown = cli(*words, "prompt.shots=1", "--limit", "1").stdout
    assert shown.count("Translate English") == 2 and "learns  ' jedan</s>'" in shown
    assert "only 3 pairs" in cli(*words, "prompt.shots=3", status=2).stderr
    assert "no chat template" in cli(*words, "prompt.chat_template=true", status=2).stderr
    assert not user.root.exists()


def test_the_space_that_joins_a_completion_is_no_part_of_a_turn(tokenizer):
    tokenizer.chat_template = CHAT.replace(" | trim", "")

    def learned(target, version=2):
        encoder = Encoder(tokenizer, PromptSpec(chat_template=True), DataSpec(task="completion"), None, version)
        return encoder.renderers[""].render(Example("The sky is", target))[1]

    assert [learned(" blue"), learned("  blue"), learned(" blue", 1)] == ["blue</s>", "  blue</s>", " blue</s>"]

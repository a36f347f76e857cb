import json
import random
import unicodedata
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from batchyard.data_tools import holding_out
from batchyard.data_tools.corpus import Corpus
from batchyard.spec.data import DataSpec
from batchyard.spec.errors import RunError

from support.user import SHARED_DATA

VARIANTS = (
    str,
    str,
    str.upper,
    str.lower,
    lambda text: text.replace(" ", "  "),
    lambda text: unicodedata.normalize("NFD", text),
)


def write_pairs(path, pairs):
    path.write_text("".join(json.dumps({"en": en, "hr": hr}) + "\n" for en, hr in pairs))
    return str(path)


def split(**settings):
    corpus = Corpus(DataSpec(**settings), "", True)
    examples = list(corpus)
    return corpus, *([example for example in examples if example.held_out == held] for held in (False, True))


def sentences(pairs):
    return {" ".join(unicodedata.normalize("NFC", side).lower().split()) for pair in pairs for side in pair[:2]}


def tangled_pairs(draw, count):
    """With repeats, several translations of a sentence, variants of its spelling, and both directions."""
    numbers = [(draw.randrange(count), draw.randrange(3)) for _ in range(count)]
    pairs = [(f"It is {one}.", f"Već je {one + other * draw.randrange(2)}.") for one, other in numbers]
    return [tuple(draw.choice(VARIANTS)(side) for side in pair[:: draw.choice((1, 1, -1))]) for pair in pairs]


@given(
    seed=st.integers(0, 1000),
    share=st.sampled_from([0.05, 0.2, None]),
    look_ahead=st.sampled_from([10_000, 30]),
    options=st.fixed_dictionaries({"both_directions": st.booleans(), "deduplicate": st.booleans()}),
    weight=st.sampled_from([None, 1]),
)
def test_no_held_out_or_excluded_sentence_is_trained_on(tmp_path_factory, seed, share, look_ahead, options, weight):
    folder, pairs = tmp_path_factory.mktemp("split"), tangled_pairs(random.Random(seed), 200)
    parts = {"big": pairs[:140], "small": pairs[140:185], "dev": pairs[185:195], "test": pairs[195:]}
    paths = {name: write_pairs(folder / f"{name}.jsonl", part) for name, part in parts.items()}
    sources = [{"path": paths[name], "weight": weight} for name in ("big", "small")]
    with mock.patch.object(holding_out, "LOOK_AHEAD", look_ahead):
        corpus, trained, held_out = split(
            sources=sources, validation=share or paths["dev"], exclude=[paths["test"]], **options
        )
    assert held_out and len(trained) > 60
    assert sentences(trained).isdisjoint(sentences(held_out) | sentences(parts["test"]))
    if not weight:
        kept = [example for example in (*trained, *(held_out if share else ())) if not example.backward]
        assert len(kept) + corpus.dropped.total() == 185


@pytest.mark.parametrize("order", [1, -1])
def test_translations_of_one_sentence_are_held_out_together_in_any_order(tmp_path, order):
    pairs = [(f"e{number}", f"h{number}-{other}")[::order] for number in range(100) for other in range(10)]
    corpus, trained, held_out = split(path=write_pairs(tmp_path / "a.jsonl", pairs))
    assert (len(trained), len(held_out), corpus.dropped) == (950, 50, {})
    assert set(split(path=write_pairs(tmp_path / "b.jsonl", pairs[::-1]))[2]) == set(held_out)


def test_a_sentence_that_most_examples_share_is_not_held_out(tmp_path):
    common = [(f"e{number}", "h") for number in range(80)]
    _, trained, held_out = split(
        path=write_pairs(tmp_path / "a.jsonl", common + [(f"x{n}", f"y{n}") for n in range(20)])
    )
    assert (len(trained), len(held_out)) == (95, 5)
    corpus, trained, held_out = split(path=write_pairs(tmp_path / "b.jsonl", common))
    assert (len(trained), held_out) == (80, []) and "Nothing is held out" in corpus.warnings[0]


@pytest.mark.parametrize("label", ["yes {}", "The feeling of this review is number {}."])
@pytest.mark.parametrize("is_chat", [False, True])
def test_a_prompt_is_held_out_whole_and_a_label_is_still_learned(tmp_path, label, is_chat):
    rows = [(f"Review {number % 100}", label.format(number % 3)) for number in range(200)]
    records = [
        {"messages": [{"role": "user", "content": prompt}, {"role": "assistant", "content": reply}]}
        if is_chat
        else {"prompt": prompt, "completion": reply}
        for prompt, reply in rows
    ]
    (path := tmp_path / "a.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    _, trained, held_out = split(path=str(path))
    assert (len(trained), len(held_out)) == (190, 10)
    assert {example.source for example in trained}.isdisjoint(example.source for example in held_out)


def write_replies(path, rows):
    path.write_text("".join(json.dumps({"prompt": prompt, "completion": reply}) + "\n" for prompt, reply in rows))
    return str(path)


@pytest.mark.parametrize("has_file", [False, True])
def test_labels_that_first_come_late_in_a_corpus_are_still_learned(tmp_path, monkeypatch, has_file):
    monkeypatch.setattr(holding_out, "LOOK_AHEAD", 50)
    rows = [(f"Review {number}", f"The feeling of this review is number {number // 101}.") for number in range(303)]
    validation = write_replies(tmp_path / "dev.jsonl", [("Another review", rows[-1][1])]) if has_file else 0.2
    corpus, trained, held_out = split(path=write_replies(tmp_path / "a.jsonl", rows), validation=validation)
    assert held_out and not corpus.dropped and len({example.target for example in trained}) == 3


def test_the_sentences_of_a_validation_paragraph_are_not_trained_on(tmp_path):
    pairs = [(f"This is sentence number {number}.", f"Ovo je rečenica broj {number}.") for number in range(10)]
    paragraph = [" ".join(side) for side in zip(*pairs[:3], strict=True)]
    files = {
        "path": write_pairs(tmp_path / "a.jsonl", pairs),
        "validation": write_pairs(tmp_path / "b.jsonl", [paragraph]),
    }
    assert [example[:2] for example in split(**files)[1]] == pairs[3:]

    preamble = "Below is an instruction for a task. Write a response that completes it."
    prompts = [(f"{preamble} {source}", target) for source, target in pairs]
    files = {"path": write_replies(tmp_path / "c.jsonl", prompts[3:])}
    assert len(split(**files, validation=write_replies(tmp_path / "d.jsonl", prompts[:3]))[1]) == 7


def test_an_excluded_record_with_an_empty_side_takes_out_no_text(tmp_path):
    (text := tmp_path / "text.txt").write_text("Jedan dokument.\nDrugi dokument.\n")
    excluded = write_replies(tmp_path / "test.jsonl", [("A question", "An answer"), ("", "No question")])
    assert len(split(path=str(text), validation=0, exclude=excluded)[1]) == 2


def test_weights_count_the_examples_of_both_directions(tmp_path):
    rows = [(f"One {number}", f"Jedan {number}") for number in range(12)]
    pairs = {"name": "pairs", "path": write_pairs(tmp_path / "a.jsonl", rows), "weight": 1}
    replies = {"name": "replies", "path": write_replies(tmp_path / "b.jsonl", rows), "weight": 1}
    _, trained, _ = split(sources=[pairs, replies], validation=0, both_directions=True)
    assert [sum(example.origin == name for example in trained) for name in ("pairs", "replies")] == [24, 24]


def test_a_test_set_is_excluded_in_any_format_and_inside_running_text(tmp_path):
    lines = [f"Ovo je rečenica broj {number}" for number in range(30)]
    documents = [f"Naslov bez točke {line.upper()}, i još nešto." for line in lines]
    (text := tmp_path / "text.txt").write_text("\n".join(documents))
    (one_side := tmp_path / "test.hr").write_text(lines[1])
    (no_header := tmp_path / "test.txt").write_text(f"Two.\t{lines[2]}\n")
    tests = [str(one_side), str(no_header), write_pairs(tmp_path / "test.jsonl", [("Three.", lines[3])])]
    corpus, trained, _ = split(path=str(text), validation=0, exclude=tests)
    assert [example.target for example in trained] == [documents[0], *documents[4:]]
    assert corpus.dropped == {"sharing a sentence with data.exclude": 3}
    with pytest.raises(RunError, match="take out all 30 examples"):
        split(path=str(text), exclude=str(text))


@pytest.mark.skipif(not SHARED_DATA.exists(), reason="needs the shared data")
def test_tatoeba_loses_next_to_nothing_to_its_split():
    source, target = (str(SHARED_DATA / f"tatoeba/tatoeba.hrv-eng.{language}") for language in ("eng", "hrv"))
    corpus, trained, held_out = split(source=source, target=target)
    assert sentences(trained).isdisjoint(sentences(held_out))
    assert corpus.dropped.total() <= 5 < len(held_out)

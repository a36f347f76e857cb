import re

import pytest

from batchyard.data_tools import survey
from batchyard.data_tools.token_cache import describe

from support.tiny_model import write_tiny_model
from support.user import read_json, result

SENTENCE = "The train is late because of the snow. "


@pytest.fixture
def training(user, tiny_model):
    """Of 40 pairs, one has about 700 tokens and one 2,100. The model has 1,024 positions."""
    sources = [f"one {number}" for number in range(38)] + [SENTENCE * 40, SENTENCE * 120]
    user.write("a.tsv", "en\thr\n" + "".join(f"{source}\tjedan {n}\n" for n, source in enumerate(sources)))
    return ("experiment=mt-train", f"model.name={tiny_model}", "data.path=a.tsv", "data.validation=0")


def test_what_is_too_long_is_counted_before_the_queue(cli, training):
    def said(*words, status=0):
        return cli(*training, "dry_run=true", *words, status=status).stderr

    assert "data: 1 of the 40 examples are longer than the model's 1,024 positions" in said()
    assert "data: 2 of the 40 examples are longer than data.max_length=512" in said("data.max_length=512")
    assert "all 40 examples are longer" in said("data.max_length=8", status=2)
    assert "the model has 1024 positions" in said("data.max_length=4096", status=2)
    assert "longer" not in said("skip_checks=[positions]")
    assert "model's 1,024 positions. Split them" in said("experiment=mt-eval", status=2)


def test_a_draw_estimates_the_tokens_and_still_finds_the_one_that_is_too_long(user, cli, training, monkeypatch):
    def said():
        text = cli(*training, "dry_run=true").stderr
        return text, int(re.findall(r"examples of ([\d,]+) tokens", text)[0].replace(",", ""))

    rows = [f"{SENTENCE * (1 + n % 3)}{n}\tjedan {n}\n" for n in range(2000)]
    user.write("a.tsv", "".join(["en\thr\n", *rows, f"{SENTENCE * 120}\tdva\n"]))
    exact, tokens = said()
    monkeypatch.setattr(survey, "_MOST_DRAWN", 400)
    estimate, estimated_tokens = said()
    assert "note: 2,000 examples" in exact and "note: Estimated from a sample: 2,000 examples" in estimate
    assert "about 1 of the 2,001 examples" in estimate and estimated_tokens == pytest.approx(tokens, rel=0.05)


def test_a_length_is_refused_that_leaves_only_held_out_examples(user, cli, training):
    user.write("b.tsv", "en\thr\na\tb\n")
    user.write("a.tsv", f"en\thr\n{SENTENCE * 20}\tdva\n")
    for action in ("action=training", "action=prepare"):
        said = cli(*training, action, "data.validation=b.tsv", "data.max_length=80", status=2).stderr
        assert "which leaves none to train on" in said


@pytest.mark.slow
@pytest.mark.parametrize("words", ["data.max_length=70", "data=sample-hr-text", "prompt.chat_template=true"])
def test_a_dry_run_foretells_the_run(user, cli, run_here, words):
    model = write_tiny_model(user.cwd / "model")
    turn = "{{ one.role }}: {{ one.content }}{{ eos_token }}"
    opening = "{% if add_generation_prompt %}assistant:{% endif %}"
    user.write("model/chat_template.jinja", "{% for one in messages %}" + turn + "{% endfor %}" + opening)
    words = ("experiment=mt-train", f"model.name={model}", words, "trainer.num_train_epochs=0.3")
    said, run = cli(*words, "dry_run=true").stderr, run_here(*words)
    (manifest,) = map(read_json, run.parents[1].glob("cache/tokens-*/manifest.json"))
    assert f"note: {describe(manifest).replace(chr(10), ' ')}\n" in said
    assert f"It trains for {result(run)['steps']} step" in said


@pytest.mark.slow
def test_every_example_that_fits_the_positions_is_kept(run_here, training):
    metrics = result(run_here(*training, "trainer.max_steps=1"))
    assert (metrics["examples"], metrics["dropped"]) == (39, {"longer than the model's 1024 positions": 1})


def test_an_example_too_long_for_the_memory_is_refused_with_a_length_that_fits(user, cli, training):
    model = write_tiny_model(user.cwd / "long", max_position_embeddings=1 << 20)
    user.write("a.tsv", f"en\thr\none\tjedan\n{SENTENCE * 3000}\tdva\n")
    site = ("cluster=leonardo", "cluster.account=a", "cluster.node.gpu_memory_gb=0.05", "dry_run=true")
    words = (*training, f"model.name={model}", *site)
    (length,) = re.findall(r"It fits with (data.max_length=\d+)", cli(*words, status=2).stderr)
    said = cli(*words, length).stderr
    assert "[memory]" not in said and "data: 1 of the 2 examples" in said

import re

import pytest

from support.tiny_model import write_tiny_model
from support.user import result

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

    assert "about 1 of the 40 examples are longer than the model's 1,024 positions" in said()
    assert "about 2 of the 40 examples are longer than data.max_length=512" in said("data.max_length=512")
    assert "all 40 examples are longer" in said("data.max_length=8", status=2)
    assert "the model has 1024 positions" in said("data.max_length=4096", status=2)
    assert "longer" not in said("skip_checks=[positions]")
    assert "model's 1,024 positions. Split them" in said("experiment=mt-eval", status=2)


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
    assert "[memory]" not in said and "about 1 of the 2 examples" in said

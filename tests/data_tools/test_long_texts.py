import pytest

from batchyard.data_tools import long_texts
from batchyard.data_tools.examples import Example
from batchyard.data_tools.tokenizing import Encoder
from batchyard.models.plain_tokenizer import PlainTokenizer
from batchyard.spec.data import DataSpec, PromptSpec

TEXTS = ["".join(f"Vlak {n} kasni  zbog snijega, čovječe. " for n in range(600)), "a" * 20_000, "列車は遅れ" * 4000]


class Counting:
    """A backend that notes the length of each text that it is given."""

    def __init__(self, backend):
        self._backend, self.lengths = backend, []

    def __getattr__(self, name):
        def call(*texts, **options):
            for given in texts:
                self.lengths += map(len, [given] if isinstance(given, str) else given)
            return getattr(self._backend, name)(*texts, **options)

        return call


@pytest.fixture
def tokenizer(tiny_model, monkeypatch):
    monkeypatch.setattr(long_texts, "_WINDOW", 2000)
    monkeypatch.setattr(long_texts, "_OVERLAP", 200)
    tokenizer = PlainTokenizer(tiny_model)
    tokenizer.backend_tokenizer = Counting(tokenizer.backend_tokenizer)
    return tokenizer


@pytest.mark.parametrize("text", TEXTS, ids=["words", "one letter", "no spaces"])
def test_a_long_document_has_the_same_tokens_window_by_window(tokenizer, monkeypatch, text):
    def blocks():
        encoder = Encoder(tokenizer, PromptSpec(), DataSpec(path="a", task="text", max_length=64))
        return [
            tokens.ids.tolist() for _, tokens in encoder.encode(Example("", one) for one in ("Prvi.", text, "Kraj."))
        ]

    at_once = blocks()
    tokenizer.backend_tokenizer.lengths.clear()
    monkeypatch.setattr(long_texts, "LONG", 5000)
    assert blocks() == at_once
    assert max(tokenizer.backend_tokenizer.lengths) == 2000


def test_an_example_far_too_long_is_left_out_after_its_first_window(tokenizer):
    encoder = Encoder(tokenizer, PromptSpec(), DataSpec(path="a", task="completion"), 100)
    short = Example("Vlak?", "Da.")
    kept = [example for example, _ in encoder.encode([Example(TEXTS[0], "Da."), short])]
    assert (kept, encoder.dropped) == ([short], {"longer than the model's 100 positions": 1})
    assert sum(tokenizer.backend_tokenizer.lengths) < 5000

import io
import json

import pytest
from sacrebleu.metrics import BLEU, CHRF, TER

OURS = ["the train came late", "we painted the old fence", "it rains a lot here"]
FIRST = [
    "the train came late again this morning",
    "we painted the old fence green last week",
    "it rains a lot here in May",
]
SECOND = ["", "", "here it rains a lot in the spring"]
TABBED = [f"{first}\t{second}" for first, second in zip(FIRST, SECOND, strict=True)]


@pytest.fixture
def score(cli, user):
    files = {"ours": OURS, "first": FIRST, "second": SECOND, "tabbed": TABBED, "ragged": map(str.strip, TABBED)}
    for name, lines in files.items():
        user.write(name, "".join(f"{line}\n" for line in lines))
    return lambda line, **more: cli("score", *line.split(), "--json", **more)


@pytest.mark.parametrize(
    "line", ["ours first second", "ours second first", "ours tabbed", "ours ragged --num-refs 2", "- first second"]
)
def test_an_empty_reference_is_no_reference(score, monkeypatch, line):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO("\n".join(OURS).encode())))
    found = json.loads(score(line).stdout)
    for name, metric in {"bleu": BLEU(), "chrf": CHRF(), "ter": TER()}.items():
        assert found[name] == metric.corpus_score(OURS, [FIRST, [one or None for one in SECOND]]).score
        assert found[f"{name}_signature"] == str(metric.get_signature())


def test_a_stray_tab_is_a_space(score):
    done = score("ours ragged")
    assert "tabs in 1 of 3 lines" in done.stderr and "--num-refs 2" in done.stderr
    assert done.stdout == score("ours tabbed --num-refs 1").stdout
    assert "have up to 2" in score("ours tabbed --num-refs 3", status=2).stderr

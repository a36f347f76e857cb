"""The share of outputs in the wrong language. The sentences here are model-written."""

import json

import pytest

from batchyard.evaluation.scores import sentence_scores

from support import corpora

CROATIAN = "Vlada je jučer predstavila novi zakon o visokom obrazovanju."
SERBIAN = "Влада је јуче представила нови закон о високом образовању."
ENGLISH = "The government presented a new law on higher education yesterday."


@pytest.mark.slow
@pytest.mark.parametrize(
    ("language", "text", "is_wrong"),
    [
        ("hr", CROATIAN, False),
        ("hrv_Latn", ENGLISH, True),
        ("hr", SERBIAN, True),
        ("sr", SERBIAN, False),
        ("sr-Latn", SERBIAN, True),
        ("hr", "2024.", False),
        ("hr", "", False),
        ("zho_Hans", "政府昨天提出了一项新的高等教育法。", False),
        ("ja", "政府昨天提出了一项新的高等教育法。", True),
        ("nb", "Regjeringen la i går fram en ny lov om høyere utdanning.", False),
    ],
)
def test_one_output(language, text, is_wrong):
    assert sentence_scores("wrong_language", [ENGLISH], [text], None, language) == [100 * is_wrong]


@pytest.mark.slow
def test_the_language_is_given_or_is_that_of_the_references(cli, user):
    user.write("ours", f"{CROATIAN}\n" * 3 + ENGLISH)
    user.write("ref", f"{CROATIAN}\n" * 4)
    words = ("score", "--metrics", "wrong_language", "ours")
    for more, share in (("ref", 25), ("--lang hr", 25), ("ref --lang en", 75)):
        assert json.loads(cli(*words, *more.split(), "--json").stdout)["wrong_language"] == share
    assert "needs the target language" in cli(*words, status=2).stderr
    assert "does not know the language mnk" in cli(*words, "--lang", "mnk", status=2).stderr
    run = ("experiment=mt-eval", "metrics=[wrong_language]", "data.target_lang=mnk", "dry_run=true")
    assert "does not know the language mnk" in cli(*run, status=2).stderr


@pytest.mark.slow
@pytest.mark.slowest
def test_on_news():
    texts = {"en": "src.eng", "hr": "ref.hrv", "de": "ref.deu"}
    for wanted in texts:
        for language, name in texts.items():
            flags = sentence_scores("wrong_language", lines := corpora.ntrex_lines(name), lines, None, wanted)
            share = sum(flags) / len(flags)
            assert share < 1 if language == wanted else share > 99

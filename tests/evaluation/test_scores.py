import json
import random
import re
import subprocess
import sys

import numpy as np
import pytest

from batchyard.data_tools.mixture import Mixture
from batchyard.runs import files
from batchyard.spec.data import DataSpec
from batchyard.spec.spec import PlannedSpec
from batchyard.spec.storage import dump_spec

from support import corpora

SENTENCES = [hr for _, hr in corpora.sample_pairs()]


def garbled(sentences, share, seed):
    """Loses and swaps some words, and leaves one sentence empty."""
    chance, found = random.Random(seed), []
    for sentence in sentences[1:]:
        words = [word for word in sentence.split(" ") if chance.random() > share]
        found.append(" ".join(words[1:] + words[:1] if chance.random() < share else words))
    return ["", *found]


@pytest.fixture
def write(user):
    def write(**streams):
        for name, sentences in streams.items():
            user.write(name, "".join(f"{sentence}\r\n" for sentence in sentences))

    return write


def sacrebleu(user, line):
    command = [sys.executable, "-m", "sacrebleu", *line.split(), "--width", "10", "--format", "json"]
    return json.loads(subprocess.run(command, cwd=user.cwd, capture_output=True, text=True, check=True).stdout)


@pytest.mark.slow
@pytest.mark.parametrize("references", ["one", "one two"])
def test_scores_equal_the_sacrebleu_commands(cli, user, write, references):
    sentences = SENTENCES if references == "one" else corpora.ntrex_lines("ref.hrv")[:200]
    # The command takes a gap for a reference of no words.
    write(ours=garbled(sentences, 0.3, 0), one=sentences, two=[one or "x" for one in garbled(sentences, 0.2, 1)])
    ours = json.loads(cli("score", "ours", *references.split(), "--json").stdout)
    theirs = sacrebleu(user, f"{references} -i ours -m bleu chrf ter")
    theirs.append(sacrebleu(user, f"{references} -i ours -m chrf --chrf-word-order 2"))
    for name, expected in zip(("bleu", "chrf", "ter", "chrf++"), theirs, strict=True):
        assert ours[name] == pytest.approx(expected["score"], abs=1e-6)
        assert ours[f"{name}_signature"] == expected["signature"]
        assert ours[f"{name}_low"] < ours[name] < ours[f"{name}_high"]


@pytest.mark.slow
def test_the_paired_test_and_the_intervals_are_sacrebleus(cli, write):
    from sacrebleu.metrics import BLEU, CHRF
    from sacrebleu.significance import PairedTest

    systems = {"base": garbled(SENTENCES, 0.3, 0), "ours": garbled(SENTENCES, 0.3, 1)}
    write(**systems, one=SENTENCES)
    ours = json.loads(cli("score", "ours", "one", "--baseline", "base", "--metrics", "bleu,chrf", "--json").stdout)
    _, theirs = PairedTest(list(systems.items()), {"BLEU": BLEU(), "chrF2": CHRF()}, [SENTENCES], "bs")()
    for name, (base, expected) in (("bleu", theirs["BLEU"]), ("chrf", theirs["chrF2"])):
        assert 0.01 < ours[f"{name}_p"] == pytest.approx(expected.p_value, abs=1e-9)
        assert ours[f"{name}_difference"] == pytest.approx(expected.score - base.score)
        assert ours[f"{name}_high"] - ours[f"{name}_low"] == pytest.approx(2 * expected.ci, abs=1e-4)


@pytest.mark.slow
def test_the_other_scores_are_nltks_and_so_are_their_statistics():
    from nltk.translate import gleu_score, nist_score, ribes_score
    from sacrebleu.tokenizers.tokenizer_13a import Tokenizer13a

    from batchyard.evaluation.metrics import measure
    from batchyard.evaluation.scores import score

    streams = [garbled(SENTENCES, 0.3, 0), SENTENCES, [one or "x" for one in garbled(SENTENCES, 0.2, 1)]]
    words, *references = ([Tokenizer13a()(sentence).split() for sentence in stream] for stream in streams)
    theirs = {"gleu": (gleu_score.corpus_gleu, 100), "nist": (nist_score.corpus_nist, 1)}
    for name, (function, scale) in (theirs | {"ribes": (ribes_score.corpus_ribes, 100)}).items():
        expected = scale * function(list(zip(*references, strict=True)), words)
        measured = measure(name, streams[0], streams[1:], "hr")
        assert [measured.score, measured.from_totals(np.sum(measured.statistics, 0))] == pytest.approx([expected] * 2)
        # An untrained model writes little or nothing.
        assert score(["", ""], [["a b", "c"]], [name], "hr")[f"{name}_high"] == 0
        assert score(["a b", ""], [["a b", "c"]], [name], "hr", intervals=False)[name] > 0


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("two three", "two has 2 lines and three has 3"),
        ("two two --baseline three", "three has 3"),
        ("two absent", "absent cannot be read"),
        ("none none", "none: has no sentences"),
        ("two two --encoding nonesuch", "is not an encoding"),
        ("two two --metrics blue", "Did you mean bleu?"),
    ],
)
def test_score_refuses(cli, write, line, message):
    write(two=["a", "b"], three=["a", "b", "c"], none=[])
    assert message in cli("score", *line.split(), status=2).stderr


def test_compare_tests_each_set_of_each_run_and_refuses_other_test_sets(cli, user, planned):
    spec = dump_spec(PlannedSpec.model_validate(planned("experiment=mt-eval", "metrics=[chrf]")[0]))

    def evaluation(name, hypotheses, references=SENTENCES[:60]):
        pairs = enumerate(zip(hypotheses, references, strict=False))
        rows = [{"source": "s", "reference": r, "hypothesis": h, "set": "ab"[n // 30]} for n, (h, r) in pairs]
        user.write(f"outputs/runs/{name}-0123456789/spec.yaml", spec)
        user.write(f"outputs/runs/{name}-0123456789/predictions.jsonl", files.as_json_lines(rows))

    evaluation("base", weak := garbled(SENTENCES, 0.5, 0))
    evaluation("tuned", SENTENCES[:30] + weak[30:])
    evaluation("other", weak, SENTENCES[1:61])
    evaluation("worse", garbled(SENTENCES, 0.7, 0))
    better, same = json.loads(cli("compare", "base", "tuned", "--json").stdout)
    assert (better["set"], better["examples"], better["chrf"], better["chrf_p"]) == ("a", 30, 100, 1 / 1001)
    assert (same["chrf_difference"], same["chrf_p"]) == (0, 1)
    assert "different test sets (sentence 1 differs)" in cli("compare", "base", "other", status=2).stderr

    user.write("outputs/runs/queued-0123456789/spec.yaml", spec)
    sweep = [f"{name}-0123456789" for name in ("worse", "queued", "base", "tuned")]
    user.write("outputs/sweeps/all/sweep.json", json.dumps({"runs": sweep}))
    done = cli("compare", "base", "all")
    assert re.findall(r"^(\w+)-0123456789 +chrf", done.stdout, re.M) == ["tuned", "worse"] * 2
    assert re.search(r"^tuned.* 100.00 .* 0.001\* +unknown", done.stdout, re.M)
    assert "Left out, with no translations: queued-0123456789" in done.stderr
    cli("rename", "tuned", "final-hr")
    assert re.search(r"^final-hr +tuned-0123456789 +chrf", cli("compare", "base", "final-hr").stdout, re.M)
    assert "holds 3 evaluations" in cli("compare", "all", "tuned", status=2).stderr


def test_a_test_sets_languages_are_those_of_its_source_and_direction():
    german, croatian = ({"path": f"/{language}.tsv", "target_lang": language} for language in ("de", "hr"))
    alone, both = (Mixture(DataSpec(sources=own, both_directions=True)) for own in ([german], [croatian, german]))
    assert list(map(alone.languages_of_set, ("en-de", "de-en"))) == [("en", "de"), ("de", "en")]
    assert list(map(both.languages_of_set, ("hr hr-en", "de en-de"))) == [("hr", "en"), ("en", "de")]

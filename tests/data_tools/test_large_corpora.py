import itertools
import json

import pytest

from batchyard.data_tools import sampling, sizes
from batchyard.data_tools.corpus import Corpus
from batchyard.data_tools.readers import encodings
from batchyard.data_tools.survey import Summary, survey
from batchyard.spec.data import DataSpec
from batchyard.spec.errors import RunError

pytestmark = pytest.mark.slow

LEONARDO = ("cluster=leonardo", "cluster.account=a")


@pytest.fixture(autouse=True)
def small_limits(monkeypatch):
    monkeypatch.setattr(sizes, "LARGE_BYTES", 50_000)
    monkeypatch.setattr(sampling, "EXAMPLES", 600)
    monkeypatch.setattr(encodings, "_BLOCK", 1024)


def pairs(count, first=0):
    """Every tenth has an empty side."""
    return [
        (f"Bus {n:05} is running late.", f"Vlak {n:05} kasni." if n % 10 else "") for n in range(first, first + count)
    ]


def table(rows):
    return "en\thr\n" + "".join(f"{en}\t{hr}\n" for en, hr in rows)


@pytest.fixture
def forms(user):
    """The same 6,000 pairs in each way that a sample is taken."""
    rows = pairs(6000)
    for shard in range(20):
        lines = (json.dumps({"en": en, "hr": hr}) + "\n" for en, hr in pairs(300, 300 * shard))
        user.write(f"shards/{shard:02}.jsonl", "".join(lines))
    en, hr = (str(user.write(f"a.{tag}", "".join(f"{row[n]}\n" for row in rows))) for n, tag in enumerate(("en", "hr")))
    path = str(user.write("a.tsv", table(rows)))
    mixed = [{"path": path, "weight": 1}, {"path": str(user.write("b.tsv", table(pairs(90, 7000)))), "weight": 1}]
    return {
        "table": {"path": path},
        "aligned": {"source": en, "target": hr, "both_directions": True},
        "shards": {"path": str(user.cwd / "shards")},
        "mixed": {"sources": mixed},
    }


@pytest.mark.parametrize("large", [False, True])
@pytest.mark.parametrize("form", ["table", "aligned", "shards", "mixed"])
def test_a_sample_foretells_the_whole(forms, form, large):
    data = DataSpec(**forms[form], validation=0.1)
    summary, corpus = survey(data, "", 2, split=True, large=large), Corpus(data, "", True)
    held_out = [example.held_out for example in corpus]
    assert summary.estimated == ("all" if large else "split")
    assert summary[:2] == pytest.approx((held_out.count(False), held_out.count(True)), rel=0.15)
    assert dict(summary.dropped) == pytest.approx(dict(corpus.dropped), rel=0.15 if large else 0)
    assert Summary.from_json(json.loads(json.dumps(summary.as_json()))) == summary


def test_shards_of_unequal_length_are_refused_also_after_the_sample(user):
    for shard, tag in itertools.product((0, 1), ("en", "hr")):
        count = 1001 if (shard, tag) == (1, "hr") else 1000
        user.write(f"{tag}/{shard}.txt", "".join(f"{tag} {shard} {n}\n" for n in range(count)))
    with pytest.raises(RunError, match="must be equally long"):
        survey(DataSpec(source=str(user.cwd / "en"), target=str(user.cwd / "hr")), "", 2, split=True, large=False)


def test_a_late_fault_is_left_to_the_job_only_in_a_large_corpus(user, cli, tiny_model, monkeypatch):
    user.write("a.tsv", table(pairs(4000)) + "one\ttoo\tmany\n")
    words = ("experiment=mt-train", "action=prepare", f"model.name={tiny_model}", "data.path=a.tsv")
    said = cli(*words, "dry_run=true").stderr
    assert "only a sample was checked" in said and "Estimated from a sample: 3," in said
    assert "Bus 00001" in cli("preview", *words).stdout
    assert "line 4002, has 3 columns" in cli(*words, status=1).stderr
    monkeypatch.setattr(sizes, "LARGE_BYTES", 10**6)
    assert "line 4002, has 3 columns" in cli(*words, "dry_run=true", status=2).stderr


def test_a_large_corpus_is_tokenized_ahead_of_the_gpus(user, dry_run, tiny_model):
    def jobs(*words):
        rows = dry_run("experiment=mt-train", f"model.name={tiny_model}", *LEONARDO, *words)
        return [(row["id"], row["partition"], "--gres" in row["script"]) for row in rows]

    user.write("large.tsv", table(pairs(4000)))
    user.write("small.tsv", table(pairs(400)))
    ahead, training = jobs("data.path=large.tsv")
    assert (ahead[1:], training[1:]) == (("lrd_all_serial", False), ("boost_usr_prod", True))
    assert jobs("data.path=large.tsv", "prepare.ahead=false") == [training]
    assert len(jobs("data.path=small.tsv")) == len(jobs("data.path=large.tsv", "data.max_examples=100")) == 1


def test_a_test_set_is_sought_only_in_a_sample_of_a_large_corpus(user, cli, tiny_model):
    def said(first, status):
        user.write("conf/experiment/mine.yaml", "# @package _global_\ndefaults: [mt-eval]\ndata: {path: test.tsv}\n")
        user.write("test.tsv", table(pairs(20, first)))
        words = ("experiment=mt-train", f"model.name={tiny_model}", "data.path=a.tsv", "then=mine", "dry_run=true")
        return cli(*words, status=status).stderr

    user.write("a.tsv", table(pairs(4000)))
    assert "test examples were trained on" in said(0, 2)
    assert "only a sample of a large corpus was searched" in said(3900, 0)

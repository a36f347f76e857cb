import io
import os
import re
from collections import Counter

import pytest

from batchyard.data_tools import checks, corpus, fingerprints, holding_out, waiting
from batchyard.data_tools.corpus import Corpus, content_key, submitted_corpus
from batchyard.spec.data import DataSpec
from batchyard.spec.errors import RunError
from batchyard.spec.spec import PlannedSpec

from support import corpora
from support.user import REPO, wait_until


def numbered(count, mark=""):
    return [(f"e{mark}{number}", f"h{mark}{number}") for number in range(count)]


@pytest.fixture
def table(user):
    def write(name, pairs):
        user.write(name, "en\thr\n" + "".join(f"{en}\t{hr}\n" for en, hr in pairs))
        return str(user.cwd / name)

    return write


@pytest.fixture
def spec_of(planned):
    return lambda *words: PlannedSpec.model_validate(planned("action=training", "model.name=a/b", *words)[0])


def parts(found):
    examples = list(found)
    return ([example[:2] for example in examples if example.held_out == held] for held in (False, True))


def test_every_dropped_example_is_counted_with_its_reason(table):
    pairs = [*numbered(40), ("lonely", " "), ("", ""), ("e1", "h1"), ("h2", "e2"), ("a", "much longer")]
    found = Corpus(DataSpec(path=table("a.tsv", pairs), deduplicate=True, max_length_ratio=3, validation=0.1), "", True)
    for _ in range(2):
        trained, held_out = parts(found)
        assert (len(held_out), sorted(trained + held_out)) == (4, sorted(numbered(40)))
        assert found.dropped == {
            "with an empty side": 1,
            "duplicates": 2,
            "with one side over 3 times as long as the other": 1,
        }
    assert found.fraction_read == 1


@pytest.mark.parametrize("look_ahead", [10_000, 50])
def test_a_held_out_pair_is_never_trained_on(table, monkeypatch, look_ahead):
    monkeypatch.setattr(holding_out, "LOOK_AHEAD", look_ahead)
    pairs = numbered(500)
    path = table("a.tsv", pairs + [pair[::-1] for pair in pairs] + pairs)
    found = Corpus(DataSpec(path=path, both_directions=True, validation=0.2), "", True)
    trained, held_out = parts(found)
    assert len(held_out) == len(set(held_out))
    # Of a large corpus a pair is drawn by its source, and here each has two.
    assert len(held_out) == (200 if look_ahead > 1500 else pytest.approx(360, abs=40))
    assert set(trained).isdisjoint(held_out)
    assert len(trained) + len(held_out) + 2 * found.dropped["repeating a held-out example"] == 3000
    assert [example.backward for example in found][:4] == [False, True, False, True]


def test_validation_files_come_last_and_what_shares_their_sentences_is_left_out(table):
    validation = [("e1", "h1"), ("E2", "other"), ("new", "novo")]
    found = Corpus(DataSpec(path=table("a.tsv", numbered(4)), validation=table("b.tsv", validation)), "", True)
    assert [example[:2] for example in found] == [("e0", "h0"), ("e3", "h3"), *validation]
    assert found.dropped == {"repeating a held-out example": 1, "sharing a sentence with a held-out example": 1}


def test_weights_are_shares_and_no_example_goes_unused(table):
    sources = [{"path": table("big.tsv", numbered(90)), "weight": 3}, {"path": table("b.tsv", numbered(13, "s"))}]
    sources[1] |= {"weight": 1, "name": "small"}
    examples = list(Corpus(DataSpec(sources=sources, validation=0), "", True))
    assert Counter(example.origin for example in examples) == {"big": 90, "small": 30}
    assert sorted(Counter(example.source for example in examples).values()) == [1] * 90 + [2] * 9 + [3] * 4
    trained, held_out = parts(Corpus(DataSpec(sources=sources, validation=0.4), "", True))
    assert set(trained).isdisjoint(held_out)
    with pytest.raises(RunError, match="small would be repeated 2,308 times an epoch"):
        list(Corpus(DataSpec(sources=[sources[0], sources[1] | {"weight": 1000}], validation=0), "", True))
    test_sets = Corpus(DataSpec(sources=sources, max_examples=20), "", False)
    assert [example.origin for example in test_sets] == ["big"] * 20 + ["small"] * 13


def test_the_content_decides_the_key_and_places_do_not(table, spec_of):
    def key(*words):
        spec = spec_of(*words)
        return str(content_key(spec.data, spec.fingerprints["data"], spec.format_version))

    for name, count in (("a.tsv", 5), ("copy.tsv", 5), ("b.tsv", 6)):
        table(name, numbered(count))
    assert key("data.path=a.tsv") == key("data.path=copy.tsv", "data.max_length=9")
    assert key("data.sources=[{path:a.tsv,name:x},{path:b.tsv}]") == key(
        "data.sources=[{path:copy.tsv,name:x},{path:b.tsv}]"
    )
    changes = ["data.path=b.tsv", "data.validation=b.tsv", "data.both_directions=true", "data.columns=[hr,en]"]
    changes.append("data.exclude=[b.tsv]")
    assert len({key("data.path=a.tsv"), key(changes[0]), *(key("data.path=a.tsv", word) for word in changes[1:])}) == 6


def test_data_that_changed_after_submission_is_refused(table, spec_of):
    spec = spec_of(f"data.path={table('a.tsv', numbered(5))}")
    assert len(list(submitted_corpus(spec, split=True))) == 5
    table("a.tsv", numbered(6))
    with pytest.raises(RunError, match="the data changed after submission"):
        submitted_corpus(spec, split=True)


def test_a_large_corpus_is_checked_once_and_a_dry_run_writes_nothing(user, table, spec_of, monkeypatch):
    monkeypatch.setattr(checks, "_WORTH_REMEMBERING_EXAMPLES", 10)
    monkeypatch.setattr(fingerprints, "_WORTH_REMEMBERING_BYTES", 10)
    word = f"data.path={(path := table('a.tsv', numbered(20)))}"
    first = checks.check_data(spec_of(word, "dry_run=true"), split=True)
    assert (first[0][:3], first[1], user.root.exists()) == ((19, 1, 6), (), False)
    assert checks.check_data(spec_of(word), split=True) == first
    with monkeypatch.context() as patch:
        patch.delattr(corpus, "read_examples")
        patch.delattr("hashlib.file_digest")
        assert checks.check_data(spec_of(word), split=True) == first
    before = os.stat(path)  # noqa: PTH116
    table("a.tsv", [("e0", "  "), *numbered(20)[1:]])
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert checks.check_data(spec_of(word), split=True)[0].examples == 18


def test_a_long_reading_shows_life_while_no_example_comes(monkeypatch):
    monkeypatch.setattr(waiting, "_AFTER_SECONDS", 0)
    monkeypatch.setattr("sys.stderr", shown := io.StringIO())
    with waiting.shown("Checking", lambda: 0.25):
        wait_until(lambda: "Checking  25%" in shown.getvalue())


def test_a_split_of_a_plain_file_is_refused(table, spec_of):
    spec = spec_of(f"data.path={table('a.tsv', numbered(5))}", "data.split=train")
    assert [problem.key for problem in checks.check_data(spec, split=True)[1]] == ["data.split"]


def test_random_examples_need_no_file(spec_of):
    spec = spec_of("data.path=absent.tsv", "data.random_examples=7")
    assert checks.check_data(spec, split=True) == (checks.Summary(7, 0, 0), ())


def test_the_manuals_mixture(user, spec_of):
    mixture = re.findall(r"```yaml\n(.*?)```", (REPO / "docs/data.md").read_text(), re.S)[0]
    user.write(mixture.split()[1], mixture)
    user.write("MaCoCu-hr-en.sent.txt", corpora.macocu(numbered(60)))
    user.write("news.en", "a\nb\n")
    user.write("news.hr", "c\nd\n")
    found = submitted_corpus(spec_of("data=mixed", "data.validation=0"), split=True)
    assert Counter(example.origin for example in found) == {"web": 120, "news": 40}
    assert found.warnings == ["To meet its weight, news is repeated 10 times an epoch."]

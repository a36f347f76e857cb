import gzip
import itertools
import json
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from batchyard.data_tools.corpus import Corpus
from batchyard.data_tools.fingerprints import fingerprint
from batchyard.data_tools.readers import arrow, encodings
from batchyard.data_tools.readers.reading import MAX_CHARACTERS
from batchyard.spec.data import DataSpec
from batchyard.spec.errors import RunError

from support import corpora


def read(**keys):
    return [example[:2] for example in Corpus(DataSpec(**{"validation": 0, "task": "translation"} | keys), "", True)]


@pytest.fixture
def file(tmp_path):
    def write(name, content):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return str(tmp_path / name)

    return write


@pytest.mark.parametrize("pairs", [corpora.sample_pairs, pytest.param(corpora.ntrex_pairs, marks=pytest.mark.slow)])
@pytest.mark.parametrize("spelling", corpora.SPELLINGS)
def test_every_format_and_spelling_gives_the_same_examples(tmp_path, pairs, spelling):
    pairs = corpora.writable(pairs(), spelling)
    assert len(pairs) > 150
    for name in corpora.TEXT_FORMATS:
        assert read(**corpora.write_text(tmp_path, pairs, name, spelling)) == pairs, name


@pytest.mark.slow
@pytest.mark.parametrize("pairs", [corpora.sample_pairs, corpora.ntrex_pairs])
def test_parquet_and_saved_folders_give_the_same_examples(tmp_path, pairs):
    for places in corpora.write_arrow(tmp_path, pairs()):
        assert read(**places) == pairs(), places
    splits = str(tmp_path / "splits")
    assert len(list(Corpus(DataSpec(path=splits), "", False))) == len(read(path=splits, split="test")) == 1
    with pytest.raises(RunError, match=r"no split called dev.*Choose from: test, train"):
        read(path=splits, split="dev")
    (tmp_path / "a.parquet").write_bytes((tmp_path / "a.parquet").read_bytes()[:-20])
    with pytest.raises(RunError, match="not a whole Parquet file"):
        read(path=str(tmp_path / "a.parquet"))


@pytest.mark.slow
def test_every_format_gives_the_same_preview(cli, tmp_path, tiny_model):
    def preview(places):
        words = (
            "experiment=mt-train",
            f"model.name={tiny_model}",
            *(f"data.{key}={path}" for key, path in places.items()),
        )
        return json.loads(cli("preview", *words, "--limit", "0", "--json").stdout)

    pairs = corpora.writable(corpora.sample_pairs(), "windows-1250")
    spelt = zip(corpora.TEXT_FORMATS, itertools.cycle(corpora.SPELLINGS))
    found = [preview(corpora.write_text(tmp_path, pairs, name, spelling)) for name, spelling in spelt]
    found += map(preview, corpora.write_arrow(tmp_path, pairs))
    assert len(found[0]) == round(0.95 * len(pairs))
    assert [rows == found[0] for rows in found] == [True] * 20


@pytest.mark.slow
def test_a_downloaded_hub_dataset_is_read_offline(tmp_path, monkeypatch):
    import datasets

    repository, commit = tmp_path / "hub/datasets--owner--pairs", "0" * 40
    (snapshot := repository / "snapshots" / commit).mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    shutil.copy(next(corpora.write_arrow(tmp_path, corpora.AWKWARD))["path"], snapshot / "train.parquet")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets")
    assert read(path="owner/pairs") == corpora.AWKWARD
    assert fingerprint(DataSpec(path="owner/pairs"), "") != fingerprint(DataSpec(path="owner/absent"), "")
    with pytest.raises(RunError, match="owner/absent is not a file, and cannot be loaded from the Hub"):
        read(path="owner/absent")
    assert not arrow.would_download("owner/absent")
    monkeypatch.setattr("huggingface_hub.repo_exists", lambda *_, **__: True)
    assert (arrow.would_download("owner/pairs"), arrow.would_download("owner/other")) == (False, True)


SENTENCES = st.text(st.sampled_from('ač ,;"\\[]{}\u2028😀'), min_size=1, max_size=8).map(str.strip).filter(bool)


@given(st.lists(st.tuples(SENTENCES, SENTENCES), min_size=1, max_size=4), st.integers(4, 9))
def test_nothing_depends_on_where_a_block_ends(tmp_path_factory, pairs, size):
    folder = tmp_path_factory.mktemp("blocks")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(encodings, "_BLOCK", size)
        for name in ("aligned", "semicolons.csv", "flat.jsonl", "array.json", "one-line.json", "memory.tmx"):
            assert read(**corpora.write_text(folder, pairs, name, "utf-16")) == pairs, name


ONE = [("a", "š")]
READABLE = {
    "mac.tsv": ("en\thr\ra\tš\r", {}, ONE),
    "return.tsv": ("en\thr\na\rb\tš\n", {}, [("a\rb", "š")]),
    "joined.tsv": ("\ufeffen\thr\n\ufeffen\thr\na\tš\t\t\n", {}, ONE),
    "wholly-quoted.tsv": ('en\thr\n"Yes."\t"Da."\n', {}, [('"Yes."', '"Da."')]),
    "two-lines.tsv": ('en\thr\n"a\nb"\tš\n', {}, [("a\nb", "š")]),
    "unquoted.csv": ('en;hr\n"Yes," he said;š\n', {}, [('"Yes," he said', "š")]),
    "spaced.csv": ('en, hr\na, "š, đ"\n', {}, [("a", "š, đ")]),
    "named.csv": ("Izvornik,x,Prijevod\na,,š\n", {"columns": ["izvornik", "prijevod"]}, ONE),
    "numbered.txt": ("1\tš\ta\n", {"columns": [3, 2]}, ONE),
    "latin.tsv": ("en\thr\na\tš\n".encode("iso-8859-2"), {"encoding": "ISO-8859-2"}, ONE),
    "unmarked.tsv": ("en\thr\na\tš\n".encode("utf-16le"), {"encoding": "utf-16le"}, ONE),
    "misnamed.tsv": (gzip.compress("en\thr\na\tš\n".encode()), {}, ONE),
    "reversed.txt": (corpora.macocu(ONE), {"source_lang": "hr", "target_lang": "en"}, [("š", "a")]),
    "lines.json": ('{"en": null}\n\n{"en": 2019, "hr": "š"}\n', {}, [("2019", "š")]),
    "bars.csv": ('en|hr\n"Yes" or "no"|š\n', {}, [('"Yes" or "no"', "š")]),
    "wordy.tsv": ("a, b, c, d\ten\thr\n\ta\tš\n", {}, ONE),
    "excel.csv": ("sep=;\na, b, c;š\n", {"columns": [1, 2]}, [("a, b, c", "š")]),
    "counting.csv": ("1,2\n", {"columns": [1, 2]}, [("1", "2")]),
    "pandas.json": ('{"en": {"0": "a"}, "hr": {"0": "š"}}', {}, ONE),
    "semicolons.txt": ("English (UK);Hrv Latn\na;š", {}, ONE),
    "late-letter.tsv": (("en\thr\n" + "\n" * 300_000 + "a\tš").encode("cp1250"), {}, ONE),
    "late.tmx": ('<tmx><tu><tuv lang="en"><seg>b</seg></tuv></tu><tu><tuv lang="en"><seg>a</seg></tuv><tuv lang="hr"><note>n</note><seg><hi>š</hi></seg></tuv></tu></tmx>', {}, ONE),
}  # fmt: skip


@pytest.mark.parametrize("name", READABLE)
def test_readable(file, name):
    content, keys, pairs = READABLE[name]
    assert read(path=file(name, content), **keys) == pairs


REFUSED = {
    "empty.csv": ("", "no examples found"),
    "headless.tsv": ("a\tb\n", "has the columns a, b; it needs text under en and hr.*data.columns=.1,2."),
    "half.csv": ("Title\nhr\na, b\n", "has the columns hr;"),
    "plain.txt": ("a\nb\n", "is plain text.*data.source and data.target"),
    "twice.tsv": ("en\thr\ten\na\tb\tc\n", "two columns called en"),
    "regions.tsv": ("en-US\ten-GB\thr\na\tb\tc\n", "has the columns en-US and en-GB"),
    "ragged.tsv": ("en\thr\n\na\tb\tc\n", "line 3, has 3 columns, and the table has 2"),
    "unclosed.csv": ('en,hr\na,b\n"c, d,e\nf,g\n', "line 3, is not valid CSV"),
    "damaged.tsv": ("en\thr\na\tčćž\n".encode() + b"b\t\xe8\n", "line 3, is not UTF-8"),
    "nul.tsv": ("en\thr\na\tb\0\n", "line 2, has NUL bytes"),
    "cut.tsv.gz": (gzip.compress(b"en\thr\na\tb\n")[:-9], "damaged or cut short"),
    "book.xls": (b"\xd0\xcf\x11\xe0", "Save the sheet as CSV"),
    "broken.jsonl": ('{"en": "a", "hr": "b"}\n{"en": "a\n', "line 2, is not valid JSON"),
    "cut.json": ('[{"en": "a", "hr": "b"}', "the file ends inside its array"),
    "other.jsonl": ('{"en": "a", "de": "b"}', "has the columns en, de; it needs text under en and hr"),
    "changing.jsonl": ('{"en": "a", "hr": "b"}\n{"x": "a"}', "record 2, has the columns x"),
    "strings.json": ('["a"]', "record 1, is not a JSON object"),
    "nested.jsonl": ('{"en": {"a": 1}, "hr": "b"}', "record 1, has .* where text should be"),
    "half.jsonl": ('{"en": "\\ud83d", "hr": "b"}', "half of an escaped character"),
    "long-chat.jsonl": (json.dumps({"messages": [{"role": "assistant", "content": "a"}] * 3}), "Set data.task=chat"),
    "deep.json": ('{"a":' * 101 + "1" + "}" * 101, "deeper than the limit of 100"),
    "deeper.json": ("[" * 100_000, "deeper than the limit of 100"),
    "deep.tmx": ("<a>" * 101, "deeper than the limit of 100"),
    "entity.tmx": ('<!DOCTYPE tmx [<!ENTITY a "b">]><tmx/>', "has the entity a"),
    "cut.tmx": ("<tmx>\n<tu>", "line 2, is not valid XML"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_refused(file, name):
    content, message = REFUSED[name]
    with pytest.raises(RunError, match=f"{name}.*{message}"):
        read(path=file(name, content))


@pytest.mark.parametrize(("name", "start"), [("a.tsv", "en\thr\n"), ("a.json", '\n{"en": "'), ("a.tmx", "\n<tmx>")])
def test_an_endless_line_is_refused(file, name, start):
    with pytest.raises(RunError, match="longer than the limit of 20,000,000 characters"):
        read(path=file(name, start + "a" * (MAX_CHARACTERS + 1)))


def test_an_empty_table_without_a_header_is_refused(file):
    with pytest.raises(RunError, match="no examples found"):
        read(path=file("a.csv", ""), columns=[1, 2])


def test_aligned_files_of_unequal_length_are_refused_also_past_the_examples_used(file):
    source = file("a.en", "a\nb\nc\n")
    with pytest.raises(RunError, match=r"a.en has 3 lines and .*a.hr has 2\."):
        read(source=source, target=file("a.hr", "x\ny\n"), max_examples=1)
    assert len(read(source=source, target=file("a.hr", "x\ny\nz\n\n\n"))) == 3


@pytest.mark.parametrize(("row", "warning"), [("a\tc\u030c", "NFC"), ('"a, b"\tc', "are kept as text")])
def test_what_may_not_be_meant_is_kept_and_warned_of(file, row, warning):
    corpus = Corpus(DataSpec(path=file("a.tsv", f"en\thr\n{row}")), "", False)
    assert [example[:2] for example in corpus] == [tuple(row.split("\t"))]
    assert warning in corpus.warnings[0]


TURNS = (("system", "s"), ("user", "a"), ("assistant", "b"), ("user", "c"), ("assistant", "d"))
TASKS = {
    "a.txt": ("text\n\nb\tc\n", "text", [("", "text", ()), ("", "b\tc", ())]),
    "a.csv": ("id,Text\n1,b\n", "text", [("", "b", ())]),
    "a.jsonl": ('{"prompt": "a:\\n", "completion": " b"}', "completion", [("a:\n", " b", ())]),
    "b.jsonl": (json.dumps({"messages": [{"role": r, "content": c} for r, c in TURNS]}), "chat", [("c", "d", TURNS)]),
    "c.jsonl": ('{"text": "t", "en": "a", "hr": "b"}', "translation", [("a", "b", ())]),
}


@pytest.mark.parametrize("name", TASKS)
def test_the_file_decides_the_task(file, name):
    content, task, examples = TASKS[name]
    corpus = Corpus(DataSpec(path=file(name, content)), "", False)
    assert (corpus.data.task, [(one.source, one.target, one.messages) for one in corpus]) == (task, examples)


def test_a_cell_keeps_its_leading_space_wherever_the_quotes_are(file):
    rows = ["a, blue.", '"b, c", green.', "d, red.", 'e, "f, ""g"""', '"h, ""i""\nj, ""k""", " l"', 'm, 5 "n"']
    data = DataSpec(path=file("a.csv", "\n".join(["prompt,completion", *rows])))
    found, earlier = ([example[:2] for example in Corpus(data, "", False, version)] for version in (2, 1))
    assert [source for source, _ in found] == ["a", "b, c", "d", "e", 'h, "i"\nj, "k"', "m"]
    assert [target for _, target in found] == [" blue.", " green.", " red.", 'f, "g"', " l", ' 5 "n"']
    assert [target for _, target in earlier] == [" blue.", "green.", "red.", 'f, "g"', " l", '5 "n"']


def test_macocus_best_pairs_are_kept_in_file_order(file):
    scores = [("0.6", "0.6"), ("1", "0.3"), ("0.9", "0.9"), ("", "1"), ("0.6", "0.6"), ("0", "0")]
    path = file("a.txt", corpora.macocu([(f"e{n}", f"h{n}") for n in range(6)], scores))
    corpus = Corpus(DataSpec(path=path, top=2), "", False)
    assert [example.source for example in corpus] == ["e0", "e2"]
    assert corpus.dropped == {"below the best 2 (data.top)": 3, "without a score for data.top": 1}

import pytest

from batchyard.spec.errors import RunError

from support.reading import PAIRS, corpus_of, pairs_in, read, table, write


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("en,hr", "hr,en"),
        ("en,hr", "\ufeffen,de"),
        ("en,hr", "de,hr"),
        ("en,hr", '"Croatian","English"'),
        ("en,hr", "source,target"),
        ("en,hr", "id,en,hr"),
        ("id,en,hr", "id,de,fr"),
        ("source,target", "prompt,completion"),
        ("id,text", "text,id"),
    ],
)
def test_tables_joined_under_different_headers_are_refused(tmp_path, first, second):
    content = "".join(f"{header}\n{','.join('xyz'[: header.count(',') + 1])}\n" for header in (first, second))
    with pytest.raises(RunError, match=r"line 3, is another header .* than line 1"):
        read(path=write(tmp_path / "a.csv", content))


def test_a_row_that_was_taken_for_the_header_is_noticed(tmp_path):
    content = "".join(f"eng\thrv\t{en}\t{hr}\t0.9\n" for en, hr in PAIRS)
    with pytest.raises(RunError, match="If it has no header, number its columns"):
        read(path=write(tmp_path / "a.tsv", content))


def test_the_same_header_again_is_counted(tmp_path):
    corpus = corpus_of(path=write(tmp_path / "a.tsv", table(PAIRS[:2]) + table(PAIRS[2:], ("EN", " hr"))))
    assert (pairs_in(corpus), corpus.dropped) == (PAIRS, {"repeating the header": 1})


def test_a_glossary_has_no_second_header(tmp_path):
    words = [("English", "engleski"), ("Croatian", "hrvatski"), ("source", "vir"), ("text", "tekst"), ("no", "ne")]
    for header in (("English", "Croatian"), ("source", "target")):
        assert read(path=write(tmp_path / "a.tsv", table(words, header))) == words
    labelled = table([("en", "hr", *pair) for pair in words], ("from", "to", "source", "target"))
    assert read(path=write(tmp_path / "a.tsv", labelled)) == words

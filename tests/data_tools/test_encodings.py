import pytest

from batchyard.data_tools.readers import encodings
from batchyard.spec.errors import RunError

from support.reading import PAIRS, corpus_of, pairs_in, read, table, write

IN_OTHER_LANGUAGES = {
    "de": ["Die Brücke öffnet früh.", "Ihre Schwester hält Bienen.", "Die Schüler grüßen."],
    "ru": ["Мост открывается на рассвете.", "Её сестра держит пчёл.", "Ученики снова опаздывают."],
    "ja": ["橋は夜明けに開きます。", "彼女の姉は蜂を飼っています。", "生徒たちはまた遅れています。"],
}
PLAIN = [(f"Line {number} of many.", f"Redak {number} od mnogih.") for number in range(20_000)]


@pytest.mark.parametrize("encoding", ["windows-1250", "iso-8859-2", "utf-16", "utf-16le", "utf-16be", "utf-32"])
def test_the_encoding_is_found(tmp_path, encoding):
    assert read(path=write(tmp_path / "a.tsv", table(PAIRS).encode(encoding))) == PAIRS


@pytest.mark.parametrize(
    ("language", "encoding"), [("de", "cp1252"), ("ru", "cp1251"), ("ru", "koi8-r"), ("ja", "sjis")]
)
def test_so_is_that_of_another_language(tmp_path, language, encoding):
    pairs = [("a", sentence) for sentence in IN_OTHER_LANGUAGES[language]]
    path = write(tmp_path / "a.tsv", table(pairs, ("en", language)).encode(encoding))
    assert read(path=path, target_lang=language) == pairs


def test_a_guess_is_shown_with_a_word_and_data_encoding_wins(tmp_path):
    guessed = corpus_of(path=(path := write(tmp_path / "a.tsv", table(PAIRS).encode("cp1250"))))
    named = corpus_of(path=path, encoding="windows-1252")
    assert (pairs_in(guessed)[1][1], pairs_in(named)[1][1]) == (PAIRS[1][1], "Njezina sestra drži pèele.")
    assert "read as windows-1250, in which it has 'čim'" in guessed.warnings[0]
    assert not named.warnings


@pytest.mark.parametrize("encoding", ["windows-1250", "iso-8859-2", "utf-8"])
def test_a_first_accent_after_200_000_bytes_is_read(tmp_path, encoding):
    content = table(PLAIN + PAIRS).encode(encoding)
    assert content[:600_000].isascii()
    assert read(path=write(tmp_path / "a.tsv", content), task="translation")[-4:] == PAIRS


DAMAGED = {
    "among accents": (table(PAIRS).encode().replace("ž".encode(), b"\xc5"), 3),
    "long before any accent": (table(PLAIN + PAIRS).encode().replace(b"Redak 5 ", b"Re\xe8ak 5 "), 7),
    "long after them": (table(PAIRS + PLAIN).encode() + b"a\t\xe8\n", 20_006),
    "in the last character": (table(PAIRS).encode() + b"a\t\xc4", 6),
    "by joining": (table(PAIRS[:1]).encode() + table(PAIRS).encode("cp1250"), 4),
}


@pytest.mark.parametrize("where", DAMAGED)
def test_damaged_utf8_is_refused_with_its_line(tmp_path, where):
    content, line = DAMAGED[where]
    with pytest.raises(RunError, match=f"line {line}, is not UTF-8"):
        read(path=write(tmp_path / "a.tsv", content))


def test_utf8_far_into_a_code_page_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(encodings, "_BLOCKS_AHEAD", 1)
    content = table(PAIRS + PLAIN).encode("cp1250") + table(PAIRS).encode()
    with pytest.raises(RunError, match="begins in windows-1250 and goes on in UTF-8"):
        read(path=write(tmp_path / "a.tsv", content))

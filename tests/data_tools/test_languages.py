import pytest

from batchyard.data_tools import format_1_languages, languages
from batchyard.data_tools.corpus import Corpus
from batchyard.spec.data import DataSpec
from batchyard.spec.errors import RunError


@pytest.fixture
def column_of(tmp_path):
    """The column that is taken for a target language, from a table whose cells repeat its header."""

    def read(tag, header, format_version=2):
        (path := tmp_path / "a.tsv").write_text("en\t{}\nx\t<{}>\n".format("\t".join(header), ">\t<".join(header)))
        data = DataSpec(path=str(path), task="translation", target_lang=tag, validation=0)
        return next(iter(Corpus(data, "", True, format_version))).target[1:-1]

    return read


def test_every_spelling_that_format_1_knew_still_names_its_language():
    for name, code in format_1_languages._CODES.items():
        spellings = (name, f" {name.title()} ", f"text_{name}", f"{name} text", f"{name} (old)")
        assert {languages.code_of(spelling) for spelling in spellings} == {code}, name


@pytest.mark.parametrize(
    ("tag", "header", "found"),
    [
        ("hr", ["hr_id", "hr_score", "Croatian notes", "hr-HR"], "hr-HR"),
        ("hr", ["Croatian_HR"], "Croatian_HR"),
        ("sr-Latn", ["Serbian Cyrillic", "Serbian Latin"], "Serbian Latin"),
        ("sr-Latn", ["sr", "sr@latin"], "sr@latin"),
        ("fa", ["prs_Arab", "pes_Arab"], "pes_Arab"),
        ("zh", ["zh-Hans", "es-419"], "zh-Hans"),
        ("es", ["zh-Hans", "es-419"], "es-419"),
        ("es-MX", ["es-ES", "es-419"], "es-419"),
        ("zh-Hant", ["zh_CN", "zh_TW"], "zh_TW"),
        ("zho_Hans", ["Chinese (Traditional)", "Chinese (Simplified)"], "Chinese (Simplified)"),
        ("zh", ["cmn_Hans"], "cmn_Hans"),
        ("sr-Latn", ["sr", "srp_Cyrl", "srp_Latn"], "srp_Latn"),
        ("sr-Latn", ["sr"], "sr"),
        ("pt-BR", ["pt", "pt_PT", "Portuguese (Brazil)"], "Portuguese (Brazil)"),
        ("ko-Kore", ["kor_Hang"], "kor_Hang"),
        ("ja", ["日本語"], "日本語"),
        ("ja-JP", ["ja_XX"], "ja_XX"),
        ("sw", ["Kiswahili"], "Kiswahili"),
        ("he", ["iw"], "iw"),
        ("ca", ["ca-ES-valencia"], "ca-ES-valencia"),
        ("ind", ["id", "sentence_id", "id_ID"], "id_ID"),
        ("nb", ["no", "nob"], "nob"),
        ("nb", ["no"], "no"),
        ("informal", ["text_informal"], "text_informal"),
    ],
)
def test_a_tag_finds_its_column(column_of, tag, header, found):
    assert column_of(tag, header) == found


@pytest.mark.parametrize(
    ("tag", "header"),
    [
        ("sr-Latn", ["sr-Cyrl"]), ("sr-Latn", ["Serbian (Cyrillic)"]), ("pt-BR", ["pt-PT"]), ("zh-Hans", ["zh-TW"]),
        ("es-419", ["es_ES"]), ("zh", ["zh-Hans", "zh-Hant"]), ("nn", ["nb"]), ("Indonesian", ["id"]),
        ("id", ["sentence_id"]), ("ton", ["to"]), ("sc", ["src"]), ("de", ["German notes"]),
    ],
)  # fmt: skip
def test_a_column_in_another_script_or_region_or_of_no_language_is_refused_by_name(column_of, tag, header):
    with pytest.raises(RunError) as refusal:
        column_of(tag, header)
    assert all(name in str(refusal.value) for name in header)


def test_a_run_of_format_1_keeps_its_column(column_of):
    assert column_of("pt-BR", ["pt-PT", "Brazilian Portuguese"], format_version=1) == "pt-PT"


def test_ordinary_words_are_no_languages():
    words = ["id", "text", "src", "tgt", "to", "source", "target", "en_id", "en_len", "", "(", "1"]
    assert [languages.code_of(word) for word in words] == words


def test_names_and_scripts():
    expected = {
        "zh-Hans": ("Chinese", "Hans"), "zh-TW": ("Chinese (Traditional)", "Hant"), "jpn_Jpan": ("Japanese", "Jpan"),
        "kor_Hang": ("Korean", "Hang"), "sr-Latn": ("Serbian (Latin)", "Latn"), "pt-BR": ("Portuguese", "Latn"),
        "arb_Arab": ("Arabic", "Arab"), "km": ("Khmer", "Khmr"), "id": ("Indonesian", "Latn"),
        "hrvatski": ("Croatian", "Latn"), "cnr": ("Montenegrin", "Latn"), "prs": ("Dari", "Arab"),
        "informal": ("informal", ""),
    }  # fmt: skip
    assert {tag: (languages.names_of([tag], {})[tag], languages.script_of(tag)) for tag in expected} == expected
    both = languages.names_of(["pt-PT", "pt-BR"], {})
    assert both == {"pt-PT": "Portuguese (Portugal)", "pt-BR": "Portuguese (Brazil)"}

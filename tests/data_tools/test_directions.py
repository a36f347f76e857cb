import pytest

from batchyard.data_tools.checks import check_data
from batchyard.spec.spec import PlannedSpec

EN = ["The ferry leaves at six.", "My neighbour grows figs."]
HR = ["Trajekt polazi u šest.", "Moj susjed uzgaja smokve."]
RU = ["Паром отходит в шесть.", "Мой сосед выращивает инжир."]
ZH = ["渡轮六点出发。", "我的邻居用iPhone拍无花果。"]
JA = ["フェリーは六時に出ます。", "隣の人はイチジクを育てています。"]


@pytest.fixture
def findings(planned):
    def check(*words, **changes):
        spec = PlannedSpec.model_validate(planned("experiment=mt-train", "data.validation=0", *words)[0] | changes)
        summary, problems = check_data(spec, split=True)
        assert summary and {problem.check for problem in problems} <= {"languages"}
        return " ".join(f"{problem.level}: {problem}" for problem in problems)

    return check


@pytest.fixture
def aligned(user):
    def write(source, target, sides=(EN, HR)):
        for name, sentences in zip((source, target), sides, strict=True):
            user.write(name, "\n".join(sentences))
        return f"data.source={source}", f"data.target={target}"

    return write


@pytest.mark.parametrize(
    ("source", "target", "message"),
    [
        ("a.txt", "./a.txt", "the same file on both sides"),
        ("a.hr", "a.en", "say hr to en, and the spec en to hr"),
        ("a.en-hr.hr", "a.en-hr.en", "say hr to en"),
        ("news-ref.hrv.txt", "news-src.eng.txt", "say hr to en"),
        ("hrv_Latn.dev", "eng_Latn.dev", "say hr to en"),
        ("croatian/a.txt", "english/a.txt", "say hr to en"),
        ("a_hr.txt", "a_en.txt", "say hr to en"),
        ("a.en", "a.de", "say en to de, and the spec en to hr"),
        ("a.hr-en.en", "a.hr-en.hr", ""),
        ("hr-en.txt", "en-hr.txt", ""),
        ("a.src", "a.tgt", ""),
        ("a.in", "a.out", ""),
        ("a.en", "a.ref", ""),
    ],
)
def test_the_files_names(findings, aligned, source, target, message):
    found = findings(*aligned(source, target))
    assert (found.startswith("error") and message in found) if message else not found


def test_a_copy_and_validation_files_and_a_countrys_code(findings, aligned):
    assert "have the same text" in findings(*aligned("a.en", "a.hr", (EN, EN)))
    aligned("v.hr", "v.en", (["Da."], ["Yes."]))
    assert "error: data.validation: the names" in findings(*aligned("a.en", "a.hr"), "data.validation=[v.hr,v.en]")
    assert not findings(*aligned("a.en", "a.se"), "data.target_lang=sv")


@pytest.mark.parametrize(
    ("tags", "sides", "start"),
    [
        (("en", "ru"), (RU, EN), "error"), (("en", "ru"), (EN, RU), ""),
        (("zh", "en"), (EN, ZH), "error"), (("zh", "en"), (ZH, EN), ""),
        (("ja", "zh"), (ZH, JA), "error"), (("ja", "zh"), (JA, ZH), ""),
        (("sr-Cyrl", "sr-Latn"), (HR, RU), "error"), (("en", "sr"), (EN, HR), ""),
        (("en", "hr"), (EN, RU), "warning"), (("en", "id"), (EN, ["1", "doc-2"]), "error"), (("en", "id"), (EN, HR), ""),
    ],
)  # fmt: skip
def test_the_columns_scripts(user, findings, tags, sides, start):
    user.write("a.tsv", "\n".join(map("\t".join, [tags, *zip(*sides, strict=True)])))
    found = findings("data.path=a.tsv", f"data.source_lang={tags[0]}", f"data.target_lang={tags[1]}")
    assert found.partition(":")[0] == start


def test_it_can_be_overruled_and_a_run_of_format_1_goes_on(cli, dry_run, findings, aligned, tiny_model):
    words = ("experiment=mt-train", f"model.name={tiny_model}", "data.validation=0", *aligned("a.hr", "a.en"))
    assert "[languages]" in cli(*words, "dry_run=true", status=2).stderr
    dry_run(*words, "skip_checks=[languages]")
    assert not findings(*words[3:], format_version=1)

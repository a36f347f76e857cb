import pytest

from batchyard.launch.plan.resumption import plan_resumption
from batchyard.runs.folder import Root

from support.format_1 import FINISHED, STOPPED, as_if_never_moved, copy_project


@pytest.mark.slow
def test_the_prompt_names_the_language(cli, user, tiny_model):
    user.write("a.tsv", "en\tzh-Hans\nGood day.\t你好。\n")
    words = ("preview", "experiment=mt-train", f"model.name={tiny_model}", "data.path=a.tsv", "data.validation=0")
    assert "Translate English into Chinese." in cli(*words, "data.target_lang=zh-Hans").stdout
    assert "into Mandarin." in cli(*words, "data.target_lang=zh", "+prompt.language_names.zh=Mandarin").stdout


@pytest.mark.parametrize(("tag", "respelt", "name"), [("sl", "slv_Latn", "Slovene"), ("zh-Hans", "zh", "zh-Hans")])
def test_a_run_of_format_1_is_resumed_and_evaluated_with_its_own_names(user, planned, tag, respelt, name):
    copy_project(user)
    as_if_never_moved(user)
    for path in user.root.glob("runs/*/spec.yaml"):
        path.write_text(path.read_text().replace("target_lang: hr", f"target_lang: {tag}"))
    (resumed,) = plan_resumption([Root(user.root).run(STOPPED)], []).runs
    assert resumed.spec.prompt.language_names == {"en": "English", tag: name}
    for words, key in (((), tag), ((f"data.target_lang={respelt}",), respelt)):
        (spec,) = planned("experiment=mt-eval", f"model.name={FINISHED}", *words)
        assert spec["prompt"]["language_names"] == {"en": "English", key: name}

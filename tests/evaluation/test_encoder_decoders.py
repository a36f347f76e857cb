"""OPUS-MT, NLLB and T5 as systems to compare with."""

import pytest

from batchyard.models.language_tags import KINDS, Tagging, tagging, tags_among
from batchyard.models.locate import is_whole, local_folder
from batchyard.runs.folder import Root
from batchyard.spec.errors import RunError

from support.encoder_decoders import write_m2m, write_marian, write_nllb
from support.user import SHARED_DATA, read_rows, result

TOKENS = {
    "marian": ">>hrv<< >>srp_Cyrl<< >>srp_Latn<< >>cmn_Hans<< >>cmn_Hant<< >>pt_br<< >>pt<< ▁a",
    "m2m_100": "eng_Latn hrv_Latn srp_Cyrl zho_Hans zho_Hant arb_Arab arb_Latn ary_Arab nob_Latn nno_Latn ▁a",
    "t5": "<2hr> <2sr> <extra_id_0>",
}


def tagged(kind, target):
    return tagging({"model_type": kind}, tags_among(TOKENS[kind].split(), KINDS[kind]), "en", target)


@pytest.mark.parametrize(
    ("kind", "tags"),
    [
        ("marian", {"hr": ">>hrv<<", "sr": ">>srp_Cyrl<<", "sr-Latn": ">>srp_Latn<<", "zh-TW": ">>cmn_Hant<<"}),
        ("marian", {"pt": ">>pt<<", "pt-BR": ">>pt_br<<"}),
        ("m2m_100", {"Croatian": "hrv_Latn", "zh": "zho_Hans", "ar": "arb_Arab", "no": "nob_Latn", "ary_Arab": "ary_Arab"}),
        ("t5", {"hrv_Latn": "<2hr>"}),
    ],
)  # fmt: skip
def test_a_language_finds_its_tag_in_any_spelling(kind, tags):
    for language, tag in tags.items():
        assert tagged(kind, language) == (Tagging("", "eng_Latn", tag) if kind == "m2m_100" else Tagging(f"{tag} "))


def test_another_script_is_not_taken_for_the_one_asked_for():
    with pytest.raises(RunError, match=r"no tag for sr-Latn.*its own: srp_Cyrl"):
        tagged("m2m_100", "sr-Latn")


def plain_generate(folder, texts, src_lang=None, first=None, **settings):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, **({"src_lang": src_lang} if src_lang else {}))
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder)
    settings |= {"forced_bos_token_id": tokenizer.convert_tokens_to_ids(first)} if first else {}
    rows = (model.generate(**tokenizer(text, return_tensors="pt"), **settings)[0] for text in texts)
    return [tokenizer.decode(row[1 + bool(first) :], skip_special_tokens=True).strip() for row in rows]


@pytest.mark.slow
@pytest.mark.parametrize("beams", [1, pytest.param(3, marks=pytest.mark.slowest)])
def test_opus_mt_gets_its_targets_tag(run_here, tmp_path, beams):
    model = write_marian(tmp_path / "opus", ["ces", "hrv", "slv"])
    words = ("generation.max_new_tokens=5", f"generation.num_beams={beams}", "data.max_examples=6")
    rows = read_rows(run_here("experiment=mt-eval", f"model.name={model}", *words) / "predictions.jsonl")
    settings = {"max_new_tokens": 5, "num_beams": beams, "forced_eos_token_id": None}
    right, wrong = (
        plain_generate(model, [f"{tag} {row['source']}" for row in rows], **settings) for tag in (">>hrv<<", ">>slv<<")
    )
    assert [row["hypothesis"] for row in rows] == right != wrong


@pytest.mark.slow
@pytest.mark.parametrize(
    ("write", "codes", "token"),
    [(write_nllb, ("eng_Latn", "hrv_Latn"), "{}"), pytest.param(write_m2m, ("en", "hr"), "__{}__", marks=pytest.mark.slowest)],
)  # fmt: skip
def test_nllb_gets_both_tags_in_each_direction(run_here, tmp_path, monkeypatch, write, codes, token):
    import transformers

    model, kind, seen = write(tmp_path / "nllb"), transformers.M2M100ForConditionalGeneration, []
    generate = kind.generate

    def watched(self, **inputs):
        output = generate(self, **inputs)
        seen.append([{*inputs["input_ids"][:, 0].tolist()}, {*output[:, 1].tolist()}])
        return output

    monkeypatch.setattr(kind, "generate", watched)
    words = ("generation.max_new_tokens=5", "data.both_directions=true", "data.max_examples=4")
    rows = read_rows(run_here("experiment=mt-eval", f"model.name={model}", *words) / "predictions.jsonl")
    ids = [
        {transformers.AutoTokenizer.from_pretrained(model).convert_tokens_to_ids(token.format(one))} for one in codes
    ]
    assert seen == [ids, ids[::-1]] and ids[0] != ids[1]
    for own, (source, target) in ((rows[::2], codes), (rows[1::2], codes[::-1])):
        expected = plain_generate(model, [row["source"] for row in own], source, token.format(target), max_new_tokens=6)
        assert [row["hypothesis"] for row in own] == expected


@pytest.mark.slow
def test_what_they_cannot_do_is_refused_before_the_queue(user, cli, tmp_path, tiny_model):
    slavic, german = write_marian(tmp_path / "slavic", ["ces", "slv"]), write_marian(tmp_path / "de", target_lang="de")
    long = user.write("long.tsv", f"en\tde\n{'Good day to you. ' * 60}\tGuten Tag.\nThanks.\tDanke.\n")
    for words, said in [
        (["experiment=mt-train", f"model.name={german}"], "training them is out of scope"),
        (["experiment=text-eval", f"model.name={german}"], "only translate here"),
        (["experiment=mt-eval", f"model.name={slavic}"], "has no tag for hr. Set data.target_lang to one of its own: ces, slv."),
        (["experiment=mt-eval", f"model.name={tiny_model}", f"baseline.name={german}"], f"baseline.name={german}: translates into de"),
        (["experiment=mt-eval", f"model.name={german}", f"data.path={long}", "data.target_lang=de"], "1 of the 2 sources are longer"),
    ]:  # fmt: skip
        assert said in cli(*words, "dry_run=true", status=2).stderr


@pytest.mark.slowest
def test_t5_on_ntrex_has_the_translations_of_plain_generate(run_here):
    name, ntrex = "google-t5/t5-small", SHARED_DATA / "ntrex"
    if not (ntrex.is_dir() and is_whole(local_folder(name, Root.locate()))):
        pytest.skip(f"needs NTREX, and {name} in the Hub's cache")
    sides = (f"data.source={ntrex}/newstest2019-src.eng.txt", f"data.target={ntrex}/newstest2019-ref.deu.txt")
    run = run_here("experiment=mt-eval", f"model.name={name}", *sides, "data.target_lang=de", "data.max_examples=24")
    rows = read_rows(run / "predictions.jsonl")
    texts = [f"translate English to German: {row['source']}" for row in rows]
    assert [row["hypothesis"] for row in rows] == plain_generate(name, texts, max_new_tokens=300)
    assert result(run)["chrf"] > 40

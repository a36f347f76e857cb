"""Pipelines as they are planned, and as they run on one machine."""

import json
import math
import re
from pathlib import Path

import pytest
import yaml

from batchyard.data_tools.inputs import SAMPLES_DIR

from support.toys import by_name, ran, write_pipeline
from support.user import read_json, result

pytestmark = pytest.mark.slow

NEWS = """
pipeline:
  adapt: {experiment: wiki-pretrain, trainer: {weight_decay: 0.5}}
  tune:  {experiment: mt-train, model: {name: "from:adapt"}}
  test:  {experiment: mt-eval, model: {name: "from:tune"}}
"""
RATES = "pipeline.tune.trainer.learning_rate=1e-4,3e-4"
BEST = "pipeline.test.model.name=best:tune"


@pytest.fixture
def news(user, tiny_model):
    user.write("conf/experiment/news.yaml", NEWS)
    return "experiment=news", f"model.name={tiny_model}"


def ids(rows):
    return {name: [row["id"] for row in own] for name, own in by_name(rows).items()}


def test_a_sweep_repeats_its_run_and_what_follows(news, dry_run):
    runs = by_name(dry_run(*news, RATES))
    assert {name: len(own) for name, own in runs.items()} == {"adapt": 1, "tune": 2, "test": 2}
    assert [row["after"] for row in runs["tune"]] == [[runs["adapt"][0]["id"]]] * 2
    assert [(row["after"], row["point"]) for row in runs["test"]] == [([it["id"]], it["point"]) for it in runs["tune"]]


def test_runs_that_train_one_adapter_can_share_its_settings_and_not_change_them(news, dry_run, cli):
    assert len(dry_run(*news, "peft=lora", "peft.r=4")) == 3
    said = cli(*news, "peft=lora", "peft.r=4", "pipeline.tune.peft.r=8", "dry_run=true", status=2).stderr
    assert "pipeline.tune.peft.r=8: has no effect" in said


def test_what_follows_the_best_runs_once_and_its_id_covers_the_candidates(news, dry_run):
    runs = by_name(dry_run(*news, RATES, BEST))
    assert [row["after"] for row in runs["test"]] == [[row["id"] for row in runs["tune"]]]
    swapped, other = (
        ids(dry_run(*news, f"{RATES.partition('=')[0]}={rates}", BEST)) for rates in ("3e-4,1e-4", "1e-4,2e-4")
    )
    assert swapped["test"] == [runs["test"][0]["id"]] != other["test"]
    assert ids(dry_run(*news, BEST)) == ids(dry_run(*news))


def test_bare_keys_reach_the_runs_that_use_them_and_leave_them_open(user, news, planned, tiny_model):
    words = ("trainer.seed=1,2", "trainer.weight_decay=0.2", "generation.num_beams=3", "model.precision=fp32")
    specs = by_name(planned(*news, *words, "pipeline.test.model.precision=bf16"))
    assert [spec["trainer"]["seed"] for spec in specs["adapt"] + specs["tune"]] == [1, 2, 1, 2]
    first = [own[0] for own in specs.values()]
    assert [spec["trainer"]["weight_decay"] for spec in first] == [0.5, 0.2, 0.0]
    assert [spec["generation"]["num_beams"] for spec in first] == [1, 1, 3]
    assert [spec["model"]["precision"] for spec in first] == ["fp32", "fp32", "bf16"]
    assert [spec["model"]["name"].rpartition("-")[0] for spec in first[1:]] == ["wiki-pretrain", "mt-train"]
    # The file's own keys and groups count as bare ones, under those of the command line.
    user.write(
        "conf/experiment/news.yaml", f"defaults: [{{override /peft: lora}}]\ntrainer: {{seed: 5, max_steps: 3}}\n{NEWS}"
    )
    adapt, _, test = planned(*news, "trainer.seed=6")
    assert (adapt["peft"]["method"], adapt["trainer"]["max_steps"], adapt["trainer"]["seed"]) == ("lora", 3, 6)
    assert test["peft"]["method"] == "none"


def test_an_entry_sweeps_by_itself_and_runs_join_on_their_common_past(user, dry_run):
    chain = write_pipeline(
        user,
        a={"keys": {"sweep": {"grid": {"params.x": [1, 2]}}}},
        b={"takes": "from:a", "keys": {"sweep": {"grid": {"params.x": [3, 4]}}}},
        c={"takes": "from:b", "and": "from:a"},
    )
    rows = dry_run(chain)
    after = {row["id"]: row["after"] for row in rows}
    joined = by_name(rows)["c"]
    assert "a.params.x=1 params.x=4" in [row["point"] for row in joined]
    assert len(joined) == 4 and all(
        after[b] == [a] for a, b in (sorted(row["after"], key=lambda one: len(after[one])) for row in joined)
    )


MISTAKES = {
    "pipeline.test.metrics=[blue]": "pipeline.test.metrics.0=blue: not a choice",
    "pipeline.test.data.path=gone.tsv": "gone.tsv: no such file",
    "pipeline.test.generation.max_new_tokens=99999": "pipeline.test.generation.max_new_tokens",
    "pipeline.tune.peft=lora pipeline.tune.peft.target_modules=[nope]": "the model has no such module",
    "pipeline.tune.data.validation=0": "would find no held-out pairs in tune",
    "pipeline.test.prompt.shots=2": "an earlier run has yet to write. Name a file of pairs as prompt.examples",
    "pipeline.tnue.trainer.seed=1": "Did you mean tune?",
    "pipeline.test.model.name=from:tnue": "Did you mean tune?",
    "pipeline.test.after=[tnue]": "Did you mean tune?",
    "pipeline.adapt.after=test": "so none could start",
    "pipeline.tune.trainer.sed=1": "Did you mean trainer.seed?",
    "trainer.sed=1": "Did you mean trainer.seed?",
    "serving.engine=tgi": "applies to none of the pipeline's runs",
    "pipeline.more.experiment=mt-eval pipeline.more.model.name=from:test": "test leaves no model",
    "pipeline.more.experiment=mt-eval pipeline.more.model.name=from:tune": "more and test are the same run",
    "pipeline.more.experiment=news": "is itself a pipeline",
    "pipeline.more.action=prepare pipeline.more.prepare.merge=true pipeline.more.model.name=from:tune": "is not an adapter",
    "pipeline.test.model.tokenizer=from:tune": "is read before the queue",
    "pipeline.tune.model.random_weights=true": "would throw away the model",
    f"{BEST} {RATES} pipeline.tune.data.validation=0": "no validation figure",
    f"{BEST} pipeline.tune.data.validation=0.1,0.3": "validate on different examples",
}


@pytest.mark.parametrize("words", MISTAKES)
def test_a_mistake_in_any_run_stops_them_all(user, news, cli, words):
    assert MISTAKES[words] in cli(*news, *words.split(), status=2).stderr
    assert not (user.root / "runs").exists()


def test_the_same_file_gives_the_same_runs_however_it_is_written(user, news, dry_run):
    expected = ids(dry_run(*news))
    backwards = dict(reversed(yaml.safe_load(NEWS)["pipeline"].items()))
    backwards["tune"] = {"experiment": "mt-train", "model.name": "from:adapt", "params": None}
    user.write("conf/experiment/news.yaml", "\ufeff" + yaml.safe_dump({"pipeline": backwards}, sort_keys=False))
    assert ids(dry_run(*news)) == expected
    assert ids(dry_run(*news, "pipeline.test=null")) == {name: expected[name] for name in ("adapt", "tune")}


def test_a_corpus_too_large_to_search_gets_the_exclusion(news, planned, monkeypatch):
    words = (*news, "pipeline.test.data.path=sample:en-hr-test", "pipeline.test.inherit=[]")
    monkeypatch.setattr("batchyard.data_tools.sizes.LARGE_BYTES", 5000)
    assert planned(*words)[1]["data"]["exclude"] == ["sample:en-hr-test"]


def test_test_sets_are_kept_out_of_the_runs_that_would_learn_them(user, news, cli, planned, dry_run):
    pairs = (SAMPLES_DIR / "en-hr.tsv").read_text().splitlines()
    test_set = user.write("test.tsv", "\n".join(pairs[:9]) + "\n")
    plain = ids(dry_run(*news))
    assert "The data of tune has" in cli(*news, "pipeline.test.data.path=test.tsv", "dry_run=true").stderr
    adapt, tune, _ = planned(*news, "pipeline.test.data.path=test.tsv")
    assert (adapt["data"]["exclude"], tune["data"]["exclude"]) == (None, [str(test_set)])
    # A test set that shares nothing repeats no training.
    assert (
        ids(dry_run(*news, "pipeline.test.data.path=sample:en-hr-test", "pipeline.test.inherit=[]"))["tune"]
        == plain["tune"]
    )

    # What `tune` holds out is the test set, and the running text has every Croatian side.
    text = user.write("text.txt", "".join(f"{line.split(chr(9))[1]}\n" for line in pairs[1:]))
    words = (*news, f"pipeline.adapt.data.path={text}")
    expected = ids(dry_run(*words))
    assert not (user.root / "kept-out").exists()
    (kept_out,) = planned(*words)[0]["data"]["exclude"]
    sentences = {json.loads(line)["text"] for line in Path(kept_out).read_text().splitlines()}
    assert 0 < len(sentences) < len(pairs) and sentences & set(text.read_text().casefold().splitlines())
    assert "were trained on" not in cli(*words, "dry_run=true").stderr
    assert ids(
        dry_run(
            "experiment=wiki-pretrain",
            "name=adapt",
            news[1],
            f"data.path={text}",
            "trainer.weight_decay=0.5",
            f"data.exclude=[{kept_out}]",
        )
    ) == {"adapt": expected["adapt"]}


def test_then_is_a_chain_of_any_length_with_one_seed(user, planned, cli, tiny_model):
    user.write("conf/experiment/again.yaml", "defaults: [mt-train]\nthen: mt-eval")
    words = ("experiment=wiki-pretrain", f"model.name={tiny_model}", "then=again")
    specs = planned(*words, "trainer.seed=7")
    assert [spec["experiment"] for spec in specs] == ["wiki-pretrain", "again", "mt-eval"]
    assert specs[1]["trainer"]["seed"] == 7 and specs[2]["model"]["name"].startswith("again-")
    user.write("conf/experiment/again.yaml", "defaults: [mt-train]\nthen: again")
    assert "never ends" in cli(*words, status=2).stderr


def test_a_failure_holds_up_what_follows_until_it_is_resumed(user):
    chain = write_pipeline(
        user,
        a={},
        b={"takes": "from:a"},
        c={"takes": "best:b"},
        d={"keys": {"after": ["c"]}},
        aside={"takes": "from:a"},
    )
    words = (chain, f"pipeline.b.params.loss=3,2,{math.nan}")
    failing = user.write("fail-2", "")
    rows = by_name(user.json(*words, status=1))
    (c,), (d,), failed = rows["c"], rows["d"], rows["b"][1]
    assert (failed["state"], rows["aside"][0]["state"]) == ("failed", "completed")
    assert c["reason"] == f"dropped, because {failed['id']} did not complete"
    assert d["reason"] == f"{c['reason']}, and it waits for {c['id']}"
    assert re.search(rf"└─ d +{d['id']}", user.run("status", "chain").stdout)

    failing.unlink()
    user.run("resume", failed["id"])
    assert ran(user) == [*"abbb", "aside", *"bcd"]
    assert result(Path(c["dir"]))["took"] == failed["id"]
    assert yaml.safe_load(Path(c["dir"], "spec.yaml").read_text())["params"]["takes"] == failed["id"]
    assert read_json(Path(c["dir"], "choice.json"))["metric"] == "eval_loss"

    # `d` takes nothing from `c`, and still follows it.
    for _ in range(2):
        user.run(*words, "pipeline.c.params.other=1")
        assert ran(user)[8:] == [*"cd"]
    assert len(user.json("report", "chain")) == 7

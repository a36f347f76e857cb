"""The shipped pipeline from a base model to a tested one."""

import re

import pytest
import yaml

from support.user import read_rows, result

STAGES = ("pretrain", "tune", "generate", "prefer", "test-pretrain", "test-tune", "test-prefer")


@pytest.mark.slowest
def test_each_stage_is_tested_against_the_base(user, tiny_model):
    words = (f"model.name={tiny_model}", "generation.max_new_tokens=8", "pipeline.tune.trainer.learning_rate=3e-3")
    runs = {row["name"]: user.root / "runs" / row["id"] for row in user.json("experiment=mt-recipe", *words)}
    assert runs.keys() == set(STAGES)
    assert 0 < result(runs["prefer"])["examples"] < len(read_rows(runs["generate"] / "generations.jsonl")) == 30
    tests = {stage: result(runs[f"test-{stage}"]) for stage in ("pretrain", "tune", "prefer")}
    for stage, scores in tests.items():
        assert yaml.safe_load((runs[f"test-{stage}"] / "spec.yaml").read_text())["model"]["name"] == runs[stage].name
        assert (scores["examples"], scores["seen_in_training"]) == (16, 0)
        assert scores["chrf_low"] <= scores["chrf"] <= scores["chrf_high"]
    assert {scores["baseline"] for scores in tests.values()} == {str(tiny_model)}
    assert tests["tune"]["chrf"] != tests["tune"]["chrf_baseline"]


@pytest.mark.slow
def test_a_bare_path_is_the_test_set_and_a_language_reaches_every_run(planned, tiny_model, user):
    test_set = user.write("test.tsv", "en\tsl\nThe owl hunts at night.\tSova lovi ponoči.\n")
    pairs = user.write("pairs.tsv", "en\tsl\n" + "".join(f"I see {n} cats.\tVidim {n} mačk.\n" for n in range(5, 30)))
    data = (f"data.path={test_set}", f"pipeline.tune.data.path={pairs}", "data.target_lang=sl")
    specs = planned("experiment=mt-recipe", f"model.name={tiny_model}", *data)
    assert all("Slovenian" in spec["prompt"]["language_names"].values() for spec in specs if spec["name"] != "pretrain")
    assert {spec["name"] for spec in specs if spec["data"]["path"] == str(test_set)} == set(STAGES[4:])


@pytest.mark.slow
def test_the_8b_recipe_passes_a_dry_run_for_leonardo_with_its_cost(dry_run, user):
    plans = dry_run("experiment=mt-recipe-8b", "cluster.account=my_project", f"root={user.root}")
    assert {plan["name"] for plan in plans} == set(STAGES)
    # A node has 32 cores, and one of its four GPUs costs a quarter of that.
    assert sum(plan["cost"]["amount"] for plan in plans) == 32 * (8 * 12 + 2 * 4 + 4 + 4 + 3 / 4) == 3608


@pytest.mark.slow
def test_the_8b_recipe_is_not_submitted_on_the_samples(cli, user):
    said = cli("experiment=mt-recipe-8b", "cluster.account=my_project", f"root={user.root}", status=2).stderr
    assert re.search(r"error: pipeline.pretrain.trainer.max_tokens=.* would be spent on a shipped sample", said)

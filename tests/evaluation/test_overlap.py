import json
import shutil

import pytest
import yaml

from batchyard.data_tools.corpus import Corpus
from batchyard.spec.data import DataSpec
from batchyard.spec.spec import PlannedSpec

from support.user import REPO, result

TEST = [line.split("\t") for line in (REPO / "data_tools/samples/en-hr-test.tsv").read_text().splitlines()[1:]]
OTHER = [(f"one {number}", f"jedan {number}") for number in range(40)]


def table(pairs):
    return "en\thr\n" + "".join(f"{en}\t{hr}\n" for en, hr in pairs)


@pytest.fixture
def stored(user, planned, tiny_model):
    """Store a run as if it had trained, and give its id."""

    def store(*words):
        (spec,) = planned("action=training", f"model.name={tiny_model}", *words)
        run = user.root / f"runs/run-{len(list(user.root.glob('runs/*'))):010}"
        shutil.copytree(tiny_model, run / "model")
        (run / "spec.yaml").write_text(yaml.safe_dump(spec))
        return run.name

    return store


@pytest.fixture
def check(cli):
    return lambda model, *words, status: (
        (
            cli("action=evaluation", f"model.name={model}", "data.path=test.tsv", "dry_run=true", *words, status=status)
        ).stderr
    )


def test_over_five_percent_is_refused_and_less_is_told(user, stored, check):
    user.write("train.tsv", table(OTHER))
    run = stored("data.path=train.tsv", "data.validation=0")
    user.write("test.tsv", table([*TEST, ("x", "y"), ("z", "w"), ("q", "r"), ("JEDAN 3", "three")]))
    assert "warning: data: 1 of the 20 test examples were trained on" in check(run, status=0)
    user.write("test.tsv", table([*TEST, *OTHER[:2]]))
    assert "error: data: 2 of the 18 test examples were trained on" in check(run, status=2)
    assert "trained on" not in check(run, "skip_checks=[overlap]", status=0)


def test_every_run_before_counts_and_so_does_running_text(user, stored, check):
    user.write("test.tsv", table(TEST))
    user.write("text.txt", "Naslov " + " ".join(hr for _, hr in TEST[:5]) + "\nNešto drugo.\n")
    user.write("train.tsv", table([*OTHER, TEST[9]]))
    pretrained = stored("data.path=text.txt", "data.validation=0")
    tuned = stored("data.path=train.tsv", "data.validation=0", f"model.name=outputs/runs/{pretrained}/model")
    merged = stored("action=prepare", f"model.name={tuned}")
    assert "6 of the 16 test examples" in check(merged, status=2)
    clean = stored("data.path=train.tsv", "data.validation=0", "data.exclude=[test.tsv]")
    assert "trained on" not in check(clean, status=0)

    user.write("paragraphs.txt", " ".join(hr for _, hr in TEST[1:4]) + "\n")
    assert "1 of the 1 test examples" in check(merged, "data.path=paragraphs.txt", status=2)
    (user.cwd / "text.txt").unlink()
    assert f"the data of {pretrained} cannot be found" in check(merged, status=2)


def test_a_follow_up_is_refused_with_the_run_before_it(user, stored, cli):
    user.write("train.tsv", table(OTHER))
    first = stored("data.path=train.tsv", "data.validation=0")
    words = ("experiment=mt-train", f"model.name={first}", "data.path=train.tsv", "dry_run=true")
    assert "2 of the 2 validation examples were trained on" in cli(*words).stderr
    said = cli(*words, "then=mt-eval", status=2).stderr
    assert "error: data: 2 of the 2 test examples" in said and "not known" not in said


def test_a_run_of_format_1_is_checked_against_the_examples_that_it_trained_on(user, stored, check):
    user.write("train.tsv", table((f"one {number % 10}", f"jedan {number}") for number in range(100)))
    data = DataSpec(path=str(user.cwd / "train.tsv"))
    for version, status in ((1, 2), (2, 0)):
        run = user.root / "runs" / stored("data.path=train.tsv")
        spec = (run / "spec.yaml").read_text()
        (run / "spec.yaml").write_text(spec.replace("format_version: 2", f"format_version: {version}"))
        held_out = [example for example in Corpus(data, "", True, version) if example.held_out]
        (run / "validation.jsonl").write_text("".join(json.dumps({"en": x[0], "hr": x[1]}) + "\n" for x in held_out))
        assert ("5 of the 5" in check(run.name, f"data.path=run:{run.name}", status=status)) == (version == 1)


@pytest.mark.slow
def test_the_count_is_in_the_result_and_the_tables_also_for_a_copied_adapter(user, cli, run_here, tiny_model):
    user.write("train.tsv", table([*OTHER, *TEST[:3]]))
    training = ("action=finetuning", f"model.name={tiny_model}", "data.path=train.tsv", "trainer.max_steps=1")
    shutil.copytree(run_here(*training, "data.validation=0") / "model", user.cwd / "copy")
    words = ("experiment=mt-eval", "generation.max_new_tokens=2", "skip_checks=[overlap]")
    base, tuned = (run_here(*words, f"model.name={model}") for model in (tiny_model, "./copy"))
    assert (result(base)["seen_in_training"], result(tuned)["seen_in_training"]) == (0, 3)
    assert "Seen in training  3" in cli(*words, "model.name=./copy").stdout
    for shown in (cli("report", tuned.name).stdout, cli("compare", base.name, tuned.name).stdout):
        assert "seen in training" in shown.lower() and "cut short" in shown.lower()
    assert json.loads(cli("compare", base.name, tuned.name, "--json").stdout)[0]["seen_in_training"] == 3

    (user.cwd / "train.tsv").unlink()
    assert result(run_here(*words, "model.name=./copy", "fresh=true"))["seen_in_training"] == 3
    shutil.rmtree(user.root / "cache")
    unknown = run_here(*words, "model.name=./copy", "fresh=true")
    assert result(unknown)["seen_in_training"] is None
    assert "unknown" in cli("report", unknown.name).stdout


@pytest.mark.slow
def test_sets_are_combined_though_the_count_of_one_is_unknown(planned, tiny_model):
    from batchyard.evaluation.action import _combined

    sets = [{"name": "a", "examples": 2, "seen_in_training": 1}, {"name": "b", "examples": 3, "seen_in_training": None}]
    spec = PlannedSpec.model_validate(planned("experiment=mt-eval", f"model.name={tiny_model}")[0])
    assert _combined(sets, spec) == {"examples": 5, "sets": sets}

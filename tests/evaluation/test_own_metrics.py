"""A user's own metric, as `module:function`."""

import json
import sys

import pytest

from batchyard.launch.control.headlines import result_rows
from batchyard.launch.job.signals import StopSignals
from batchyard.runs.context import Context

from support.user import all_logs, read_rows, result

MINE = """
def longer(sources, hypotheses, references):
    print("not in the output")
    return (len(ours) - len(source) for source, ours in zip(sources, hypotheses))

def length_error(sources, hypotheses, references):
    return [abs(len(ours) - len(theirs)) for ours, theirs in zip(hypotheses, references)]

errors = iter([9, 5, 3, 7])
def scripted_error(sources, hypotheses, references): return [next(errors)] * len(sources)
def in_a_pool(sources, hypotheses, references):
    import multiprocessing, signal
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return [pool.apply(signal.getsignal, [signal.SIGTERM]) == signal.SIG_DFL] * len(hypotheses)
def of_corpus(sources, hypotheses, references): return 0.5
def too_few(sources, hypotheses, references): return [1]
def undefined(sources, hypotheses, references): return [1, float("nan")]
def of_two(hypotheses, references): return []
"""


@pytest.fixture(autouse=True)
def _project(user):
    for name, text in {"mine.py": MINE, "src": "a\nb\n", "ours": "abc\nabcde\n", "ref": "abc\nab\n"}.items():
        user.write(name, text)
    yield
    sys.modules.pop("mine", None)


def test_score_gives_its_mean_interval_and_paired_test(cli, user):
    words = "score ours ref --source src --baseline ref --metrics mine:longer,mine:length_error --json"
    found = json.loads(cli(*words.split()).stdout)
    ends = ("", "_low", "_high", "_baseline", "_difference")
    assert [found[f"mine:longer{end}"] for end in ends] == [3, 2, 4, 1.5, 1.5]
    assert found["mine:length_error"] == 1.5
    user.write("mine.py", f"{MINE}# edited")
    assert json.loads(cli(*words.split()).stdout)["mine:longer_signature"] != found["mine:longer_signature"]


def test_its_pool_can_be_ended_under_a_ranks_handler(cli):
    with StopSignals(Context(attempt=None)):
        assert json.loads(cli("score", "ours", "--metrics", "mine:in_a_pool", "--json").stdout)["mine:in_a_pool"] == 1


def test_several_references_give_their_mean(cli, user):
    user.write("second", "a\n\n")
    found = json.loads(cli("score", "ours", "ref", "second", "--metrics", "mine:length_error", "--json").stdout)
    assert found["mine:length_error"] == ((0 + 2) / 2 + 3) / 2
    assert found["mine:length_error_signature"].startswith("nrefs:var|function:mine:length_error|")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("absent:f", "the module absent is neither installed nor in the current folder"),
        ("mine:absent", "has no function absent"),
        ("mine.longer", "Your own is module:function"),
        ("mine:of_two", "of_two takes (hypotheses, references)"),
        ("mine:of_corpus", "gave 0.5. A metric is"),
        ("mine:too_few", "gave 1 numbers for 2 sentences"),
        ("mine:undefined", "gave nan for sentence 2"),
        ("mine:longer", "mine.py, line 4). There are no sources here"),
    ],
)
def test_score_refuses(cli, name, message):
    assert message in cli("score", "ours", "ref", "--metrics", name, status=2).stderr


@pytest.mark.slow
def test_it_is_checked_before_the_queue_and_its_code_is_in_the_id(user, cli, dry_run, tiny_model):
    words = ("experiment=mt-eval", f"model.name={tiny_model}")
    assert "of_two takes" in cli(*words, "metrics=[mine:of_two]", status=2).stderr
    (before,) = dry_run(*words, "metrics=[mine:longer]")
    user.write("mine.py", MINE.replace("len(ours) - len(source)", "len(ours)"))
    assert dry_run(*words, "metrics=[mine:longer]")[0]["id"] != before["id"]


@pytest.mark.slow
def test_it_scores_wherever_a_metric_is_named(user, cli, run_here, tiny_model):
    name, model = "mine:length_error", f"model.name={tiny_model}"
    words = (f"metrics=[{name},wrong_language]", "generation.max_new_tokens=5")
    steps = ("trainer.max_steps=3", "trainer.eval_steps=1", "trainer.eval_translations=4")
    best = ("trainer.load_best_model_at_end=true", "trainer.metric_for_best_model=mine:scripted_error")
    tuned = run_here("experiment=mt-train", model, *words, "metrics=[mine:scripted_error]", *steps, *best)
    assert [result(tuned)[key] for key in ("best_step", "eval_mine:scripted_error")] == [2, 3]

    test = ("experiment=mt-eval", "data.path=sample:en-hr-test", *words)
    base, run = run_here(*test, model), run_here(*test, f"model.name={tuned.name}")
    rows = read_rows(run / "predictions.jsonl")
    expected = [abs(len(row["hypothesis"]) - len(row["reference"])) for row in rows]
    assert result(run)[name] == sum(expected) / len(rows)
    assert [title for title, _ in result_rows(result(run))][:2] == ["wrong language %", "length_error"]
    assert "length_error" in cli("report", run.name).stdout
    (compared,) = json.loads(cli("compare", base.name, run.name, "--json").stdout)
    assert compared[f"{name}_difference"] == result(run)[name] - result(base)[name]

    written = run_here("action=generation", f"model.name={tuned.name}", "data.path=sample:en-hr-test", *words)
    scores = [row["scores"] for row in read_rows(written / "generations.jsonl")]
    assert [own[name] for own in scores] == [[error] for error in expected]
    assert result(written)["wrong_language_mean"] == result(run)["wrong_language"]
    assert {f"{name}_mean", "wrong_language_best"} <= dict(result_rows(result(written))).keys()

    cli("experiment=mt-eval", model, "metrics=[mine:of_corpus]", status=1)
    (broken,) = set(user.root.glob("runs/*")) - {tuned, base, run, written}
    assert "gave 0.5. A metric is" in all_logs(broken)
    assert not (broken / "checkpoints").exists()

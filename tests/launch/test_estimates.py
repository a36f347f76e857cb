import pytest

from support.records import write_run

SITE = ("cluster=leonardo", "cluster.account=x", "resources.nodes=2", "skip_checks=[offline]")
BLOCKS = ("action=training", "data.random_examples=1000", "data.max_length=100", "trainer.global_batch_size=10")


@pytest.fixture
def words(user, planned, tiny_model):
    """Those of a run that has a rehearsal: 60 s to start and end, and five steps of 1,000 tokens in 10 s each."""
    words = (*SITE, *BLOCKS, f"model.name={tiny_model}")
    (spec,) = planned(*words, "rehearse=true")
    steps = [{"step": step} for step in range(1, 6)]
    write_run(user, "rehearsal", spec, {"tokens": 5000, "tokens_per_second": 100.0}, steps=steps, seconds=110)
    return words


def test_a_rehearsal_gives_the_time_the_cost_and_a_limit(cli, dry_run, words):
    (plan,) = dry_run(*words, "trainer.max_steps=1134", "trainer.learning_rate=1e-3")
    expected = {"seconds": 11400, "cost": 11400 / 3600 * 64, "time": "4h", "based_on": "rehearsal-0123456789"}
    assert plan["estimate"] == pytest.approx(expected)
    text = cli(*words, "trainer.max_steps=1134", "dry_run=true").stdout
    assert "Time: about 3 h 10 min and 200 core-hours, going by rehearsal-0123456789. resources.time=4h would" in text
    assert dry_run(*words, "trainer.num_train_epochs=2")[0]["estimate"]["seconds"] == pytest.approx(2060)
    assert dry_run(*words, "trainer.max_tokens=2e7")[0]["estimate"]["time"] == "24h"


@pytest.mark.parametrize("change", ["resources.nodes=1", "deepspeed=zero3", "peft=lora", "data.max_length=20"])
def test_without_a_like_run_there_is_no_guess(cli, words, change):
    own = [word for word in words if word.partition("=")[0] != change.partition("=")[0]]
    assert "Time: not known, as no run of the same model" in cli(*own, change, "dry_run=true").stdout


def test_runs_that_share_a_whole_node_share_its_cost(user, planned, dry_run, tiny_model):
    one_gpu = ("resources.gpus_per_node=1", "cluster.sbatch.exclusive=true", f"model.name={tiny_model}")
    overrides = ("cluster=leonardo", "cluster.account=x", "skip_checks=[offline]", *BLOCKS, *one_gpu)
    (spec,) = planned(*overrides, "rehearse=true")
    steps = [{"step": step} for step in range(1, 6)]
    write_run(user, "rehearsal", spec, {"tokens": 5000, "tokens_per_second": 100.0}, steps=steps, seconds=110)
    plans = dry_run(*overrides, "trainer.max_steps=354", "trainer.seed=1,2,3,4", "sweep.share_node=true")
    # An hour on one node of 32 cores.
    assert sum(plan["estimate"]["cost"] for plan in plans) == pytest.approx(32)

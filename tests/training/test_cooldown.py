"""Budgets in tokens, and cooldowns that branch from a checkpoint."""

import json
import shutil
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from batchyard.data_tools.batching import steps_for_tokens, steps_of_epoch

from support.user import losses, read_json, read_rows, result

slow = pytest.mark.slow
HELD = ("trainer.lr_scheduler_type=constant_with_warmup", "trainer.max_steps=6", "trainer.keep_steps=[3]")
WHOLE = (
    "trainer.lr_scheduler_type=warmup_stable_decay",
    "trainer.lr_scheduler_kwargs={num_decay_steps:4,decay_type:linear}",
    "trainer.max_steps=7",
)
COOL = "trainer.cooldown_steps=4"
TWO = "resources.ranks_per_node=2"


@pytest.fixture(scope="module")
def job(tiny_model):
    """An epoch has 4 steps, so a cooldown from step 3 starts inside one and crosses into the next."""
    settings = "global_batch_size=7 learning_rate=3e-3 weight_decay=0.1 warmup_steps=2 seed=5"
    data = ("data.max_examples=27", "data.validation=0.2", "model.precision=fp32")
    return ("experiment=mt-train", f"model.name={tiny_model}", *data, *(f"trainer.{one}" for one in settings.split()))


@pytest.fixture(scope="module")
def shared_root(tmp_path_factory):
    return f"root={tmp_path_factory.mktemp('cooldowns')}"


@pytest.fixture
def parent(run_here, job, shared_root):
    return run_here(*job, *HELD, shared_root)


@pytest.fixture
def branch(parent, shared_root):
    return ("action=training", f"model.name={parent.name}@3", shared_root)


def column(run, name):
    return [row[name] for row in read_rows(run / "metrics.jsonl")]


def assert_same_end(cooled, whole, tolerance=0):
    from safetensors.torch import load_file

    assert column(cooled, "step") == [4, 5, 6, 7]
    for name in ("loss", "learning_rate", "tokens", "epoch"):
        assert column(cooled, name) == pytest.approx(column(whole, name)[3:], rel=0, abs=tolerance)
    ours, theirs = (load_file(next(run.glob("model/*.safetensors"))) for run in (cooled, whole))
    assert ours.keys() == theirs.keys()
    assert max((ours[name] - theirs[name]).abs().max() for name in ours) <= 10 * tolerance


@given(st.lists(st.integers(2, 9), min_size=1, max_size=12), st.integers(1, 5), st.integers(1, 200))
def test_a_budget_ends_with_the_step_that_reaches_it(sizes, batch, budget):
    class Sized(list):
        def lengths(self, indices):
            return np.array(self)[indices]

    data = Sized(sizes)
    count, epochs = steps_for_tokens(data, batch, 3, budget), range(budget // sum(sizes) + 1)
    tokens = [data.lengths(step).sum() for epoch in epochs for step in steps_of_epoch(len(data), batch, 3, epoch)]
    assert sum(tokens[: count - 1]) < budget <= sum(tokens[:count])


@slow
def test_a_run_with_a_budget_fits_its_schedule_to_it(cli, run_here, job):
    words = (*job, "trainer.max_tokens=2e3", "trainer.lr_scheduler_type=linear")
    run = run_here(*words)
    tokens, steps = column(run, "tokens"), result(run)["steps"]
    assert sum(tokens[:-1]) < 2000 <= result(run)["tokens"] and steps > 4
    assert column(run, "learning_rate")[-1] == pytest.approx(3e-3 / (steps - 2))
    shown = cli(*words, "trainer.warmup_steps=500", "dry_run=true")
    assert f"exceeds the run's {steps} steps" in shown.stderr
    assert f"2,000 tokens, in about {steps} steps" in shown.stdout + shown.stderr
    assert "both say when the run ends" in cli(*words, "trainer.max_steps=5", status=2).stderr
    assert "step 50 is never reached" in cli(*words, "trainer.keep_steps=50", status=2).stderr
    assert "epochs of the data" in cli(*job, "trainer.max_tokens=2e6", "dry_run=true").stderr
    assert "would be spent on a shipped sample" in cli(*job, "trainer.max_tokens=2e9", status=2).stderr


@pytest.mark.parametrize("length", ["max_steps=1000000000", "max_tokens=1e12", "num_train_epochs=1e7"])
def test_the_disk_check_counts_every_kept_checkpoint(cli, tiny_model, length):
    blocks = ("data.random_examples=1000", "data.max_length=100", "trainer.global_batch_size=10")
    overrides = ("action=training", f"model.name={tiny_model}", *blocks, "trainer.keep_steps=1", "dry_run=true")
    cli(*overrides, "trainer.max_steps=2")
    assert "checkpoints and models need about" in cli(*overrides, f"trainer.{length}", status=2).stderr


@slow
def test_a_cooldown_equals_one_run_with_that_schedule_also_after_a_stop(cli, run_here, job, branch):
    whole, cooled = run_here(*job, *WHOLE), run_here(*branch, COOL, "trainer.save_steps=5")
    assert_same_end(cooled, whole)
    assert result(cooled)["eval_loss"] == result(whole)["eval_loss"] < result(cooled)["eval_loss_before"]

    (cooled / "result.json").unlink()
    shutil.rmtree(cooled / "checkpoints/checkpoint-7")
    assert "Resuming from checkpoint-5" in cli("resume", cooled.name, branch[-1]).stdout
    assert_same_end(cooled, whole)


@slow
def test_a_cooldown_on_other_data_sees_each_example_once_in_an_epoch(cli, run_here, user, branch):
    better = user.cwd / "better.tsv"
    better.write_text("".join(f"The house is {'very ' * n}big.\tKuća je {'vrlo ' * n}velika.\n" for n in range(14)))
    words = (*branch, "trainer.cooldown_steps=0.4", f"data.path={better}", "data.columns=[1,2]", "data.validation=0")
    run = run_here(*words)
    examples = json.loads(cli("preview", *words, "--limit", "0", "--json").stdout)
    assert column(run, "step") == [4, 5] and column(run, "epoch") == [0.5, 1]
    assert result(run)["tokens"] == sum(len(row["input_ids"]) for row in examples)


@slow
def test_a_cooldown_decays_on_time_although_fp16_skipped_steps_before_it(run_here, job, parent, branch, tmp_path):
    import torch

    folder = shutil.copytree(parent, tmp_path / "copy/runs" / parent.name) / "checkpoints/checkpoint-3"
    schedule, manifest = folder / "scheduler.pt", read_json(folder / "manifest.json")
    torch.save(torch.load(schedule) | {"last_epoch": 1}, schedule)
    manifest["files"][schedule.name] = [schedule.stat().st_size, zlib.crc32(schedule.read_bytes())]
    (folder / "manifest.json").write_text(json.dumps(manifest))
    cooled = run_here(*branch[:2], f"root={tmp_path}/copy", COOL)
    assert column(cooled, "learning_rate") == pytest.approx([3e-3, 2.25e-3, 1.5e-3, 0.75e-3])


@slow
def test_a_pipelines_test_set_is_excluded_from_a_cooldown_beside_what_the_earlier_run_excluded(user, planned, job):
    pairs = [f"The house is {'very ' * n}big.\tKuća je {'vrlo ' * n}velika.\n" for n in range(40)]
    better, first, second = (
        user.write(f"{name}.tsv", "".join(["en\thr\n", *rows]))
        for name, rows in (("better", pairs), ("first", pairs[:4]), ("second", pairs[4:8]))
    )
    entries = {
        "long": (*job, *HELD, f"data.exclude=[{first}]"),
        "cool": ("action=training", "model.name=from:long@3", COOL, f"data.path={better}"),
        "test": ("experiment=mt-eval", "model.name=from:cool", f"data.path={second}"),
    }
    _, cool, _ = planned(*(f"pipeline.{name}.{one}" for name, overrides in entries.items() for one in overrides))
    assert cool["data"]["exclude"] == [str(first), str(second)]


@pytest.mark.slowest
def test_a_cooldown_in_a_pipeline_starts_at_the_rate_that_a_falling_schedule_had_reached(cli, job, user):
    long = ("experiment=mt-train", "trainer.max_steps=6", "trainer.keep_steps=[4]")
    cool = ("action=training", "model.name=from:long@4", "trainer.cooldown_steps=2")
    entries = (*(f"pipeline.long.{word}" for word in long), *(f"pipeline.cool.{word}" for word in cool))
    rows = json.loads(cli(*job[1:], *entries, "--json").stdout.splitlines()[-1])
    first, cooled = (user.root / "runs" / row["id"] for row in rows)
    rate = column(first, "learning_rate")[4]
    assert rate < 3e-3 and column(cooled, "learning_rate") == pytest.approx([rate, rate / 2])
    assert column(cooled, "loss")[0] == losses(first)[4]
    last = ("action=training", f"model.name={first.name}@6", COOL)
    assert "leaves no rate to lower" in cli(*last, status=2).stderr


@slow
def test_the_earlier_runs_command_with_two_more_keys_is_the_same_cooldown(planned, job, branch):
    (short,), (repeated,) = planned(*branch, COOL), planned(job[0], *job[2:], *HELD, *branch[1:], COOL)
    for section in ("model", "data", "prompt", "trainer", "peft", "fingerprints"):
        assert short[section] == repeated[section]


@slow
def test_what_a_cooldown_cannot_do_is_refused_before_the_queue(cli, job, parent, branch, tmp_path):
    for word, message in {
        "trainer.learning_rate=1e-4": "cannot change in a cooldown, and the earlier run has 0.003",
        "trainer.max_steps=9": "cannot change in a cooldown",
        "peft=lora": "peft.method=lora: cannot change",
        "deepspeed=zero2": "ZeRO-2 cannot read the optimizer state of training without DeepSpeed",
        "trainer.lr_scheduler_kwargs.decay_type=sqrt": "Did you mean 1-sqrt?",
        "trainer.lr_scheduler_kwargs.decay_typ=linear": "Did you mean decay_type?",
    }.items():
        assert message in cli(*branch, COOL, word, status=2).stderr
    assert "needs a run's checkpoint" in cli(*job, COOL, status=2).stderr
    assert "needs the length of its decay" in cli(*job, WHOLE[0], status=2).stderr
    copy = shutil.copytree(parent, tmp_path / "copy/runs" / parent.name)
    (copy / "checkpoints/checkpoint-3/optimizer.pt").unlink()
    assert "needs its optimizer state" in cli(*branch[:2], f"root={copy.parents[1]}", COOL, status=2).stderr


@pytest.mark.slowest
@pytest.mark.parametrize(
    "layout",
    [
        ("peft=lora", "peft.r=4", "peft.lora_dropout=0.1"),
        (TWO, "deepspeed=zero2"),
        (TWO, "deepspeed=zero3", "peft=lora"),
    ],
    ids=" ".join,
)
def test_a_cooldown_equals_one_run_with_adapters_and_under_zero(user, job, layout):
    first, whole = user.submit(*job, *layout, *HELD), user.submit(*job, *layout, *WHOLE)
    words = ("action=training", f"model.name={first.name}@3", COOL)
    assert_same_end(user.submit(*words, *{TWO} & {*layout}), whole)
    if "deepspeed=zero2" in layout:
        before = sorted(first.rglob("*"))
        assert_same_end(user.submit(*words), whole, tolerance=1e-5)
        assert sorted(first.rglob("*")) == before

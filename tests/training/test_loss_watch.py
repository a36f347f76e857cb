"""A loss that explodes is noticed, and noise is not."""

import itertools
import json
import random

import pytest

from batchyard.runs.folder import Run
from batchyard.training.loss_curve import LossCurve

from support.user import all_logs, losses, read_json, result

slow = pytest.mark.slow
# Warm-up takes the rate from harmless to ruinous.
RUINED = ("trainer.learning_rate=9", "trainer.warmup_steps=18", "trainer.max_steps=18", "trainer.save_steps=1")


def verdicts(values):
    """The steps at which a rise is first reported, and at which the run would be stopped."""
    curve, warned = LossCurve(len(values), len(values)), None
    for step, loss in enumerate(values, 1):
        curve.add(step, loss)
        warned = warned or (curve.reported and step)
        if curve.rise and curve.rise.has_diverged:
            return warned, step
    return warned, None


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([3.0] + [12.0] * 99, (9, 17)),
        ([3.0] + [64348.0] * 99, (4, 4)),
        ([3.0, 64348.0], (2, 2)),
        ([3.0] + [9.0] * 11, (5, 9)),
        ([0.69] * 20 + [0.01] * 40 + [2.0] * 40, (68, 76)),
        ([2.0] * 40 + [3.5] * 60, (48, None)),
        ([2.0] * 500 + [2.0 + step / 64 for step in range(500)], (615, 679)),
        ([2.0] * 500 + [9.0] * 70 + [2.0] * 430, (550, None)),
        ([2.0] * 40 + [9.0] * 9 + [2.0, 9.0] * 25, (48, 63)),
    ],
    ids=["at once", "huge", "two steps", "short", "near zero", "mild", "creeping", "recovers", "unsteady"],
)
def test_a_lasting_rise_is_reported_and_a_divergence_stopped(values, expected):
    assert verdicts(values) == expected


@pytest.mark.parametrize(
    "draw",
    [
        lambda step, dice: dice.lognormvariate(0.7, 0.6),
        lambda step, dice: dice.choice([0.1, 0.2, 4.5]),
        lambda step, dice: dice.gauss(5.5, 1.5),
        lambda step, dice: 0.7 if step < 3 else dice.expovariate(step / 10),
        lambda step, dice: 3 / (1 + step // 25) + step % 25 / 100,
        lambda step, dice: dice.gauss(-2, 0.5),
        lambda step, dice: 900.0 if step == 5 else 2.0,
    ],
    ids=["batch of one", "mixture", "new language", "DPO", "epochs", "negative", "one spike"],
)
def test_noise_raises_no_alarm(draw):
    for steps, seed in itertools.product((30, 200), range(20)):
        dice = random.Random(seed)
        assert verdicts([draw(step, dice) for step in range(steps)]) == (None, None)


@pytest.fixture
def job(tiny_model):
    return ("experiment=mt-train", f"model.name={tiny_model}", "data.max_examples=24", "trainer.global_batch_size=4")


def assert_stopped_with_its_last_good_checkpoint(folder):
    run, values = Run(folder), losses(folder)
    (warning,), good = run.warnings(), run.last_good_step()
    assert "the loss diverged" in warning and f"warning: {warning}" in all_logs(folder)
    assert len(values) < 15 and not run.is_completed()
    kept = sorted(int(path.name.partition("-")[2]) for path in folder.glob("checkpoints/checkpoint-*"))
    assert kept == [good, len(values) - 1, len(values)] and values[good] < 1.25 * values[0] + 0.5 < values[good + 1]
    assert f"model.name={run.id}@{good}" in read_json(folder / "attempts/1/outcome.json")["reason"]


@slow
def test_a_rate_far_too_high_stops_the_run_until_that_is_overruled(cli, user, job):
    assert "recovery.stop_diverged=false" in cli(*job, *RUINED, status=1).stderr
    (folder,) = user.root.glob("runs/*")
    assert_stopped_with_its_last_good_checkpoint(folder)
    before, good = losses(folder), Run(folder).last_good_step()

    (warning,) = json.loads(cli("status", "--json").stdout)[0]["warnings"]
    assert "the loss diverged" in warning
    cli("clean", "--yes")
    assert {path.name for path in folder.glob("checkpoints/*")} == {f"checkpoint-{good}", f"checkpoint-{len(before)}"}

    assert "stops again as it starts" in cli("resume", folder.name, status=1).stderr
    assert losses(folder) == before

    cli(job[0], *job[2:], f"model.name={folder.name}@{good}", "dry_run=true")
    assert folder.name in cli(*job, *RUINED, "recovery.stop_diverged=false", "dry_run=true").stdout
    cli("resume", folder.name, "recovery.stop_diverged=false", "trainer.save_steps=4")
    assert result(folder)["steps"] == 18 and "the loss diverged" in Run(folder).warnings()[0]
    assert {path.name for path in folder.glob("checkpoints/*")} == {f"checkpoint-{step}" for step in (good, 16, 18)}
    for command in ("status", "report"):
        shown = cli(command, folder.name)
        assert "the loss diverged" in shown.stdout + shown.stderr


@pytest.mark.slowest
def test_all_ranks_stop_at_the_same_step_under_zero(user, job):
    user.run(*job, *RUINED, "resources.ranks_per_node=2", "deepspeed=zero2", status=1)
    (folder,) = user.root.glob("runs/*")
    assert_stopped_with_its_last_good_checkpoint(folder)
    first, second = (read_json(folder / f"attempts/1/rank-{rank}.json")["reason"] for rank in (0, 1))
    assert first == second


@pytest.mark.slowest
def test_none_of_20_healthy_runs_raises_an_alarm(run_here, tiny_model):
    tiny, schedules = f"model.name={tiny_model}", ("constant", "linear", "cosine", "inverse_sqrt")
    mixed = "data.sources=[{path:'sample:en-hr',task:translation},{path:'sample:hr-text',task:text}]"
    larger = ("model.name=sample:tiny", "model.random_weights=true", "data.random_examples=64", "data.max_length=32")
    kinds = [
        ("experiment=mt-train", tiny),
        ("experiment=mt-train", tiny, "peft=lora", "data.max_examples=12", "data.validation=0"),
        ("experiment=wiki-pretrain", tiny, "data.max_length=16"),
        ("action=training", tiny, mixed, "data.max_length=128"),
        ("action=training", *larger),
    ]
    sizes = [(1, 300, 3e-3), (2, 100, 1e-2), (8, 40, 1e-3), (32, 6, 1e-2)]
    for number, (kind, (batch, steps, rate)) in enumerate(itertools.product(kinds, sizes)):
        settings = {"global_batch_size": batch, "max_steps": steps, "learning_rate": rate, "seed": number}
        settings |= {"lr_scheduler_type": schedules[(number + number // 4) % 4], "warmup_steps": number % 3 / 10}
        run = run_here(*kind, *(f"trainer.{key}={value}" for key, value in settings.items()))
        assert len(losses(run)) == steps and not Run(run).warnings()
    assert number == 19

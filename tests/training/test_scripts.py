"""`batchyard.train` on one rank. test_scripts_on_slurm.py has two, and real faults."""

import json
import os
import signal

import pytest
import yaml

import batchyard
from batchyard.runs.folder import Run

from support import scripts
from support.manual import write_named_blocks
from support.scripts import weights
from support.tiny_model import write_tiny_model
from support.toys import by_name
from support.user import all_logs, attempts, losses, read_json, read_rows, result, wait_until

pytestmark = pytest.mark.slow

ACTION = """
import os
import signal

import torch
import transformers

import batchyard


class Warn(transformers.TrainerCallback):
    def __init__(self, steps):
        self.steps = steps

    def on_step_end(self, args, state, control, **_):
        if state.global_step in self.steps:
            os.kill(os.getpid(), signal.SIGUSR2)


def trainer_of(model, warn_at=(), patience=None, **options):
    rows = torch.randint(2, 512, (16, 12), generator=torch.Generator().manual_seed(0))
    examples = [{"input_ids": row, "labels": row} for row in rows]
    defaults = {"max_steps": 9, "save_steps": 2, "learning_rate": 3e-3, "per_device_train_batch_size": 4}
    arguments = transformers.TrainingArguments("out", use_cpu=True, disable_tqdm=True, **defaults | options)
    callbacks = [Warn(warn_at), *[transformers.EarlyStoppingCallback(patience)] * bool(patience)]
    model = transformers.AutoModelForCausalLM.from_pretrained(model)
    return transformers.Trainer(model, arguments, None, examples[:12], examples[12:], callbacks=callbacks)


def run(spec, context):
    batchyard.train(trainer_of(**spec.params))
"""
EARLY_STOP = {
    "max_steps": 30, "learning_rate": 0.03, "eval_strategy": "epoch", "save_strategy": "epoch", "patience": 2,
    "load_best_model_at_end": True, "save_total_limit": 1,
}  # fmt: skip


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("dropout"), attention_dropout=0.1)


@pytest.fixture
def words(user, model):
    action = user.own_action(ACTION, "own_trainer")
    return lambda **options: (action, f"params.model={model}", *(f"params.{k}={v}" for k, v in options.items()))


@pytest.fixture
def unbroken(user, model, cli):
    def train(**options):
        exec(ACTION, names := {})
        trainer = names["trainer_of"](model, logging_steps=1, **options)
        assert batchyard.train(trainer).global_step == trainer.state.global_step
        assert not (user.cwd / "out/unfinished").exists() and list(user.cwd.glob("out/checkpoint-*"))
        trainer.save_model("final")
        return [row["loss"] for row in trainer.state.log_history if "loss" in row]

    return train


@pytest.mark.parametrize("options", [{}, EARLY_STOP], ids=["plain", "early-stop"])
def test_a_trainer_that_stops_and_goes_on_ends_as_it_does_outside_a_run(user, cli, words, unbroken, options):
    cli(*words(warn_at="[3,7]", **options), status=1)
    (run,) = user.root.glob("runs/*")
    cli("resume", run.name, status=1)
    assert json.loads(cli("status", "--json").stdout)[0]["step"] == 7
    cli("resume", run.name)
    assert json.loads(cli("report", "--json").stdout)[0]["loss"] == losses(run)[-1]
    assert not list(user.cwd.glob("out/*"))
    expected = unbroken(**options)
    assert losses(run) == pytest.approx(expected, abs=1e-6) and len(expected) < 30
    assert weights(run / "model") == weights(user.cwd / "final")
    if options:
        scores = {row["step"]: row["eval_loss"] for row in read_rows(run / "metrics.jsonl") if "eval_loss" in row}
        assert result(run)["eval_loss"] == scores[result(run)["best_step"]] == min(scores.values())
    cli("experiment=mt-eval", f"model.name={run.name}", "dry_run=true")


def test_a_trainer_that_asks_for_no_checkpoints_can_still_be_recovered(user, run_here, words):
    run = run_here(*words(save_strategy="no"))
    assert [path.name for path in run.glob("checkpoints/*")] == ["checkpoint-9"]


def test_a_loss_that_diverges_across_a_stop_ends_the_run_at_the_same_step(user, cli, words):
    ruined = {"learning_rate": 1, "max_steps": 24, "save_steps": 100}
    cli(*words(**ruined), status=1)
    (unbroken,) = user.root.glob("runs/*")
    cli(*words(**ruined, warn_at="[5]"), status=1)
    (run,) = set(user.root.glob("runs/*")) - {unbroken}
    assert len(losses(run)) == 5 and not Run(run).warnings()
    assert "the loss diverged" in cli("resume", run.name, status=1).stderr
    assert losses(run) == losses(unbroken) and len(losses(run)) < 24
    assert Run(run).warnings() == Run(unbroken).warnings() != []
    assert (run / f"checkpoints/checkpoint-{len(losses(run))}").is_dir()


def test_a_checkpoint_that_is_cut_short_is_passed_over(user, cli, words, unbroken):
    cli(*words(warn_at="[5]", save_total_limit=1), status=1)
    (run,) = user.root.glob("runs/*")
    os.truncate(run / "checkpoints/checkpoint-5/optimizer.pt", 1000)
    cli("resume", run.name, status=1)
    cli("resume", run.name)
    assert "checkpoint-5 is damaged" in all_logs(run) and "Resuming from checkpoint-4" in all_logs(run)
    unbroken()
    assert weights(run / "model") == weights(user.cwd / "final")


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"save_only_model": True}, "save_only_model=True leaves the optimizer out"),
        ({"ignore_data_skip": True}, "ignore_data_skip=True"),
        ({"learning_rate": 1e30}, "the loss is nan for 3 steps in a row"),
    ],
)
def test_what_would_waste_the_run_fails_it_in_words(cli, words, options, said):
    done = cli(*words(**options), status=1)
    assert said in done.stdout and "Traceback" not in done.stderr


def test_a_stop_is_known_though_the_line_swallows_the_status(user, model):
    scripts.write_project(user, "Trainer")
    (user.cwd / "hold-2").touch()
    line = f"{scripts.RIG} (python train.py {model} || true) | tee log; touch ended"
    process = user.start("action=command", f"command.line={line}", f"env.PACING_DIR={user.cwd}")
    wait_until(lambda: process.poll() is not None or (user.cwd / "held-2-0").is_symlink())
    process.send_signal(signal.SIGTERM)
    process.communicate()
    (run,) = user.root.glob("runs/*")
    assert read_json(attempts(run)[0] / "outcome.json")["kind"] == "stopped", all_logs(run)
    assert (user.status(run)["step"], len(losses(run))) == (3, 3)
    assert (run / "checkpoints/checkpoint-3/manifest.json").exists()
    assert not (user.cwd / "ended").exists() and not (user.cwd / "final").exists()


@pytest.mark.slowest
def test_the_manuals_grpo_runs_between_our_training_and_our_evaluation(user, tiny_model):
    write_named_blocks(user, "docs/scripts.md")
    short = ("pipeline.tune.trainer.learning_rate=1e-2", "pipeline.grpo.params.steps=3", "generation.max_new_tokens=8")
    runs = by_name(
        user.json("experiment=rewarded", f"model.name={tiny_model}", "pipeline.grpo.params.lr=1e-6,0.1", *short)
    )
    scores = {row["id"]: row["held_out_chrf"] for row in user.json("report", "rewarded") if "held_out_chrf" in row}
    assert scores.keys() == {row["id"] for row in runs["grpo"]} and len(set(scores.values())) == 2
    (tested,) = (user.root / "runs" / row["id"] for row in runs["test"])
    assert yaml.safe_load((tested / "spec.yaml").read_text())["model"]["name"] == max(scores, key=scores.get)
    assert result(tested)["chrf"] >= 0
    print(scores, result(tested))

"""`RUN@STEP`."""

import shutil

import pytest
from safetensors.numpy import load_file

from support.user import result

# At a constant rate, a run's second step is the last of a run of two.
TRAINING = ("experiment=mt-train", "trainer.lr_scheduler_type=constant", "trainer.warmup_steps=0")
SHORT = ("trainer.learning_rate=0.01", "trainer.global_batch_size=4")
PIPELINE = """
pipeline:
  tune: {experiment: mt-train, trainer: {max_steps: 4, keep_steps: 2}}
  test: {experiment: mt-eval, model: {name: "from:tune@2"}, generation: {max_new_tokens: 2}}
"""


def steps_of(run):
    return sorted(int(folder.name.partition("-")[2]) for folder in run.glob("checkpoints/checkpoint-*"))


@pytest.mark.slow
def test_a_kept_step_is_the_model_of_that_step_and_outlives_pruning_and_clean(cli, run_here, tiny_model):
    words = (*TRAINING, *SHORT, f"model.name={tiny_model}", "action=finetuning")
    run = run_here(*words, "trainer.max_steps=6", "trainer.save_steps=1", "trainer.keep_steps=[2]")
    assert steps_of(run) == [2, 5, 6]

    def perplexity(name):
        return result(run_here("experiment=text-eval", f"model.name={name}"))["perplexity"]

    # A step that another run stands on stays too.
    at_five = perplexity(f"{run.name[-10:]}@5")
    cli("clean", "--yes")
    assert steps_of(run) == [2, 5]
    assert perplexity(f"{run.name}@2") == perplexity(run_here(*words, "trainer.max_steps=2").name) != at_five

    assert "has no checkpoint of step 3. It has @2, @5." in cli(*words, f"model.name={run.name}@3", status=2).stderr
    assert "names no step" in cli("experiment=mt-eval", f"model.name={run.name}@last", status=2).stderr
    weights = run / "checkpoints/checkpoint-2/adapter_model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4] + b"\1\2\3\4")
    damaged = cli("experiment=mt-eval", f"model.name={run.name}@2", status=1)
    assert "are not as they were saved" in damaged.stdout + damaged.stderr


def test_a_step_that_will_not_be_there_is_refused(user, cli, tiny_model):
    user.write("conf/experiment/steps.yaml", PIPELINE)
    words = ("experiment=steps", f"model.name={tiny_model}", "dry_run=true")
    assert "tune keeps no such step" in cli(*words, "pipeline.test.model.name=from:tune@3", status=2).stderr
    assert "step 9 is never reached" in cli(*words, "pipeline.tune.trainer.keep_steps=[2,9]", status=2).stderr


@pytest.mark.slowest
def test_a_pipeline_scores_by_step_in_the_runs_that_one_would_type(user, tiny_model):
    user.write("conf/experiment/steps.yaml", PIPELINE)
    sweep = "pipeline.test.model.name=from:tune@2,from:tune@4"
    tuned, *scored = user.json("experiment=steps", f"model.name={tiny_model}", sweep)
    names = f"model.name={tuned['id']}@2,{tuned['id']}@4"
    typed = user.json("experiment=mt-eval", names, "generation.max_new_tokens=2", "dry_run=true")
    assert [row["id"] for row in typed] == [row["id"] for row in scored]


@pytest.mark.slowest
@pytest.mark.parametrize(("stage", "action"), [(2, "training"), (3, "training"), (3, "finetuning")])
def test_a_zero_checkpoint_is_the_whole_model(user, tiny_model, stage, action):
    words = (*TRAINING, *SHORT, f"model.name={tiny_model}", f"action={action}", f"deepspeed=zero{stage}")
    words += ("resources.ranks_per_node=2",)
    run = user.submit(*words, "trainer.max_steps=3", "trainer.keep_steps=[2]", "trainer.save_total_limit=1")
    short = user.submit(*words, "trainer.max_steps=2")
    (name,) = (path.name for path in short.glob("model/*.safetensors"))
    kept, expected = load_file(run / "checkpoints/checkpoint-2" / name), load_file(short / "model" / name)
    assert kept.keys() == expected.keys() and all((kept[key] == expected[key]).all() for key in kept)
    shutil.rmtree(run / "model")
    scored = user.submit("experiment=mt-eval", f"model.name={run.name}@2", "generation.max_new_tokens=2")
    assert result(scored)["examples"] > 0

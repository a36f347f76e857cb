"""The real model, on the shipped samples and on real news."""

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig

import pytest

from support.user import REPO, SHARED_DATA, User, losses, read_json, read_rows, result

pytestmark = pytest.mark.slow
NTREX = SHARED_DATA / "ntrex"


def test_main_job_and_the_evaluation_that_it_suggests(user):
    done = user.run(
        "action=training",
        "experiment=mt-train",
        "trainer.max_steps=3",
        "trainer.global_batch_size=4",
        "trainer.save_strategy=no",
    )
    (run,) = (user.root / "runs").iterdir()
    before, after = result(run)["eval_loss_before"], result(run)["eval_loss"]
    assert after < before
    assert f"{before:.4f} before, {after:.4f} after" in done.stdout
    assert "step 3/3 100%|" in done.stdout

    suggested = shlex.split(done.stdout.partition("Evaluate with")[2])
    assert suggested[2:] == ["experiment=mt-eval", f"model.name={run.name}"]
    scored = user.submit(*suggested[2:], "generation.max_new_tokens=24")
    rows = read_rows(scored / "predictions.jsonl")
    assert [{"en": row["source"], "hr": row["reference"]} for row in rows] == read_rows(run / "validation.jsonl")
    for side in ("hypothesis", "reference"):
        user.write(side, "".join(row[side] + "\n" for row in rows))
    command = ["sacrebleu", "reference", "-i", "hypothesis", "-m", "chrf", "--score-only", "--width", "8"]
    by_sacrebleu = subprocess.run(command, cwd=user.cwd, env=user.env, capture_output=True, text=True, check=True)
    assert 0 < result(scored)["chrf"] == pytest.approx(float(by_sacrebleu.stdout), abs=1e-6)


@pytest.mark.slowest
@pytest.mark.skipif(not NTREX.exists(), reason="NTREX is not beside the checkout")
def test_training_on_ntrex_lowers_held_out_loss(run_here):
    data = (f"data.source={NTREX}/newstest2019-src.eng.txt", f"data.target={NTREX}/newstest2019-ref.hrv.txt")
    small = ("data.validation=0.003", "trainer.max_steps=3", "trainer.global_batch_size=4", "trainer.save_strategy=no")
    metrics = result(run_here("experiment=mt-train", *data, *small))
    assert metrics["examples"] == 1997 - 6
    assert metrics["eval_loss"] < metrics["eval_loss_before"]


def test_running_text_with_validation_and_checkpoints_along_the_way(cli, run_here, tiny_model):
    often = (
        "trainer.eval_steps=2",
        "trainer.save_total_limit=1",
        "trainer.learning_rate=3e-3",
    )
    run = run_here("experiment=wiki-pretrain", f"model.name={tiny_model}", "data.max_length=32", *often)
    rows = read_rows(run / "metrics.jsonl")
    assert [row["step"] for row in rows if "eval_loss" in row][:2] == [2, 4]
    assert result(run)["eval_loss"] < result(run)["eval_loss_before"]
    assert [path.name for path in run.glob("checkpoints/checkpoint-*")] == [f"checkpoint-{len(rows)}"]

    # As if it had been killed while its model was being saved.
    whole, before = result(run), losses(run)
    (run / "result.json").unlink()
    cli("resume", run.name)
    assert (result(run), losses(run)) == (whole, before)


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.slowest)])
def test_installed_outside_the_checkout(tmp_path, laptop_env, tiny_model, source):
    """The heavy packages are borrowed from this environment; batchyard itself comes only from the install."""

    def call(*command, cwd=tmp_path):
        subprocess.run(command, cwd=cwd, env=os.environ, capture_output=True, check=True)

    clone, venv = tmp_path / "clone", tmp_path / "venv"
    junk = shutil.ignore_patterns(".*", "outputs", "build", "*.egg-info", "__pycache__")
    shutil.copytree(REPO, clone, symlinks=True, ignore=junk)
    if source == "wheel":
        # By way of the sdist, as a release would be.
        call(sys.executable, "-m", "build", "--no-isolation", cwd=clone)
        (target,) = clone.glob("dist/*.whl")
    else:
        for command in ("init", "add .", "-c user.name=t -c user.email=t@example.org commit -m t"):
            call("git", *command.split(), cwd=clone)
        target = f"git+file://{clone}"
    call(sys.executable, "-m", "venv", "--without-pip", venv)
    (packages,) = venv.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    call(
        venv / "bin/python",
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-index",
        "--no-build-isolation",
        "--ignore-installed",
        target,
    )
    shutil.rmtree(clone)
    assert {path.name for path in packages.iterdir() if "-info" not in path.name} == {
        "batchyard",
        "hydra_plugins",
        "borrowed.pth",
    }

    user = User(tmp_path / "project", laptop_env, main=venv / "bin/batchyard")
    for name in ("training", "evaluation", "conf"):
        user.write(f"{name}/__init__.py", "raise ImportError('the user\\'s own')")
    where = "wait=false" if source == "git" else "wait=true"
    run = user.submit("action=training", "experiment=mt-train", f"model.name={tiny_model}", where, launcher=())
    assert User(user.cwd, laptop_env).wait(run)["state"] == "completed"
    assert (
        user.root / "code" / read_json(run / "attempts/1/claim.json")["code"] / "batchyard/conf/config.yaml"
    ).exists()

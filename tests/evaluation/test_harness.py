"""`experiment=lm-eval`. What needs the harness's environment is among the slowest."""

import json
import signal

import pytest

from support import judges
from support.user import result, wait_until

TASKS = ("experiment=lm-eval", "lm_eval.include_path=tasks", "lm_eval.tasks=[choose,write,read]")
# As a task's `process_docs`, it holds the model in its 30th pass until the run is told to stop.
HOLDING = """
import itertools, pathlib, signal, torch

def hold(docs):
    passes = itertools.count()
    def before(module, inputs):
        if isinstance(module, torch.nn.Embedding) and next(passes) == 30 and not pathlib.Path("held").exists():
            pathlib.Path("held").touch()
            signal.pause()
    torch.nn.modules.module.register_module_forward_pre_hook(before)
    return docs
"""


@pytest.fixture(autouse=True)
def _project(user, side_cache):
    user.env |= {"XDG_CACHE_HOME": str(side_cache), "HF_HOME": str(user.cwd / "hub")}
    judges.write_tasks(user.cwd / "tasks")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "lm_eval.tasks: is required"),
        ("lm_eval.include_path=absent", "no such folder"),
        ("lm_eval.include_path=.", "holds the runs too"),
        ("lm_eval.num_fewshots=1", "Did you mean lm_eval.num_fewshot?"),
        ("lm_eval.apply_chat_template=true", "has no chat template"),
        ("resources.ranks_per_node=2", "the harness runs on one"),
    ],
)
def test_refusals(cli, tiny_model, words, message):
    assert message in cli(TASKS[0], f"model.name={tiny_model}", *words.split(), "dry_run=true", status=2).stderr


@pytest.mark.slow
@pytest.mark.slowest
def test_unknown_tasks_and_missing_data_are_refused(user, cli, dry_run, harness_python, tiny_model):
    words = (*TASKS, f"model.name={tiny_model}")
    said = cli(*words, "lm_eval.tasks=[helaswag,choose,nothing_*]", status=2).stderr
    assert "helaswag: the harness has no such task. Did you mean hellaswag" in said
    assert "nothing_*" in said
    said = cli(*words, "lm_eval.tasks=[mmlu,belebele_hrv_*,humaneval]", "cluster.internet=false", status=2).stderr
    assert all(f"{name} is not in the Hugging Face cache" in said for name in ("cais/mmlu", "facebook/belebele"))
    assert "humaneval: executes what the model writes" in said

    (before,) = dry_run(*words)
    data = user.write("tasks/questions.jsonl", judges.questions() * 2)
    assert dry_run(*words)[0]["id"] != before["id"]
    data.unlink()
    assert "questions.jsonl, which is not there" in cli(*words, status=2).stderr
    assert not (user.root / "runs").exists()


@pytest.mark.slow
@pytest.mark.slowest
def test_an_adapters_figures_equal_the_harnesss_own_also_after_a_stop(user, harness_python, tiny_model):
    training = ("action=finetuning", "trainer.max_steps=2", "trainer.learning_rate=0.01")
    tuned = user.submit("experiment=mt-train", f"model.name={tiny_model}", *training)
    model = f"--model_args=pretrained={tiny_model},peft={tuned}/model,dtype=float32"
    theirs = judges.lm_eval(
        harness_python, user.cwd, model, "--include_path=tasks", "--tasks=choose,write,read", "--num_fewshot=1"
    )
    assert {"choose/acc", "choose/acc_norm_stderr", "write/chrf", "read/bits_per_byte"} <= theirs.keys()

    user.write("tasks/holding.py", HOLDING)
    user.write("tasks/read.yaml", (user.cwd / "tasks/read.yaml").read_text() + "process_docs: !function holding.hold")
    process = user.start(*TASKS, f"model.name={tuned.name}", "lm_eval.num_fewshot=1")
    wait_until(lambda: (user.cwd / "held").exists() or process.poll() is not None)
    process.send_signal(signal.SIGINT)
    said = process.communicate()
    (run,) = user.root.glob("runs/lm-eval-*")
    assert user.status(run)["state"] in ("cancelled", "interrupted"), said
    assert "Going on after" in user.run("resume", run.name).stdout
    assert result(run) == pytest.approx(theirs, rel=1e-9)
    assert json.loads((run / "lm_eval.json").read_text())["n-shot"]["choose"] == 1
    assert "choose/acc" in user.run("report", run.name).stdout


@pytest.mark.slow
@pytest.mark.slowest
def test_an_adapter_that_parts_a_tied_head_from_its_embedding(user, run_here, harness_python, tiny_model):
    training = (
        "action=finetuning",
        "peft.modules_to_save=[embed_tokens]",
        "trainer.max_steps=2",
        "trainer.learning_rate=0.01",
    )
    tuned = run_here("experiment=mt-train", f"model.name={tiny_model}", *training)
    merged = run_here("action=prepare", "prepare.merge=true", f"model.name={tuned.name}")
    model = f"--model_args=pretrained={merged}/model,dtype=float32"
    theirs = judges.lm_eval(harness_python, user.cwd, model, "--include_path=tasks", "--tasks=read")
    run = user.submit(*TASKS, "lm_eval.tasks=[read]", f"model.name={tuned.name}")
    assert result(run) == pytest.approx(theirs, rel=1e-4)

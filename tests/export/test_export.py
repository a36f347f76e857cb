"""`export RUN FOLDER`."""

import re
import shlex
import shutil
import subprocess
import sys

import pytest
import yaml
from safetensors import safe_open

from batchyard.export.redacting import Redactor
from batchyard.spec.spec import PlannedSpec

from support import format_1
from support.records import write_run
from support.tiny_model import write_tiny_model
from support.user import losses, read_rows, result

TUNING = ("experiment=mt-train", "trainer.max_steps=6", "trainer.global_batch_size=4", "trainer.learning_rate=0.002")
PAIRS = [("The bridge opens at dawn.", "Most radi."), ("Bees {input} hum.", "Pčele."), ("Is it far?", "Nije.")]
ALONE = 'import sys\nsys.modules["batchyard"] = sys.modules["peft"] = None\n'


def blocks(folder, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (folder / "README.md").read_text(), re.S | re.M)


def used(folder, monkeypatch):
    """What the card's snippet defines."""
    with monkeypatch.context() as patch:
        patch.chdir(folder)
        exec(blocks(folder, "python")[0], names := {})
    return names


def dtypes(folder):
    with safe_open(folder / "model.safetensors", "pt") as weights:
        return {weights.get_slice(name).get_dtype() for name in weights.keys()}  # noqa: SIM118


@pytest.fixture
def evaluate(user, run_here):
    def predictions(name, *words):
        user.write("test.tsv", "en\thr\n" + "".join(f"{en}\t{hr}\n" for en, hr in PAIRS))
        run = run_here("experiment=mt-eval", f"model.name={name}", "data.path=test.tsv", *words)
        return run, read_rows(run / "predictions.jsonl")

    return predictions


@pytest.mark.slow
def test_an_adapter_translates_by_its_card_with_the_root_and_the_base_gone(user, cli, run_here, evaluate, monkeypatch):
    base, data = write_tiny_model(user.cwd / "private/base"), user.cwd / "private/my pairs.tsv"
    shutil.copy(user.main.parent / "data_tools/samples/en-hr.tsv", data)
    words = (*TUNING, "peft=lora", "peft.r=4", f"model.name={base}", f"data.path='{data}'", "name='<b>'")
    run = run_here(*words)
    scored, rows = evaluate(run.name, "baseline.name=parent")
    assert any(row["hypothesis"] != row["baseline"] for row in rows)
    cli("export", run.name, "made")
    folder = (user.cwd / "made").rename(user.cwd / "moved")
    card = (folder / "README.md").read_text()

    assert yaml.safe_load(card.split("---\n")[1])["language"] == ["en", "hr"]
    assert f"| {result(scored)['chrf']:.2f}"[:-1] in card and result(scored)["chrf_signature"] in card.replace("\\", "")
    assert all(said in card for said in ("my pairs.tsv (en-hr)", "| peft.r | 4 |", "| GPU-hours | 0 |", "from base."))
    for path in folder.iterdir():
        assert not re.search(rb"<b>|private|" + re.escape(bytes(user.cwd.parent)), path.read_bytes()), path.name
    assert not list(folder.glob("adapter*")) and dtypes(folder) == {"F32"}

    monkeypatch.chdir(base.parent)
    (command,) = blocks(folder, "sh")
    assert losses(run_here(*shlex.split(command.replace("\\\n", ""))[1:], "root=again")) == losses(run)

    monkeypatch.chdir(user.cwd)
    shutil.rmtree(user.root)
    shutil.rmtree(base.parent)
    translate = used(folder, monkeypatch)["translate"]
    assert [translate(row["source"]) for row in rows] == [row["hypothesis"] for row in rows]


@pytest.mark.slow
def test_an_adapter_that_was_trained_further_has_its_own_rank_on_the_card(user, cli, run_here):
    format_1.copy_project(user)
    format_1.as_if_never_moved(user)
    run = run_here(*TUNING, "peft=lora", f"model.name={format_1.FINISHED}")
    cli("export", run.name, "made")
    card = (user.cwd / "made/README.md").read_text()
    assert re.findall(r"\| peft.r \| (\d+)", card) == ["2"] and card.count("| peft.method | lora |") == 2


@pytest.mark.slowest
def test_the_snippet_needs_neither_batchyard_nor_peft(user, cli, run_here, evaluate, tiny_model):
    run = run_here(*TUNING, "peft=lora", f"model.name={tiny_model}")
    _, (row, *_) = evaluate(run.name)
    cli("export", run.name, "made")
    code = ALONE + blocks(user.cwd / "made", "python")[0] + f"print(ascii(translate({row['source']!r})))"
    said = subprocess.check_output([sys.executable, "-c", code], cwd=user.cwd / "made", env=user.env, text=True)
    assert said.splitlines()[-1] == ascii(row["hypothesis"])


@pytest.mark.slowest
@pytest.mark.parametrize(
    "words",
    [
        ("prompt.shots=2", "data.both_directions=true"),
        ("peft=lora", 'prompt.templates=["A \\"{input}\\" = [{output}]","B: {input}\n{output}"]', "prompt.seed=3"),
        ("peft=lora", "peft.modules_to_save=[lm_head]", "prompt.chat_template=true", "prompt.system='Be brief.'"),
        ("peft=qlora",),
    ],
    ids=["shots", "several templates", "chat", "qlora"],
)
def test_the_snippet_gives_the_runs_own_prompt(user, cli, run_here, evaluate, monkeypatch, dry_run, words):
    base = write_tiny_model(user.cwd / "base", hidden=64)
    turns = "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>{% endfor %}"
    user.write("base/chat_template.jinja", turns + "{% if add_generation_prompt %}<s>assistant\n{% endif %}")
    run = run_here(*TUNING, f"model.name={base}", *words)
    _, rows = evaluate(run.name)
    cli("export", run.name, "made")
    names = used(user.cwd / "made", monkeypatch)
    found = [names["translate"](row["source"], row.get("set", "en-hr")[-5:]) for row in rows]
    # Where the reference is long, a run lets an output that has run away go on for longer.
    assert [own[:30] for own in found] == [row["hypothesis"][:30] for row in rows] and len(set(found)) > 1
    command = shlex.split(blocks(user.cwd / "made", "sh")[0].replace("\\\n", ""))[1:]
    assert losses(run_here(*command, "root=again")) == losses(run)


@pytest.mark.slowest
def test_a_step_of_a_chain_in_another_precision(user, cli, run_here, evaluate, monkeypatch, tiny_model):
    first = run_here("experiment=wiki-pretrain", f"model.name={tiny_model}", "trainer.max_steps=1")
    run = run_here(*TUNING, "peft=lora", f"model.name={first.name}", "trainer.keep_steps=[2]")
    _, rows = evaluate(f"{run.name}@2")
    assert rows != evaluate(run.name, "metrics=[ter]")[1]
    cli("export", f"{run.name}@2", "step")
    translate, card = used(user.cwd / "step", monkeypatch)["translate"], (user.cwd / "step/README.md").read_text()
    assert [translate(row["source"]) for row in rows] == [row["hypothesis"] for row in rows]
    assert "checkpoint of step 2" in card and "chrF" in card and "TER" not in card
    assert re.findall("^### (.*)", card, re.M) == [first.name, run.name]
    assert "has no checkpoint of step 3" in cli("export", f"{run.name}@3", "other", status=2).stderr

    cli("export", first.name, "text", "--precision", "bf16")
    assert dtypes(user.cwd / "text") == {"BF16"} and "output" in used(user.cwd / "text", monkeypatch)


@pytest.mark.slow
def test_a_stored_run_and_what_is_refused(user, cli):
    format_1.copy_project(user)

    def refusal(*words):
        return cli("export", *words, status=2).stderr

    assert "its base /home/me/project/tiny is gone" in refusal(format_1.FINISHED, "made")
    format_1.as_if_never_moved(user)
    assert "has not completed" in refusal(format_1.STOPPED, "made")
    assert f"Export the run that it took its model from, {format_1.FINISHED}" in refusal(format_1.SCORED, "made")
    assert "is there already" in refusal(format_1.FINISHED, "outputs")
    assert "`fetch`" in refusal(format_1.FINISHED, "cluster=leonardo")
    assert "could not be exported" in refusal(format_1.FINISHED, user.write("file", "") / "made")
    assert not (user.cwd / "made").exists()
    cli("export", format_1.FINISHED, "made")
    assert "## Scores" in (user.cwd / "made/README.md").read_text()


@pytest.mark.slow
def test_the_card_says_how_each_score_was_made(user, cli, planned):
    format_1.copy_project(user)
    format_1.as_if_never_moved(user)
    shutil.rmtree(user.root / "runs" / format_1.SCORED)
    (spec,) = planned("experiment=mt-eval", f"model.name={format_1.FINISHED}", "data.path=sample:en-hr-test")
    spec["model"]["quantization"] = "4bit"
    for beams, chrf, rehearse in ((1, 11.1, False), (4, 22.2, False), (2, 33.3, True)):
        changes = {"generation": spec["generation"] | {"num_beams": beams}, "rehearse": rehearse}
        run = write_run(user, f"beams{beams}", spec | changes, {"chrf": chrf, "examples": 1})
        user.write(run.predictions_file, '{"source": "a", "reference": "b", "hypothesis": "c"}\n')
    cli("export", format_1.FINISHED, "made")
    scores = (user.cwd / "made/README.md").read_text().partition("## Scores")[2].partition("\n## ")[0]
    assert "11.1" in scores and "22.2" in scores and "33.3" not in scores
    assert "1 examples, this model in 4bit." in scores and "4 beams" not in scores


def test_what_is_private_is_left_out(user, planned):
    (spec,) = planned("action=command", "command.line=true", "cluster=leonardo", "cluster.account=EUHPC_7")
    public = Redactor(write_run(user, "r", spec), PlannedSpec.model_validate(spec))
    given = {
        "path": "/work/EUHPC_7/u/euhpc_7 news.tsv",
        "folder": "/home/u",
        "line": "python /home/u/train.py --out=~/runs/a https://example.org/a/b",
        "api_key": "abcdefgh12345678",
        "templates": ["/a/b {input}"],
    }
    assert public(given) == given | {
        "path": "ACCOUNT news.tsv",
        "folder": "USER",
        "line": "python train.py --out=a https://example.org/a/b",
        "api_key": "SECRET",
    }

"""COMET, a user's metric and lm-evaluation-harness, staged through a real sshd to the offline test cluster."""

import os
import statistics

import pytest
import yaml

from support import fake_hub, judges
from support import site as sites
from support.user import read_rows, result

CARD = """---
configs:
- {config_name: other, data_files: [{split: test, path: other.jsonl}]}
- {config_name: hr, data_files: [{split: test, path: hr.jsonl}]}
---
"""


def files_in(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.slowest
@pytest.mark.timeout(1800)
def test_jobs_give_the_figures_of_the_tools_own_commands(
    tmp_path, laptop_env, cluster, tiny_model, tiny_comet, comet_python, harness_python, side_cache
):
    laptop, home = sites.make_laptop(tmp_path, laptop_env), sites.make_home(tmp_path)
    # The side environments' packages come from the real index.
    laptop.env = {name: value for name, value in laptop.env.items() if not name.startswith("PIP_")}
    laptop.env |= {name: value for name, value in os.environ.items() if name.startswith("PIP_")}
    laptop.env |= {"XDG_CACHE_HOME": str(side_cache), "HF_HOME": str(laptop.cwd / ".cache/huggingface")}
    profile = {"host": "login", "internet": False, "software": sites.make_software(tmp_path)}
    laptop.write(".config/batchyard/cluster/far.yaml", yaml.safe_dump(profile))
    far = ("cluster=far", "resources.gpus_per_node=1", f"model.name={tiny_model}")

    # As Unbabel publishes them: the checkpoint names an encoder in another repository.
    checkpoint = files_in(tiny_comet / "comet")
    checkpoint["hparams.yaml"] = checkpoint["hparams.yaml"].replace(bytes(tiny_comet / "encoder"), b"acme/encoder")
    laptop.put_in_hub_cache("models--Unbabel--wmt22-comet-da", checkpoint)
    laptop.put_in_hub_cache("models--acme--encoder", files_in(tiny_comet / "encoder"))
    # A user's own, with its encoder inside it.
    for name, content in (
        files_in(tiny_comet / "cometkiwi")
        | {f"encoder/{name}": content for name, content in files_in(tiny_comet / "encoder").items()}
    ).items():
        laptop.write(f"kiwi/{name}", "").write_bytes(content)
    laptop.write("mine.py", "def length(sources, hypotheses, references): return map(len, hypotheses)")
    metrics = (
        "metrics=[comet,cometkiwi,wrong_language,mine:length]",
        "metric_models.cometkiwi=kiwi/checkpoints/model.ckpt",
    )
    evaluation = ("experiment=mt-eval", *far, *metrics, "generation.max_new_tokens=8")

    # One task reads a file beside it, and two a data set on the Hub.
    local = judges.write_tasks(laptop.cwd / "local")
    tasks = judges.write_tasks(laptop.cwd / "tasks", dataset_path="acme/questions", dataset_name="hr")
    laptop.write("tasks/read.yaml", (local / "read.yaml").read_text().replace(str(local), str(tasks)))
    laptop.write("tasks/questions.jsonl", judges.questions())
    harness = ("experiment=lm-eval", *far, "lm_eval.include_path=tasks", "lm_eval.tasks=[choose,write,read]")
    dataset = {"README.md": CARD, "hr.jsonl": judges.questions(), "other.jsonl": "{}"}

    with sites.Sshd(home, sites.offline_environment(cluster)) as sshd:
        laptop.env = sshd.client_env(laptop.env)
        laptop.run("stage", "experiment=mt-eval", *far)
        refusal = laptop.run("experiment=mt-eval", *far, "metrics=[comet]", status=2).stderr
        assert "wmt22-comet-da is not in the Hugging Face cache" in refusal and "To stage it" in refusal
        laptop.run("stage", *evaluation)
        assert "To stage it" in laptop.run(*harness, status=2).stderr
        with fake_hub.serving("acme/questions", dataset) as address:
            offline, laptop.env = laptop.env, laptop.env | {"HF_ENDPOINT": address, "HF_HUB_OFFLINE": "0"}
            laptop.run("stage", *harness)
            laptop.env = offline
        assert "Did you mean choose" in laptop.run(*harness, "lm_eval.tasks=[chose]", status=2).stderr
        ids = [laptop.json(*words, "wait=true")[0]["id"] for words in (evaluation, harness)]
        scored, tested = (laptop.submit("fetch", name, "cluster=far") for name in ids)
        assert not [row for row in laptop.json("clean", "cluster=far") if "environment" in row["why"]]
    assert not list(home.glob("**/hub/**/other.jsonl"))

    rows = read_rows(scored / "predictions.jsonl")
    sources, hypotheses, references = ([row[side] for row in rows] for side in ("source", "hypothesis", "reference"))
    assert result(scored)["mine:length"] == statistics.fmean(map(len, hypotheses))
    assert result(scored)["comet_signature"].startswith(f"model:Unbabel/wmt22-comet-da@{sites.COMMIT[:10]}|")
    for name in ("comet", "cometkiwi"):
        theirs = judges.comet_score(comet_python, tiny_comet / name, tmp_path, sources, hypotheses, references)
        assert result(scored)[name] == pytest.approx(statistics.fmean(theirs), abs=1e-6)
    words = (
        f"--model_args=pretrained={tiny_model},dtype=float32",
        f"--include_path={local}",
        "--tasks=choose,write,read",
    )
    theirs = judges.lm_eval(harness_python, tmp_path, *words)
    assert result(tested) == pytest.approx(theirs, rel=1e-9)

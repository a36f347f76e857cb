"""A model on the Hub counts by its commit, and keeps it."""

import json
import shutil

import pytest
import yaml

from batchyard.evaluation.serving import engines
from batchyard.launch.plan.resumption import plan_resumption
from batchyard.launch.remote import hub
from batchyard.launch.remote.inputs import HubInput, hub_inputs, specs_of
from batchyard.models.source import ModelSource, tokenizer_folder
from batchyard.runs.folder import Root
from batchyard.spec.spec import PlannedSpec

from support import fake_hub
from support.user import read_json

OLD, NEW = "a" * 40, "b" * 40
EVAL = ("experiment=mt-eval", "model.name=acme/tiny")
TRAIN = ("experiment=mt-train", "action=finetuning", "trainer.max_steps=1", "data.max_examples=100")


@pytest.fixture
def publish(user, tiny_model, monkeypatch):
    """Put a commit in the cache, and point a branch at it."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(user.cwd / "hub"))

    def publish(commit, branch="main", name="tiny", folder=tiny_model):
        user.write(f"hub/models--acme--{name}/refs/{branch}", commit)
        return shutil.copytree(folder, user.cwd / f"hub/models--acme--{name}/snapshots/{commit}", dirs_exist_ok=True)

    return publish


def test_the_commit_is_in_the_id_under_any_name(publish, dry_run):
    publish(OLD), publish(OLD, "v1")
    ids = {dry_run(*EVAL, f"model.revision={name}")[0]["id"] for name in ("null", "main", "v1", OLD)}
    assert len(ids) == 1
    publish(NEW)
    assert dry_run(*EVAL)[0]["id"] not in ids
    assert dry_run(*EVAL, "model.revision=v1")[0]["id"] in ids


def test_a_stored_run_keeps_its_commits_when_main_moves(user, publish, planned):
    folders = publish(OLD), publish(OLD, name="words")
    (stored,) = planned(*EVAL, "model.tokenizer=acme/words")
    user.write("outputs/runs/mt-0123456789/spec.yaml", yaml.safe_dump(stored))
    publish(NEW), publish(NEW, name="words")
    assert planned(*EVAL, "model.tokenizer=acme/words")[0]["fingerprints"]["tokenizer"] == NEW
    (run,) = plan_resumption([Root(user.root).run("mt-0123456789")], []).runs
    assert (ModelSource(run.spec).folder, tokenizer_folder(run.spec)) == folders


def test_a_download_does_not_change_the_id(user, publish, dry_run, tiny_model):
    with fake_hub.serving("acme/tiny", {"config.json": (tiny_model / "config.json").read_text()}) as address:
        user.env |= {"HF_HUB_OFFLINE": "0", "HF_ENDPOINT": address, "HF_HUB_CACHE": str(user.cwd / "hub")}
        (before,) = user.json(*EVAL, "dry_run=true")
    publish(fake_hub.COMMIT)
    assert dry_run(*EVAL)[0]["id"] == before["id"]


def test_an_unknown_commit_passes_a_dry_run_alone(publish, cli):
    words = (*EVAL, "cluster=leonardo", "cluster.account=a")
    assert "not checked: The id, as the commit of acme/tiny" in cli(*words, "dry_run=true").stderr
    assert "The id" not in cli(*words, "dry_run=true", f"model.revision={OLD}").stderr
    assert "whole commit as model.revision" in cli(*words, "skip_checks=[offline]", status=2).stderr


def test_a_foreign_adapters_revision_is_honoured_pinned_and_staged(user, publish, planned, cli, tiny_model):
    base = publish(OLD, "v1")
    publish(NEW)
    config = {"base_model_name_or_path": "acme/tiny", "revision": "v1"}
    adapter = user.write("adapter/adapter_config.json", json.dumps(config)).parent
    shutil.copy(tiny_model / "model.safetensors", adapter / "adapter_model.safetensors")
    publish(NEW, name="adapter", folder=adapter)
    wanted = HubInput("model", "acme/tiny", "v1")
    assert hub_inputs(specs_of(["experiment=mt-eval", "model.name=adapter"])) == [wanted]
    assert dict(hub.download(HubInput("model", "acme/adapter")))[wanted] == base
    cli("experiment=mt-eval", "model.name=acme/adapter", "cluster.internet=false", "dry_run=true")
    specs = planned("experiment=mt-eval", "model.name=adapter,acme/adapter")
    publish(NEW, "v1")
    assert [ModelSource(PlannedSpec.model_validate(spec)).weights_folder for spec in specs] == [base, base]


def test_a_server_gets_the_commit(publish, planned, cli):
    folder, words = publish(OLD), ("action=serving", "model.name=acme/tiny")
    specs = map(PlannedSpec.model_validate, planned(*words, "serving.engine=transformers,vllm,tgi"))
    own, vllm, tgi = (" ".join(engines.command(spec, 1)) for spec in specs)
    assert f"acme/tiny@{OLD}" in own and f"--revision {OLD}" in vllm and f"--model-id {folder}" in tgi
    assert planned(*words, "serving.url=http://127.0.0.1:1")[0]["model"]["revision"] is None
    assert "Use model.revision" in cli(*words, "serving.arguments=[--revision,main]", status=2).stderr


@pytest.mark.slow
def test_an_adapter_keeps_its_bases_commit(user, publish, run_here, dry_run, cli):
    base = publish(OLD)
    follow_up = dry_run(*TRAIN, "model.name=acme/tiny", "then=mt-eval")[1]["id"]
    name = f"model.name={(run := run_here(*TRAIN, 'model.name=acme/tiny')).name}"
    config = read_json(run / "model/adapter_config.json")
    assert (config["base_model_name_or_path"], config["revision"]) == ("acme/tiny", OLD)
    # Whatever loads main now fails.
    (publish(NEW) / "model.safetensors").write_text("")
    assert dry_run("experiment=mt-eval", name)[0]["id"] == follow_up
    run_here("experiment=mt-gain", name, "generation.max_new_tokens=2")
    run_here("action=prepare", "prepare.merge=true", name)
    shutil.rmtree(base)
    said = cli("experiment=mt-eval", name, "cluster.internet=false", status=2).stderr
    assert f"hf download acme/tiny --revision {OLD}" in said

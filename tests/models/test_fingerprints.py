"""A model, a tokenizer and an adapter's base count by all of their content."""

import hashlib
import json
import os
import shutil
from pathlib import Path

import pytest
import yaml

from batchyard.launch.remote import fetch
from batchyard.launch.remote.site import Site
from batchyard.models import fingerprints
from batchyard.models.source import ModelSource
from batchyard.runs.folder import Root
from batchyard.spec.errors import RunError
from batchyard.spec.spec import PlannedSpec

from support.format_1 import FINISHED, STOPPED, as_if_never_moved, copy_project
from support.tiny_model import write_tiny_model
from support.user import read_json

TRAIN = ("experiment=mt-train", "trainer.max_steps=1", "data.max_examples=100")
OTHER_BASE = "no longer holds the model that it was trained on"


def change_a_weight(folder, from_end=4):
    """One bit, with the file's size and time kept."""
    status = (path := folder / "model.safetensors").stat()
    with path.open("r+b") as file:
        (byte,) = os.pread(file.fileno(), 1, place := status.st_size - from_end)
        os.pwrite(file.fileno(), bytes([byte ^ 1]), place)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def fingerprint(folder):
    return fingerprints.of_model(folder, str(folder.parent), remember=False)


@pytest.fixture
def model(user, tiny_model):
    return shutil.copytree(tiny_model, user.cwd / "base")


@pytest.fixture
def id_of(dry_run):
    return lambda *words: dry_run("experiment=mt-eval", *words)[0]["id"]


def test_every_weight_counts(tmp_path):
    seen = {fingerprint(folder := write_tiny_model(tmp_path / "large", hidden=384))}
    for number in range(20):
        change_a_weight(folder, 4 + 500_000 * number)
        seen.add(fingerprint(folder))
    assert len(seen) == 21


def test_what_loading_reads_counts_and_nothing_else(user, model):
    seen = {fingerprint(model)}
    for name in ("README.md", "notes.txt", "eval_results.json", "optimizer.pt", "._model.safetensors"):
        user.write(model / name, "1")
    assert fingerprint(model) in seen
    read = ("merges.txt", "tokenizer.model", "vocab.json", "chat_template.jinja", "additional_chat_templates/a.jinja")
    for name in (*read, "generation_config.json", "config.json", "adapter_model.safetensors"):
        for text in ('{"a": 1}', '{"a": 2}'):
            user.write(model / name, text)
            assert fingerprint(model) not in seen
            seen.add(fingerprint(model))


def test_weights_are_read_once_and_not_again_by_a_rank(user, model, planned, id_of, monkeypatch):
    monkeypatch.setattr(fingerprints, "_WORTH_REMEMBERING_BYTES", 100_000)
    read, file_digest = [], hashlib.file_digest
    monkeypatch.setattr(hashlib, "file_digest", lambda file, kind: read.append(file.name) or file_digest(file, kind))
    before = id_of("model.name=base")
    assert not user.root.exists()
    (spec,) = planned("experiment=mt-eval", "model.name=base")
    assert id_of("model.name=base") == before
    (source := ModelSource(PlannedSpec.model_validate(spec))).verify()
    assert read.count(str(model / "model.safetensors")) == 2
    change_a_weight(model)
    with pytest.raises(RunError, match="changed after submission"):
        source.verify()
    assert id_of("model.name=base") != before


def test_a_tokenizer_counts_by_its_content(user, model, cli, planned, id_of):
    for name in ("words", "copy"):
        shutil.copytree(model, user.cwd / name)
    change_a_weight(user.cwd / "copy")
    first = id_of("model.name=base", "model.tokenizer=words")
    assert id_of("model.name=base", "model.tokenizer=copy") == first
    (spec,) = planned("experiment=mt-eval", "model.name=base", "model.tokenizer=words")
    assert spec["model"]["tokenizer"] == str(user.cwd / "words")
    user.write("words/merges.txt", "a b")
    assert id_of("model.name=base", "model.tokenizer=words") != first
    with pytest.raises(RunError, match=r"model\.tokenizer=.*changed after submission"):
        ModelSource(PlannedSpec.model_validate(spec)).verify()
    for name, said in (("./absent", "no such folder"), (user.write("empty/a", "").parent, "has no tokenizer")):
        assert said in cli("experiment=mt-eval", "model.name=base", f"model.tokenizer={name}", status=2).stderr


def test_resume_refuses_a_changed_model_before_the_queue(user, model, cli, planned):
    (spec,) = planned(*TRAIN, "model.name=base")
    user.write("outputs/runs/mt-0123456789/spec.yaml", yaml.safe_dump(spec))
    change_a_weight(model)
    assert "changed after submission" in cli("resume", "mt-0123456789", status=2).stderr


def test_a_foreign_adapters_base_counts(user, model, id_of):
    user.write("adapter/adapter_config.json", json.dumps({"base_model_name_or_path": str(model), "revision": "main"}))
    shutil.copy(model / "model.safetensors", user.cwd / "adapter/adapter_model.safetensors")
    before = id_of("model.name=adapter")
    change_a_weight(model)
    assert id_of("model.name=adapter") != before


def test_what_a_server_is_given_counts(user, model, planned):
    words = ("action=serving", "model.name=base", "serving.arguments=[--chat-template,a.jinja,--tokenizer=base]")
    user.write("a.jinja", "one")
    (first,) = planned(*words)
    assert first["serving"]["arguments"] == ["--chat-template", str(user.cwd / "a.jinja"), f"--tokenizer={model}"]
    user.write("a.jinja", "two")
    changed = planned(*words)[0]["fingerprints"].items() - first["fingerprints"].items()
    assert [name for name, _ in changed] == ["--chat-template"]


@pytest.mark.slow
def test_an_adapter_goes_only_on_the_base_that_it_was_trained_on(user, model, cli, run_here, dry_run, planned, id_of):
    import peft

    words = (*TRAIN, "action=finetuning", "model.name=base")
    follow_up = dry_run(*words, "then=mt-eval")[1]["id"]
    run = run_here(*words)
    assert id_of(f"model.name={run.name}") == follow_up
    further = run_here(*TRAIN, "action=finetuning", f"model.name={run.name}")
    copy = shutil.copytree(run / "model", user.cwd / "copy")
    assert peft.AutoPeftModelForCausalLM.from_pretrained(copy).active_peft_config.r == 16
    queued = PlannedSpec.model_validate(planned("experiment=mt-eval", "model.name=copy")[0])

    kept = shutil.copytree(model, user.cwd / "kept/base")
    change_a_weight(model)
    uses = ("experiment=mt-eval", "experiment=mt-gain", "experiment=mt-train", "action=prepare prepare.merge=true")
    for use in (*uses, "action=serving"):
        assert OTHER_BASE in cli(*use.split(), f"model.name={run.name}", status=2).stderr
    for name in (further.name, copy, run / "checkpoints/checkpoint-1"):
        assert OTHER_BASE in cli("experiment=mt-eval", f"model.name={name}", status=2).stderr
    with pytest.raises(RunError, match=OTHER_BASE):
        ModelSource(queued).open()

    # As `fetch` does, which takes the staged folder that holds the right model.
    fetch._point_at_local_base(Site(None, Root(Path("/site"))), Root(user.root).run(run.name), model, [model, kept])
    assert read_json(run / "model/adapter_config.json")["base_model_name_or_path"] == str(kept)
    assert id_of(f"model.name={run.name}") == follow_up


@pytest.mark.slow
def test_a_runs_id_stands_for_the_model_that_it_saved(user, model, cli, run_here, id_of):
    run = run_here(*TRAIN, "model.name=base")
    before = id_of(name := f"model.name={run.name}")
    shutil.rmtree(run / "model")
    cli("resume", run.name)
    assert id_of(name) == before
    change_a_weight(model)
    assert "the gain cannot be measured" in cli("experiment=mt-gain", name, status=2).stderr
    change_a_weight(run / "model")
    assert id_of(name) != before


@pytest.mark.slow
def test_an_adapter_of_random_weights_is_not_put_on_the_real_ones(model, cli, run_here):
    run = run_here(*TRAIN, "action=finetuning", "model.name=base", "model.random_weights=true")
    assert "random weights cannot be" in cli("experiment=mt-eval", f"model.name={run.name}", status=2).stderr


def test_runs_of_format_1_know_their_model_by_its_samples(user, cli):
    copy_project(user)
    as_if_never_moved(user)
    uses = (("resume", STOPPED), ("experiment=mt-gain", f"model.name={FINISHED}"))
    for words in uses:
        cli(*words, "dry_run=true")
    change_a_weight(user.cwd / "tiny")
    for words, said in zip(uses, ("changed after submission", OTHER_BASE), strict=True):
        assert said in cli(*words, "dry_run=true", status=2).stderr

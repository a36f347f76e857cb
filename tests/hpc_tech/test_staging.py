"""What staging decides and refuses, without a site."""

import json
import os
import shutil
import subprocess
import sys
import typing
from pathlib import Path

import huggingface_hub
import pytest
from huggingface_hub.utils import httpx

from batchyard.data_tools.readers import arrow, hub_subsets
from batchyard.hpc_tech.containers import overriding_copies
from batchyard.hpc_tech.staging import listings
from batchyard.hpc_tech.staging.interpreter import Interpreter
from batchyard.hpc_tech.staging.needs import extras_for
from batchyard.hpc_tech.staging.record import StagedEnvironment, record_file
from batchyard.hpc_tech.staging.shell import Shell, Ssh
from batchyard.hpc_tech.staging.wheelhouse import Wheelhouse
from batchyard.launch.control.ranking import best_of
from batchyard.launch.remote import environment, fetch, hub, work_folder
from batchyard.launch.remote.bundle import send_bundle
from batchyard.launch.remote.forward import forward_spec, link_to
from batchyard.launch.remote.inputs import HubInput, LocalInput, specs_of
from batchyard.launch.remote.own_packages import stamp_of_own_packages
from batchyard.launch.remote.site import Site
from batchyard.runs import files
from batchyard.runs.folder import Root
from batchyard.spec.actions import user_folders
from batchyard.spec.cluster import ClusterSpec, Container
from batchyard.spec.errors import Refused, RunError
from batchyard.spec.paths import SITE_VARIABLE
from batchyard.spec.trainer import Optimizer

from support import fake_hub
from support.format_1 import FINISHED, SCORED, copy_project
from support.site import BASE_PYTHON, write_wheel
from support.user import read_rows

ECHO = ("action=command", "command.line=true", "cluster=slurm")


class Nearby(Ssh):
    """Runs its scripts here, and sends nothing."""

    _command = Shell._command

    def __init__(self):
        pass

    def send(self, *arguments):
        pass

    receive = send


def test_the_host_of_a_container_can_read_the_data(cli, tmp_path, monkeypatch):
    asked = []
    monkeypatch.setattr(environment, "_plan", lambda site, cluster, extras, *rest, **named: asked.append(extras))
    image = ("cluster.software.container.runtime=docker", "cluster.software.container.image=torch")
    specs = specs_of(["experiment=mt-train", "cluster=slurm", "data.path=a.parquet", *image])
    environment.stage_environment(Site(Nearby(), Root(tmp_path)), specs[0].cluster, specs)
    assert asked == [["data"]]
    assert StagedEnvironment("python", "python3", [], {}).lacking({"data", "train"}) == ["data"]


def test_a_venv_is_built_on_after_setup_and_without_a_modules_packages(cli, tmp_path, monkeypatch):
    subprocess.run([BASE_PYTHON, "-m", "venv", "--without-pip", tmp_path / "venv"], check=True)
    (of_module := tmp_path / "of-module").mkdir()
    monkeypatch.setattr(Wheelhouse, "resolve", lambda *arguments: {})
    cluster = ClusterSpec(
        setup=[f"module() {{ export PYTHONPATH={of_module}; }}"],
        software={"modules": ["python"], "venv": str(tmp_path / "venv")},
    )
    site = Site(Shell(), Root(tmp_path))
    build = environment._plan(site, cluster, [], {}, for_ranks=True, spec=specs_of(ECHO)[0])
    assert build.setup[0] == cluster.setup[0]
    assert [Path(folder).relative_to(tmp_path).parts[0] for folder in build.base.folders] == ["venv"]


class Copying(Nearby):
    """Sends with rsync, to this machine."""

    def send(self, sources, folder, *options):
        subprocess.run(["rsync", "-rL", *options, *sources, f"{folder}/"], check=True)


def test_staging_again_mends_what_a_purge_took(user):
    site, source = Site(Copying(), Root(user.root)), user.write("my data/part/one", "1").parents[1]
    user.write(source / "two", "2")
    folder = user.root / "staged/inputs/source/version"
    for lost in (None, "my data/part/one", ".ready"):
        if lost:
            (folder / lost).unlink()
        assert site.not_whole([folder / ".ready"])
        site.send_version([str(source)], folder, "--times")
        assert not site.not_whole([folder / ".ready"])
        assert (folder / "my data/part/one").read_text() == "1"
        assert list(folder.parent.iterdir()) == [folder]


def test_a_purged_environment_is_refused(cli, user):
    (spec,) = specs_of(ECHO)
    site, folder = Site.open(spec), user.write("outputs/staged/environments/0123456789ab/lib/a.py", "").parents[1]
    python = str(user.write(folder / "bin/python", ""))
    site.write(record_file(spec.cluster, site.root), json.dumps(vars(StagedEnvironment(python, python, [], {}))))
    site.run(listings.write_line(folder / "ready"))
    cli(*ECHO, "dry_run=true")
    (folder / "lib/a.py").unlink()
    assert "has lost files, probably to the site's purge. To stage it" in cli(*ECHO, "dry_run=true", status=2).stderr
    with pytest.raises(Refused, match="has lost files"):
        forward_spec(None, ECHO, as_json=False)


def test_variables_are_copied_for_apptainer_where_that_is_safe():
    variables = {"A": "1", "PATH": "/bin", "TEXT": "$(date)", "B": "host", "APPTAINERENV_B": "image"}
    assert overriding_copies(Container(image="a.sif"), variables) == {"APPTAINERENV_A": "1", "SINGULARITYENV_A": "1"}
    assert overriding_copies(Container(), variables) == {}


def test_staging_a_newer_commit_leaves_the_branch_that_jobs_read(tmp_path, capsys):
    site, wanted = Site(Nearby(), Root(tmp_path)), HubInput("model", "acme/tiny")
    for commit in ("aaa", "aaa", "bbb"):
        hub.send(wanted, Path("models--acme--tiny/snapshots", commit), site)
    assert wanted.place(site.hub_cache).read_text() == "aaa"
    assert capsys.readouterr().err.count("stays at commit aaa") == 1


def test_a_subset_is_staged_only_once_its_files_are_in_the_commit_that_jobs_read(tmp_path):
    site = Site(Nearby(), Root(tmp_path))
    first, second = (HubInput("dataset", "acme/pairs", subset=name) for name in ("en-de", "en-hr"))
    old, new = (Path("datasets--acme--pairs/snapshots", commit) for commit in ("aaa", "bbb"))
    hub.send(first, old, site)
    with pytest.raises(Refused, match=r"subset=en-hr: is not staged, and acme/pairs stays at commit aaa"):
        hub.send(second, new, site)
    assert [one.mark(site.hub_cache).exists() for one in (first, second)] == [True, False]
    first.place(site.hub_cache).unlink()
    hub.send(second, new, site)
    assert [one.mark(site.hub_cache).exists() for one in (first, second)] == [False, True]


CARD = """---
configs:
- {config_name: en-de, data_files: en-de/*}
- config_name: en-hr
  data_files: [{split: train, path: en-hr/train-*}, {split: test, path: [tests/**/hr.jsonl]}]
---"""
DOWNLOAD = """
from batchyard.launch.remote import hub, inputs
for subset in ("en-hr", "en-hrv"):
    list(hub.download(inputs.HubInput("dataset", "acme/pairs", subset=subset)))
"""


@pytest.mark.slow
def test_a_subset_is_downloaded_alone_and_read_offline(user, tmp_path, monkeypatch):
    import datasets

    paths = ("en-de/train.jsonl", "en-hr/train-0.jsonl", "en-hr/train-1.jsonl", "tests/hr.jsonl")
    files = {path: json.dumps({"text": path}) for path in paths} | {"README.md": CARD}
    with fake_hub.serving("acme/pairs", files) as address:
        env = user.env | {"HF_ENDPOINT": address, "HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path / "hub")}
        env |= {"HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_TELEMETRY": "1", "HF_TOKEN": "", "no_proxy": "127.0.0.1"}
        done = subprocess.run([sys.executable, "-c", DOWNLOAD], env=env, capture_output=True, text=True)
    assert "acme/pairs has no such subset. Did you mean en-hr?" in done.stderr
    assert not list(tmp_path.glob("hub/*/snapshots/*/en-de"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets")
    found = arrow.hub_dataset("acme/pairs", "en-hr")
    assert (list(found["train"]["text"]), list(found["test"]["text"])) == (list(paths[1:3]), [paths[3]])
    with pytest.raises(RunError, match=r"data\.subset"):
        arrow.hub_dataset("acme/pairs", "en-de")


def test_a_card_whose_subsets_are_folders_is_downloaded_whole(user):
    card = user.write(
        "README.md", "---\nconfigs: [{config_name: a, data_files: a/*}, {config_name: b, data_dir: b}]\n---"
    )
    subsets = hub_subsets.subsets_in(card)
    assert list(subsets) == ["a", "b"] and hub_subsets.own_files(subsets, "a") is None
    assert hub_subsets.subsets_in(user.write("README.md", "---\nlicense: [\n---")) == {}


def test_every_optimizer_of_bitsandbytes_is_staged_with_it(cli):
    of_torch = {"adamw_torch", "adamw_torch_fused", "adafactor", "adagrad", "rmsprop", "sgd"}
    specs = specs_of(["experiment=mt-train", f"trainer.optim={','.join(typing.get_args(Optimizer))}"])
    assert {spec.trainer.optim for spec in specs if "qlora" not in extras_for(spec)} == of_torch


def test_one_copy_of_the_weights_is_downloaded(tmp_path, monkeypatch):
    def download(name, revision, **patterns):
        offered = ["config.json", "consolidated.safetensors", "model.safetensors", "original/model.safetensors"]
        for file in huggingface_hub.utils.filter_repo_objects(offered, **patterns):
            (tmp_path / file).write_text("{}")
        return tmp_path

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    list(hub.download(HubInput("model", "acme/tiny")))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["config.json", "model.safetensors"]


def test_a_gated_model_is_called_so(monkeypatch):
    def refuse(*arguments, **named):
        response = httpx.Response(403, request=httpx.Request("GET", "http://127.0.0.1"))
        raise huggingface_hub.errors.GatedRepoError("403 Client Error", response=response)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", refuse)
    with pytest.raises(Refused, match=r"acme/tiny is gated.*hf auth login"):
        list(hub.download(HubInput("model", "acme/tiny")))


def test_a_dropped_network_is_a_refusal(monkeypatch):
    def drop(*arguments, **named):
        raise httpx.ReadError("")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", drop)
    with pytest.raises(Refused, match="acme/pairs cannot be downloaded: ReadError"):
        list(hub.download(HubInput("dataset", "acme/pairs")))


def test_an_image_must_be_pulled_first(cli):
    said = cli("stage", *ECHO, "cluster.software.container.image=docker://a/b", "dry_run=true", status=2).stderr
    assert "apptainer pull image.sif docker://a/b" in said


def test_the_best_is_a_completed_run_by_the_metrics_own_direction(capsys, cli):
    rows = [
        {"id": "diverged", "state": "completed", "eval_loss": "NaN"},
        {"id": "low", "state": "completed", "chrf": 10.0, "ter": 50.0},
        {"id": "high", "state": "completed", "chrf": 30.0, "ter": 70.0, "eval_loss": 2.0},
        {"id": "unfinished", "state": "running", "eval_loss": 1.0},
    ]
    rows = [row | {"test_set": "same"} for row in rows]
    assert [best_of(rows, name)["id"] for name in ("chrf", "ter", "eval_loss")] == ["high", "low", "high"]
    assert "leaves out 1 unfinished run" in capsys.readouterr().err
    with pytest.raises(Refused, match="They have eval_loss, chrf, ter"):
        best_of(rows, "bleu")
    assert "chrf" in cli("fetch", "RUN", "cluster=lumi", "--best", "chrF1", status=2).stderr


def test_losses_over_different_tokens_are_not_ranked():
    rows = [{"id": n, "state": "completed", "test_set": "same", "model.name": n, "eval_loss": n} for n in (2, 1)]
    assert best_of([row | {"eval_tokens": 50} for row in rows], "eval_loss")["id"] == 1
    with pytest.raises(Refused, match="may not share a tokenizer"):
        best_of([row | {"eval_tokens": 50 * row["id"]} for row in rows], "eval_loss")


def test_only_runs_of_one_test_set_are_ranked(cli, user):
    copy_project(user)

    def best(metric):
        return best_of(json.loads(cli("report", "--json").stdout), metric)["id"]

    for original, metric, scored in (
        (SCORED, "chrf", "predictions.jsonl"),
        (FINISHED, "eval_loss", "validation.jsonl"),
    ):
        twin = shutil.copytree(user.root / "runs" / original, user.root / f"runs/twin-{metric}-0123456789")
        user.write(twin / "result.json", json.dumps({"metrics": {metric: 99 if metric == "chrf" else 0}}))
        rows = read_rows(twin / scored)[::-1]
        user.write(twin / scored, "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows))
        assert best(metric) == twin.name
        # As many examples, from a file of the same name.
        rows[0] = dict.fromkeys(rows[0], "another")
        user.write(twin / scored, "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows))
        with pytest.raises(Refused, match=f"{original} and {twin.name} were not scored on the same test set"):
            best(metric)


def test_a_fetched_adapter_names_its_base_here_only_if_that_is_the_one(user, capsys):
    site, run = Site(Nearby(), Root(Path("/site"))), Root(user.root).run("tuned")
    origin = user.write("base/config.json", "{}").parent

    def fetched(base):
        config = user.write(run.model_dir / "adapter_config.json", json.dumps({"base_model_name_or_path": str(base)}))
        fetch.bring(site, site.root.run(run.id).dir, run, with_model=True, staged=[str(origin)])
        return json.loads(config.read_text())["base_model_name_or_path"], capsys.readouterr().err

    place = LocalInput("model.name", "base", origin).place(site.root)
    assert fetched(place) == (str(origin), "")
    assert fetched("acme/tiny") == ("acme/tiny", "")
    named, said = fetched("/site/runs/first/model")
    assert named == str(user.root / "runs/first/model") and "Fetch first too" in said
    user.write("base/config.json", '{"retrained": true}')
    named, said = fetched(place)
    assert named == str(place) and "only the site has" in said


def test_the_work_folder_takes_edits_and_keeps_what_jobs_wrote(user):
    result = user.write("there/result.txt", "kept")
    for text, is_executable in (("old", False), ("new", True)):
        user.write("bundle/work/bin/run.sh", text)
        user.write("bundle/work.json", json.dumps({"files": {"bin/run.sh": is_executable}, "own_code": True}))
        work_folder.update(user.cwd / "bundle", result.parent, Root(user.root), overruled=False)
        script = result.parent / "bin/run.sh"
        assert (script.read_text(), os.access(script, os.X_OK), result.read_text()) == (text, is_executable, "kept")


def test_the_work_folder_follows_the_laptops(user, cli, monkeypatch):
    there, bundle = user.cwd.parent / f"{user.cwd.name}-there", user.cwd.parent / f"{user.cwd.name}-bundle"
    there.mkdir()

    def arrive(site, sources, *_):
        shutil.rmtree(bundle, ignore_errors=True)
        shutil.copytree(sources[0], bundle)

    def sent(own_code):
        send_bundle(Site(Nearby(), Root(there)), [], [], own_code=own_code)
        work_folder.update(bundle, there, Root(user.root), overruled=False)
        return {str(path.relative_to(there)) for path in files.under(there)}

    monkeypatch.setattr(Site, "send_version", arrive)
    names = {"conf/peft/lora.yaml", "prompts/mine.yaml", "utils/__init__.py", "rewritten.py"}
    for name in names:
        user.write(name, "{method: lora, r: 3}")
    assert sent(own_code=True) == names
    with monkeypatch.context() as on_site:
        on_site.setenv(SITE_VARIABLE, "cluster=far")
        assert user.cwd / "conf" not in user_folders()

    (there / "rewritten.py").write_text("by a job")
    for name in names:
        (user.cwd / name).unlink()
    assert sent(own_code=False) == names - {"prompts/mine.yaml"}
    assert sent(own_code=True) == {"rewritten.py"}


def test_a_link_knows_every_folder_whose_scripts_were_sent(user, cli, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(user.cwd / "state"))
    monkeypatch.setattr(Site, "send_version", lambda *arguments: None)
    site, staged = Site(Nearby(), Root(user.root)), StagedEnvironment("python", "python3", [], {})
    link_to(site, specs_of([*ECHO, "cluster.host=far"]), [], staged)
    (file,) = user.cwd.glob("state/batchyard/sites/*.json")
    # As format 1 stored it.
    files.write_json(file, files.read_json(file) | {"own_code": "/other"})
    link_to(site, specs_of([*ECHO, "cluster.host=far"]), [], staged)
    link = link_to(site, specs_of(["experiment=mt-train", "cluster=slurm", "cluster.host=far"]), [], staged)
    assert link.own_code == ["/other", str(user.cwd)]


def test_own_packages_change_with_their_sources_alone(cli, user):
    entries, stamps = ["./mine", "requirements.txt", "numpy", "git+https://example.org/a"], []
    for name in ("mine/a.py", "mine/pyproject.toml", "requirements.txt", "mine/build/lib/a.py", "mine/notes.md"):
        user.write(name, "text")
        stamps.append(stamp_of_own_packages(entries))
    assert len(set(stamps[:3])) == 3 and len(set(stamps[2:])) == 1
    assert stamp_of_own_packages(entries[2:]) == ""


@pytest.mark.slow
def test_no_line_of_a_requirements_file_is_dropped(tmp_path, monkeypatch):
    for name, value in {"PIP_CONFIG_FILE": os.devnull, "PIP_NO_INDEX": "1", "UV_NO_CACHE": "1"}.items():
        monkeypatch.setenv(name, value)
    own, other = (write_wheel(tmp_path, name, "") for name in ("my_own", "other"))
    (project := tmp_path / "project").mkdir()
    (project / "pyproject.toml").write_text('[project]\nname = "project"\nversion = "1"\ndependencies = []\n')
    (listed := tmp_path / "requirements.txt").write_text(f"other @ {other.as_uri()}\n-e {project}\n")
    has = {"pip": "24", "setuptools": "80"}
    site = Interpreter(sys.executable, "3.12.1", "x86_64", "2.34", [], has, {name: [] for name in has})
    with pytest.raises(Refused, match=r"by address or folder: -e \S*project, other\. Move"):
        Wheelhouse(tmp_path / "house", site).resolve([f"-r {listed}"], [own], {})

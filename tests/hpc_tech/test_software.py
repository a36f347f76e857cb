"""Scripts for the container runtimes that the tests cannot run, and what is decided without a site."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from batchyard.hpc_tech.staging.interpreter import Interpreter
from batchyard.hpc_tech.staging.wheelhouse import Wheelhouse
from batchyard.spec.errors import Refused

from support.site import publish, write_wheel
from support.user import base_environment, wait_until

ECHO = ("action=command", "command.line=true", "cluster=slurm", "cluster.env.NCCL_DEBUG=WARN")
CONTAINER = "cluster.software.container"
RUNTIMES = {
    "apptainer": ("nvidia", "image.sif"),
    "docker": ("amd", "rocm/pytorch"),
    "podman": ("nvidia", "localhost/torch"),
    "pyxis": ("nvidia", "./image.sqsh"),
}


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_script_is_the_reviewed_one(dry_run, user, runtime, monkeypatch):
    for name, value in {"getuid": 1000, "getgid": 100, "getgroups": [44]}.items():
        monkeypatch.setattr(os, name, lambda value=value: value)
    monkeypatch.setenv("HOME", "/home/me")
    vendor, image = RUNTIMES[runtime]
    words = [f"{CONTAINER}.runtime={runtime}", f"{CONTAINER}.image={image}", f"{CONTAINER}.mounts=[/flash]"]
    (row,) = dry_run(*ECHO, *words, f"cluster.node.vendor={vendor}", "resources.nodes=2", "resources.gpus_per_node=2")
    subprocess.run(["shellcheck", "-"], input=row["script"], text=True, env=base_environment(), check=True)
    command = row["script"].partition("\nexec ")[2].replace(sys.executable, "PYTHON").replace(str(user.cwd), "CWD")
    assert re.sub(r"code/\w+", "code/HASH", command) == (Path(__file__).parent / f"scripts/{runtime}.txt").read_text()


@pytest.mark.slow
def test_a_rank_that_no_signal_reaches_obeys_the_records(user):
    """As under Docker: it saves when told to stop, and ends once its attempt has."""
    line = "command.line=[ -e go ] || exit 1; trap 'touch warned' USR2; touch ready; while :; do sleep 0.1; done"
    run = user.submit("action=command", line, status=1)
    attempt, (snapshot,) = run / "attempts/1", (user.root / "code").iterdir()
    (attempt / "outcome.json").unlink()
    user.write("go", "")
    env = user.env | {"BATCHYARD_ATTEMPT": str(attempt), "BATCHYARD_LAUNCHER": "slurm"}
    with subprocess.Popen(
        [sys.executable, snapshot, "contained"], cwd=user.cwd, env=env, start_new_session=True
    ) as rank:
        try:
            wait_until((user.cwd / "ready").exists)
            (attempt / "stop.json").write_text('"time"')
            wait_until((user.cwd / "warned").exists, 30)
            (attempt / "outcome.json").write_text(json.dumps({"kind": "stopped"}))
            assert rank.wait(30) == 1
        finally:
            os.killpg(rank.pid, 9)


@pytest.mark.slow
def test_packages_are_chosen_for_the_site_and_not_for_this_machine(tmp_path, monkeypatch):
    needs = ["torch>=2.13", "fits", "old>=2", "for_arm; platform_machine == 'aarch64' and python_version == '3.13'"]
    write_wheel(tmp_path, "wanted", "", requires=needs)
    for name, version in (("fits", "2"), ("old", "2"), ("for_arm", "1"), ("torch", "2.13")):
        write_wheel(tmp_path, name, "", version)
    for name, value in {"CONFIG_FILE": os.devnull, "NO_INDEX": "1", "FIND_LINKS": str(tmp_path)}.items():
        monkeypatch.setenv(f"PIP_{name}", value)
    monkeypatch.setenv("UV_NO_CACHE", "1")
    has = {"torch": "2.10.0+rocm7.0", "fits": "1", "old": "1", "pip": "24", "setuptools": "80", "odd": "not a version"}
    site = Interpreter("python3", "3.13.1", "aarch64", "2.29", [], has, {name: [] for name in has})
    wheelhouse = Wheelhouse(tmp_path / "house", site)
    pins = wheelhouse.resolve(["wanted"], [], {})
    lacking = {name: version for name, version in pins.items() if not wheelhouse.is_on_site(name, version)}
    assert lacking == {"wanted": "1", "old": "2", "for-arm": "1"}
    assert sorted(file.name[:5] for file in wheelhouse.download(lacking)) == ["for_a", "old-2", "wante"]
    with pytest.raises(Refused, match="No set of packages fits the site's Python 3"):
        wheelhouse.resolve(["old>=3"], [], {})


@pytest.mark.slow
def test_torch_comes_in_the_build_of_the_index_that_is_named(tmp_path, monkeypatch):
    for index, name, version in (
        ("usual", "torch", "2.13"),
        ("usual", "torch", "2.14"),
        ("rocm", "torch", "2.13+rocm7"),
    ):
        publish(tmp_path / index, name, version)
    for name in [name for name in os.environ if name.startswith(("PIP_", "UV_"))]:
        monkeypatch.delenv(name)
    for name, value in {
        "PIP_CONFIG_FILE": os.devnull,
        "PIP_INDEX_URL": (tmp_path / "usual").as_uri(),
        "UV_NO_CACHE": "1",
    }.items():
        monkeypatch.setenv(name, value)
    site = Interpreter(
        "python3", "3.12.1", "x86_64", "2.34", [], {"pip": "24", "setuptools": "80"}, {"pip": [], "setuptools": []}
    )
    wheelhouse = Wheelhouse(tmp_path / "house", site, (tmp_path / "rocm").as_uri())
    assert wheelhouse.resolve(["torch"], [], {"torch": "2.13"})["torch"] == "2.13+rocm7"
    for version in ("2.13+rocm7", "2.13"):
        assert [file.name for file in wheelhouse.download({"torch": version})] == [f"torch-{version}-py3-none-any.whl"]


def test_a_snapshot_says_what_it_leaves_out_and_takes_no_secret(cli, user, monkeypatch):
    action = user.own_action("def run(spec, context): pass")
    user.write(".env", "HF_TOKEN=planted-token")
    user.write("dump.yaml", "x" * 6_000_000)
    monkeypatch.setenv("HF_TOKEN", "planted-token")
    assert "leaves out .env files and data over 5 MB: .env, dump.yaml" in cli(action, "dry_run=true").stderr
    user.write("settings.py", "TOKEN = 'planted-token'")
    said = cli(action, "dry_run=true", status=2).stderr
    assert "settings.py holds the value of $HF_TOKEN" in said
    assert "planted-token" not in said


def test_a_misspelt_check_cannot_be_skipped(cli):
    cli(*ECHO, "dry_run=true", "skip_checks=[max-nodes,offline,data-files,slurm,idle-gpus]")
    said = cli(*ECHO, "dry_run=true", "skip_checks=[ofline,gpu]", status=2).stderr
    assert "skip_checks=ofline: no check has this name. Did you mean offline?" in said
    assert "Did you mean gpus?" in said


def test_every_check_in_the_manual_can_be_skipped(cli):
    table = re.search(r"\| About \| Names \|.*?\n\n", (Path(__file__).parents[2] / "docs/checks.md").read_text(), re.S)
    names = [
        name for row in table[0].splitlines() for name in re.findall(r"`([\w-]+)`", row.split("|")[-2] if row else "")
    ]
    assert len(names) > 30
    cli(*ECHO, "dry_run=true", f"skip_checks=[{','.join(names)}]")


def test_the_manuals_profiles_and_commands(cli, user):
    pages = [
        (Path(__file__).parents[2] / f"docs/{name}.md").read_text() for name in ("staging", "software", "site-guides")
    ]
    for block in re.findall(r"```yaml\n(.*?)```", "".join(pages), re.S):
        user.write(block.split()[1], block)
    assert "apptainer exec" in cli(*ECHO, "cluster=vega", "dry_run=true", "skip_checks=[software]").stdout
    staging = re.findall(r"^batchyard (stage .*)", pages[2], re.M)
    assert len(staging) == 6
    for line in staging:
        assert "SmolLM2-135M" in cli(*line.split(), "dry_run=true").stdout


def test_doctor_takes_the_debug_queue_unless_another_is_named(cli, monkeypatch):
    plans = []
    monkeypatch.setattr("batchyard.launch.doctor.examine", lambda plan, stage_command: plans.append(plan) or [])
    for named in ((), ("cluster.partition=mi3508x",)):
        cli("doctor", "cluster=amd-hpcfund", *named, "--json")
    placements = [plan.runs[0].spec.placement for plan in plans]
    assert [(one.partition, one.nodes, one.minutes) for one in placements] == [("devel", 1, 10), ("mi3508x", 2, 10)]


def test_doctor_calls_nothing_ok_that_it_has_not_tried(cli, user):
    def states(*words):
        findings = json.loads(cli("doctor", *words, "--json", status=1).stdout)["findings"]
        return {finding["topic"]: finding["state"] for finding in findings}

    # This machine has no Slurm, so the site's modules are not loaded.
    found = states("cluster=leonardo", "cluster.account=a")
    assert (found["account"], found["environment"], found["job"]) == ("error", "unchecked", "unchecked")
    assert states(f"root={user.write('file', '')}/runs")["storage"] == "error"


def test_lumi_warns_of_its_purge(cli):
    said = cli(*ECHO, "cluster=lumi", "cluster.account=p", "root=/scratch/p/runs", "dry_run=true").stderr
    assert "deletes files under /scratch/$account after 90 days" in said


@pytest.mark.parametrize(("site", "partition"), [("leonardo", "lrd_all_serial"), ("marenostrum5", "gpp")])
def test_a_cpu_queue_tokenizes_and_takes_no_job_that_wants_gpus(dry_run, cli, site, partition):
    words = (f"cluster={site}", "cluster.account=a")
    rows = dry_run("experiment=mt-train", *words, "prepare.ahead=true", f"prepare.partition={partition}")
    assert (rows[0]["partition"], rows[0]["cost"]["amount"]) == (partition, 4)
    assert rows[1]["partition"] != partition
    assert "at most" in cli(*ECHO, *words, "resources.nodes=300", "dry_run=true", status=2).stderr
    assert "4 GPUs a node" in cli(*ECHO, *words, "resources.gpus_per_node=8", "dry_run=true", status=2).stderr

"""Jobs under real Lmod and in a real Apptainer image, their secrets, and `doctor`."""

import hashlib
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from batchyard.evaluation.serving import engines
from batchyard.launch.doctor import judge
from batchyard.spec.spec import PlannedSpec

from support import site as sites
from support.cluster import SHAPES, Cluster, own_freezer
from support.user import User, all_logs, attempts, read_json, result, wait_until

COMMAND = ("action=command", "cluster=slurm")
# Each rank counts in a file of its own until the time limit stops it, and in the next job counts ten more.
# Once both count, they claim to need half a minute to save, which spares the test that wait.
COUNTER = """
import os, time
from pathlib import Path
import staged_here
from batchyard.spec.errors import Interrupted

def run(spec, context):
    assert Path("/only-in-the-image").exists() and os.environ["HF_TOKEN"] and os.environ["SITES"] == "own"
    assert os.environ["FROM_IMAGE"]
    saved = context.run_dir / f"count-{context.rank}"
    count = first = int(saved.read_text()) if saved.exists() else 0
    print(f"from {first} on {os.environ['SLURMD_NODENAME']} with GPU {os.environ['CUDA_VISIBLE_DEVICES']}")
    while not first or count < first + 10:
        count += 1
        (context.run_dir / f"counting-{context.rank}").touch()
        if not first and (context.run_dir / "counting-1").exists():
            context.expect_stop_to_take(30)
        if context.should_stop():
            saved.write_text(str(count))
            context.saved(count)
            raise Interrupted
        time.sleep(0.1)
    return {"count": count}
"""


@pytest.fixture(scope="module")
def apptainer():
    return sites.require("apptainer", Path(sys.prefix, "apptainer/bin"))


@pytest.fixture(scope="module")
def image(apptainer, tmp_path_factory):
    return sites.build_image(apptainer, tmp_path_factory.mktemp("image"))


@pytest.mark.slowest
def test_two_nodes_in_an_image_survive_the_time_limit(member, cluster, apptainer, image, tmp_path_factory):
    wheel = sites.write_wheel(tmp_path_factory.mktemp("wheel"), "staged_here", "")
    container = {"image": str(image), "options": ["--userns"], "mounts": [f"{sites.PACKAGES}:/packages"]}
    profile = {"software": {"container": container, "packages": [str(wheel)]}, "env": {"SITES": "own"}}
    # In the build's job and the run's, setup has the password, and what Slurm gave the script has not.
    is_sealed = '[ "$PGPASSWORD" ] && ! grep -q "$PGPASSWORD" /proc/$$/environ'
    profile["setup"] = [f'[ -z "$SLURM_JOB_ID" ] || {{ {is_sealed}; }} || exit 1']
    member.env["PGPASSWORD"] = os.urandom(12).hex()
    member.write(".config/batchyard/cluster/boxed.yaml", yaml.safe_dump(profile))
    member.env = {name: value for name, value in member.env.items() if not name.startswith("PIP_")}
    member.env |= {"PATH": f"{member.env['PATH']}:{Path(apptainer).parent}", "HF_TOKEN": "planted-here"}
    member.env |= {"PIP_NO_INDEX": "1", "PIP_CONFIG_FILE": os.devnull, "UV_NO_CACHE": "1"}
    job = (
        member.own_action(COUNTER),
        "cluster=boxed",
        "resources.nodes=2",
        "resources.gpus_per_node=1",
        "resources.time=1",
    )

    # On a login node, staging needs no ssh.
    assert "these have not been staged. To stage it:" in member.run(*job, status=2).stderr
    member.run("stage", *job)
    run = member.submit(*job)
    assert member.wait(run)["state"] == "completed", all_logs(run)
    first, second = attempts(run)
    assert read_json(first / "outcome.json")["reason"] == "it reached the time limit"
    said = [(second / f"rank-{rank}.log").read_text().split() for rank in (0, 1)]
    assert [words[1] for words in said] == [(run / f"count-{rank}").read_text() for rank in (0, 1)]
    assert said[0][3] != said[1][3]
    assert [words[-1] for words in said] == ["0", "0"]
    assert result(run)["count"] == int(said[0][1]) + 10


@pytest.mark.slowest
def test_a_line_in_an_image_is_warned_where_slurm_tracks_by_cgroup(slurm_installed, apptainer, image, tmp_path):
    container = {"runtime": "singularity", "image": str(image), "options": ["--userns"]}
    container["mounts"] = [f"{sites.PACKAGES}:/packages"]
    profile = {"defaults": ["marenostrum5"], "software": {"site_modules": [], "container": container}}
    line = "[ -e warned-$RANK ] && exit; trap ': >warned-$RANK; exit 75' USR2; : >ready-$RANK; "
    line += "while :; do python3 -c 'import time; time.sleep(0.2)'; done"
    line = f"python3 -c 'from batchyard import train' || exit; {line}"
    with own_freezer() as freezer:
        if not freezer:
            pytest.skip("this user may make no cgroup in version 1's freezer")
        with Cluster(**SHAPES["marenostrum5"], freezer=freezer) as cluster:
            assert "proctrack/cgroup" in cluster.call("scontrol", "show", "config")
            member = User(tmp_path, cluster.env | {"PATH": f"{cluster.env['PATH']}:{Path(apptainer).parent}"})
            member.write(".config/batchyard/cluster/marenostrum5.yaml", yaml.safe_dump(profile))
            words = ("cluster=marenostrum5", "cluster.account=test_project", "skip_checks=[packages]")
            shape = ("resources.nodes=2", "resources.gpus_per_node=1")
            run = member.submit("action=command", f"command.line={line}", *words, *shape)
            wait_until(lambda: len(list(tmp_path.glob("ready-*"))) == 2, 60)
            cluster.call("scancel", "--batch", "--signal=USR2", *cluster.queue())
            wait_until(lambda: len(list(tmp_path.glob("warned-*"))) == 2, 20, "both lines to be warned")
            assert member.wait(run)["state"] == "completed", all_logs(run)


@pytest.mark.slowest
def test_a_lines_own_image_hands_the_warning_to_no_program_that_it_would_kill(member, cluster, apptainer, image):
    program = "import os, time\nopen('ready', 'w')\nwhile not os.path.exists('go'): time.sleep(0.1)\nopen('done', 'w')"
    member.write("plain.py", program)
    member.env["PATH"] += f":{Path(apptainer).parent}"
    inner = f"apptainer exec --userns --bind {member.cwd} {image} python3 plain.py"
    run = member.submit(*COMMAND, f"command.line=trap 'sleep 1; touch go' USR2; {inner} & wait; wait")
    wait_until((member.cwd / "ready").exists)
    cluster.call("scancel", "--batch", "--signal=USR2", *cluster.queue())
    member.wait(run)
    assert (member.cwd / "done").exists(), all_logs(run)


@pytest.mark.slowest
def test_a_server_in_an_image_finds_the_cache(apptainer, image, user, planned, monkeypatch):
    cache = user.write("cache/staged", "").parent
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(cache))
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}:{Path(apptainer).parent}")
    # --contain leaves out the folders that are mounted unasked.
    program = f"serving.program=[{apptainer},exec,--userns,--contain,{image}]"
    spec = PlannedSpec.model_validate(planned("action=serving", "serving.engine=tgi", program)[0])
    command = [*engines.program(spec), "bash", "-c", "echo $HUGGINGFACE_HUB_CACHE/*"]
    done = subprocess.run(command, env=engines.environment(spec), capture_output=True, text=True)
    assert done.stdout == f"{cache}/staged\n", done.stderr


def test_the_right_python_runs_under_modules(member, cluster, tmp_path):
    sites.require_lmod()
    member.write(
        "modules/python.lua",
        f'setenv("PYTHONHOME", "{tmp_path}")\nsetenv("PYTHONPATH", "{tmp_path}/.old")\nsetenv("SEEN", "yes")',
    )
    member.write(".old/pydantic.py", "raise ImportError('the module has an old one')")
    modules = (f"cluster.software.module_paths=[{tmp_path}/modules]", "cluster.software.modules=[python]")
    line = "command.line=echo $SEEN $(python -c 'import pydantic, sys; print(sys.prefix)')"
    venv, bare = (
        sites.make_venv(tmp_path / name, without).parents[1]
        for name, without in (("own", "torch"), ("bare", "submitit"))
    )
    runs = {
        sys.prefix: member.submit(*COMMAND, *modules, line),
        venv: member.submit(*COMMAND, *modules, line, f"cluster.software.venv={venv}", "fresh=true"),
    }
    for prefix, run in runs.items():
        assert member.wait(run)["state"] == "completed", all_logs(run)
        assert (run / "attempts/1/rank-0.log").read_text() == f"yes {prefix}\n"
    assert "torch" not in read_json(runs[venv] / "attempts/1/started.json")["versions"]

    needs_setup = ("cluster.software.conda=base", "cluster.setup=['conda() { true; }']", "dry_run=true")
    assert "cannot be loaded" not in member.run(*COMMAND, line, *needs_setup, "skip_checks=[packages]").stderr
    assert "lacks submitit" in member.run(*COMMAND, line, f"cluster.software.venv={bare}", status=2).stderr
    refusal = member.run(*COMMAND, *modules, line, "cluster.software.modules=[pyton]", status=2).stderr
    assert "cannot be loaded" in refusal
    assert '"pyton"' in refusal


@pytest.mark.parametrize("export", ["ALL", "NONE"])
def test_a_token_reaches_the_job_and_nothing_else(member, cluster, export):
    token, control = f"hf_{os.urandom(17).hex()}", os.urandom(12).hex()
    unlisted, made = os.urandom(12).hex(), os.urandom(12).hex()
    member.env |= {"HF_TOKEN": token, "NOT_HIDDEN": control, "PGPASSWORD": unlisted, "HALF": made[:12]}
    setup = f"cluster.setup=['echo setup has $PGPASSWORD', 'export MADE_TOKEN=$HALF\"{made[12:]}\"']"
    # It goes on in a follow-on job, which the first one submits.
    line = "printf %s $HF_TOKEN | sha256sum; echo $TRITON_CACHE_DIR $TORCH_EXTENSIONS_DIR $PGPASSWORD $SLURM_BATCHYARD_KEY; [ -e again ] && exit; "
    line += "trap 'touch again; exit 75' USR2; touch ready; while :; do sleep 0.1; done"
    with cluster.closed():
        run = member.submit(
            *COMMAND, f"command.line={line}", f"cluster.sbatch.export={export}", "cluster.requeue=false", setup
        )
        assert sites.holders_of(token, member.cwd, cluster.dir / "state") == []
        assert bool(sites.holders_of(control, cluster.dir / "state")) == (export == "ALL")
    wait_until((member.cwd / "ready").exists)
    assert sites.holders_of(token, member.cwd, cluster.dir) == []
    with cluster.closed():
        cluster.call("scancel", "--batch", "--signal=USR2", *cluster.queue())
        wait_until((run / "attempts/1/next_job.json").exists)
        for secret in (token, unlisted, made):
            assert sites.holders_of(secret, cluster.dir / "state") == []
    assert member.wait(run)["state"] == "completed", all_logs(run)
    for secret in (token, unlisted, made):
        assert sites.holders_of(secret, member.cwd, cluster.dir) == []
    said = [(attempt / "rank-0.log").read_text().split() for attempt in attempts(run)]
    shown = ["$PGPASSWORD"] if export == "ALL" else []
    assert [words[4:] for words in said] == [shown] * 2
    assert [log.read_text().split()[2:] for log in member.root.glob("sweeps/*/*/slurm-*.log")] == [shown] * 2
    assert [words[0] for words in said] == [hashlib.sha256(token.encode()).hexdigest()] * 2
    # Each attempt had compiler caches of its own, which went when it stopped or completed.
    caches = {Path(folder) for words in said for folder in words[2:4]}
    assert len(caches) == 4
    assert not any(folder.parent.exists() for folder in caches)


def test_a_run_on_another_cluster_is_neither_called_interrupted_nor_cancelled_by_its_id(member, cluster):
    with cluster.closed():
        run = member.submit(*COMMAND, "command.line=true")
        claim = read_json(run / "attempts/1/claim.json")
        assert claim["cluster"] == "mini"
        # The job with its id here is now someone else's.
        (run / "attempts/1/claim.json").write_text(json.dumps(claim | {"cluster": "far", "job": "sweeps/s/job-far"}))
        status = member.status(run)
        assert (status["state"], status["reason"]) == ("pending", "its job is on the cluster far; ask there to be sure")
        member.run("cancel", run.name)
        assert cluster.queue() == [status["job_id"]]


def test_doctor(member, cluster, tiny_model):
    found = member.json("doctor", "cluster=slurm", "cluster.account=nobody", "model.name=acme/absent", status=1)
    said = {(row["topic"], row["state"]): row["text"] for row in found["findings"]}
    assert "cluster.account=nobody" in said["account", "error"]
    assert "test_project (QOS boost_qos_dbg, normal, urgent)" in said["account", "ok"]
    assert "To stage it:" in said["offline loading", "error"]
    assert ("job", "unchecked") in said

    # Slurm is not asked about a job whose software is wrong.
    found = member.json("doctor", "cluster=slurm", "cluster.software.venv=/absent", status=1)
    assert [row["state"] for row in found["findings"] if row["topic"] == "account"] == ["unchecked", "ok"]

    draft = member.run("doctor", "cluster=slurm", f"model.name={tiny_model}", "dry_run=true").stdout
    member.write(".config/batchyard/cluster/new.yaml", draft[draft.index("# A draft") :])
    # Its GPUs are stand-ins, which the job finds out.
    words = ("cluster=new", f"model.name={tiny_model}", "resources.gpus_per_node=1", "skip_checks=[torch-build]")
    found = member.json("doctor", *words, status=1)
    states = [(row["topic"], row["state"]) for row in found["findings"]]
    assert [topic for topic, state in states if state != "ok"] == ["GPUs", "GPUs"], found
    assert states[-2:] == [("all-reduce", "ok"), ("offline loading", "ok")]
    (run,) = (member.root / "runs").iterdir()
    assert result(run)["all_reduce_gb_per_second"] > 0
    queue = yaml.safe_load((run / "spec.yaml").read_text())["placement"]["queue"]
    assert (queue["qos"], queue["max_nodes"], queue["max_time"], queue["max_submitted"]) == (
        "boost_qos_dbg",
        2,
        "30m",
        2,
    )
    assert (queue["node"]["gpus"], queue["node"]["gpu"], queue["node"]["cores"]) == (4, "a100", 32)


def test_doctor_finds_a_shared_gpu_and_a_slow_network():
    places = [("a", "1"), ("a", "2"), ("b", "3"), ("b", "3")]
    ranks = [
        {"rank": rank, "node": node, "gpus_seen": 2, "gpu": "H100", "gpu_id": id}
        for rank, (node, id) in enumerate(places)
    ]
    for speed, state in ((1.2, "warning"), (40, "ok")):
        found = judge({"ranks": ranks, "all_reduce_gb_per_second": speed}, gpus_per_node=2)
        assert [finding.state for finding in found] == ["ok", "error", state]


def test_training_is_dropped_with_the_job_that_tokenizes_for_it(member, cluster, tiny_model):
    words = ("experiment=mt-train", f"model.name={tiny_model}", "cluster=slurm", "prepare.ahead=true")
    with cluster.closed():
        prepared, _ = member.json(*words)
        # A later submission waits for the same job.
        member.run(*words, "trainer.seed=2")
        member.run("cancel", prepared["id"])
    reasons = [row["reason"] for row in member.wait_for_all() if row["id"] != prepared["id"]]
    assert reasons == [f"dropped, because {prepared['id']} did not complete"] * 2

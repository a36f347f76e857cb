"""Sick nodes, a controller that goes away, ranks that do not connect, and full quotas."""

import os
import shutil
import subprocess
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from batchyard.launch.job.bad_nodes import blamed
from batchyard.runs.outcome import Outcome
from batchyard.slurm import commands, executor

from support import faults
from support.toys import ran, write_pipeline
from support.user import all_logs, attempts, wait_until

COMMAND = ("action=command", "cluster=slurm")
TIMED_OUT = "echo 'error: Socket timed out on send/recv operation' >&2; exit 1"
BAD = "127.0.1.1"
SICK = """
import os, signal

def run(spec, context):
    if spec.params["node"] in ("any", os.environ["SLURMD_NODENAME"]):
        if spec.params.get("point", 0) % 2:
            raise RuntimeError("CUDA error: uncorrectable ECC error encountered")
        os.kill(os.getpid(), signal.SIGSEGV)
    return {"node": os.environ["SLURMD_NODENAME"]}
"""
WHOLE_NODE = ("cluster=slurm", "resources.gpus_per_node=4", "resources.ranks_per_node=1")


@pytest.mark.parametrize(
    ("story", "expected"),
    [("A0", ""), ("A0 A0", "A"), ("A0 B0 A2", "A"), ("A0 A0 B0", ""), ("A0 A0 B0 B0", ""), ("A2 A4 B6 B8", "AB")],
)
def test_a_node_is_blamed_until_the_fault_follows_the_run(story, expected):
    """Each word is a fault's node, and the step that was saved by then."""
    told = [
        (SimpleNamespace(progress=lambda step=int(step): {"saved_step": step}), Outcome("fault", node=node))
        for node, step in story.split()
    ]
    assert blamed(told) == set(expected)


@pytest.mark.parametrize("points", [2, pytest.param(8, marks=pytest.mark.slowest)])
def test_a_sweep_leaves_a_bad_node_and_names_it(member, cluster, points):
    words = (*WHOLE_NODE, f"params.node={BAD}", f"params.point=range({points})", f"sweep.throttle={points // 2}")
    member.run(member.own_action(SICK), *words, *["+cluster.sbatch.exclude=127.0.1.2"] * (points == 2))
    rows = member.wait_for_all()
    assert [row["state"] for row in rows] == ["completed"] * points, rows
    assert f"ranks kept failing on node {BAD}" in member.run("status").stdout
    # Only the first to meet it pays.
    assert sorted(len(attempts(Path(row["dir"]))) for row in rows) == [1] * (points - 1) + [3]
    if points == 2:
        assert "127.0.1.2" not in member.run("report", "--json").stdout


@pytest.mark.slowest
@pytest.mark.parametrize("point", ["0", "0,2,4,6,8"])
def test_a_crash_in_the_users_code_blames_no_node(member, point):
    member.run(member.own_action(SICK), *WHOLE_NODE, "params.node=any", f"params.point={point}")
    for row in member.wait_for_all():
        assert (row["state"], row["warnings"]) == ("failed", [])
        assert "Segmentation fault" in row["reason"] and len(attempts(Path(row["dir"]))) <= 5


@pytest.mark.slowest
def test_a_job_that_needs_every_node_stays_and_says_where_it_failed(member):
    run = member.submit(member.own_action(SICK), *WHOLE_NODE, "resources.nodes=4", f"params.node={BAD}")
    status = member.wait(run)
    assert status["state"] == "failed" and f"rank 0 on {BAD}" in status["reason"] and len(attempts(run)) == 4


@pytest.mark.slow
def test_a_shell_line_with_a_device_error_is_tried_again(user):
    line = "test -e tried || { touch tried; echo CUDA error: uncorrectable ECC error encountered; exit 1; }"
    run = user.submit("action=command", f"command.line={line}", "wait=false")
    assert (user.wait(run)["state"], len(attempts(run))) == ("completed", 2)


DEAF = """
import os, time
from batchyard import connect

def run(spec, context):
    if context.rank == 1:
        if spec.params["how"] == "late":
            time.sleep(3600)
        os.environ["MASTER_PORT"] = "1"
    connect(spec, context)
"""


@pytest.mark.slowest
@pytest.mark.parametrize(("how", "said"), [("late", "did not begin to connect"), ("astray", "did not reach rank 0")])
def test_a_rank_that_never_connects_is_named(member, how, said):
    words = ("cluster=slurm", "resources.nodes=2", f"params.how={how}", "recovery.connect_limit=10s")
    status = member.wait(run := member.submit(member.own_action(DEAF), *words))
    assert status["state"] == "failed" and "rank 1 on 127.0.1." in status["reason"] and said in status["reason"]
    assert len(attempts(run)) == 3 and status["warnings"] == [] and not list(run.glob("attempts/*/ranks"))


STEPS = """
import os, time
from batchyard import connect

def run(spec, context):
    connect(spec, context)
    for step in range(30):
        time.sleep(0.3 if os.environ["SLURMD_NODENAME"] == spec.params["slow"] else 0.05)
        context.should_stop()
"""


@pytest.mark.slowest
def test_a_slow_node_is_named(member):
    words = ("cluster=slurm", "resources.nodes=3", "+cluster.sbatch.exclude=127.0.1.4", "params.slow=127.0.1.2,none")
    member.run(member.own_action(STEPS), *words)
    warnings = {row["point"]: row["warnings"] for row in member.wait_for_all()}
    assert sorted(warnings.values()) == [[], ["node 127.0.1.2 is slow, and holds the others back"]]


@pytest.mark.slow
def test_a_slow_device_is_told_by_its_probe():
    from batchyard.hpc_tech.stragglers import Pace, lagging

    paces = [Pace(node, 1.0, 0.001, probe) for node, probe in zip("aabbcc", (10, 11, 10, 17, 12, 10), strict=True)]
    assert (lagging(paces), lagging(paces[2:4]), lagging(paces[:3])) == ({"b"}, set(), set())


@pytest.mark.parametrize("accepted", [True, pytest.param(False, marks=pytest.mark.slowest)])
def test_an_sbatch_that_times_out_leaves_one_job(member, cluster, accepted):
    real = f'{shutil.which("sbatch")} "$@"'
    first = f"touch {member.cwd}/failed; {real + ';' if accepted else ''} {TIMED_OUT}"
    member.fake_command("sbatch", f"[[ $1 == --test-only || -e {member.cwd}/failed ]] && exec {real}\n{first}")
    with cluster.closed():
        rows = member.json(*COMMAND, "command.line=true", "env.N=1,2")
        assert sorted(row["job_id"] for row in rows) == sorted(cluster.queue()) and len(rows) == 2


def test_an_outage_is_waited_out_but_not_for_ever(user, monkeypatch):
    user.fake_command("squeue", f"echo >> {user.cwd}/calls; (($(wc -l < {user.cwd}/calls) == 4)) && exit; {TIMED_OUT}")
    monkeypatch.setenv("PATH", user.env["PATH"])
    monkeypatch.setattr(commands, "_PAUSE_SECONDS", 0.01)
    monkeypatch.setattr(commands, "OUTAGE_SECONDS", 1)
    with pytest.raises(commands.Unanswered):
        commands.call("squeue")
    with commands.waiting_out_outages():
        assert commands.call("squeue") == ""
        monkeypatch.setattr(commands, "OUTAGE_SECONDS", 0.05)
        with pytest.raises(commands.Unanswered):
            commands.call("squeue")


def test_a_failed_squeue_does_not_end_the_wait_for_a_build(user):
    answers = f"1|4) ;; 2) {TIMED_OUT} ;; 3) echo '7 RUNNING (None)' ;;"
    user.fake_command("squeue", f"echo >> calls; case $(wc -l < calls) in {answers} esac")
    user.fake_command("sbatch", TIMED_OUT)
    user.fake_command("sleep", "")
    lines = executor.submit_and_wait_lines(user.cwd, "build", None)
    assert subprocess.run(["bash", "-c", lines], env=user.env, capture_output=True).returncode == 0
    assert (user.cwd / "calls").read_text() == "\n" * 4


@pytest.mark.slowest
@pytest.mark.parametrize("requeue", ["true", "false"])
def test_a_pipeline_outlasts_an_outage_across_its_time_limit(member, cluster, requeue):
    chain, hold = write_pipeline(member, a={}, b={"takes": "from:a"}), member.write("hold-a", "")
    member.run(chain, "cluster=slurm", "resources.time=1m", f"cluster.requeue={requeue}")
    first = wait_until(lambda: next(member.root.glob("runs/*/attempts/1/ready"), None)).parent
    with cluster.outage():
        wait_until((first / "outcome.json").exists)
        hold.unlink()
        time.sleep(70)
    assert [row["state"] for row in member.wait_for_all()] == ["completed"] * 2
    assert ran(member) == [*"aab"]


@pytest.mark.slowest
def test_cancel_ends_a_job_when_no_file_can_be_made(member, cluster):
    member.root.mkdir()
    if not faults.can_mount(member.root):
        pytest.skip("needs the right to mount a small disk")
    subprocess.run(["mount", "-t", "tmpfs", "-o", "nr_inodes=2000", "test", member.root], check=True)
    try:
        member.run(*COMMAND, "command.line=sleep 300", "env.N=1,2", "sweep.throttle=1")
        wait_until(lambda: list(member.root.glob("runs/*/attempts/1/imported.json")))
        for number in range(os.statvfs(member.root).f_ffree):
            (member.root / f"filler-{number}").touch()
        for reserve in member.root.glob("runs/*/attempts/1/.reserve"):
            reserve.rename(member.root / "taken")
        rows = member.json("cancel", max(path.name for path in member.root.glob("sweeps/*")))
        assert [row["state"] for row in rows] == ["cancelled"] * 2
        wait_until(lambda: not cluster.queue(), 30, "the job to end")
    finally:
        subprocess.run(["umount", "--lazy", member.root], check=True)


@pytest.mark.slowest
def test_a_limit_on_file_size_is_named(user, tiny_model):
    words = ("experiment=mt-train", f"model.name={tiny_model}", "trainer.max_steps=1")
    size = (tiny_model / "model.safetensors").stat().st_size * 3 // 2
    done = user.run(*words, launcher=("prlimit", f"--fsize={max(size, 140_000)}", "python"), status=1)
    assert "(ulimit -f)" in done.stdout + done.stderr


@pytest.mark.slow
def test_resume_goes_on_with_a_cancelled_follow_up(user):
    write_pipeline(user)
    user.write("conf/action/toy.yaml", "run: toy_action:run\nleaves: [model]\n")
    user.write("conf/experiment/later.yaml", "defaults: [{override /action: toy}]\nname: later\n")
    hold = user.write("hold-first", "")
    first, _ = user.json("action=toy", "name=first", "then=later", "wait=false")
    wait_until(Path(first["dir"], "attempts/1/ready").exists)
    assert [row["state"] for row in user.json("cancel", first["id"])] == ["cancelled"] * 2
    hold.unlink()
    assert [row["state"] for row in user.json("resume", first["id"])] == ["completed"] * 2, all_logs(Path(first["dir"]))

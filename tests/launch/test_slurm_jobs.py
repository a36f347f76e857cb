"""Jobs on a real Slurm, with shell lines and small actions in place of training."""

import os
import shlex
import shutil
import signal
import sys

import pytest

from batchyard.launch.snapshot import Snapshot, digest_of

from support.user import REPO, User, all_logs, attempts, processes_of, read_json, result, wait_until

COMMAND = ("action=command", "cluster=slurm")
# Slurm holds a requeued job for a while, and a follow-on job not at all.
FOLLOW_ON = ("cluster=slurm", "cluster.requeue=false")
# Saves a count on each stop, and ends once it has been started `params.starts` times.
RESUMABLE = """
import time
from batchyard.spec.errors import Interrupted

def run(spec, context):
    context.should_stop()
    context.expect_stop_to_take(spec.params.get("stop_seconds", 0))
    (context.attempt.dir / "ready").touch()
    while context.attempt.number < spec.params.get("starts", 2):
        if context.should_stop():
            context.step_done(context.attempt.number, 9)
            if not spec.params.get("stalls"):
                context.saved(context.attempt.number)
            raise Interrupted
        time.sleep(0.05)
    return {"starts": context.attempt.number}
"""


def wait_until_ready(run, attempt=1):
    wait_until((run / f"attempts/{attempt}/ready").exists)


def warn(member, cluster, run, attempt=1):
    wait_until_ready(run, attempt)
    cluster.call("scancel", "--batch", "--signal=USR2", member.status(run)["job_id"])


def test_submission_returns_at_once_and_every_rank_runs(member, cluster):
    line = 'echo "$RANK/$WORLD_SIZE on $SLURMD_NODENAME in $PWD"'
    with cluster.closed():
        done = member.run(*COMMAND, "resources.nodes=2", "resources.ranks_per_node=2", f"command.line={line}")
        (run,) = (member.root / "runs").iterdir()
        assert f"Submitted {run.name}" in done.stdout
        assert "Cost: at most 2 node-hours" in done.stdout
        status = member.status(run)
        assert (status["state"], status["job_id"]) == ("pending", cluster.queue()[0])
        assert member.json("status", status["job_id"])[0]["id"] == run.name
    assert member.wait(run)["state"] == "completed"
    said = [(run / f"attempts/1/rank-{rank}.log").read_text().split() for rank in range(4)]
    assert [words[0] for words in said] == ["0/4", "1/4", "2/4", "3/4"]
    assert len({words[2] for words in said}) == 2
    assert {words[4] for words in said} == {str(member.cwd)}
    assert (run / "attempts/1/job.sh").read_text() == member.json(
        *COMMAND,
        "resources.nodes=2",
        "resources.ranks_per_node=2",
        f"command.line={line}",
        "dry_run=true",
        "fresh=true",
    )[0]["script"].replace(f"{run.name}-2", run.name)


def test_one_failing_rank_ends_the_others(member, cluster):
    line = "command.line=if [ $RANK = 3 ]; then exit 7; fi; sleep infinity"
    done = member.run(*COMMAND, "resources.nodes=2", "resources.ranks_per_node=2", line, "wait=true", status=1)
    assert "rank 3: the command exited with status 7" in done.stdout
    (status,) = member.json("status")
    assert cluster.final_state(status["job_id"]) == "FAILED"
    wait_until(lambda: not processes_of(member.root / "runs" / status["id"]), 20, "every process to end")


def test_edits_while_queued_change_nothing(member, cluster, tmp_path):
    checkout = tmp_path / ".checkout"
    shutil.copytree(REPO / "batchyard", checkout / "batchyard", ignore=shutil.ignore_patterns("__pycache__"))
    member.main = shutil.copy(REPO / "main.py", checkout)
    action = member.own_action("import helper\ndef run(spec, context): return {'x': spec.params['x'] + helper.ONE}")
    helper, experiment = member.write("helper.py", "ONE = 1"), member.write("conf/experiment/e.yaml", "params: {x: 41}")
    with cluster.closed():
        run = member.submit(action, "experiment=e", "cluster=slurm")
        for path in (
            helper,
            experiment,
            member.cwd / "mine_action.py",
            *checkout.rglob("*.py"),
            *checkout.rglob("*.yaml"),
        ):
            path.write_text("broken (")
    member.main = REPO / "main.py"
    assert member.wait(run)["state"] == "completed"
    assert result(run) == {"x": 42}


def test_text_stays_text(tmp_path, cluster):
    text = "a b 'c' \"d\" $(touch hit) `touch hit` 100% %j ${HOME} \\ č,ž\nnext; #end"
    home = tmp_path / "my 'dir' \"q\" $(touch hit) 50%j \\ č\nx"
    home.mkdir()
    member, comment = User(home, cluster.env), text.replace("\n", " ")
    quoted = {name: "'" + value.replace("'", "\\'") + "'" for name, value in {"text": text, "comment": comment}.items()}
    member.write("conf/experiment/č $(touch hit) %j.yaml", "defaults: [{override /action: command}]")
    run = member.submit(
        "experiment=č $(touch hit) %j",
        "cluster=slurm",
        f"env.OURS={quoted['text']}",
        f"cluster.env.SITES={quoted['text']}",
        f"cluster.sbatch.comment={quoted['comment']}",
        'command.line=printf %s "$OURS" > ours\nprintf %s "$SITES" > sites; scontrol show job $SLURM_JOB_ID > job',
    )
    assert member.wait(run)["state"] == "completed", all_logs(run)
    assert (home / "ours").read_text() == (home / "sites").read_text() == text
    assert f"Comment={comment}" in (home / "job").read_text()
    assert not list(tmp_path.rglob("hit"))


@pytest.mark.parametrize("outer", ["salloc", "job"])
def test_submitting_from_inside_an_allocation(member, cluster, outer):
    inner = [*COMMAND, "resources.nodes=2", "resources.cpus_per_rank=3", "command.line=echo $RANK $SLURM_CPUS_PER_TASK"]
    if outer == "salloc":
        member.run(*inner, launcher=["salloc", "--ntasks=2", "--cpus-per-task=2", "--mem=1G", sys.executable])
    else:
        line = shlex.join([sys.executable, str(member.main), *inner])
        member.run(*COMMAND, "resources.ranks_per_node=2", "resources.memory_gb=1", f"command.line={line}", "wait=true")
    rows = member.wait_for_all()
    assert [row["state"] for row in rows] == ["completed"] * (1 if outer == "salloc" else 2)
    assert member.run("logs", rows[-1]["id"], "--rank", "1").stdout == "1 3\n"


def test_srun_ranks_join_as_one_run(member):
    member.run("action=command", "command.line=echo $RANK/$WORLD_SIZE", launcher=["srun", "-N2", "-n2", sys.executable])
    (status,) = member.json("status")
    assert status["state"] == "completed"
    assert member.run("logs", "--rank", "1").stdout == "1/2\n"


@pytest.mark.parametrize("by", ["batchyard", "scancel"])
def test_cancelled_stays_cancelled(member, cluster, by):
    run = member.submit(member.own_action(RESUMABLE), "cluster=slurm")
    wait_until_ready(run)
    job_id = member.status(run)["job_id"]
    member.run("cancel", run.name[:8]) if by == "batchyard" else cluster.call("scancel", job_id)
    assert cluster.final_state(job_id) == "CANCELLED"
    assert (member.status(run)["state"], cluster.queue()) == ("cancelled", [])
    member.run("resume", run.name, "wait=true")
    assert result(run) == {"starts": 2}


def test_follow_on_job_where_requeueing_is_not_allowed(member, cluster):
    run = member.submit(member.own_action(RESUMABLE), *FOLLOW_ON, "params.starts=3")
    warn(member, cluster, run)
    wait_until_ready(run, 2)
    # Slurm cancels a preempted job that it may not requeue.
    cluster.preempt()
    assert member.wait(run)["state"] == "completed", all_logs(run)
    assert len({read_json(attempt / "job.json")["id"] for attempt in attempts(run)}) == 3


LOST_PEER = """
import os, time
from batchyard import Interrupted, RunError

def run(spec, context):
    context.should_stop()
    if context.attempt.number > 1:
        return
    if context.rank == 1:
        while not context.attempt.reports():
            time.sleep(0.05)
        raise RunError("the peer is gone")
    (context.attempt.dir / "pid").symlink_to(str(os.getpid()))
    while not context.should_stop():
        time.sleep(0.05)
    raise Interrupted
"""


def test_sigterm_that_reaches_one_node_alone_requeues(member):
    """A preempted job's grace time opens with SIGTERM to the ranks only, and one node hears of it before another."""
    run = member.submit(member.own_action(LOST_PEER), "cluster=slurm", "resources.nodes=2")
    wait_until((run / "attempts/1/pid").is_symlink)
    os.kill(int(str((run / "attempts/1/pid").readlink())), signal.SIGTERM)
    assert member.wait(run)["state"] == "completed", all_logs(run)
    assert "the peer is gone" in all_logs(run)


def test_a_child_that_preemption_kills_is_no_error(member, cluster):
    source = (
        "import subprocess\ndef run(spec, context):\n    context.should_stop()\n    if context.attempt.number == 1:\n"
    )
    source += "        subprocess.run('touch $BATCHYARD_ATTEMPT/ready; sleep 300', shell=True, check=True)"
    member.fake_command("scancel", 'touch "$0.called"')
    run = member.submit(member.own_action(source), "cluster=slurm")
    wait_until_ready(run)
    cluster.preempt()
    assert member.wait(run)["state"] == "completed", all_logs(run)
    # One that was left trying again would stop the ranks of the next start.
    assert not (member.cwd / "bin/scancel.called").exists()


def test_warning_comes_early_enough_for_the_measured_save_even_if_slurm_does_not_pass_it_on(member):
    member.fake_command("scancel", "exit 1")
    # Slurm's own warning would come after 8 minutes, with 2 left.
    run = member.submit(member.own_action(RESUMABLE), *FOLLOW_ON, "resources.time=10m", "params.stop_seconds=270")
    assert member.wait(run, seconds=90)["state"] == "completed"
    assert read_json(run / "attempts/1/outcome.json")["reason"] == "it reached the time limit"


@pytest.mark.parametrize(
    ("setting", "state", "reason"),
    [
        ("params.stalls=true", "failed", "2 jobs in a row saved no progress"),
        ("recovery.max_requeues=1", "interrupted", "used up"),
    ],
)
def test_requeues_are_bounded(member, cluster, setting, state, reason):
    run = member.submit(member.own_action(RESUMABLE), *FOLLOW_ON, "params.starts=99", setting)
    warn(member, cluster, run, 1)
    warn(member, cluster, run, 2)
    status = member.wait(run)
    assert status["state"] == state
    assert reason in status["reason"]
    assert cluster.final_state(status["job_id"]) == "FAILED"


def test_a_follow_up_gets_no_second_job_where_chains_are_forbidden(member, cluster):
    source = "import time\ndef run(spec, context):\n    (context.attempt.dir / 'ready').touch()\n"
    source += "    while not context.should_stop(): time.sleep(0.05)"
    member.write("conf/cluster/strict.yaml", "name: strict\nqueues: [{partition: boost_usr_prod, chaining: false}]")
    member.write("conf/experiment/later.yaml", "action: {name: later, run: 'mine_action:run'}")
    rows = member.json(member.own_action(source, extra="reads: [model]"), "then=later", "cluster=strict")
    first, later = (member.root / "runs" / row["id"] for row in rows)
    warn(member, cluster, first)
    assert "this queue forbids chains of jobs" in member.wait(later)["reason"]
    assert cluster.final_state(rows[0]["job_id"]) == "FAILED"
    assert (member.status(first)["state"], cluster.queue()) == ("completed", [])


def test_command_gets_the_warning_if_it_listens(member, cluster):
    line = 'cd $BATCHYARD_ATTEMPT; [ -e ../1/saved ] && exit; trap "touch saved; exit 75" USR2; touch ready; sleep 300 & wait'
    listens = member.submit("action=command", *FOLLOW_ON, f"command.line={line}")
    line = "cd $BATCHYARD_ATTEMPT; touch ready; until [ -e go ]; do sleep 0.1; done; echo whole"
    deaf = member.submit(*COMMAND, f"command.line={line}")
    warn(member, cluster, deaf)
    warn(member, cluster, listens)
    wait_until((listens / "result.json").exists)
    wait_until(lambda: read_json(deaf / "attempts/1/stop.json") == "time")
    (deaf / "attempts/1/go").touch()
    assert [member.wait(run)["state"] for run in (listens, deaf)] == ["completed", "completed"]
    assert (len(attempts(listens)), len(attempts(deaf))) == (2, 1)
    assert "whole" in all_logs(deaf)


def test_status_without_sacct_and_with_a_reused_job_id(member, cluster):
    member.fake_command("sacct", "echo 'Slurm accounting storage is disabled' >&2; exit 1")
    with cluster.closed():
        run = member.submit(*COMMAND, "command.line=true")
        cluster.empty()
        stranger = cluster.call("sbatch", "--parsable", "--wrap=true")
        (run / "attempts/1/job.json").write_text(f'{{"id": "{stranger}"}}')
        assert member.status(run)["state"] == "interrupted"
        member.run("cancel", run.name)
        assert cluster.queue() == [stranger]


def test_nothing_is_submitted_twice_while_slurm_does_not_answer(member, cluster):
    with cluster.closed():
        run = member.submit(*COMMAND, "command.line=true")
        member.fake_command("squeue", "echo 'squeue: error: Socket timed out' >&2; exit 1")
        status = member.status(run)
        assert (status["state"], status["reason"]) == ("pending", "Slurm does not answer: Socket timed out")
        member.fake_command("squeue", "echo 'squeue: error: Access denied' >&2; exit 1")
        assert "may still be queued" in member.run(*COMMAND, "command.line=true", status=2).stderr
        assert len(cluster.queue()) == 1


@pytest.mark.parametrize("dies", ["before", "after"])
def test_submitter_that_dies_at_sbatch_leaves_nothing_that_runs_twice(member, cluster, dies):
    words, path, sbatch = (
        (*COMMAND, "command.line=echo $N >> ran", "env.N=1,2"),
        member.env["PATH"],
        shutil.which("sbatch"),
    )
    queue_first = f'{sbatch} "$@"' * (dies == "after")
    member.fake_command("sbatch", f'[ "$1" = --test-only ] && exit\n{queue_first}\nkill -9 $PPID')
    with cluster.closed():
        member.run(*words, status=-signal.SIGKILL)
        member.env["PATH"] = path
        assert {row["state"] for row in member.json("status")} == {"pending" if dies == "after" else "interrupted"}
        member.run(*words)
        assert len(cluster.queue()) == 2
    assert {row["state"] for row in member.wait_for_all()} == {"completed"}
    assert sorted((member.cwd / "ran").read_text().split()) == ["1", "2"]


def test_clean_spares_what_a_queued_job_needs(member, cluster):
    with cluster.closed():
        run = member.submit(*COMMAND, "command.line=true")
        (needed,) = (member.root / "code").iterdir()
        contents = {"__main__.py": b"pass"}
        Snapshot(unused := needed.with_name(digest_of(contents)), contents).write()
        cache = member.write(f"outputs/cache/tokens-{'0' * 16}/train.tokens", "1")
        member.write(f"{run}/checkpoints/unfinished/part", "1")
        for folder in (needed, unused, cache.parent):
            os.utime(folder, (0, 0))
        assert [row["path"] for row in member.json("clean", "--yes")] == [str(unused)]
    assert member.wait(run)["state"] == "completed"


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("cluster.account=nobody", ["cluster.account=nobody", "Your accounts:", "test_project"]),
        ("cluster.qos=gold", ["cluster.qos=gold", "Your QOS: boost_qos_dbg, normal, urgent"]),
        ("cluster.partition=gpu", ["cluster.partition=gpu", "Partitions: boost_usr_prod"]),
        ("cluster.qos=boost_qos_dbg resources.time=20m,2h", ["resources.time=2h", "MaxWall=00:30:00"]),
        ("cluster.qos=boost_qos_dbg resources.nodes=3 resources.time=5", ["resources.nodes=3", "node=2"]),
        ("resources.gpus_per_node=5", ["gpus_per_node=5", "gres/gpu=16"]),
        ("cluster.sbatch.mail-typo=END", ["cluster.sbatch", "mail-typo"]),
    ],
)
def test_slurms_own_refusal_queues_nothing(member, cluster, words, said):
    done = member.run(*COMMAND, "command.line=true", *words.split(), status=2)
    assert [text for text in said if text not in done.stderr] == [], done.stderr
    assert "Traceback" not in done.stderr
    assert not cluster.queue()
    assert not member.root.exists()

import contextlib
import json
from pathlib import Path

import pytest

from batchyard.runs.elapsed import unsaved_shares
from batchyard.runs.outcome import Outcome

from support import toys
from support.cluster import SHAPES, Cluster
from support.records import write_run
from support.user import User, wait_until

# Each attempt takes four steps and saves two. The first of a run with `requeue` is then requeued.
WORK = """
import os, subprocess, time
from batchyard import RunError

def run(spec, context):
    if context.rank:
        return {}
    for step in range(1, 5):
        time.sleep(0.4)
        context.step_done(step, 4)
        context.saved(min(step, 2))
    if spec.params["does"] == "fail":
        raise RunError("asked to fail")
    if spec.params["does"] == "requeue" and context.attempt.number == 1:
        subprocess.run(["scontrol", "requeue", os.environ["SLURM_JOB_ID"]], check=True)
        time.sleep(60)
    return {}
"""
# From each site's documentation: the unit, and the price of an hour of a node and of one GPU.
PRICES = {"leonardo": ("core-hours", 32, 8), "marenostrum5": ("core-hours", 80, 20), "lumi": ("GPU-hours", 4, 0.5)}


def billed(cluster, folder, node_price, gpu_price):
    """The cost and state of each allocation, by sacct alone."""
    fields = "--format=ElapsedRaw,NNodes,AllocTRES,State,WorkDir"
    for line in cluster.call("sacct", "-nPXD", "--starttime=now-1hour", fields).splitlines():
        # Other tests' folders have line breaks and bars in their names.
        if f"|{folder}" in line:
            seconds, nodes, resources, state, _ = line.split("|")
            price = gpu_price if "gres/gpu=1," in resources else node_price * int(nodes)
            yield int(seconds) / 3600 * price, state


@pytest.mark.parametrize(
    "site", [pytest.param(site, marks=[pytest.mark.slowest] * (site != "leonardo")) for site in PRICES]
)
def test_usage_agrees_with_sacct_across_requeues_and_arrays(tmp_path, slurm_installed, request, site):
    shape, (unit, *prices) = SHAPES[site], PRICES[site]
    with Cluster(**shape) if shape else contextlib.nullcontext(request.getfixturevalue("cluster")) as cluster:
        member = User(tmp_path, cluster.env)
        words = (
            member.own_action(WORK),
            f"cluster={site}",
            "cluster.account=test_project",
            "resources.ranks_per_node=1",
        )
        member.run(*words, "resources.gpus_per_node=1", "params.does=requeue,fail,work")
        whole = (f"resources.gpus_per_node={shape.get('gpus', 4)}", "resources.nodes=2")
        member.run(*words, *whole, "params.does=work", "action.name=wide")
        member.run(
            *words,
            "resources.gpus_per_node=1",
            "params.does=no",
            "action.name=broken",
            "cluster.setup=['sleep 1; exit 1']",
            "skip_checks=[software]",
        )
        member.wait_for_all()
        wait_until(
            lambda: not cluster.queue() and "RUNNING" not in dict(map(reversed, billed(cluster, tmp_path, *prices)))
        )
        charged = list(billed(cluster, tmp_path, *prices))
        rows = member.json("usage")
        assert sorted(state for _, state in charged) == ["COMPLETED"] * 3 + ["FAILED"] * 2 + ["REQUEUED"]

        def total(amount):
            return sum(row[amount] for row in rows)

        assert {(row["experiment"], row["runs"], row["unit"]) for row in rows} == {
            ("mine", 3, unit), ("wide", 1, unit), ("broken", 1, unit)
        }  # fmt: skip
        assert total("spent") == pytest.approx(sum(cost for cost, _ in charged), rel=0.01)
        assert total("failed") == pytest.approx(sum(cost for cost, state in charged if state == "FAILED"), rel=0.01)
        assert total("repeated") == pytest.approx(
            sum(cost for cost, state in charged if state == "REQUEUED") / 2, rel=0.01
        )
        assert total("queued") == 0

        member.run("remove", *(row["id"] for row in member.json("status")), "--yes")
        assert (member.json("status"), member.json("usage")) == ([], rows)


def test_usage_gives_what_the_queue_may_cost_and_the_sites_balance(member, cluster):
    member.fake_command("saldo", r'printf "account  total\n\033]0;title\a  $1  100\n"')
    words = ("action=command", "command.line=true", "cluster=leonardo", "cluster.account=test_project")
    with cluster.closed():
        member.run(
            *words,
            "env.N=1,2",
            "resources.time=10h",
            "recovery.max_requeues=2",
            "cluster.billing.balance_command=touch run",
        )
        (row,), text = member.json("usage"), member.run("usage").stdout
        cluster.empty()
    assert (row["spent"], row["queued"], row["queued_with_requeues"]) == (0, 640, 1920)
    assert text.startswith("leonardo, account test_project, in core-hours:")
    assert text.endswith("$ saldo -b\naccount  total\n\\x1b]0;title\\x07  -b  100\n")
    assert not (member.cwd / "run").exists()


def test_runs_that_share_a_node_may_cost_whole_allocations(member, cluster):
    shared = ("resources.gpus_per_node=1", "resources.time=10h", "sweep.share_node=true", "env.N=1,2,3,4,5")
    with cluster.closed():
        member.run("action=command", "command.line=true", "cluster=leonardo", "cluster.account=test_project", *shared)
        (row,) = member.json("usage")
        cluster.empty()
    assert row["queued"] == pytest.approx(640)


def test_without_accounting_usage_goes_by_the_run_folders_and_says_so(user, cli, planned):
    (spec,) = planned("action=command", "command.line=true", "cluster=lumi", "cluster.account=x", "resources.nodes=2")
    write_run(user, "line", spec, seconds=1800, failure="no").attempt(1).write("job", {"id": "7"})
    done = cli("usage", "--json")
    assert [(row["spent"], row["failed"]) for row in json.loads(done.stdout)] == [(4, 4)]
    assert "sacct is not installed" in done.stderr and "the run folders' times" in done.stderr
    assert "`lumi-allocations`, is not on this machine" in cli("usage").stdout
    cli("rename", "line", "final-hr")
    assert "\nfinal-hr  line-0123456789 " in cli("usage", "--by=run").stdout
    (user.root / "sweeps/s/job").mkdir(parents=True)
    cli("remove", "final-hr", "--yes")
    assert [row["spent"] for row in json.loads(cli("usage", "final-hr", "--json").stdout)] == [4]


@pytest.mark.parametrize(
    "history",
    [
        [
            ({"step": 100, "saved_step": 75}, "fault", 0.25),
            ({"step": 75, "saved_step": 75}, "fault", 1),
            ({"step": 200, "saved_step": 200}, "stopped", 0),
            ({}, "stopped", 0),
            ({}, "fault", 1),
            ({"step": 300}, "done", 0),
        ],
        [({"saved_step": 1}, "stopped", 0), ({}, "done", 0)],
        [({"steps_before": 9000, "step": 9400, "saved_step": 9200}, "fault", 0.5), ({}, "done", 0)],
        [({"steps_before": 0, "step": 100}, "stopped", 0.2), ({"steps_before": 80, "step": 200}, "done", 0)],
    ],
    ids=["training", "a script that saves", "a cooldown", "an engine with its own checkpoints"],
)
def test_repeated_work_is_what_came_after_the_last_checkpoint(user, planned, history):
    (spec,) = planned("action=command", "command.line=true")
    for progress, kind, _ in history:
        attempt = write_run(user, "line", spec).latest_attempt()
        attempt.write("progress", progress)
        attempt.end(Outcome(kind))
    assert list(unsaved_shares(attempt.run).values()) == [share for *_, share in history]


def mails_to(cluster, address):
    wait_until(lambda: not cluster.queue(), 120, "the queue to empty")
    # Slurm sends its mail in order, some seconds late.
    cluster.call("sbatch", f"--mail-user=after-{address}", "--mail-type=END", "--output=/dev/null", "--wrap=true")
    log = Path(cluster.dir, "log/mail")
    wait_until(lambda: log.exists() and f"to after-{address}" in log.read_text(), 60, "the mail")
    return [line for line in log.read_text().splitlines() if line.endswith(f" to {address}")]


def test_a_sweep_with_a_requeue_and_a_failure_sends_one_mail(member, cluster):
    words = (member.own_action(WORK), "cluster=slurm", "cluster.mail=sweep@localhost", "name=final hr")
    member.run(*words, "params.does=requeue,fail,work")
    (mail,) = mails_to(cluster, "sweep@localhost")
    assert "Name=final-hr:2-completed,1-failed " in mail


@pytest.mark.slowest
@pytest.mark.parametrize("fails", [False, True])
def test_a_pipeline_with_a_follow_on_job_sends_one_mail(member, cluster, fails):
    member.write("fail-tune" if fails else "nothing", "")
    member.write("hold-adapt", "")
    pipeline = toys.write_pipeline(member, adapt={}, tune={"takes": "from:adapt"}, test={"takes": "from:tune"})
    adapt = member.json(pipeline, "cluster=slurm", "cluster.requeue=false", f"cluster.mail={fails}@localhost")[0]
    wait_until(Path(adapt["dir"], "attempts/1/ready").exists)
    cluster.call("scancel", "--batch", "--signal=USR2", adapt["job_id"])
    wait_until(Path(adapt["dir"], "attempts/2/ready").exists)
    (member.cwd / "hold-adapt").unlink()
    (mail,) = mails_to(cluster, f"{fails}@localhost")
    assert f"Name=chain:{'1-completed,1-failed,1-cancelled' if fails else '3-completed'} " in mail


@pytest.mark.slowest
def test_a_job_whose_setup_fails_sends_one_mail(member, cluster):
    words = ("action=command", "command.line=true", "cluster=slurm", "env.N=1,2,3", "skip_checks=[software]")
    member.run(*words, "cluster.setup=['exit 1']", "cluster.mail=setup@localhost")
    (mail,) = mails_to(cluster, "setup@localhost")
    assert "Failed" in mail


def test_mail_options_that_would_clash_are_refused(cli):
    words = ("action=command", "command.line=true", "cluster=slurm", "dry_run=true")
    assert "cluster.mail sets" in cli(*words, "cluster.mail=a@b", "cluster.sbatch.mail-type=ALL", status=2).stderr
    assert "cluster.mail" in cli(*words, "cluster.mail=-a b", status=2).stderr

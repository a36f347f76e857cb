import contextlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

from support.cluster import SHAPES, Cluster
from support.user import User, all_logs, base_environment

ECHO = ("action=command", "command.line=true", "cluster.account=test_project")
# The ranks and cores that a node gives, and variables that the ranks must have, or must not.
SITES = {
    "leonardo": (4, 8, {}),
    "marenostrum5": (4, 20, {"NCCL_NET": ""}),
    "lumi": (8, 7, {"NCCL_NET_GDR_LEVEL": "", "FI_MR_CACHE_MONITOR": "userfaultfd"}),
    "frontier": (8, 7, {"FI_MR_CACHE_MONITOR": "kdreg2"}),
    "amd-hpcfund": (4, 32, {}),
}


@pytest.mark.parametrize("site", SITES)
def test_script_is_the_reviewed_one_and_passes_shellcheck(dry_run, user, site):
    (row,) = dry_run(*ECHO, f"cluster={site}", "resources.nodes=8", "resources.time=2h")
    subprocess.run(["shellcheck", "-"], input=row["script"], text=True, env=base_environment(), check=True)
    script = row["script"].replace(sys.executable, "PYTHON").replace(str(user.root), "ROOT").replace(row["id"], "RUN")
    assert re.sub(r"code/\w+", "code/HASH", script) == (Path(__file__).parent / f"scripts/{site}.sh").read_text()


@pytest.mark.parametrize(
    ("words", "partition", "qos", "amount", "unit"),
    [
        ("leonardo resources.nodes=4", "boost_usr_prod", "normal", 1280, "core-hours"),
        ("leonardo resources.gpus_per_node=1", "boost_usr_prod", "normal", 80, "core-hours"),
        (
            "leonardo resources.gpus_per_node=1 resources.cpus_per_rank=16",
            "boost_usr_prod",
            "normal",
            160,
            "core-hours",
        ),
        ("leonardo resources.gpus_per_node=1 cluster.sbatch.mem=0", "boost_usr_prod", "normal", 320, "core-hours"),
        ("leonardo resources.nodes=65", "boost_usr_prod", "boost_qos_bprod", 20800, "core-hours"),
        ("leonardo resources.time=2d", "boost_usr_prod", "boost_qos_lprod", 1536, "core-hours"),
        ("leonardo resources.time=30m", "boost_usr_prod", "normal", 16, "core-hours"),
        (
            "leonardo resources.nodes=64 rehearse=true resources.time=15m",
            "boost_usr_prod",
            "boost_qos_dbg",
            16,
            "core-hours",
        ),
        ("marenostrum5 resources.nodes=4", "acc", "acc_ehpc", 3200, "core-hours"),
        ("marenostrum5 resources.gpus_per_node=1", "acc", "acc_ehpc", 200, "core-hours"),
        ("lumi resources.nodes=4", "standard-g", None, 160, "GPU-hours"),
        ("lumi resources.time=60h", "small-g", None, 240, "GPU-hours"),
        ("lumi resources.gpus_per_node=1", "small-g", None, 5, "GPU-hours"),
        ("lumi resources.gpus_per_node=1 resources.memory_gb=130", "small-g", None, 15, "GPU-hours"),
        ("lumi resources.gpus_per_node=1 cluster.partition=standard-g", "standard-g", None, 40, "GPU-hours"),
        ("frontier resources.nodes=4", "extended", None, 40, "node-hours"),
        ("frontier resources.nodes=200", "batch", None, 2000, "node-hours"),
        ("amd-hpcfund resources.nodes=4", "mi2104x", None, 16, "node-hours"),
        ("amd-hpcfund resources.gpus_per_node=1", "mi2101x", None, 1, "node-hours"),
        ("amd-hpcfund cluster.partition=mi3508x", "mi3508x", None, 14, "node-hours"),
    ],
)
def test_queue_and_cost_of_ten_hours(dry_run, words, partition, qos, amount, unit):
    (row,) = dry_run(*ECHO, "resources.time=10h", *f"cluster={words}".split())
    assert (row["partition"], row["qos"], row["cost"]["amount"], row["cost"]["unit"]) == (partition, qos, amount, unit)


def test_sharing_a_node_that_is_billed_whole_costs_a_quarter(dry_run):
    sweep = (*ECHO, "cluster=amd-hpcfund", "cluster.partition=mi2104x", "resources.gpus_per_node=1", "env.N=range(8)")
    costs = [
        sum(row["cost"]["amount"] for row in dry_run(*sweep, f"sweep.share_node={on}")) for on in ("false", "true")
    ]
    assert costs == pytest.approx([3.2, 0.8])


def test_cores_are_masked_only_where_the_step_has_them_all(dry_run):
    rows = dry_run(*ECHO, "cluster=lumi", "resources.cpus_per_rank=4,7")
    assert ["mask_cpu" in row["script"] for row in rows] == [False, True]


def test_sbatch_account_is_only_a_default(dry_run, monkeypatch):
    monkeypatch.setenv("SBATCH_ACCOUNT", "usual")
    assert "--account=usual" in dry_run(*ECHO[:2], "cluster=lumi")[0]["script"]
    assert "--account=test_project" in dry_run(*ECHO, "cluster=lumi")[0]["script"]


def test_a_new_site_is_one_file(dry_run, user):
    profile = """
    node: {gpus: 2, cores: 48}
    queues: [{partition: short, max_time: 1:00:00}, {partition: long}]
    billing: {unit: credits, per_node_hour: 3}
    """
    user.write(".config/batchyard/cluster/vega.yaml", profile)
    (row,) = dry_run(
        *ECHO, "cluster=vega", "resources.time=2h", "cluster.sbatch.mail_type=END", "cluster.sbatch.exclusive=true"
    )
    assert (row["partition"], row["cost"]["amount"], row["cost"]["unit"]) == ("long", 6, "credits")
    for option in ("--gres=gpu:2", "--cpus-per-task=24", "--mail-type=END", "--exclusive"):
        assert f"#SBATCH {option}\n" in row["script"]


def test_a_job_with_gpus_never_goes_to_a_queue_without(cli, dry_run, user):
    cpu, gpu = "{partition: cpu, node: {cores: 8}}", "{partition: gpu, max_time: 1h, node: {gpus: 2}}"
    user.write("conf/cluster/cpu-first.yaml", f"queues: [{cpu}, {gpu}]")
    user.write("conf/cluster/gpu-first.yaml", f"queues: [{gpu}, {cpu}]")
    assert dry_run(*ECHO, "cluster=cpu-first")[0]["partition"] == "cpu"
    assert dry_run(*ECHO, "cluster=cpu-first", "resources.gpus_per_node=1")[0]["partition"] == "gpu"
    assert (
        "gpu allows at most 1h" in cli(*ECHO, "cluster=gpu-first", "resources.time=2h", "dry_run=true", status=2).stderr
    )


MIXED = """
queues:
  - {partition: gpu, constraint: old|older, node: {gpus: 4, gpu_type: v100}}
  - {partition: gpu, constraint: ib, node: {gpus: 8, gpu_type: a100}}
  - {partition: new, node: {gpus: 4, gpu_type: h100}}
"""


@pytest.mark.parametrize(
    ("words", "lines"),
    [
        ("", ["--gres=gpu:v100:4", "--constraint='old|older'"]),
        ("cluster.gpu_type=a100", ["--gres=gpu:a100:8", "--constraint=ib"]),
        ("cluster.sbatch.constraint=ib", ["--gres=gpu:a100:8", "--constraint=ib"]),
        ("cluster.sbatch.constraint=nvme", ["--gres=gpu:v100:4", "--constraint='(old|older)&nvme'"]),
        ("cluster.gpu_option=gpus-per-node", ["--gpus-per-node=v100:4"]),
        ("cluster.gpu_option=gpus-per-task", ["--gpus-per-task=v100:1", "srun --kill-on-bad-exit=1 --ntasks=4 --gpus-per-task=v100:1"]),
        ("cluster=slurm cluster.gpu_type=2080 resources.gpus_per_node=2", ["--gres=gpu:2080:2"]),
    ],
)  # fmt: skip
def test_a_gpu_type_and_a_constraint_pick_the_queue_and_are_asked_for(dry_run, user, words, lines):
    user.write("conf/cluster/mixed.yaml", MIXED)
    (row,) = dry_run(*ECHO, "cluster=mixed", *words.split())
    assert {line.removeprefix("#SBATCH").strip(" \\") for line in row["script"].splitlines()} >= set(lines)


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("cluster.gpu_type=a10", "not in mixed's profile. Did you mean a100?"),
        ("cluster.gpu_type=a100 cluster.partition=new", "has h100. Leave those out."),
        ("cluster=amd-hpcfund cluster.gpu_type=mi210", "Choose them with cluster.partition."),
        ("cluster.gpu_type=a100:2", "cluster.gpu_type=a100:2"),
        ("cluster=local cluster.account=null cluster.slurm_cluster=far", "means nothing to cluster=local"),
        ("cluster.sbatch.clusters=far", "Use cluster.slurm_cluster instead."),
        ("cluster.sbatch.part=gpu", "Use cluster.partition instead."),
    ],
)
def test_a_request_that_no_queue_can_meet_is_refused(cli, user, words, said):
    user.write("conf/cluster/mixed.yaml", MIXED)
    assert said in cli(*ECHO, "cluster=mixed", *words.split(), "dry_run=true", status=2).stderr


def test_gpu_types_are_runs_of_their_own_and_the_cluster_of_slurm_is_no_part_of_an_id(dry_run, monkeypatch):
    words = (*ECHO, "cluster=slurm", "resources.gpus_per_node=1")
    (plain,) = dry_run(*words)
    assert len({row["id"] for row in [plain, *dry_run(*words, "cluster.gpu_type=a100,v100")]}) == 3
    monkeypatch.setenv("SLURM_CLUSTERS", "usual")
    (usual,), (named,) = dry_run(*words), dry_run(*words, "cluster.slurm_cluster=named")
    assert "--clusters=usual" in usual["script"] and "--clusters=named" in named["script"]
    assert plain["id"] == usual["id"] == named["id"]
    monkeypatch.setenv("SLURM_CLUSTERS", "one,other")
    assert dry_run(*words)[0]["script"] == plain["script"]


def test_root_is_the_sites_project_space_with_a_note_where_that_is_purged(cli, planned, user, monkeypatch):
    monkeypatch.setenv("MEMBERWORK", str(user.cwd))
    (user.cwd / "test_project").mkdir()
    assert planned(*ECHO, "cluster=frontier")[0]["root"] == str(user.cwd / "test_project/batchyard")
    assert "deletes files under $MEMBERWORK after 90 days" in cli(*ECHO, "cluster=frontier", "dry_run=true").stderr
    monkeypatch.setenv("BATCHYARD_ROOT", "mine")
    assert planned(*ECHO, "cluster=frontier")[0]["root"] == str(user.cwd / "mine")


@pytest.mark.parametrize(
    "site", [pytest.param(site, marks=[pytest.mark.slowest] * (site in ("frontier", "amd-hpcfund"))) for site in SITES]
)
def test_job_runs_on_a_cluster_shaped_like_the_site(tmp_path, slurm_installed, request, site):
    shape, (ranks, cores, variables) = SHAPES[site], SITES[site]
    with Cluster(**shape) if shape else contextlib.nullcontext(request.getfixturevalue("cluster")) as cluster:
        member = User(tmp_path, cluster.env)
        del member.env["GLOO_SOCKET_IFNAME"]
        # The site's interfaces are not here, so loopback is named by a prefix, as they are.
        words = (f"cluster={site}", "resources.nodes=2", "cluster.env.NCCL_SOCKET_IFNAME=absent,l")
        expected = {"WORLD_SIZE": 2 * ranks, "SLURM_CPUS_PER_TASK": cores, "GLOO_SOCKET_IFNAME": "lo"} | variables
        run = member.submit(*ECHO, *words, "command.line=echo " + " ".join(f"{name}=${name}" for name in expected))
        assert member.wait(run)["state"] == "completed", all_logs(run)
        said = " ".join(f"{name}={value}" for name, value in expected.items())
        assert {path.read_text() for path in run.glob("attempts/1/rank-*.log")} == {f"{said}\n"}

"""The strategy comparisons and scaling studies. All are planned, and the cheapest is run."""

import re
import shlex

import pytest

from batchyard.report.settings import differing, settings_of
from batchyard.spec.spec import PlannedSpec

from support.user import REPO

SITES = ("leonardo", "marenostrum5", "lumi", "frontier", "amd-hpcfund")
BATCH = "trainer.global_batch_size"
DIFFERENCES = {
    "pretrain-strategies": {
        "deepspeed": ["none", "zero2_offload", "zero3", "zero3_offload"],
        "model.quantization": ["8bit", None, None, None],
        "trainer.optim": ["adamw_bnb_8bit", *["adamw_torch_fused"] * 3],
    },
    "finetune-strategies": {"deepspeed": ["none", "zero2", "zero2_offload", "none"], "peft": [*["lora"] * 3, "qlora"]},
    "strong-scaling": {"resources.nodes": [1, 2, 4, 8]},
    "weak-scaling": {"resources.nodes": [1, 2, 4, 8], BATCH: [16, 32, 64, 128]},
    "strong-scaling-cpu": {"resources.ranks_per_node": [1, 2]},
    "weak-scaling-cpu": {"resources.ranks_per_node": [1, 2], BATCH: [8, 16]},
}
DIFFERENCES |= {f"{name}-cpu": DIFFERENCES[name] for name in ("pretrain-strategies", "finetune-strategies")}


@pytest.fixture
def differences(planned):
    def between_points(*words):
        points = [settings_of(PlannedSpec.model_validate(spec)) for spec in planned(*words)]
        return {key: [point.get(key) for point in points] for key in differing(points)}

    return between_points


@pytest.mark.slow
@pytest.mark.parametrize("name", DIFFERENCES)
def test_points_differ_in_nothing_else_and_pass_the_checks(differences, dry_run, name):
    assert differences(f"experiment={name}") == DIFFERENCES[name]
    places = [()] if name.endswith("-cpu") else [(f"cluster={site}", "cluster.account=a") for site in SITES]
    for place in places:
        assert len(dry_run(f"experiment={name}", *place)) == len(next(iter(DIFFERENCES[name].values())))


def test_a_weak_studys_batch_follows_the_command_line(differences):
    found = differences("experiment=weak-scaling", "resources.nodes=1,3", "resources.gpus_per_node=2,8")
    assert found[BATCH] == [8, 32, 24, 96]


def test_the_manuals_commands_plan(dry_run):
    lines = re.findall(r"^python main.py (experiment=.*)", (REPO / "docs/benchmarking.md").read_text(), re.M)
    assert [len(dry_run(*shlex.split(line))) for line in lines] == [4, 4, 3, 2]


@pytest.mark.slowest
def test_a_scaling_study_on_the_cluster_ends_in_its_report(member):
    said = member.run("experiment=strong-scaling-cpu", "cluster=slurm", "wait=true").stdout
    one, two = member.json("report", "--tokens", "1M")
    assert (one["resources.ranks_per_node"], one["speedup"], two["scaling"]) == (1, 1, "strong")
    assert two["efficiency"] == pytest.approx(two["tokens_per_second"] / one["tokens_per_second"] / 2)
    assert two["loss"] == pytest.approx(one["loss"], abs=1e-4)
    assert two["cost"] == pytest.approx(two["hours"]) and two["cost_unit"] == "node-hours"
    assert two["projected_cost"] == pytest.approx(1e6 / two["tokens_per_second"] / 3600)
    assert re.search(rf"^id .* speed-up +efficiency .*\n{one['id']} .*\n{two['id']} .* strong ", said, re.M)
    # Worked out from the steps, the speed is the one in the run's own result.
    for own, anew in zip((one, two), member.json("report", "--skip", "1"), strict=True):
        assert anew["tokens_per_second_per_gpu"] == pytest.approx(own["tokens_per_second_per_gpu"], rel=1e-3)

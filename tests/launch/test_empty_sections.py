import pytest

from batchyard.launch.compose.composer import Composer
from batchyard.launch.compose.sweep import expand

BASE = "defaults: [{override /action: training}, {override /deepspeed: zero2}]\nparams: {a: 1}\ntrainer: {seed: 7}\n"


def composed(experiment):
    composer = Composer()
    (point,) = expand([f"experiment={experiment}"], composer)
    tree = composer.compose(point)
    return [tree.get(name) for name in ("params", "trainer", "deepspeed", "env", "skip_checks", "hydra")]


@pytest.mark.parametrize(
    "content",
    [
        "params:\ntrainer:\n  # seed: 1\nenv:\nskip_checks:\n",
        "params: null\ndeepspeed:\n  config:\n",
        "hydra:\n  sweeper:\n    params:\n",
        "sweep:\n  grid:\n    trainer:\n  rows:\n    - params:\n",
    ],
)
def test_an_empty_section_changes_nothing(cli, user, content):
    user.write("conf/experiment/base.yaml", BASE)
    user.write("conf/experiment/more.yaml", f"defaults: [base, _self_]\n{content}")
    assert composed("more") == composed("base")


def test_a_groups_file_may_have_them_and_null_is_still_a_value(planned, user):
    user.write("conf/cluster/site.yaml", "defaults:\nenv:\nsetup:\nsoftware:\n  container:\n")
    user.write("conf/experiment/a.yaml", "params: {a: }\n")
    (spec,) = planned("action=command", "command.line=true", "cluster=site", "experiment=a")
    assert (spec["cluster"]["env"], spec["params"]) == ({}, {"a": None})

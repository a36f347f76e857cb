"""The manual's examples are taken from its pages and run."""

import re

from support.user import REPO, losses, result


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (REPO / page).read_text(), re.S)


def write_named_blocks(user, page):
    for block in blocks(page, "(?:yaml|python)"):
        user.write(block.split()[1], block)


def test_own_action(user):
    write_named_blocks(user, "docs/extending.md")
    assert "params.total: is required" in user.run("action=count", status=2).stderr
    run = user.submit("action=count", "params.total=4")
    assert (result(run), losses(run)) == ({"counted": 4}, [1, 1 / 2, 1 / 3, 1 / 4])


def test_experiment_and_sweep(user, planned):
    (experiment,), (sweep,) = blocks("docs/running.md", "yaml"), blocks("docs/sweeps.md", "yaml")
    user.write("conf/experiment/news.yaml", experiment + sweep)
    specs = planned("experiment=news")
    assert [spec["deepspeed"]["config"]["zero_optimization"]["stage"] for spec in specs] == [2, 2, 2, 3, 3, 3]
    assert {(spec["peft"]["method"], spec["data"]["target_lang"]) for spec in specs} == {("lora", "no")}


def test_sites(user, dry_run):
    for name, block in zip(("leonardo", "vega"), blocks("docs/sites.md", "yaml"), strict=True):
        user.write(f".config/batchyard/cluster/{name}.yaml", block)
    words = ("action=command", "command.line=true")
    assert "--account=MY_PROJECT" in dry_run(*words, "cluster=leonardo")[0]["script"]
    assert dry_run(*words, "cluster=vega", "cluster.account=a")[0]["partition"] == "gpu"


def test_refusal(cli):
    command, *shown = blocks("docs/checks.md", "console")[0].splitlines()
    said = cli(*command.split()[3:], "dry_run=true", status=2).stderr
    assert [line for line in shown if line not in said] == []

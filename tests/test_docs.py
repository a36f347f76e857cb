"""The manual's files and scripts are taken from its pages and run. test_docs_commands.py has its commands."""

import re
import subprocess
import sys

import pytest

from support.manual import PAGES, blocks, write_named_blocks
from support.user import REPO, losses, result


@pytest.mark.slow
def test_own_action(user):
    write_named_blocks(user, "docs/extending.md")
    assert "params.total: is required" in user.run("action=count", status=2).stderr
    run = user.submit("action=count", "params.total=4")
    assert (result(run), losses(run)) == ({"counted": 4}, [1, 1 / 2, 1 / 3, 1 / 4])


@pytest.mark.slow
def test_python_interface(user):
    write_named_blocks(user, "docs/extending.md")
    write_named_blocks(user, "docs/python.md")
    user.main = user.cwd / "sweep.py"
    first, *_, last = user.run().stdout.splitlines()
    assert (first, last) == ("8.0", "params.total=4 completed {'counted': 4}")


def test_the_key_reference_is_current_and_explains_each_key_of_ours():
    made = subprocess.run([sys.executable, REPO / "docs/keys.py"], capture_output=True, text=True, check=True).stdout
    assert made == (REPO / "docs/keys.md").read_text(), "Run make docs."
    assert all(line.endswith("|") for line in made.splitlines() if line.startswith("|")), "A row is broken in two."
    unexplained = {section.split()[0] for section in made.split("\n## ") if "| |\n" in f"{section}\n"}
    assert unexplained == {"`peft`", "`trainer`", "`generation`"}, "Only a library's keys go without a docstring."


def test_experiment_and_sweep(user, planned):
    (experiment,), (sweep,) = blocks("docs/running.md", "yaml"), blocks("docs/sweeps.md", "yaml")
    user.write("conf/experiment/news.yaml", experiment + sweep)
    specs = planned("experiment=news")
    assert [spec["deepspeed"]["config"]["zero_optimization"]["stage"] for spec in specs] == [2, 2, 2, 3, 3, 3]
    assert {(spec["peft"]["method"], spec["data"]["target_lang"]) for spec in specs} == {("lora", "no")}


def test_sites(user, dry_run):
    for name, block in zip(("leonardo", "vega", "mixed"), blocks("docs/sites.md", "yaml"), strict=True):
        user.write(f".config/batchyard/cluster/{name}.yaml", block)
    words = ("action=command", "command.line=true")
    assert "--account=MY_PROJECT" in dry_run(*words, "cluster=leonardo")[0]["script"]
    assert dry_run(*words, "cluster=vega", "cluster.account=a")[0]["partition"] == "gpu"
    assert "--gres=gpu:a100:8" in dry_run(*words, "cluster=mixed", "cluster.gpu_type=a100")[0]["script"]


def test_refusal(cli):
    command, *shown = blocks("docs/checks.md", "console")[0].splitlines()
    said = cli(*command.split()[3:], "dry_run=true", status=2).stderr
    assert [line for line in shown if line not in said] == []


def test_links_lead_somewhere():
    for page in (REPO / name for name in PAGES):
        for file, anchor in re.findall(r"\]\(([\w/.-]*)(?:#([\w-]+))?\)", page.read_text()):
            text = (page.parent / (file or page.name)).read_bytes().decode(errors="replace")
            headings = re.findall(r"^#+ (.*)", text, re.M)
            anchors = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
            assert not anchor or anchor in anchors, f"{page.name}: {file}#{anchor}"


def test_the_readme_lists_every_page():
    assert [page for page in PAGES[1:] if f"]({page})" not in (REPO / "README.md").read_text()] == []

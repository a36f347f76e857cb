"""Stored runs of the kinds that came with format 2 must open, be reported on and resume. Never rewrite format-2/; add a migration."""

import json
import shutil
import zlib

import pytest

import batchyard

from support.user import REPO, read_json, read_rows, result

STORED = REPO / "tests/release/format-2"
EXPECTED = read_json(STORED / "expected.json")
IDS = EXPECTED["ids"]


@pytest.fixture(autouse=True)
def project(user):
    """The whole project, moved to another folder."""
    shutil.copytree(STORED, user.cwd, dirs_exist_ok=True)
    (user.cwd / "root").rename(user.root)


@pytest.fixture
def as_if_never_moved(user, project):
    """Rewrite the full paths by which the runs know the data, the base model and the script."""
    for path in (*user.root.rglob("*.yaml"), *user.root.rglob("*.json")):
        path.write_text(path.read_text().replace("/home/me/project", str(user.cwd)))
    for path in user.root.glob("runs/*/checkpoints/*/manifest.json"):
        manifest, rewritten = read_json(path), path.with_name("adapter_config.json").read_bytes()
        manifest["files"]["adapter_config.json"] = [len(rewritten), zlib.crc32(rewritten)]
        path.write_text(json.dumps(manifest))


@pytest.mark.slow
@pytest.mark.parametrize("command", ["status", "report"])
def test_every_field_keeps_its_value(user, cli, command):
    rows = {row["id"]: row for row in json.loads(cli(command, "--json").stdout)}
    assert rows.keys() == set(IDS.values())
    for row in EXPECTED[command]:
        moved = {"dir": str(user.root / "runs" / row["id"])} if "dir" in row else {}
        for field, value in (row | moved).items():
            assert rows[row["id"]][field] == pytest.approx(value), (row["id"], field)


@pytest.mark.slow
def test_they_open_by_their_names(user, cli):
    def named(name):
        return {row["id"] for row in json.loads(cli("status", name, "--json").stdout)}

    assert named("chain") == set(IDS.values()) - {IDS["cooldown"], IDS["script"]}
    assert (named("tune"), named("cooled")) == ({IDS["best"], IDS["other"]}, {IDS["cooldown"]})
    cli("report", "--html", "report.html")
    page = (user.cwd / "report.html").read_text()
    assert [run for run in IDS.values() if run not in page] == []
    (generation,) = batchyard.find_runs(IDS["generation"])
    assert (generation.spec.model.name, generation.metrics["outputs"]) == (IDS["best"], 24)


@pytest.mark.slow
@pytest.mark.usefixtures("as_if_never_moved")
@pytest.mark.parametrize(
    ("name", "kind"),
    [("cooled", "cooldown"), ("chain", "preference"), pytest.param(IDS["script"], "script", marks=pytest.mark.slowest)],
)
def test_a_stopped_run_resumes_with_the_same_losses(user, cli, name, kind):
    run = user.root / "runs" / IDS[kind]
    before = (run / "metrics.jsonl").read_text()
    cli("resume", name)
    # The rows hold their steps' times, so these were not run again.
    assert before and (run / "metrics.jsonl").read_text().startswith(before)
    losses = [row["loss"] for row in read_rows(run / "metrics.jsonl") if "loss" in row]
    assert losses == pytest.approx(EXPECTED["losses"][kind], abs=1e-4)
    if name == "chain":
        assert result(user.root / "runs" / IDS["test"])["examples"] == 4

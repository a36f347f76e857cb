"""Runs that the first release stored must open, be reported on and resume. Never rewrite format-1/; add a migration."""

import json
import shutil

import pytest

import batchyard
from batchyard.spec.functions import import_function

from support.format_1 import EXPECTED, FINISHED, SCORED, STOPPED, as_if_never_moved, copy_project
from support.user import losses


@pytest.fixture(autouse=True)
def project(user):
    """The whole project, moved to another folder."""
    copy_project(user)


@pytest.mark.parametrize("command", ["status", "report"])
def test_every_field_keeps_its_value(user, cli, command):
    rows = {row["id"]: row for row in json.loads(cli(command, "--json").stdout)}
    assert rows.keys() == {STOPPED, FINISHED, SCORED}
    for row in EXPECTED[command]:
        moved = {"dir": str(user.root / "runs" / row["id"])} if "dir" in row else {}
        assert {field: rows[row["id"]][field] for field in row} == pytest.approx(row | moved)


def test_they_open(user, cli):
    assert "held out" in cli("logs", STOPPED).stdout
    cli("report", "--html", "report.html")
    assert FINISHED in (user.cwd / "report.html").read_text()
    (run,) = batchyard.find_runs(FINISHED)
    assert (run.spec.peft.r, run.metrics["steps"], len(run.history)) == (2, 4, 4)


def test_the_same_commands_plan_new_runs_and_no_key_brings_back_the_old_split(dry_run, planned):
    plans = [row for command in EXPECTED["commands"] for row in dry_run(*command.split(), "format_version=1")]
    assert len(plans) == 3 and not {row["id"] for row in plans} & {STOPPED, FINISHED, SCORED}
    assert {spec["format_version"] for spec in planned(*EXPECTED["commands"][1].split(), "format_version=1")} == {2}


@pytest.mark.slow
def test_the_stopped_run_resumes_with_the_losses_of_an_unbroken_one(user, cli):
    as_if_never_moved(user)
    run = user.root / "runs" / STOPPED
    before = (run / "metrics.jsonl").read_text()
    # Its examples must come from the files again.
    shutil.rmtree(user.root / "cache")
    stored = (run / "spec.yaml").read_text()
    cli("resume", STOPPED)
    assert (run / "attempts/1/spec.yaml").read_text() == stored
    assert "format_version: 1" in (run / "spec.yaml").read_text()
    # The rows hold their steps' times, so these were not run again.
    assert before and (run / "metrics.jsonl").read_text().startswith(before)
    assert losses(run) == pytest.approx(EXPECTED["losses"], abs=1e-4)


@pytest.mark.slow
def test_the_stored_adapter_translates_as_it_did(user, run_here):
    as_if_never_moved(user)
    again = run_here("experiment=mt-eval", f"model.name={FINISHED}", "generation.max_new_tokens=8", "fresh=true")
    assert again.name != SCORED
    assert (again / "predictions.jsonl").read_text() == (user.root / "runs" / SCORED / "predictions.jsonl").read_text()


def test_the_function_that_another_hydra_apps_runs_name_is_still_there():
    """They have no action's file to take today's name from."""
    assert callable(import_function("batchyard.launch.hydra_action:run"))

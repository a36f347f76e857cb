"""A shell line is completed only if it did its work, once, and where it was submitted."""

import shutil
import signal
import subprocess

import pytest

from batchyard.hpc_tech import drivers
from batchyard.launch.job import worker
from batchyard.launch.shell.pipes import with_strict_pipes
from batchyard.runs import orphans
from batchyard.spec.errors import RunError
from batchyard.spec.spec import PlannedSpec

from support.user import processes_of, read_json, wait_until

pytestmark = pytest.mark.slow

STATUSES = {
    "sh -c 'exit 3' | tee log": 3,
    "sh -c 'exit 75' 2>&1 | tee log | cat": 75,
    "(false | tee log) && exit 0": 1,
    "sh -c 'exit 3' | head -1": 3,
    "x=$(yes | head -1) && sh -c 'exit 3' | tee log && exit 0": 3,
    "false | tee log || true": 0,
    "seq 1000000 | head -1": 0,
    "seq 1000000 | head -1 && exit 4": 4,
    "set -eu; seq 1000000 | head -2 | tee log; exit 4": 4,
    "seq 1000000 | grep -q 5 && exit 4": 4,
    "seq 1000000 | sh -c 'read line'": 0,
    "seq 1000000 | sh -c 'read line' && exit 4": 141,
    "if echo a | grep -q b; then exit 4; fi": 0,
    "set +o pipefail; yes | head -1; false | cat # as plain bash": 0,
    "sh -c 'kill -PIPE $$'; exit $? # |": 141,
    "cat <<END | wc -l\none": 0,
}


def test_a_pipe_fails_with_any_of_its_programs_but_not_for_a_reader_that_has_enough(tmp_path):
    def status(line):
        command = ["bash", "--norc", "-c", with_strict_pipes(line)]
        return subprocess.run(command, cwd=tmp_path, capture_output=True).returncode

    assert {line: status(line) for line in STATUSES} == STATUSES


@pytest.mark.parametrize(
    ("line", "kind"),
    [
        ("false | tee log", "error"),
        ("sh -c \"trap 'exit 0' USR2; kill -URG $PPID; while :; do sleep 0.05; done\"", "stopped"),
        ("sh -c \"trap 'exit 75' USR2; kill -URG $PPID; while :; do sleep 0.05; done\" | tee log", "stopped"),
        ("kill -URG $PPID; sleep 0.2", "done"),
    ],
)
def test_how_a_line_ends(cli, user, line, kind):
    cli("action=command", f"command.line={line}", status=int(kind != "done"))
    (outcome,) = user.root.glob("runs/*/attempts/1/outcome.json")
    assert read_json(outcome)["kind"] == kind


def test_what_is_missing_is_refused_before_the_queue(cli, user):
    user.write("sub/there.py", "")
    refused = {
        "python -u absent.py --lr 1 2>&1 | tee log": "absent.py does not exist",
        "cd sub && A=1 ./absent.sh": "sub/absent.sh does not exist",
        "echo start; torchrun --nproc-per-node 2 absent.py": "absent.py does not exist",
        "python sub/there.py | absent-program": "no program is called absent-program",
    }
    for line, said in refused.items():
        assert said in cli("action=command", f"command.line={line}", "dry_run=true", status=2).stderr
    for line in (
        "cd sub; python there.py && ./made-by-it",
        "echo pass >new.py; python new.py",
        "python -m absent; python $SCRIPT",
        "absent-program || true",
        "own() { true; }; own",
        "PATH=bin absent-program",
        "for a in b; do true; done",
    ):
        cli("action=command", f"command.line={line}", "dry_run=true")


def test_resume_runs_a_line_where_it_was_submitted(cli, user, monkeypatch):
    monkeypatch.chdir(project := user.write("project/go.sh", "touch ran-here; exit 1").parent)
    cli("action=command", "command.line=sh go.sh", status=1)
    monkeypatch.chdir(user.cwd)
    for folder in (project, shutil.copytree(project, user.cwd / "copy")):
        (folder / "ran-here").unlink()
        assert f"--root {folder}/outputs" in cli("resume", "command", "--root", folder / "outputs", status=1).stdout
        assert (folder / "ran-here").exists()
    (project / "outputs").rename(user.cwd / "runs-alone")
    shutil.rmtree(project)
    assert f"{project}, which is gone" in cli("resume", "command", "--root", "runs-alone", status=2).stderr


def test_a_killed_runs_line_does_not_live_on(cli, user):
    process = user.start("action=command", "command.line=[ -e ready ] && exit; (sleep 60 &); touch ready; sleep 60")
    wait_until((user.cwd / "ready").exists)
    (run,) = user.root.glob("runs/*")
    assert len(processes_of(run)) >= 2
    process.kill()
    process.communicate()
    wait_until(lambda: not processes_of(run), 20, "the line to end")
    # As if its guard had been killed too.
    with subprocess.Popen(["sleep", "20"], env=user.env | {orphans.ATTEMPT_VARIABLE: f"{run}/attempts/1"}) as left:
        cli("resume", run.name)
        assert left.poll() == -signal.SIGKILL


def test_a_job_without_a_driver_for_its_gpus_fails_before_its_action(planned, monkeypatch):
    (tree,) = planned("action=command", "command.line=true", "cluster=slurm", "resources.gpus_per_node=1")
    monkeypatch.setattr(drivers.Path, "exists", lambda path: False)
    monkeypatch.setattr(drivers.Path, "glob", lambda path, pattern: iter(()))
    with pytest.raises(RunError, match="has no driver"):
        worker._run_action(PlannedSpec.model_validate(tree), None)

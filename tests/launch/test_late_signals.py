"""Slurm signals a job's processes one by one, so a rank may see what the end of its job does before it is told."""

import json
import os
import signal
import time
import types

import pytest

from batchyard.launch.job import policy
from batchyard.runs import context as contexts
from batchyard.runs.folder import Run
from batchyard.spec.storage import load_spec

pytestmark = pytest.mark.slow

CHILD = "import subprocess\ndef run(spec, context):\n    context.should_stop()\n"
CHILD += "    subprocess.run('kill $$', shell=True, check=True)"
ENGINE = """
import os
from batchyard.runs.programs import Program
def run(spec, context):
    context.should_stop()
    with Program("the engine", ["sh", "-c", "kill $$"], os.environ) as program:
        while program.status() is None:
            pass
        raise program.failure()
"""


@pytest.fixture
def end_of(cli, monkeypatch):
    """The state of a run in a job, whose signal comes only once its rank has begun to wait for one."""

    def run(*words, late_signal):
        monkeypatch.setenv("SLURM_JOB_ID", "1")
        deliver = types.SimpleNamespace(
            **vars(time) | {"sleep": lambda _: late_signal and os.kill(os.getpid(), late_signal)}
        )
        monkeypatch.setattr(contexts, "time", deliver)
        return json.loads(cli(*words, "fresh=true", "--json", status=1).stdout)[0]["state"]

    return run


@pytest.mark.parametrize(
    ("name", "source"), [("killed_child", CHILD), ("killed_engine", ENGINE)], ids=["own", "engine"]
)
def test_a_dead_child_is_an_error_unless_an_order_to_end_follows(user, end_of, name, source):
    action = user.own_action(source, name)
    assert end_of(action, late_signal=signal.SIGTERM) == "interrupted"
    assert end_of(action, late_signal=signal.SIGINT) == "interrupted"
    # The time limit's warning kills no child.
    assert end_of(action, late_signal=signal.SIGUSR2) == "failed"
    assert end_of(action, late_signal=None) == "failed"


@pytest.mark.parametrize("line", ["kill $$", "exit 143", "exit 1", "exit 75", "exit 0"])
def test_a_shell_line_that_was_signalled_first_has_neither_failed_nor_completed(end_of, line):
    assert end_of("action=command", f"command.line={line}", late_signal=signal.SIGTERM) == "interrupted"


def test_an_error_after_the_first_node_died_is_retried(user, cli):
    cli("action=command", "command.line=false", status=1)
    run = Run(next((user.root / "runs").iterdir()))
    attempt, spec = run.attempt(1), load_spec(run.spec_file)
    assert policy.conclude(attempt, spec).kind == "error"
    # As the next job finds it.
    attempt.write("started", attempt.read("started") | {"allocation": 1.0})
    assert policy.conclude(attempt, spec).kind == "fault"

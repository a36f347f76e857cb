"""What a rank's forked children inherit, and how often the supervisor looks at ranks that do not connect."""

import types

import pytest

from batchyard.launch.job import connection
from batchyard.runs.roll_call import Mark, Stage
from batchyard.spec.spec import PlannedSpec

FORKING = """
import multiprocessing, signal, time
def run(spec, context):
    context.should_stop()
    for _ in range(5):
        (child := multiprocessing.get_context("fork").Process(target=time.sleep, args=[3])).start()
        child.terminate()
        child.join()
        assert child.exitcode == -signal.SIGTERM
    assert signal.SIGTERM not in signal.pthread_sigmask(signal.SIG_BLOCK, [])
"""


@pytest.mark.slow
def test_an_action_can_terminate_what_it_has_just_forked(user, cli):
    cli(user.own_action(FORKING, "forking"))


def test_ranks_that_do_not_connect_are_seldom_listed_and_a_late_failure_is_still_found(planned, monkeypatch):
    (spec,) = planned("action=command", "command.line=true", "resources.ranks_per_node=2", "recovery.connect_limit=2m")
    now, looks = 0, []

    def marks():
        looks.append(now)
        return {0: Mark(Stage.STARTED if now < 3600 else Stage.CONNECTING, ""), 1: Mark(Stage.STARTED, "")}

    monkeypatch.setattr(connection, "time", types.SimpleNamespace(monotonic=lambda: now))
    watch = connection.ConnectionWatch(types.SimpleNamespace(marks=marks), PlannedSpec(**spec), on_slurm=False)
    while not (fault := watch.fault()) and now < 4000:
        now += 1
    assert sum(look < 3600 for look in looks) < 120
    assert 3600 + 120 <= now <= 3600 + 180
    assert fault.reason.startswith("rank 1 did not begin to connect within 2m")

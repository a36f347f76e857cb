import os
import pty
import re
import select
import shutil
import signal
import subprocess
import sys
import termios

import psutil
import pytest
import yaml

from support.user import all_logs, attempts, processes_of, read_json, result, wait_until

pytestmark = pytest.mark.slow
SLEEP = ("action=command", "command.line=touch $BATCHYARD_ATTEMPT/ready-$RANK; sleep 300")
TWO = "resources.ranks_per_node=2"


def only_run(user):
    return wait_until(lambda: next((user.root / "runs").glob("[a-z]*"), None))


def wait_until_ready(run, ranks=1):
    wait_until(lambda: len(list(run.glob("attempts/1/ready-*"))) == ranks)


def test_one_rank_runs_in_the_calling_process_and_breakpoint_works(user):
    action = user.own_action(
        "import os\ndef run(spec, context):\n    x = 41\n    breakpoint()\n    return {'pid': os.getpid()}"
    )
    process = user.start(action, stdin=subprocess.PIPE)
    assert "(Pdb) 42" in process.communicate("p x + 1\nc\n")[0]
    assert result(only_run(user)) == {"pid": process.pid}


def test_run_folder(user):
    run = user.submit("action=command", "command.line=echo rank $RANK of $WORLD_SIZE", TWO)
    assert yaml.safe_load((run / "spec.yaml").read_text())["format_version"] == 2
    assert user.run("logs").stdout == "rank 0 of 2\n"
    assert user.run("logs", run.name, "--rank", "1").stdout == "rank 1 of 2\n"
    assert read_json(run / "attempts/1/started.json")["versions"]["torch"]
    assert (
        user.root / "code" / read_json(run / "attempts/1/claim.json")["code"] / "batchyard/training/action.py"
    ).is_file()
    assert {"id", "state", "job_id", "dir", "step", "reason"} <= user.status(run).keys()


def test_json_stands_alone_and_status_survives_damaged_records(user):
    run = user.submit(
        user.own_action("import os\ndef run(spec, context): os.system('echo child'); return {'x': float('nan')}")
    )
    assert result(run) == {"x": "NaN"}
    outcome = run / "attempts/1/outcome.json"
    outcome.write_text(outcome.read_text().replace("{", '{"added_by_a_later_version": 1, '))
    assert "child" in user.run("logs").stdout
    for name, text in {"result.json": "", "attempts/1/claim.json": "{}", "../notes.txt": ""}.items():
        (run / name).write_text(text)
    assert [(row["id"], row["state"]) for row in user.json("status")] == [(run.name, "interrupted")]


def test_an_ascii_terminal_loses_nothing(user):
    user.env["PYTHONIOENCODING"] = "ascii"
    assert "\\u010d" in user.run("action=command", "command.line=echo č", TWO).stdout
    assert (only_run(user) / "attempts/1/rank-1.log").read_text() == "č\n"


LEAKY = """
import os, sys
def run(spec, context):
    token = os.environ["HF_TOKEN"]
    os.system("echo child $HF_TOKEN; echo complaint $HF_TOKEN >&2")
    sys.stdout.write("split " + token[:9]), sys.stdout.write(token[9:] + "\\n")
    raise ValueError("x" * 275 + token)
"""


@pytest.mark.parametrize("words", [(), ("wait=false",)])
def test_the_log_has_all_output_and_no_secret(user, words):
    token = user.env["HF_TOKEN"] = f"hf_{os.urandom(17).hex()}"
    done = user.run(user.own_action(LEAKY), *words, status=None)
    run = only_run(user)
    assert user.wait(run)["reason"].endswith("x$HF_TOKEN")
    for said in ("child $HF_TOKEN", "complaint $HF_TOKEN", "split $HF_TOKEN"):
        assert (run / "attempts/1/rank-0.log").read_text().count(said) == 1
        assert (done.stdout + done.stderr).count(said) == (not words)
    assert [path for path in run.rglob("*") if path.is_file() and token[:12].encode() in path.read_bytes()] == []


def test_a_secret_that_is_printed_at_exit_is_hidden_too(user):
    user.env["HF_TOKEN"] = f"hf_{os.urandom(17).hex()}"
    source = "import atexit, os\ndef run(spec, context): atexit.register(print, os.environ['HF_TOKEN'])"
    assert (user.submit(user.own_action(source), TWO) / "attempts/1/rank-1.log").read_text() == "$HF_TOKEN\n"


def test_a_stop_that_python_swallows_comes_again(user):
    source = "import os, time\nclass Thing:\n    def __del__(self): os.kill(os.getpid(), 15); time.sleep(9)\n"
    source += "def run(spec, context): Thing(); time.sleep(300)"
    assert "Exception ignored" in user.run(user.own_action(source), status=1).stderr
    assert user.status(only_run(user))["state"] == "interrupted"


def test_a_rank_that_is_stopped_while_starting_takes_its_peers_along(user):
    source = "import os, signal, time\ndef run(spec, context):\n"
    source += (
        "    signal.signal(15, signal.SIG_IGN) if context.rank == 0 else os.kill(os.getpid(), 15)\n    time.sleep(300)"
    )
    assert user.json(user.own_action(source), TWO, status=1)[0]["state"] == "interrupted"


def test_suggested_commands_name_the_python_that_is_not_on_the_path(user):
    user.env["PATH"] = os.defpath
    assert f"{sys.executable} {user.main} resume" in user.run("action=command", "command.line=false", status=1).stdout


def test_equal_run_is_skipped_and_other_code_is_mentioned(user):
    action = user.own_action("def run(spec, context): return {'version': 1}")
    run = user.submit(action)
    assert "The code has changed" not in user.run(action).stdout
    user.write("unused.py", "")
    assert "The code has changed since. To run anew beside an earlier run, add fresh=true" in user.run(action).stdout
    user.own_action("def run(spec, context): return {'version': 22}")
    assert result(user.submit(action)) == {"version": 22}
    assert result(run) == {"version": 1}


def test_exception_on_one_rank_ends_all(user):
    action = user.own_action(
        "import time\ndef run(spec, context):\n    time.sleep(9999) if context.rank == 0 else {}['key']"
    )
    assert "failed: rank 1: KeyError: 'key'" in user.run(action, TWO, status=1).stdout
    assert "Traceback" in user.run("logs").stdout
    assert not processes_of(only_run(user))


@pytest.mark.parametrize(
    ("statement", "starts", "said"),
    [
        ("bytearray(1 << 60)", 1, "out of memory. Try a smaller trainer.per_device_train_batch_size"),
        ("raise SystemExit(3)", 1, "SystemExit: 3"),
        ("os._exit(3)", 1, "exited with exit code 3"),
        ("os.kill(os.getpid(), 9)", 2, "its process died (Killed); gave up after 1 retries"),
        ("raise RuntimeError('NCCL error: remote process exited')", 2, "communication or device error"),
    ],
)
def test_only_machine_faults_are_retried(user, statement, starts, said):
    action = user.own_action(f"import os\ndef run(spec, context): {statement}")
    run = user.submit(action, "wait=false", "recovery.max_retries=1")
    status = user.wait(run)
    assert (status["state"], len(attempts(run))) == ("failed", starts)
    assert said in status["reason"]


def test_a_slow_start_or_save_is_no_hang_and_a_silent_step_is(user):
    source = """
import time
def run(spec, context):
    context.begin("starting")
    time.sleep(2.5 * (context.rank == 0))
    context.step_done(1, 3)
    with context.busy("saving"):
        time.sleep(2.5 * (context.rank == 0))
    context.step_done(2, 3)
    time.sleep(300)
"""
    run = user.submit(user.own_action(source), TWO, "recovery.hang_after=1s", "recovery.max_retries=0", status=1)
    assert re.search(r"it hung: nothing for \S+ \(after step 2\)", user.status(run)["reason"])
    for rank in (0, 1):
        assert 'mine_action.py", line 10 in run' in (run / f"attempts/1/rank-{rank}.log").read_text()


def test_sweep_goes_on_past_a_failed_point(user):
    done = user.run("action=command", "command.line=exit $N", "env.N=0,3,00", status=1)
    sweep = done.stdout.split()[1]
    assert {row["point"]: row["state"] for row in user.json("status", sweep)} == {
        "env.N=0": "completed",
        "env.N=3": "failed",
        "env.N=00": "completed",
    }


def test_a_sweep_that_is_typed_again_keeps_its_id(user):
    words = ("action=command", "command.line=true", "env.N=1,2")
    sweep = user.run(*words).stdout.split()[1]
    assert f"report {sweep} --html" in user.run(*words).stdout


def test_a_follow_up_is_dropped_when_its_run_fails(user, tiny_model):
    action = user.own_action("def run(spec, context): 1 / 0", extra="reads: [model]")
    rows = user.json(action, f"model.name={tiny_model}", "then=mt-eval", status=1)
    assert [row["state"] for row in rows] == ["failed", "cancelled"]


@pytest.mark.parametrize("words", [("wait=false",), ("wait=false", TWO), ()])
def test_cancel(user, words):
    process = user.start(*SLEEP, *words)
    run = only_run(user)
    wait_until_ready(run, ranks=1 + (TWO in words))
    assert user.status(run)["state"] == "running"
    assert user.json("cancel", run.name)[0]["state"] == "cancelled"
    process.communicate()
    assert process.returncode == (0 if words else 1)
    wait_until(lambda: not processes_of(run), 10, "every process to end")


def test_a_run_that_was_killed_outright_is_interrupted_and_leaves_no_rank(user):
    run = user.submit(*SLEEP, TWO, "wait=false")
    wait_until_ready(run, ranks=2)
    psutil.Process(read_json(run / "attempts/1/job.json")["process"]["pid"]).kill()
    wait_until(lambda: not processes_of(run), 10, "every process to end")
    status = user.status(run)
    assert (status["state"], status["reason"]) == ("interrupted", "its process was killed")


@pytest.mark.parametrize("words", [(), (TWO,)])
def test_second_ctrl_c_stops_at_once(user, words):
    source = "import time\ndef run(spec, context):\n    context.should_stop()\n"
    source += "    (context.attempt.dir / f'ready-{context.rank}').touch()\n    time.sleep(300)"
    process = user.start(user.own_action(source), *words, start_new_session=True)
    run = only_run(user)
    wait_until_ready(run, ranks=1 + len(words))
    os.killpg(process.pid, signal.SIGINT)
    wait_until(lambda: "Press Ctrl-C again" in process.stderr.readline())
    if words:
        # Two signals that are both on their way count as one.
        wait_until((run / "attempts/1/stop.json").exists)
    assert process.poll() is None
    os.killpg(process.pid, signal.SIGINT)
    assert "Go on with" in process.communicate(timeout=20)[0]
    assert user.status(run)["state"] == "interrupted", all_logs(run)


@pytest.mark.parametrize("words", [(), (TWO,)])
def test_a_terminal_gets_a_progress_bar_and_the_log_does_not(user, words):
    source = "import os, time\ndef run(spec, context):\n    context.step_done(3, 4)\n"
    source += "    while not os.path.exists('seen'): time.sleep(0.05)"
    reader, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 100))
    process, shown = user.start(user.own_action(source), *words, stderr=terminal), b""
    while b"\rstep 3/4  75%|" not in shown:
        assert select.select([reader], [], [], 60)[0], shown
        shown += os.read(reader, 1 << 16)
    user.write("seen", "")
    process.communicate()
    assert process.returncode == 0
    assert b"\r" not in (only_run(user) / "attempts/1/rank-0.log").read_bytes()


def test_resume_refuses_what_would_change_the_result(user):
    run = user.submit("action=command", "command.line=test -e fixed", status=1)
    assert "trainer.seed: would change the result" in user.run("resume", run.name, "trainer.seed=1", status=2).stderr
    user.write("fixed", "")
    assert user.submit("resume", run.name, TWO) == run
    assert (run / "attempts/2/rank-1.json").exists()


CHECKPOINTS = """
from batchyard.runs.checkpoints import Checkpoints
def run(spec, context):
    checkpoints = Checkpoints(context, keep=3)
    for step in (1, 2, 3, 4):
        (checkpoints.staging_dir / f"checkpoint-{step}").mkdir(parents=True)
        (checkpoints.staging_dir / f"checkpoint-{step}/weights").write_text("1234")
        checkpoints.commit(step, checkpoints.context.peers)
    assert spec.params["ends"]
"""


def test_clean_shows_first_and_keeps_the_last_good_checkpoint(user):
    done, failed = (
        user.root / "runs" / row["id"] for row in user.json(user.own_action(CHECKPOINTS), "params.ends=1,0", status=1)
    )
    (failed / "checkpoints/checkpoint-4/weights").write_text("1235")
    listed = {row["path"] for row in user.json("clean")}
    assert listed == {
        *(str(done / f"checkpoints/checkpoint-{step}") for step in (2, 3)),
        str(failed / "checkpoints/checkpoint-2"),
    }
    assert (done / "checkpoints/checkpoint-2").exists()
    user.run("clean", "--yes")
    # It saved no model, so this is the only copy of its weights.
    assert [path.name for path in done.glob("checkpoints/*")] == ["checkpoint-4"]
    assert {path.name for path in failed.glob("checkpoints/checkpoint-*")} == {"checkpoint-3", "checkpoint-4"}


def test_tab_completion_in_bash(user):
    shutil.copy(user.main, user.cwd)
    script = """
    eval "$(python main.py -sc install=bash)"
    for line in 'experiment=mt-t' 'trainer.learn' 'stat'; do
        COMP_LINE="python main.py $line" COMP_CWORD=2 hydra_bash_completion; echo "${COMPREPLY[*]}"
    done
    """
    done = subprocess.run(
        ["bash", "-c", script], cwd=user.cwd, env=user.env, capture_output=True, text=True, check=True
    )
    assert done.stdout.splitlines() == ["experiment=mt-train", "trainer.learning_rate=", "status"]

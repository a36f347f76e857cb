import json
import re
import resource
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

import batchyard
from batchyard.cli.commands.status import affordable_pause
from batchyard.console.tables import number_format, print_table, settings_column, text_width
from batchyard.launch.control.status_table import status_text
from batchyard.launch.status import Status
from batchyard.runs.folder import Root

from support import toys
from support.records import write_run
from support.user import read_json, wait_until

ECHO = ("action=command", "command.line=true")
KEYS = (
    "trainer.learning_rate=1e-4,3e-5",
    "trainer.global_batch_size=32,128",
    "trainer.lr_scheduler_type=linear,cosine",
)
# It reports ten of 110 steps, a twentieth of a second apart, and then stands still while `hold` exists.
STEPPING = """
import os, time

def run(spec, context):
    for step in range(1, 11):
        time.sleep(0.05)
        context.log(step, loss=5 / step)
        context.step_done(step, 110)
    context.flush()
    while os.path.exists("hold"):
        context.stop_if_asked()
        time.sleep(0.05)
"""


def widest(text):
    return max(map(text_width, text.splitlines()))


def sweep_of_three_keys(tmp_path, **fields):
    points = [
        f"trainer.learning_rate={rate} trainer.global_batch_size={size} trainer.lr_scheduler_type={kind}"
        for rate in (0.0001, 3e-05)
        for size in (32, 128)
        for kind in ("linear", "cosine_with_min_lr")
    ]
    rows = [Status(Root(tmp_path).run(f"mt-train-{n:010x}"), "running", f"12345678_{n}", 1200) for n in range(8)]
    for row, point in zip(rows, points, strict=True):
        vars(row).update({"point": point, "total": 25000, "loss": 2.5, "seconds_left": 11400} | fields)
    return rows


@pytest.mark.parametrize("name", [None, "final-hr", "第二次实验" * 8])
def test_status_of_a_sweep_over_three_keys_fits_100_columns(tmp_path, name):
    rows = sweep_of_three_keys(tmp_path, name=name)
    rows[0].become("failed", "the loss is nan at step 1200. " * 6)
    rows[1].loss, rows[1].warnings = 64348.2, ["the loss has risen " * 9]
    rows[2].state, rows[2].seconds_left, rows[2].expected_start = "pending", None, time.time() + 86400
    text = status_text(rows, 100)
    assert widest(text) <= 100 < widest(status_text(rows, 1000))
    assert all(
        word in text for word in ("1200/25000", "3 h 10 min left", "starts ", "3e-5", "1e-4", "64,348.20", "2.50")
    )
    assert " ".join(text.split()).count("the loss is nan at step 1200.") == 6


def test_keys_that_find_no_room_stand_in_a_second_block(tmp_path):
    text = status_text(sweep_of_three_keys(tmp_path, name="final-hr"), 70)
    assert widest(text) <= 70
    assert text.startswith("final-hr:\n") and text.count("0000000007") == 2 and text.count("linear") == 4


def test_report_of_a_sweep_over_three_keys_fits_100_columns(user, cli, planned, monkeypatch, tiny_model):
    specs = planned("experiment=mt-train", f"model.name={tiny_model}", *KEYS, "name=final-hr")
    for number, spec in enumerate(specs):
        figures = {"loss": 0.7 + 2 * number, "eval_loss": 9.5 + number, "tokens_per_second": 950.0 + 20 * number}
        figures |= {"step_time_ms": 800.0, "peak_memory_gib": 61.2, "mfu": 0.4, "tflops_per_gpu": 120.0}
        write_run(user, f"mt-train{number}", spec, figures, failure="it went wrong. " * 20 * (number == 7))
    monkeypatch.setenv("COLUMNS", "100")
    text = cli("report").stdout
    assert widest(text) <= 100
    assert text.startswith("name ")
    assert {"0.70", "12.70", "950", "1,010", "3e-5", "1e-4"} <= set(text.split())
    assert {row["trainer.learning_rate"] for row in json.loads(cli("report", "--json").stdout)} == {1e-4, 3e-5}


@given(st.lists(st.floats(1e-3, 1e9), min_size=1, max_size=8))
def test_a_column_has_one_format_and_keeps_two_digits_of_each_number(values):
    texts = [format(value, number_format(values)) for value in values]
    assert len({len(text.partition(".")[2]) for text in texts}) == 1
    assert [float(text.replace(",", "")) for text in texts] == pytest.approx(values, rel=0.051)


@pytest.mark.parametrize(
    ("cells", "shown"),
    [
        (["0.0001", "2.5e-05", ""], ["1.0e-4", "2.5e-5", ""]),
        (["0.1", "0.25", "1"], ["0.10", "0.25", "1.00"]),
        (["0", "1e-05"], ["0e+0", "1e-5"]),
        (["1.1", "1.10"], ["1.1", "1.10"]),
        (["007", "8"], ["007", "8"]),
    ],
)
def test_swept_numbers_get_one_format_and_keep_their_value(cells, shown):
    assert settings_column("key", cells).cells == shown


def test_a_name_is_outside_the_id_can_change_and_finds_its_runs(cli, run_here):
    def rows(*words):
        return {(row["id"], row["name"]) for row in json.loads(cli("status", *words, "--json").stdout)}

    run, other = run_here(*ECHO), run_here("action=command", "command.line=: other")
    assert re.search(r"completed.* : other$", cli("status").stdout, re.M)
    assert run_here(*ECHO, "name=first") == run_here(*ECHO) == run
    assert rows("first") == {(run.name, "first")}
    cli("rename", "first", "završni hr")
    assert cli("status", "završni hr").stdout.splitlines()[1].startswith("završni hr ")
    assert cli("report", "završni hr").stdout.splitlines()[1].startswith("završni hr ")
    assert "završni hr" in cli("status", "završni h", status=2).stderr
    assert "No run" in cli("status", "first", status=2).stderr
    cli("rename", other.name, "završni hr")
    assert len(rows("završni hr")) == len(rows(run.name, other.name)) == 2
    for bad in ("12", "a=b", "a@3", " ", other.name):
        cli("rename", run.name, bad, status=2)
        assert "final-hr" in cli(*ECHO, f"name='{bad}'", status=2).stderr
    assert re.search(rf"^  završni hr  {run.name}  already completed", cli(*ECHO).stdout, re.M)
    for like_a_path in ("outputs", "en/hr", "v1.out"):
        cli("rename", run.name, like_a_path)
        assert run.name in cli("report", like_a_path, "--json").stdout


def test_a_table_leaves_out_an_empty_column_and_aligns_numbers(capsys):
    print_table([(None, "a", "9.5 MB", "x"), ("", "b", "1,000.0 MB", "y")], ("NAME", "ID", "SIZE", "WHY"))
    assert capsys.readouterr().out == "ID        SIZE  WHY\na       9.5 MB  x\nb   1,000.0 MB  y\n"


def test_report_gives_a_lone_runs_name_and_what_best_chose(user, cli, planned):
    (spec,) = planned(*ECHO)
    a, b, test = (write_run(user, name, spec, {"eval_loss": loss}) for name, loss in (("a", 2), ("b", 1), ("test", 0)))
    user.write(test.dir / "choice.json", json.dumps({"metric": "eval_loss", "candidates": {a.id: {}, b.id: {}}}))
    test.rename("final-hr")
    (row,) = json.loads(cli("report", "final-hr", "--json").stdout)
    assert (row["name"], row["notes"]) == ("final-hr", [f"it takes {b.id}, the best of 2 by eval_loss"])


def test_a_trackers_run_name_labels_the_run_and_leaves_its_id(dry_run, tiny_model):
    words = ("experiment=mt-train", f"model.name={tiny_model}")
    (plain,), (named,) = dry_run(*words), dry_run(*words, "trainer.run_name=lr-test")
    assert (named["id"], named["name"]) == (plain["id"], "lr-test")


def test_model_name_takes_a_runs_name_only_after_run(user, cli, planned, tiny_model):
    (spec,) = planned("experiment=mt-train", f"model.name={tiny_model}")
    run = write_run(user, "mt-train", spec)
    run.model_dir.symlink_to(tiny_model)
    cli("rename", run.id, "gpt2")
    assert planned("experiment=mt-train", "model.name=run:gpt2")[0]["model"]["name"] == run.id
    assert "no run of this name" in cli("experiment=mt-train", "model.name=run:gpt3", status=2).stderr


def test_a_name_never_means_another_run_whose_id_has_that_word(user, cli, planned, tiny_model):
    (spec,) = planned("experiment=mt-train", f"model.name={tiny_model}")
    older, named = write_run(user, "wiki-pretrain", spec), write_run(user, "other", spec)
    older.model_dir.symlink_to(tiny_model)
    assert "No run, sweep or job is called" in cli("remove", "pretrain", "--yes", status=2).stderr
    named.rename("wiki")
    assert "no run of this name" in cli("experiment=mt-train", "model.name=run:wiki", status=2).stderr
    for run in (older, named):
        user.write(run.validation_file, '{"en": "A red door.", "hr": "Crvena vrata."}\n')
    (test,) = planned("experiment=mt-eval", f"model.name={tiny_model}", "data.path=run:wiki")
    assert test["data"]["path"] == f"run:{named.id}"


@pytest.mark.slow
def test_a_pipeline_and_its_steps_are_found_by_name(user):
    user.run(toys.write_pipeline(user, tune={}, test={"takes": "from:tune"}))
    user.run(toys.write_pipeline(user, tune={"loss": 2}, test={"takes": "from:tune"}))
    user.run("rename", "chain", "news")
    latest = user.json("status", "news")
    assert [row["name"] for row in latest] == ["tune", "test"]
    assert user.json("status", "tune") == latest[:1]
    assert user.json("status", "chain") != latest


@pytest.mark.slow
def test_a_pipelines_names_outlast_resuming_and_removing_one_run(user):
    pipeline = (toys.write_pipeline(user, tune={}, other={}), "pipeline.tune.params.loss=1,2")
    user.write("fail-2", "")
    user.run(*pipeline, status=1)
    (user.cwd / "fail-2").unlink()
    (failed,) = user.json("status", "--state=failed")
    user.run("resume", failed["id"])
    assert len(user.json("status", "tune")) == 2
    user.run(*pipeline, "name=second")
    user.run("remove", failed["id"], "--yes")
    user.run("rename", "second", "third")
    assert sorted(row["name"] for row in user.json("status", "third")) == ["other", "tune"]


@pytest.mark.slow
def test_status_follows_a_run_to_its_end(user):
    user.write("hold", "")
    run = user.submit(user.own_action(STEPPING), "wait=false")
    wait_until(lambda: (progress := read_json(run / "attempts/1/progress.json")).get("step") == 10 and progress)
    row = user.status(run)
    assert (row["step"], row["total"], row["loss"]) == (10, 110, 0.5)
    pace = read_json(run / "attempts/1/progress.json")["mean_step_seconds"]
    assert pace >= 0.05 and row["seconds_left"] == round(100 * pace)
    assert user.json("status", "--state=pending,failed") == []
    watcher = user.start("status", "--watch", "--state", "running")
    assert re.search(r"running .* 10/110 +0\.5000 .* left", watcher.stdout.readline() + watcher.stdout.readline())
    (user.cwd / "hold").unlink()
    assert watcher.communicate(timeout=60)[0].endswith("No run is running.\n")


@pytest.mark.parametrize("cost", [0.005, 0.3, 5])
def test_watching_for_a_month_stays_within_a_login_nodes_cpu_limit(cost):
    assert resource.getrlimit(resource.RLIMIT_CPU)[0] == resource.RLIM_INFINITY
    used = clock = 0
    while clock < 30 * 86400:
        used += cost
        clock += max(30, affordable_pause(cost, used))
    assert used < 300
    assert affordable_pause(cost, 1) < 400 * cost


def test_several_runs_are_cancelled_and_resumed_and_a_pending_one_has_its_start(member, cluster):
    cluster.call("sbatch", "--nodes=4", "--exclusive", "--time=90", "--output=/dev/null", "--wrap=sleep 300")
    words = (*ECHO, "cluster=slurm")
    member.run(*words, "env.N=1,2", "name=two")
    one = member.submit(*words, "env.N=3")
    start = wait_until(lambda: member.status(one)["expected_start"], 60)
    assert time.mktime(time.strptime(start[:19], "%Y-%m-%dT%H:%M:%S")) == pytest.approx(time.time() + 5400, abs=200)
    assert f"starts {start[11:16]}" in member.run("status").stdout
    assert [row["state"] for row in member.json("cancel", "two", one.name)] == ["cancelled"] * 3
    resumed = member.json("resume", "two", one.name, "resources.time=7m")
    assert [(row["state"], row["name"]) for row in resumed] == [("pending", "two")] * 2 + [("pending", None)]
    assert cluster.call("squeue", "--noheader", "--array", "--states=PENDING", "--format=%l").split() == ["7:00"] * 3


def test_a_dry_run_shows_one_script_and_what_differs(cli):
    text = cli(*ECHO, "cluster=leonardo", "cluster.account=x", "resources.nodes=1,2,4", "dry_run=true").stdout
    assert text.count("#!/bin/bash") == 1
    assert re.findall(r"#SBATCH --nodes=(\d)", text) == ["1", "2", "4"]
    assert re.findall(r"--ntasks=(\d+)", text) == ["4", "8", "16"]


def test_version(cli, capsys):
    with pytest.raises(SystemExit) as ended:
        cli("--version")
    assert (ended.value.code, capsys.readouterr().out) == (0, f"batchyard {batchyard.__version__}\n")

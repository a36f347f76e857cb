import csv
import json
import math
import subprocess
import sys

import pytest
from markdown_it import MarkdownIt

from batchyard.report.entries import read_run
from batchyard.report.figures import scaling_plots
from batchyard.report.plots import Styles
from batchyard.report.tables import tabulate
from batchyard.runs import files
from batchyard.runs.folder import Run
from batchyard.runs.outcome import Outcome

from support.records import START, write_run
from support.user import REPO, SHARED_DATA

ANY = ("action=command", "command.line=true")
LEONARDO = (*ANY, "cluster=leonardo", "cluster.account=a")
HOSTILE = [
    "=1+1",
    "+1",
    "-1",
    "@SUM(A1)",
    " =1",
    "\t=1",
    "<b>x</b> | *y* [z](u) `c` &amp; ~~s~~ _e_",
    "a\x1b[2Jb",
    "č\nć",
]


@pytest.fixture
def report(cli):
    def rows(*words):
        def refuse(constant):
            raise AssertionError(f"{constant} is not JSON")

        return {
            row["id"].removesuffix("-0123456789"): row
            for row in json.loads(cli("report", *words, "--json").stdout, parse_constant=refuse)
        }

    return rows


def steps(*times_ms, first=1):
    return [
        {"step": first + n, "loss": 1 / (first + n), "tokens": 1000, "tflop": 80, "step_time_ms": ms}
        for n, ms in enumerate(times_ms)
    ]


def test_columns_are_the_keys_that_differ(user, planned, report, cli):
    for place, spec in enumerate(planned(*ANY, "deepspeed=zero2,zero3_offload", "peft=none,lora", "trainer.seed=7")):
        write_run(user, f"r{place}", spec, {"own_score": place + 0.5, "id": 9})
    rows = report()
    assert [(row["deepspeed"], row["peft"]) for row in rows.values()] == [
        ("zero2", "none"),
        ("zero2", "lora"),
        ("zero3_offload", "none"),
        ("zero3_offload", "lora"),
    ]
    assert rows["r1"].keys() == {
        "id",
        "deepspeed",
        "peft",
        "state",
        "own_score",
        "metric.id",
        "hours",
        "cost_unit",
        "reason",
        "notes",
    }
    assert cli("report").stdout.split()[:4] == ["id", "deepspeed", "peft", "own_score"]
    assert [key for key in report("r0", "r1")["r0"] if key in ("deepspeed", "peft")] == ["peft"]

    write_run(user, "r4", planned(*ANY, "deepspeed=zero2", "peft=lora", "peft.r=4", "trainer.seed=7", "env.A=1")[0])
    assert [(row["peft.r"], row["env.A"]) for row in report("r0", "r1", "r4").values()] == [
        (None, None),
        (16, None),
        (4, "1"),
    ]


def test_an_evaluation_shows_how_its_model_was_trained_and_its_gain(user, planned, report, cli):
    (spec,) = planned(*ANY)
    spec["action"] |= {"name": "evaluation", "leaves": ["scores"]}
    write_run(user, "base", spec | {"model": {"name": "org/base"}, "data": {}}, {"chrf": 20.0})
    for place, training in enumerate(planned(*ANY, "peft=lora", "trainer.learning_rate=1e-4,3e-4")):
        trained = write_run(user, f"t{place}", training).id
        scores = {"chrf": 21.5 + place, "chrf_baseline": 20.0, "chrf_difference": 1.5 + place, "chrf_p": 0.01}
        write_run(user, f"e{place}", spec | {"model": {"name": trained}, "data": {"path": f"run:{trained}"}}, scores)
    assert [row["trainer.learning_rate"] for row in report("base", "e0", "e1").values()] == [None, 1e-4, 3e-4]
    headings, *_, last = cli("report", "base", "e0", "e1").stdout.splitlines()
    assert set(headings.split()) == {"id", "learning_rate", "model.name", "chrF", "base", "gain", "p"}
    assert last.split()[-4:] == ["22.50", "20.00", "+2.50", "0.010"]
    write_run(user, "small", spec | {"model": {"name": "org/base"}, "data": {}, "peft": {"method": "qlora"}})
    assert [row["model.quantization"] for row in report("base", "small").values()] == [None, "4bit"]


def test_skip_leaves_out_the_first_steps(user, planned, report):
    result = {"tokens_per_second": 1.0, "tflops_per_gpu": 10.0, "mfu": 0.05, "peak_tflops": 200, "loss": 0.25}
    write_run(user, "r", planned(*ANY, "resources.ranks_per_node=2")[0], result, steps=steps(9000, 1000, 100, 300))
    assert report()["r"]["tokens_per_second"] == 1
    expected = {
        "tokens_per_second": 5000,
        "tokens_per_second_per_gpu": 2500,
        "step_time_ms": 200,
        "tflops_per_gpu": 200,
        "mfu": 1,
        "loss": 0.25,
    }
    assert {name: report("--skip", 2)["r"][name] for name in expected} == pytest.approx(expected)
    assert report("--skip", 0)["r"]["step_time_ms"] == 2600
    none_left = report("--skip", 4)["r"]
    assert "tokens_per_second" not in none_left and "no steps after step 4" in none_left["notes"][0]


def test_cost_covers_every_attempt_and_speed_only_the_last_layout(user, planned, report, cli):
    (one_gpu,), (two_nodes,) = planned(*LEONARDO, "resources.gpus_per_node=1"), planned(*LEONARDO, "resources.nodes=2")
    run = write_run(user, "r", one_gpu, steps=steps(8000, 8000, 8000), seconds=7200, failure="a bug")
    # As when the next job writes down the end, after a day in the queue.
    run.attempt(1).end(Outcome("fault", time=START + 86400))
    write_run(user, "r", two_nodes, steps=steps(1000, 1000, first=4), seconds=1800)
    row = report("--skip", 0, "--tokens", "36M")["r"]
    # Leonardo bills 8 core-hours for a GPU's hour.
    assert (row["hours"], row["cost"]) == pytest.approx((2.5, 2 * 8 + 0.5 * 64), rel=1e-3)
    assert [row[f"projected_{name}"] for name in ("hours", "gpu_hours", "cost")] == pytest.approx([10, 80, 640])
    assert row["cost_unit"] == "core-hours" and "cost (core-hours)" in cli("report").stdout


def test_runs_that_share_a_node_share_its_cost(user, planned, report):
    run = write_run(user, "r", planned(*ANY, "cluster=frontier", "cluster.account=a", "resources.gpus_per_node=1")[0])
    assert report()["r"]["cost"] == 1
    run.attempt(1).write("started", run.attempt(1).read("started") | {"width": 4})
    moved = Run(run.dir.rename(user.cwd / run.id))
    assert report(moved.dir)["r"]["cost"] == 1 / 4


def test_scaling_compares_only_runs_that_differ_in_nothing_else(user, planned, report):
    points = {"a": (1, 32, 100), "b": (2, 32, 150), "c": (4, 32, 200), "weak": (8, 256, 640), "other": (2, 48, 999)}
    for name, (nodes, batch, speed) in points.items():
        (spec,) = planned(*LEONARDO, f"resources.nodes={nodes}", f"trainer.global_batch_size={batch}")
        write_run(user, name, spec, {"tokens_per_second": speed})
    write_run(user, "seed", planned(*LEONARDO, "resources.nodes=16", "trainer.seed=1")[0], {"tokens_per_second": 1})
    found = {
        name: (row["scaling"], row["speedup"], row["efficiency"]) for name, row in report().items() if "speedup" in row
    }
    assert found == {
        "a": ("strong", 1, 1),
        "b": ("strong", 1.5, 0.75),
        "c": ("strong", 2, 0.5),
        "weak": ("weak", 6.4, 0.8),
    }


def test_each_study_has_the_ideal_speed_up_from_its_own_smallest_run(user, planned):
    runs = []
    for seed, nodes in ((1, 1), (1, 4), (2, 2), (2, 4)):
        (spec,) = planned(*LEONARDO, f"resources.nodes={nodes}", f"trainer.seed={seed}", "trainer.global_batch_size=32")
        runs.append(write_run(user, f"s{seed}n{nodes}", spec, {"tokens_per_second": 100 * nodes}))
    (table,) = tabulate([read_run(run, "completed") for run in runs])
    lines = next(scaling_plots(table, Styles())).lines
    assert [line.points[-1][1] for line in lines] == [4, 2, 4, 2] and lines[1].label.startswith("ideal from")


@pytest.mark.slow
def test_the_scores_of_generated_outputs_are_in_the_main_table(user, planned, cli, tiny_model):
    (spec,) = planned("action=generation", f"model.name={tiny_model}", "data.path=sample:en-hr", "metrics=[chrf]")
    write_run(user, "made", spec, {"chrf_mean": 12.25, "chrf_best": 17.75, "mine:length_mean": 3.5})
    assert all(figure in cli("report").stdout for figure in ("12.2", "17.", "3.5"))


@pytest.mark.slow
def test_a_run_out_of_memory_is_a_row_that_says_so(user, cli, report):
    source = "def run(spec, context):\n    context.log(3, tokens=9, step_time_ms=1)\n    return {'got': len(bytearray(spec.params['size']))}"
    user.run(user.own_action(source), f"params.size=5,{2**60}", status=1)
    fits, too_large = report().values()
    assert (fits["state"], fits["got"], too_large["state"]) == ("completed", 5, "out of memory")
    assert "tokens_per_second" not in too_large and fits["host_memory_gib"] > 0
    assert cli("report").stdout.splitlines()[2].split()[1:] == [str(2**60), "out", "of", "memory"]


def test_sets_intervals_and_damage(user, planned, report, cli):
    sets = [{"name": "en-hr", "bleu": 20.0, "bleu_low": 19.0, "bleu_high": 21.5}, {"name": "hr-en", "bleu": 30.0}]
    write_run(user, "r", planned(*ANY)[0], {"bleu": 25.0, "loss": math.nan, "sets": sets})
    write_run(user, "broken", planned(*ANY)[0]).spec_file.write_text("[")
    shown = cli("report", "--csv", "r.csv").stdout
    assert "20.00 (19.00 to 21.50)" in shown and "spec.yaml: is damaged" in shown
    assert (report()["r"]["sets"], report()["r"]["loss"]) == (sets, "NaN")
    with (user.cwd / "r.csv").open() as file:
        assert [(row["set"], row["bleu"]) for row in csv.DictReader(file)] == [
            ("", ""),
            ("", "25.0"),
            ("en-hr", "20.0"),
            ("hr-en", "30.0"),
        ]


def test_users_text_stays_text(user, planned, report, cli):
    (spec,) = planned(*ANY)
    for place, text in enumerate(HOSTILE):
        write_run(user, f"=r{place}", spec | {"params": {"text": text}}, {"=score": -1.5})
    shown = cli("report", "--csv", "r.csv", "--markdown", "r.md").stdout
    assert "\x1b" not in shown and len(shown.splitlines()) == 1 + len(HOSTILE)
    assert [row["params.text"] for row in report().values()] == HOSTILE

    with (user.cwd / "r.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["params.text"] for row in rows] == [f"'{text}" for text in HOSTILE[:6]] + HOSTILE[6:]
    assert {(row["id"][:3], row["'=score"]) for row in rows} == {("'=r", "-1.5")}

    tokens = MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse((user.cwd / "r.md").read_text())
    cells = [token.children for token in tokens if token.type == "inline"]
    assert {part.type for cell in cells for part in cell} == {"text"}
    assert [cell[0].content for cell in cells][4::3][:7] == [text.strip() for text in HOSTILE[:7]]


@pytest.mark.parametrize(
    ("name", "words", "expected"),
    [
        # Primus's last line gives its own averages of steps 3 to 10.
        (
            "primus",
            (),
            {"step_time_ms": 529.5, "tflops_per_gpu": 17.8, "tokens_per_second_per_gpu": 495.9, "steps": 10},
        ),
        (
            "torchtitan",
            (),
            {"tokens_per_second_per_gpu": 9982, "mfu": 0.3738, "peak_memory_gib": 168.57, "loss": 4.98934},
        ),
        ("torchtitan", ("--skip", 0), {"tokens_per_second_per_gpu": (1360 + 9982) / 2, "memory_share": 0.9452}),
        ("megatron", ("--skip", 43), {"step_time_ms": 5626.2, "tflops_per_gpu": 232.2}),
    ],
)
def test_real_logs(report, name, words, expected):
    if not (log := SHARED_DATA.parent / "formats" / f"{name}.log").exists():
        pytest.skip("the real logs are not here")
    (row,) = report(log, *words).values()
    assert {key: row[key] for key in expected} == pytest.approx(expected, rel=1e-3)


def test_an_engine_without_a_global_batch_scales_weakly_and_an_edited_config_is_not_compared(user, planned, report):
    for name, nodes, length in (("one", 1, 64), ("two", 2, 64), ("edited", 4, 99)):
        (spec,) = planned(*LEONARDO, f"resources.nodes={nodes}")
        spec["action"] |= {"name": "primus", "uses": ["primus"]}
        spec["primus"] = {"backend": "torchtitan", "content": {"training": {"local_batch_size": 2, "seq_len": length}}}
        write_run(user, name, spec, {"tokens_per_second": 100.0 * nodes, "tokens_per_step": 8 * length * nodes})
    assert {name: row.get("scaling") for name, row in report().items()} == {
        "one": "weak",
        "two": "weak",
        "edited": None,
    }


def test_a_projection_counts_a_slow_step_in_full_and_no_log_is_overwritten(user, cli, report):
    line = "step: {}  loss: 2.5  memory: 1.00GiB(10.00%)  tps: {}  tflops: 5.00  mfu: N/A\n"
    user.write("a.txt", line.format(3, 100) + line.format(4, 900))
    (row,) = report("a.txt", "--tokens", "648e3").values()
    assert (row["tokens_per_second_per_gpu"], row["projected_gpu_hours"]) == pytest.approx((500, 1))
    assert "would overwrite a.txt" in cli("report", "--csv", "a.txt", status=2).stderr


def test_an_experiments_name_takes_its_runs_in_the_order_of_their_sweep(user, planned, cli):
    (spec,) = planned(*ANY)
    runs = [write_run(user, name, spec) for name in ("scaling", "scaling-cpu", "z")]
    again = runs.pop().dir.rename(user.root / "runs/scaling-ffffffffff")
    (sweep := user.root / "sweeps/sweep-1").mkdir(parents=True)
    files.write_json(sweep / "sweep.json", {"runs": [again.name, runs[0].id, "removed-0000000000"]})
    assert [row["id"] for row in json.loads(cli("report", "scaling", "--json").stdout)] == [again.name, runs[0].id]


def test_logs_beside_runs_and_without_steps(user, planned, report):
    run = write_run(user, "r", planned(*ANY)[0])
    user.write("a.log", "step: 3  loss: 2.5  memory: 1.00GiB(10.00%)  tps: 1,000  tflops: 5.00  mfu: N/A\n")
    user.write("empty.log", "starting\n")
    rows = report(run.dir, "a.log", "empty.log", "--tokens", "3.6e6")
    assert [row["state"] for row in rows.values()] == ["completed", "log", "no steps"]
    assert rows["a.log"]["projected_gpu_hours"] == 1


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ((), "There are no runs in"),
        (("gone.log",), "No such file: gone.log"),
        (("x" * 300,), "cannot be read"),
        (("nothing",), "No run, sweep or job is called nothing"),
        ((".",), "is a folder, and not a run's"),
        (("--csv", "a.log", "b.txt"), "--csv would overwrite a.log"),
        (("b.txt", "--html", "b.txt"), "--html would overwrite b.txt"),
        (("b.txt", "--html", "b.txt/r.html"), "cannot be written"),
    ],
)
def test_mistakes(user, cli, words, said):
    kept = [user.write(name, "kept") for name in ("a.log", "b.txt")]
    assert said in cli("report", *words, status=2).stderr
    assert {path.read_text() for path in kept} == {"kept"}


def test_a_laptop_needs_no_torch(user, planned):
    write_run(user, "r", planned(*ANY)[0], {"tokens_per_second": 5.0}, steps=steps(1, 2))
    code = "import sys; sys.modules.update(torch=None, numpy=None); from batchyard.cli import main; sys.exit(main())"
    words = [sys.executable, "-c", code, "report", "--root", user.root, "--html", user.cwd / "r.html"]
    assert (
        "tokens/s" in subprocess.run(words, cwd=REPO, env=user.env, capture_output=True, text=True, check=True).stdout
    )

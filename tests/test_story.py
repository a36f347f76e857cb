"""A whole project as docs/tutorial.md tells it: its files and its commands, with the installed wheel, sshd and Slurm.

What differs: the model is tiny, the corpus is short, the site is on loopback, and one run stands still until it is preempted.
"""

import os
import re
import shutil
import signal
import subprocess
import sys

import pytest
import yaml

from support import site as sites
from support.cluster import SHAPES, Cluster
from support.manual import blocks, commands
from support.user import REPO, all_logs, attempts, losses, read_json, result, wait_until

TUTORIAL = "docs/tutorial.md"
PAIRS, STEPS, HELD_STEP = 50, 60, 31
HOLDING_ACTION = f"""
import time
from batchyard.training.action import train

def run(spec, context):
    step_done = context.step_done

    def noted(step, total):
        step_done(step, total)
        with (context.attempt.dir / "steps").open("a") as file:
            print(step, file=file)
        if (spec.trainer.learning_rate, spec.peft.r, context.attempt.number, step) == (3e-3, 32, 1, {HELD_STEP}):
            (context.run_dir / "held").touch()
            while not context.stop_signal:
                time.sleep(0.05)

    context.step_done = noted
    return train(spec, context)
"""


class Reader:
    """Types the tutorial's commands in their order, and fills in the names that earlier ones printed."""

    def __init__(self, laptop, site):
        self.laptop, self.names = laptop, {"leonardo": site}
        self.left = commands(TUTORIAL)

    def filled_in(self, text):
        return re.sub("|".join(self.names), lambda name: self.names[name[0]], text)

    def save_files(self, changes):
        for block in map(self.filled_in, blocks(TUTORIAL, "yaml")):
            name = block.split()[1]
            self.laptop.write(name, yaml.safe_dump(yaml.safe_load(block) | changes.get(name.rpartition("/")[2], {})))

    def next_words(self, expected):
        words = list(map(self.filled_in, self.left.pop(0)))
        assert expected in words
        return words

    def type_next(self, expected):
        done = self.laptop.run(*self.next_words(expected))
        print(done.stderr, done.stdout, sep="")
        assert "warning:" not in done.stderr
        return done.stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    source = tmp_path_factory.mktemp("source") / "batchyard"
    junk = shutil.ignore_patterns(".*", "outputs", "build", "*.egg-info", "__pycache__")
    shutil.copytree(REPO, source, symlinks=True, ignore=junk)
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--no-isolation"], cwd=source, capture_output=True, check=True
    )
    return next(source.glob("dist/*.whl"))


@pytest.fixture
def slurm(site, request, slurm_installed):
    if site == "leonardo":
        yield request.getfixturevalue("cluster")
        return
    with Cluster(**SHAPES[site]) as cluster:
        cluster.call("sacctmgr", "-i", "modify", "qos", "urgent", "set", "Preempt=acc_ehpc")
        yield cluster


def steps_of(attempt):
    return [int(step) for step in (attempt / "steps").read_text().split()]


@pytest.mark.timeout(900)
@pytest.mark.parametrize("site", ["leonardo", pytest.param("marenostrum5", marks=pytest.mark.slowest)])
def test_story(site, slurm, wheel, tiny_model, laptop_env, tmp_path):
    """For MareNostrum 5 the laptop has no torch, and the base model is a folder. For Leonardo it is on the Hub."""
    is_light = site == "marenostrum5"
    laptop, home = sites.make_laptop(tmp_path, laptop_env), sites.make_home(tmp_path)
    laptop.install(wheel, without_torch=is_light)
    (home / "work").mkdir()
    root = home / "batchyard" if is_light else home / "work" / f"batchyard-{sites.USER}"
    shipped = yaml.safe_load((REPO / f"conf/cluster/{site}.yaml").read_text())
    software = sites.make_software(tmp_path, shipped["software"]["site_modules"])

    rows = [row.split("\t") for row in (REPO / "data_tools/samples/en-hr.tsv").read_text().splitlines()[1 : PAIRS + 1]]
    for language, side in zip(("eng", "hrv"), zip(*rows, strict=True), strict=True):
        laptop.write(f"tatoeba.hrv-eng.{language}", "\n".join(side) + "\n")
    if is_light:
        shutil.copytree(tiny_model, laptop.cwd / "tiny")
    else:
        laptop.put_in_hub_cache("models--acme--tiny", {path.name: path.read_bytes() for path in tiny_model.iterdir()})
    laptop.write("conf/model/smollm2-135m.yaml", f"name: {'tiny' if is_light else 'acme/tiny'}")
    laptop.write("holding.py", HOLDING_ACTION)
    reader = Reader(laptop, site)
    login = {"account": "test_project", "host": "login", "transfer_host": "mover"}
    reader.save_files(
        {
            f"{site}.yaml": login | {"software": software, "storage": {"node_local": []}},
            "tatoeba-lora.yaml": {
                "action": {"run": "holding:run"},
                "trainer": {"max_steps": STEPS, "save_steps": HELD_STEP - 1},
            },
        }
    )

    if is_light:
        reader.left = [words for words in reader.left if "cluster=leonardo" in words]
    else:
        assert f"learns  ' {rows[0][1]}</s>'" in reader.type_next("preview")
        reader.type_next("then=mt-gain")
        (tried,) = laptop.root.glob("runs/mt-gain-*")
        assert result(tried)["examples"] == PAIRS / 5 and 0 < result(tried)["chrf_p"] <= 1

    with sites.Sshd(home, sites.offline_environment(slurm) | {"WORK": home / "work"}) as sshd:
        laptop.env = sshd.client_env(laptop.env)
        reader.type_next("stage")
        rehearsed = reader.type_next("rehearse=true")
        assert "completed" in rehearsed and next(q["qos"] for q in shipped["queues"] if q.get("debug")) in rehearsed

        # The jobs need no laptop: it leaves, and comes back with the same command.
        words, log = reader.next_words("then=mt-gain"), tmp_path / "sweep.log"
        with laptop.start(*words, start_new_session=True) as first:
            said = next((line for line in first.stdout if line.startswith("Follow it with")), None)
            assert said, first.stderr.read()
            os.killpg(first.pid, signal.SIGINT)
            first.communicate()
        assert first.returncode == 130
        reader.names["SWEEP"] = re.search(r"sweep-\S+", said)[0]
        with log.open("w") as file:
            sweep = laptop.start(*words, stdout=file, stderr=file)

        def only_the_held_run_is_left():
            assert sweep.poll() is None, log.read_text()
            scored = list(root.glob("runs/mt-gain-*/result.json"))
            return "Skipping 8 runs" in log.read_text() and len(scored) == 3 and list(root.glob("runs/*/held"))

        try:
            held = wait_until(only_the_held_run_is_left, 600, "three points to end")[0].parent
            # A corpus that is staged anew is no business of a run that has been submitted.
            laptop.write("tatoeba.hrv-eng.eng", "Other sentences.\n" * PAIRS)
            laptop.run("stage", "experiment=tatoeba-lora", f"cluster={site}")
            slurm.preempt()
            assert sweep.wait() == 0, log.read_text() + all_logs(held)
        finally:
            sweep.kill()
        print(said := log.read_text())

        job = read_json(held / "attempts/1/job.json")["id"]
        assert re.search("PREEMPTED|REQUEUED", slurm.call("sacct", "-nXD", "-j", job, "-o", "State%20"))
        before, after = map(steps_of, attempts(held))
        assert before == list(range(1, len(before) + 1)) and len(before) >= HELD_STEP
        # On a busy machine Slurm's kill may come before the save, and then the checkpoint before is used.
        assert after[0] in (HELD_STEP, before[-1] + 1) and after == list(range(after[0], STEPS + 1))
        assert len(losses(held)) == STEPS

        assert f"fetch {reader.names['SWEEP']} --best chrf cluster={site}\n" in said
        assert reader.type_next("status").count(" completed ") == 8
        table = reader.type_next("report")
        reported = laptop.json("report", reader.names["SWEEP"], f"cluster={site}")
        fetched = reader.type_next("--best")
        assert sshd.log.count("Accepted publickey") == 2
    assert not reader.left

    scored = [row for row in reported if "chrf" in row]
    grid = [(rate, rank) for rate in (3e-4, 3e-3) for rank in (8, 32)]
    assert [(row["trainer.learning_rate"], row["peft.r"]) for row in scored] == grid
    assert len({row["chrf_baseline"] for row in scored}) == 1 < len({row["chrf"] for row in scored})
    for row in scored:
        assert row["chrf_difference"] == pytest.approx(row["chrf"] - row["chrf_baseline"]) and 0 < row["chrf_p"] <= 1
        assert row["id"] in (laptop.cwd / "report.html").read_text()
    assert "chrF gain" in table

    top = max(scored, key=lambda row: row["chrf"])
    best = reader.names["BEST"] = top["model.name"]
    assert re.findall(r"^(\S+) +completed", fetched, re.M) == [top["id"], best]
    here, there = (folder / "runs" / best for folder in (laptop.root, root))
    weights = "model/adapter_model.safetensors"
    assert (here / weights).read_bytes() == (there / weights).read_bytes()
    assert len(losses(here)) == STEPS and not (here / "checkpoints").exists()
    assert read_json(here / "attempts/1/started.json")["versions"]["torch"]

    # Nothing of the site's is left to load from.
    home.rename(tmp_path / "gone")
    (loading,) = map(reader.filled_in, blocks(TUTORIAL, "python"))
    loading += "print([(p.shape[1], bool(p.any())) for name, p in model.named_parameters() if 'lora_B' in name][0])"
    done = subprocess.run(
        [sys.executable, "-c", loading], cwd=laptop.cwd, env=laptop.env, capture_output=True, text=True
    )
    assert "English: Good morning." in done.stdout, done.stderr
    assert done.stdout.endswith(f"({top['peft.r']}, True)\n")

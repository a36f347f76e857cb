"""A whole project as docs/tutorial.md tells it: its files and its commands, with the installed wheel, sshd and Slurm.

What differs: the model is tiny, the corpora are short, Croatian written backwards stands in for German, the site is on loopback,
and one run stands still until it is preempted.
"""

import os
import re
import shutil
import signal
import subprocess
import sys

import pytest
import yaml
from omegaconf import OmegaConf

from support import site as sites
from support.cluster import SHAPES, Cluster
from support.manual import blocks, commands
from support.user import REPO, all_logs, attempts, losses, read_json, result, wait_until

TUTORIAL = "docs/tutorial.md"
PAIRS, STEPS, HELD_STEP = 50, 30, 16
HOLDING_ACTION = f"""
import time
from batchyard.training.action import train

def run(spec, context):
    step_done = context.step_done

    def noted(step, total):
        step_done(step, total)
        with (context.attempt.dir / "steps").open("a") as file:
            print(step, file=file)
        if (spec.trainer.learning_rate, context.attempt.number, step) == (3e-3, 1, {HELD_STEP}):
            (context.run_dir / "held").touch()
            while not context.stop_signal:
                time.sleep(0.05)

    context.step_done = noted
    return train(spec, context)
"""
# Added to the tutorial's Python. The fetched adapter must find its base model here, and be what was exported.
COMPARE_WITH_ADAPTER = """
import torch
from peft import AutoPeftModelForCausalLM

adapted = AutoPeftModelForCausalLM.from_pretrained("outputs/runs/BEST/model")
torch.testing.assert_close(adapted(**prompt).logits, model(**prompt).logits, atol=1e-4, rtol=0)
with adapted.disable_adapter():
    assert not torch.allclose(adapted(**prompt).logits, model(**prompt).logits, atol=1e-2)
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
            merged = OmegaConf.merge(OmegaConf.create(block), changes.get(name.rpartition("/")[2], {}))
            self.laptop.write(name, OmegaConf.to_yaml(merged))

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


def write_corpora(laptop):
    """Write the files that the tutorial asks for, and return the first Croatian sentence."""
    samples = REPO / "data_tools/samples"
    train, test = (
        [line.split("\t") for line in (samples / name).read_text().splitlines()[1:]]
        for name in ("en-hr.tsv", "en-hr-test.tsv")
    )
    for english, other, rows, direction in [
        ("tatoeba.hrv-eng.eng", "tatoeba.hrv-eng.hrv", train[:PAIRS], 1),
        ("tatoeba.deu-eng.eng", "tatoeba.deu-eng.deu", train[PAIRS : 2 * PAIRS], -1),
        ("test.en", "test.hr", test[:8], 1),
        ("test.en", "test.de", test[:8], -1),
    ]:
        laptop.write(english, "".join(f"{source}\n" for source, _ in rows))
        laptop.write(other, "".join(f"{target[::direction]}\n" for _, target in rows))
    shutil.copy(samples / "hr-text.txt", laptop.cwd / "text.txt")
    return train[0][1]


def run_with_a_preemption(reader, slurm, root, site):
    """Submit the pipeline, leave, wait for it again, and preempt one run. Return what was printed, and that run."""
    laptop, words = reader.laptop, reader.next_words("experiment=two-pairs")
    with laptop.start(*words, start_new_session=True) as first:
        assert any(line.startswith("Follow it with") for line in first.stdout), first.stderr.read()
        os.killpg(first.pid, signal.SIGINT)
        first.communicate()
    assert first.returncode == 130
    with (log := laptop.cwd.with_name("pipeline.log")).open("w") as file:
        waiting = laptop.start(*words, stdout=file, stderr=file)

    def only_the_held_run_is_running():
        assert waiting.poll() is None, log.read_text()
        tuned = list(root.glob("runs/mt-train-*/result.json"))
        return "Skipping 4 runs" in log.read_text() and tuned and list(root.glob("runs/*/held"))

    try:
        held = wait_until(only_the_held_run_is_running, 600, "the other learning rate to end")[0].parent
        # A corpus that is staged anew is no business of a run that has been submitted.
        laptop.write("tatoeba.hrv-eng.eng", "".join(f"Another sentence, number {n}.\n" for n in range(PAIRS)))
        laptop.run("stage", "experiment=two-pairs", f"cluster={site}")
        slurm.preempt()
        assert waiting.wait() == 0, log.read_text() + all_logs(held)
    finally:
        waiting.kill()
    print(said := log.read_text())
    return said, held


def check_that_it_continued(held, slurm):
    job = read_json(held / "attempts/1/job.json")["id"]
    assert re.search("PREEMPTED|REQUEUED", slurm.call("sacct", "-nXD", "-j", job, "-o", "State%20"))
    before, after = map(steps_of, attempts(held))
    assert before == list(range(1, len(before) + 1)) and len(before) >= HELD_STEP
    # On a busy machine Slurm's kill may come before the save, and then the checkpoint before is used.
    assert after[0] in (HELD_STEP, before[-1] + 1) and after == list(range(after[0], STEPS + 1))
    assert len(losses(held)) == STEPS


@pytest.mark.timeout(900)
@pytest.mark.parametrize("site", ["leonardo", pytest.param("marenostrum5", marks=pytest.mark.slowest)])
def test_story(site, slurm, wheel, tiny_model, laptop_env, tmp_path):
    """For MareNostrum 5 the laptop has no torch until it exports, and the base model is a folder. For Leonardo it is on the Hub."""
    is_light = site == "marenostrum5"
    laptop, home = sites.make_laptop(tmp_path, laptop_env), sites.make_home(tmp_path)
    laptop.install(wheel, without_torch=is_light)
    (home / "work").mkdir()
    root = home / "batchyard" if is_light else home / "work" / f"batchyard-{sites.USER}"
    shipped = yaml.safe_load((REPO / f"conf/cluster/{site}.yaml").read_text())
    software = sites.make_software(tmp_path, shipped["software"]["site_modules"])

    first_target = write_corpora(laptop)
    if is_light:
        shutil.copytree(tiny_model, laptop.cwd / "tiny")
    else:
        laptop.put_in_hub_cache("models--acme--tiny", {path.name: path.read_bytes() for path in tiny_model.iterdir()})
    laptop.write("conf/model/smollm2-135m.yaml", f"name: {'tiny' if is_light else 'acme/tiny'}")
    laptop.write("holding.py", HOLDING_ACTION)
    reader = Reader(laptop, site)
    login = {"account": "test_project", "host": "login", "transfer_host": "mover"}
    holding = {"action": {"run": "holding:run"}, "trainer": {"max_steps": STEPS, "save_steps": HELD_STEP - 1}}
    reader.save_files(
        {
            f"{site}.yaml": login | {"software": software, "storage": {"node_local": []}},
            "two-pairs.yaml": {"pipeline": {"adapt": {"trainer": {"max_steps": 3}}, "tune": holding}},
        }
    )

    if is_light:
        del reader.left[:2]
    else:
        assert f"learns  ' {first_target}</s>'" in reader.type_next("preview")
        reader.type_next("then=mt-gain")
        (tried,) = laptop.root.glob("runs/mt-gain-*")
        assert result(tried)["examples"] == PAIRS / 5 and 0 < result(tried)["chrf_p"] <= 1

    with sites.Sshd(home, sites.offline_environment(slurm) | {"WORK": home / "work"}) as sshd:
        laptop.env = sshd.client_env(laptop.env)
        reader.type_next("stage")
        rehearsed = reader.type_next("rehearse=true")
        assert "completed" in rehearsed and next(q["qos"] for q in shipped["queues"] if q.get("debug")) in rehearsed

        said, held = run_with_a_preemption(reader, slurm, root, site)
        check_that_it_continued(held, slurm)
        assert re.search(rf"fetch \S+ --best chrf cluster={site}\n", said)

        assert reader.type_next("status").count(" completed ") == 4
        spent = re.findall(r"^(\w+) +(\d+) +[\d.,]*[1-9]", reader.type_next("usage"), re.M)
        assert dict(spent) == {"adapt": "1", "tune": "2", "test": "1", "total": "4"}
        table = reader.type_next("report")
        reported = laptop.json("report", "two-pairs", f"cluster={site}")
        adapted, *tuned, tested = reported
        best = reader.names["BEST"] = min(tuned, key=lambda row: row["eval_loss"])["id"]
        assert set(re.findall(r"(\S+) +completed ", reader.type_next("fetch"))) == {row["id"] for row in reported}
        for name, metric, brought in [("two-pairs", "chrf", [tested["id"], best]), ("tune", "eval_loss", [best])]:
            rows = laptop.json("fetch", name, f"cluster={site}", "--best", metric, "--to", metric)
            assert [row["id"] for row in rows] == [*brought, adapted["id"]]
            assert [path.parent.name for path in laptop.cwd.glob(f"{metric}/runs/*/model")] == [best]
        assert sshd.log.count("Accepted publickey") == 2

    assert [row["trainer.learning_rate"] for row in tuned] == [3e-4, 3e-3]
    assert tuned[0]["eval_loss"] != tuned[1]["eval_loss"] and f"it takes {best}, the best of 2" in table
    latex, page = ((laptop.cwd / name).read_text() for name in ("scores.tex", "report.html"))
    assert all(row["id"] in page for row in reported)
    assert [scores["name"] for scores in tested["sets"]] == ["en-hr", "en-de"] and "chrF gain" in table
    for scores in tested["sets"]:
        assert scores["chrf_difference"] == pytest.approx(scores["chrf"] - scores["chrf_baseline"])
        assert scores["chrf_difference"] and 0 < scores["chrf_p"] <= 1
        assert scores["name"] in latex
    for row, field in zip(re.findall(r"^(?:\S*tiny|tune) &.*", latex, re.M), ("chrf_baseline", "chrf"), strict=True):
        printed = [float(number) for number in re.findall(r"\d+\.\d+", row)[1::2]]
        assert printed == pytest.approx([scores[field] for scores in tested["sets"]], abs=0.051)

    here, there = (folder / "runs" / best for folder in (laptop.root, root))
    weights = "model/adapter_model.safetensors"
    assert (here / weights).read_bytes() == (there / weights).read_bytes()
    assert len(losses(here)) == STEPS and not (here / "checkpoints").exists()
    assert read_json(here / "attempts/1/started.json")["versions"]["torch"]

    # Nothing of the site's is left to load from.
    home.rename(tmp_path / "gone")
    if is_light:
        shutil.rmtree(laptop.python.parents[1])
        laptop.install(wheel, without_torch=False)
    reader.type_next("export")
    assert not reader.left
    card = (laptop.cwd / "my-model/README.md").read_text()
    assert all(name in card for name in ("text.txt", "tatoeba.deu-eng.deu", "en-hr", "en-de"))
    (loading,) = blocks(TUTORIAL, "python")
    command = [sys.executable, "-c", reader.filled_in(loading + COMPARE_WITH_ADAPTER)]
    done = subprocess.run(command, cwd=laptop.cwd, env=laptop.env, capture_output=True, text=True)
    assert done.returncode == 0 and "English: Good morning." in done.stdout, done.stderr

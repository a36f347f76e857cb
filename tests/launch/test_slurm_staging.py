"""From a laptop with neither Slurm nor torch, through a real sshd, to the test cluster. tests/test_story.py trains there."""

import hashlib
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
from pathlib import Path

import psutil
import pytest
import yaml

from support import site as sites
from support.user import REPO, wait_until

BALLAST = 8_000_000


@pytest.fixture
def home(tmp_path):
    return sites.make_home(tmp_path)


@pytest.fixture
def laptop(tmp_path, laptop_env):
    return sites.make_laptop(tmp_path, laptop_env)


def suggested(refusal):
    """The words of the command that a refusal names."""
    (line,) = set(re.findall(r"To stage it: (.*?)(?: \[\w+\])?$", refusal.stderr, re.M))
    return shlex.split(line[line.index(" stage ") :])


def files_of(folder):
    return {
        path: path.stat().st_mtime_ns
        for path in folder.rglob("*")
        if "__pycache__" not in path.parts and path.is_file()
    }


@pytest.mark.slowest
def test_staging_goes_on_and_changes_nothing_under_a_queued_job(laptop, home, cluster, tiny_model, tmp_path):
    software = sites.make_software(tmp_path) | {"packages": ["./mine-1-py3-none-any.whl"]}
    sites.write_source_archive(tmp_path / "index", "from_source", "BUILT = True")
    sites.write_wheel(laptop.cwd, "mine", "WORD = 'old'", requires=["from_source; sys_platform == 'linux'"])
    laptop.python = sites.make_venv(tmp_path / "light", sites.HEAVY)
    assert subprocess.run([laptop.python, "-c", "import torch"], capture_output=True).returncode
    assert not shutil.which("sbatch", path=laptop.env["PATH"])

    profile = {"host": "login", "transfer_host": "mover", "software": software, "storage": {"root": "$HOME/my runs"}}
    laptop.write(".config/batchyard/cluster/far.yaml", yaml.safe_dump(profile))
    model = {path.name: path.read_bytes() for path in tiny_model.iterdir()}
    laptop.put_in_hub_cache("models--acme--tiny", model | {"a-ballast.txt": os.urandom(BALLAST)})
    corpus = laptop.write("corpus/č pairs.tsv", (REPO / "data_tools/samples/en-hr.tsv").read_text())
    token = laptop.env["HF_TOKEN"] = f"hf_{os.urandom(17).hex()}"
    root = home / "my runs"
    job = ["experiment=mt-train", "cluster=far", "model.name=acme/tiny", f"data.path={corpus}"]

    with sites.Sshd(home, sites.offline_environment(cluster)) as sshd:
        laptop.env = sshd.client_env(laptop.env)
        refusal = laptop.run(*job, status=2)
        assert f"data.path={corpus}: is not on login" in refusal.stderr
        stage = suggested(refusal)
        assert stage == ["stage", *job]

        def arrived():
            return sum(path.stat().st_size for path in root.glob("staged/hub/**/*a-ballast*"))

        # Killed halfway, then cut off once more, it goes on each time.
        laptop.env["KB_PER_SECOND"] = "2000"
        killed = laptop.start(*stage, start_new_session=True)
        wait_until(lambda: killed.poll() is not None or arrived() > BALLAST / 2)
        os.killpg(killed.pid, signal.SIGKILL)
        assert killed.wait() == -signal.SIGKILL
        (half,) = wait_until(lambda: list(root.glob("staged/hub/**/.partial/a-ballast.txt")))
        left = BALLAST - half.stat().st_size
        del laptop.env["KB_PER_SECOND"]
        (sshd.dir / "cut").touch()
        done = laptop.run(*stage, "--json")
        first = json.loads(done.stdout)
        assert "broke; resuming" in done.stderr
        packages = sum(path.stat().st_size for path in root.glob("staged/wheels/**/*.*") if path.is_file())
        assert first["bytes_sent"] < left + packages + 2_000_000
        assert not cluster.queue()
        assert "stage-" in cluster.call("sacct", "-nX", "-o", "JobName%20")
        environment = Path(first["python"]).parents[1]
        installed = {path.name.partition("-")[0] for path in environment.glob("lib/*/site-packages/*.dist-info")}
        assert installed == {"mine", "from_source", *(name.replace("-", "_") for name in sites.NOT_ON_SITE)}
        built = files_of(environment)
        again = laptop.json(*stage)
        assert again["python"] == first["python"]
        assert again["bytes_sent"] < 2000

        refusal = laptop.run(*job, "model.name=acme/other", status=2)
        assert "model.name=acme/other: not in the Hugging Face cache" in refusal.stderr
        assert suggested(refusal) == ["stage", *job, "model.name=acme/other"]
        assert not (root / "runs").exists()

        # New packages are staged beside what the queued job uses.
        script = laptop.write(
            "show.sh",
            "python -c 'import mine, from_source, in_place; print(mine.WORD)'; printf %s $HF_TOKEN | sha256sum",
        )
        laptop.write("in_place.py", "")
        script.chmod(0o755)
        laptop.write(".env", f"HF_TOKEN={token}")
        shell_line = ("action=command", "cluster=far", "command.line=./show.sh")
        with cluster.closed():
            done = laptop.run(*shell_line)
            assert "leaves out .env files and data over 5 MB: .env" in done.stderr
            shown = re.search(r"status (\S+) cluster=far\n", done.stdout)[1]
            assert sites.holders_of(token, home, cluster.dir) == []
            assert laptop.json("cancel", shown, "cluster=far")[0]["state"] == "cancelled"
            assert laptop.json("resume", shown, "cluster=far")[0]["state"] == "pending"

            follower = laptop.start("logs", shown, "-f", "cluster=far", start_new_session=True)
            assert follower.stdout.readline().startswith("Pending")
            os.killpg(follower.pid, signal.SIGINT)
            assert follower.wait() == 130
            wait_until(
                lambda: not [p for p in psutil.process_iter(["cmdline"]) if f"{root}/staged/code" in str(p.info)], 20
            )

            # The queued job has a copy of its script, and none of what `python -c` imports.
            script.write_text("echo edited")
            assert shown not in laptop.run(*shell_line, "dry_run=true").stdout
            laptop.write("in_place.py", "edited = True")
            refusal = laptop.run(*shell_line, status=2)
            assert f"{shown} is queued, and sending the changes to in_place.py" in refusal.stderr
            sites.write_wheel(laptop.cwd, "mine", "WORD = 'new'")
            assert "packages: one has changed since it was staged" in laptop.run(*job, status=2).stderr
            restaging = laptop.start(*stage, "--json")
            wait_until(lambda: len(cluster.queue()) == 2 or restaging.poll() is not None)
        out, err = restaging.communicate()
        assert restaging.returncode == 0, err
        assert json.loads(out)["python"] != first["python"]
        said = laptop.run("logs", shown, "-f", "cluster=far").stdout
        assert f"old\n{hashlib.sha256(token.encode()).hexdigest()}" in said
        assert files_of(environment) == built

        for folder in environment.parent.iterdir():
            os.utime(folder, (0, 0))
        listed = [row["path"] for row in laptop.json("clean", "cluster=far") if "environment" in row["why"]]
        assert listed == [str(environment)]

        laptop.put_in_hub_cache("datasets--acme--pairs", {"train.jsonl": b'{"en": "Yes.", "hr": "Da."}\n'})
        from_hub = [*job, "data.path=acme/pairs", "data.validation=0", "dry_run=true"]
        laptop.run(*suggested(laptop.run(*from_hub, status=2)))
        assert "Would run 1 run" in laptop.run(*from_hub).stdout

        # A pipeline goes whole: the files of its later runs, and its table of points.
        laptop.write("test.tsv", (REPO / "data_tools/samples/en-hr-test.tsv").read_text())
        laptop.write("rates.csv", "pipeline.tune.trainer.learning_rate\n1e-4\n3e-4\n")
        tune = {"experiment": "mt-train", "model": {"name": "acme/tiny"}}
        test = {"experiment": "mt-eval", "model": {"name": "best:tune"}, "data": {"path": "test.tsv"}}
        laptop.write("conf/experiment/both.yaml", yaml.safe_dump({"pipeline": {"tune": tune, "test": test}}))
        both = ["experiment=both", "cluster=far", "sweep.rows=rates.csv", "dry_run=true"]
        laptop.run(*suggested(laptop.run(*both, status=2)))
        assert [row["name"] for row in laptop.json(*both)] == ["tune", "tune", "test"]
        lines = ["pipeline.a.action=command", "pipeline.b.action=command", "pipeline.b.after=a", "command.line=true"]
        laptop.run(*lines, "pipeline.b.params.n=2", "cluster=far", "name=two", "wait=true")
        assert [row["name"] for row in laptop.json("fetch", "two", "cluster=far")] == ["a", "b"]

        here = laptop.submit("fetch", shown, "cluster=far")
        assert sshd.log.count("Accepted publickey") == 2

    assert here == laptop.root / "runs" / shown
    assert (here / "result.json").exists()
    assert str(laptop.cwd) not in (here / "spec.yaml").read_text()
    assert sites.holders_of(token, home, cluster.dir, laptop.root, laptop.cwd / ".local") == []


@pytest.mark.slow
def test_logins_that_fail_are_explained(laptop, home):
    with sites.Sshd(home, {}) as sshd:
        laptop.env = sshd.client_env(laptop.env)

        def refusal(host):
            words = ("action=command", "command.line=true", "cluster=slurm", f"cluster.host={host}")
            return laptop.run("stage", *words, status=2).stderr

        assert "stale refused the login: your ssh certificate expired on 2020-01-02" in refusal("stale")
        (sshd.dir / "user.pub").write_text("")
        assert "login refused the login" in refusal("login")
        (sshd.dir / "known_hosts").write_text("")
        assert "host key is unknown or has changed" in refusal("login")


def test_what_cannot_reach_a_site_is_refused(cli):
    assert "has not staged to cluster=lumi" in cli("status", "cluster=lumi", status=2).stderr
    assert "needs no staging" in cli("stage", "experiment=mt-train", status=2).stderr
    assert "lumi requires an account" in cli("stage", "experiment=mt-train", "cluster=lumi", status=2).stderr
    assert "cluster.host=-v" in cli("experiment=mt-train", "cluster=slurm", "cluster.host=-v", status=2).stderr
    assert (
        "means nothing to cluster=local"
        in cli("action=command", "command.line=true", "cluster.host=a", status=2).stderr
    )

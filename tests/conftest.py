import importlib
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import settings

from support import cluster as clusters
from support import judges
from support.tiny_model import write_tiny_model
from support.user import User, base_environment

# Read when torch is imported, here and in every rank: tests run side by side.
os.environ["OMP_NUM_THREADS"] = "1"
# These too are read on import, and no test may contact an outside host.
os.environ.update(HF_HUB_OFFLINE="1", MLFLOW_DISABLE_TELEMETRY="true")
# pytest imports readline, which exports a width of 80. Commands would then wrap what they print to a pipe.
os.environ.pop("COLUMNS", None)
# It settles where the cache is as it is imported, which must not happen in a test with another home folder.
importlib.import_module("huggingface_hub.constants")
# A shell's background job ignores Ctrl-C, and so would every command that a test sends it to.
signal.signal(signal.SIGINT, signal.default_int_handler)
settings.register_profile("seeded", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    # The longest first, so that no worker is left alone with them at the end.
    items.sort(key=lambda item: item.path.name != "test_story.py")
    for item in items:
        if "slurm_installed" in item.fixturenames or item.get_closest_marker("slowest"):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def path_without_slurm(tmp_path_factory):
    """A PATH like a laptop's, so that no Slurm command runs without a test cluster."""
    folder = tmp_path_factory.mktemp("bin")
    slurm = ("sbatch", "srun", "squeue", "sacct", "sacctmgr", "scancel", "scontrol", "sinfo", "salloc")
    kept = []
    for entry in base_environment()["PATH"].split(os.pathsep):
        if not shutil.which("sbatch", path=entry):
            kept.append(entry)
            continue
        for name in set(os.listdir(entry)) - set(os.listdir(folder)) - set(slurm):  # noqa: PTH208
            (folder / name).symlink_to(f"{entry}/{name}")
        kept.append(str(folder))
    return os.pathsep.join(dict.fromkeys(kept))


@pytest.fixture(scope="session")
def laptop_env(path_without_slurm):
    return base_environment() | {"PATH": path_without_slurm}


@pytest.fixture
def user(tmp_path, laptop_env):
    return User(tmp_path, laptop_env)


@pytest.fixture
def cli(user, monkeypatch, capsys):
    """Like `user.run`, in this process, for what does not start a job."""
    from batchyard.cli import main

    monkeypatch.chdir(user.cwd)
    monkeypatch.setattr(sys, "path", list(sys.path))
    for name in os.environ.keys() - user.env.keys() - {"PYTEST_CURRENT_TEST"}:
        monkeypatch.delenv(name)
    for name, value in user.env.items():
        monkeypatch.setenv(name, value)

    def run(*words, status=0):
        # A run in this process sets variables, which later tests must not inherit.
        with mock.patch.dict(os.environ):
            returned, (out, err) = main([str(word) for word in words]), capsys.readouterr()
        assert returned == status, out + err
        return subprocess.CompletedProcess(words, returned, out, err)

    return run


@pytest.fixture
def run_here(cli):
    """Like `user.submit`, in this process, which saves importing torch again. For one rank without DeepSpeed."""
    return lambda *words: Path(json.loads(cli(*words, "--json").stdout.splitlines()[-1])[0]["dir"])


@pytest.fixture
def planned(cli):
    """The specs that some words plan."""
    return lambda *words: json.loads(cli(*words, "--cfg", "job", "--json").stdout)


@pytest.fixture
def dry_run(cli):
    return lambda *words: json.loads(cli(*words, "dry_run=true", "--json").stdout)


@pytest.fixture(scope="session")
def slurm_installed():
    if not clusters.is_installed():
        message = "Slurm is not installed. On Debian or Ubuntu, `sudo make slurm` installs it."
        pytest.fail(message) if os.environ.get("CI") else pytest.skip(message)


@pytest.fixture(scope="session")
def shared_cluster(slurm_installed):
    with clusters.Cluster() as cluster:
        yield cluster


@pytest.fixture
def cluster(shared_cluster):
    yield shared_cluster
    shared_cluster.empty()


@pytest.fixture
def member(tmp_path, cluster):
    """A user on the test cluster's login node."""
    return User(tmp_path, cluster.env)


@pytest.fixture(scope="session")
def side_cache(pytestconfig):
    """An XDG_CACHE_HOME that outlasts the session, since a side environment needs pip's index and a minute to make."""
    return pytestconfig.cache.mkdir("side-environments")


def _side_python(name, cache):
    from batchyard.hpc_tech.side_environments import make_here

    with mock.patch.dict(os.environ, XDG_CACHE_HOME=str(cache)):
        return make_here(name)


@pytest.fixture(scope="session")
def comet_python(side_cache):
    return _side_python("comet", side_cache)


@pytest.fixture(scope="session")
def harness_python(side_cache):
    return _side_python("harness", side_cache)


@pytest.fixture(scope="session")
def tiny_comet(comet_python, tmp_path_factory):
    """A folder with the checkpoints `comet`, `cometkiwi` and `xcomet`, and their `encoder`."""
    return judges.write_checkpoints(comet_python, tmp_path_factory.mktemp("comet"))

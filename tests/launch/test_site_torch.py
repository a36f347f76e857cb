"""Which torch `stage` gives each site, with real Lmod, uv and pip. The builds are stand-ins on indexes on disk."""

import functools
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from batchyard.hpc_tech.staging import torch_builds, wheelhouse
from batchyard.hpc_tech.staging.needs import requirements_for
from batchyard.hpc_tech.staging.record import record_file
from batchyard.launch.plan import software_checks
from batchyard.launch.remote import environment, forward
from batchyard.launch.remote.inputs import specs_of
from batchyard.launch.remote.site import Site
from batchyard.spec.errors import Refused

from support import site as sites
from support.cluster import SHAPES, Cluster
from support.user import REPO, User, all_logs

pytestmark = pytest.mark.slow
ECHO = ("action=command", "command.line=true")
slowest = functools.partial(pytest.param, marks=pytest.mark.slowest)


@pytest.fixture
def indexes(cli, tmp_path, monkeypatch):
    """pip's own index has the default build, for CUDA 13. Beside it are those that stand for PyTorch's."""
    folder = tmp_path / "indexes"
    sites.publish(folder / "usual", "torch", "2.14.0", ["nvidia-cuda-runtime"])
    sites.publish(folder / "usual", "nvidia-cuda-runtime", "13.0.96")
    for build in ("cu126", "cu130", "rocm7.1", "rocm7.2"):
        sites.publish(folder / build, "torch", f"2.14.0+{build}")
    (folder / "wheels").mkdir()
    for name in [name for name in os.environ if name.startswith(("PIP_", "UV_"))]:
        monkeypatch.delenv(name)
    pip = {"CONFIG_FILE": os.devnull, "INDEX_URL": (folder / "usual").as_uri(), "FIND_LINKS": str(folder / "wheels")}
    for name, value in (pip | {"NO_BUILD_ISOLATION": "0", "DISABLE_PIP_VERSION_CHECK": "1"}).items():
        monkeypatch.setenv(f"PIP_{name}", value)
    monkeypatch.setenv("UV_NO_CACHE", "1")
    monkeypatch.setattr(wheelhouse, "_TORCH_BACKEND", f"--index={folder.as_uri()}/{{build}}")
    return folder


def write_site(user, site, packages=("torch",)):
    """The shipped profile with its modules. The Python module's folder of packages is returned, and is empty."""
    sites.require_lmod()
    (folder := user.cwd / "module/site-packages").mkdir(parents=True)
    sites.write_python_module(user.cwd / "modules", folder)
    shipped = yaml.safe_load((REPO / f"conf/cluster/{site}.yaml").read_text())
    for name in shipped.get("software", {}).get("site_modules", ()):
        user.write(f"modules/{name}.lua", "")
    software = {"module_paths": [str(user.cwd / "modules")], "modules": ["pytorch"], "packages": list(packages)}
    own = {"account": "test_project", "software": software, "storage": {"root": None, "node_local": []}}
    user.write(f".config/batchyard/cluster/{site}.yaml", yaml.safe_dump({"defaults": [site], **own}))
    return folder


def log_in(cluster, monkeypatch):
    for name in ("PATH", "SLURM_CONF", "RES_OPTIONS"):
        monkeypatch.setenv(name, cluster.env[name])


def said_by_job(cli, user, cluster, *words):
    run = Path(json.loads(cli(*words, "--json").stdout)[0]["dir"])
    assert User(user.cwd, cluster.env).wait(run)["state"] == "completed", all_logs(run)
    return (run / "attempts/1/rank-0.log").read_text().split()


@pytest.mark.parametrize(
    ("site", "own", "words", "taken"),
    [
        ("lumi", {"version": "2.10.0a0+git1f2e", "hip": "7.0.51831"}, "", "2.10.0a0+git1f2e"),
        slowest("lumi", {"version": "2.13.0", "cuda": "12.8"}, "", "(cu128) is not a build that runs on lumi (rocm*)"),
        slowest("frontier", {"version": "2.7.1+rocm6.3", "hip": "6.3.4"}, "", "2.14.0+rocm7.1"),
        slowest("amd-hpcfund", {"version": "2.13.0+cpu"}, "", "2.14.0+rocm7.2"),
        slowest("leonardo", {"version": "2.11.0", "cuda": "12.2"}, "", "2.11.0"),
        ("leonardo", {"version": "2.13.0", "cuda": "13.0"}, "", "2.14.0+cu126"),
        slowest("leonardo", {"version": "2.13.0", "cuda": "13.0"}, "skip_checks=[torch-build]", "2.13.0"),
        slowest("slurm", None, "", "2.14.0"),
    ],
)
def test_a_sites_torch_is_kept_only_if_it_runs_there(user, indexes, monkeypatch, capsys, site, own, words, taken):
    packages = write_site(user, site)
    if own:
        sites.install_torch(packages, **own)
    for name, version in (("pip", "24"), ("setuptools", "80")):
        sites.publish(indexes / "usual", name, version)
    monkeypatch.setattr(environment, "requirements_for", lambda extras: [])
    (spec,) = specs_of([*ECHO, f"cluster={site}", *words.split()])
    try:
        build = environment._plan(Site.open(spec), spec.cluster, [], {"torch": "2.14.0"}, for_ranks=True, spec=spec)
    except Refused as refusal:
        assert taken in str(refusal) and "torch_builds=[rocm7.2]" in str(refusal)
        return
    is_kept = bool(own) and taken == own["version"]
    assert build.versions["torch"] == taken
    assert any(name.startswith("torch-") for name in build.files) != is_kept
    assert (str(packages) in build.base.folders) == (is_kept or not own)
    assert ("driver 580" in capsys.readouterr().err) == (site == "slurm")


def test_uv_knows_where_each_shipped_build_is_published():
    profiles = [yaml.safe_load(path.read_text()) for path in REPO.glob("conf/cluster/*.yaml")]
    named = {build for profile in profiles for build in profile.get("software", {}).get("torch_builds", ())}
    assert "cu126" in named
    for build in (build for build in named if "*" not in build):
        command = [sys.executable, "-m", "uv", "pip", "compile", "-", "--offline", "--no-cache", "--verbose"]
        command.append(wheelhouse._TORCH_BACKEND.format(build=build))
        assert f"/{build}/torch/" in subprocess.run(command, input="torch", capture_output=True, text=True).stderr


@pytest.fixture
def marenostrum(slurm_installed):
    with Cluster(**SHAPES["marenostrum5"]) as cluster:
        yield cluster


@pytest.mark.slowest
def test_marenostrums_old_torch_and_its_neighbours_stay_out_of_a_job(marenostrum, cli, user, indexes, monkeypatch):
    packages = write_site(user, "marenostrum5")
    # As there, it is a checkout that a .pth file names.
    sites.install_torch(user.cwd / "pytorch", "2.4.0a0+git1f2e", cuda="12.4")
    (packages / "easy-install.pth").write_text(f"{user.cwd / 'pytorch'}\n")
    (packages / "torchvision.py").write_text("raise RuntimeError('built for another torch')")
    (packages / "pydantic.py").write_text("raise RuntimeError('an old one')")
    user.write("mine/helper.py", "")
    sites.repack_with_needs([*requirements_for([]), "pip", "setuptools"], indexes / "wheels")
    user.write(
        "show.py", "import helper, importlib.util as u, torch; print(torch.__version__, u.find_spec('torchvision'))"
    )
    job = ("action=command", "command.line=python show.py", "cluster=marenostrum5", "resources.gpus_per_node=1")
    log_in(marenostrum, monkeypatch)
    assert "The site's torch 2.4.0a0+git1f2e" in cli("stage", *job).stdout
    # Its user has loaded the module to submit. The supervisor's Python is the tests', which the module would break.
    (packages / "pydantic.py").unlink()
    monkeypatch.setenv("PYTHONPATH", f"{packages}:{user.cwd / 'mine'}")
    assert said_by_job(cli, user, marenostrum, *job) == ["2.14.0+cu126", "None"]


@pytest.mark.slowest
def test_leonardo_gets_a_build_for_cuda_12(cli, user, indexes, cluster, monkeypatch):
    packages = write_site(user, "leonardo", ["torch", "like_deepspeed"])
    sites.link_packages(packages, "torch|functorch|__editable__|batchyard")
    # DeepSpeed's build fails so on a node with a driver and no CUDA toolkit.
    needs = "import os, sys; assert 'bdist_wheel' not in sys.argv or os.environ['DS_IGNORE_CUDA_DETECTION'] == '1'"
    sites.write_source_archive(indexes / "wheels", "like_deepspeed", "", needs)
    user.write("show.py", "import like_deepspeed, torch; print(torch.__version__)")
    job = ("action=command", "command.line=python show.py", "cluster=leonardo", "resources.gpus_per_node=1")
    log_in(cluster, monkeypatch)
    said = cli("stage", *job, f"cluster.software.index={(indexes / 'cu130').as_uri()}", status=2).stderr
    assert "torch 2.14.0+cu130 is not a build that runs on leonardo (cu126, cu12*). Leave out" in said
    assert not (user.root / "staged/builds").exists()
    cli("stage", *job)
    assert said_by_job(cli, user, cluster, *job) == ["2.14.0+cu126"]


def test_a_job_whose_torch_would_fail_on_the_gpus_is_refused(cli, user, cluster, tiny_model, monkeypatch):
    job = ("experiment=mt-eval", f"model.name={tiny_model}", "cluster=leonardo", "cluster.account=test_project")
    job += ("cluster.software.site_modules=[]", "dry_run=true")
    default = {"torch": "2.14.0", "nvidia-cuda-runtime": "13.0.96"}
    wrong = "torch 2.14.0 (cu130) is not a build that runs on leonardo"
    monkeypatch.setattr(software_checks, "torch_here", lambda: torch_builds.torch_among(default))
    # A laptop's torch is not the one that will run.
    assert "torch-build" not in cli(*job).stderr
    log_in(cluster, monkeypatch)
    with monkeypatch.context() as changed:
        changed.setattr(software_checks, "torch_here", lambda: torch_builds.Torch("2.13.0+cpu", "cpu"))
        assert "warning: The ranks' torch 2.13.0+cpu is not a build" in cli(*job).stderr
    assert wrong in cli(*job, status=2).stderr
    cli(*job, "cluster.software.torch_builds=[cu130]")
    cli(*job, "resources.gpus_per_node=0")

    venv = sites.make_venv(user.cwd / "venv", "torch").parents[1]
    sites.install_torch(venv / sites.PACKAGES.relative_to(sys.prefix), "2.4.0", cuda="12.4")
    assert (
        "torch 2.4.0 (cu124) does not meet torch>=2.10" in cli(*job, f"cluster.software.venv={venv}", status=2).stderr
    )

    # An environment that was staged with another build, from the login node and from a laptop.
    (spec,) = specs_of(job)
    site, staged = (
        Site.open(spec),
        {"host_python": "python", "python": "python", "extras": ["train"], "versions": default},
    )
    site.write(record_file(spec.cluster, site.root), json.dumps(staged))
    monkeypatch.setattr(software_checks, "torch_here", lambda: None)
    assert wrong in cli(*job, status=2).stderr
    with pytest.raises(Refused, match=r"\(cu130\) is not a build .* To stage it"):
        forward.forward_spec(None, job, as_json=False)

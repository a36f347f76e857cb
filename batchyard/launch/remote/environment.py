"""Build the Python environment that a spec needs on its site, without the network there.

It is a venv on top of the site's Python. Its own packages come first, then those of the site's modules or image.
"""

import dataclasses
import hashlib
import importlib.metadata
import json
import os
import re
import shlex
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name, parse_wheel_filename

import batchyard
from batchyard.console.messages import counted, print_or_refuse
from batchyard.hpc_tech.containers import LIKE_APPTAINER, container_words
from batchyard.hpc_tech.software import activation_lines, loading_lines, setup_outside_jobs
from batchyard.hpc_tech.staging.interpreter import Interpreter, examine
from batchyard.hpc_tech.staging.needs import extras_for, requirements_for
from batchyard.hpc_tech.staging.record import HOST_EXTRAS, StagedEnvironment, record_file
from batchyard.hpc_tech.staging.shell import ScriptFailed
from batchyard.hpc_tech.staging.wheelhouse import Wheelhouse
from batchyard.launch.plan.checks import not_overruled
from batchyard.launch.remote.build_job import run_build
from batchyard.launch.remote.own_packages import is_project, stamp_of_own_packages
from batchyard.launch.remote.site import Site
from batchyard.spec.cluster import ClusterSpec
from batchyard.spec.errors import Problem, Refused
from batchyard.spec.spec import Spec

_KEY = "cluster.software"


@dataclass(frozen=True)
class _Build:
    base: Interpreter
    setup: list[str]
    container: list[str]
    wheelhouse: Path
    # Within the wheelhouse.
    files: list[str]
    versions: dict[str, str]

    def folder(self, site: Site) -> Path:
        """Named by all that goes into it, so that a change makes a new one beside it."""
        content = json.dumps([dataclasses.asdict(self.base), self.container[-1:], self.files], sort_keys=True)
        return site.root.staged_dir / "environments" / hashlib.sha256(content.encode()).hexdigest()[:12]

    def lines(self, site: Site) -> list[str]:
        folder, wheels = self.folder(site), _wheels_dir(site, self.base)
        paths = [str(wheels / name) for name in self.files]
        minor = self.base.version.rpartition(".")[0]
        site_packages = f"import site; list(map(site.addsitedir, {self.base.folders!a}))"
        install = [str(folder / "bin/python"), "-m", "pip", "install", "--isolated", "--no-index", "--no-deps"]
        install += ["--ignore-installed", "--no-build-isolation", "--no-cache-dir"]
        pip = next((path for path in paths if Path(path).name.startswith("pip-")), "")
        steps = [
            shlex.join(["rm", "-rf", str(folder)]),
            shlex.join([self.base.executable, "-m", "venv", "--without-pip", str(folder)]),
            f"echo {shlex.quote(site_packages)} >{shlex.quote(f'{folder}/lib/python{minor}/site-packages/site.pth')}",
            f"unset PYTHONHOME; export PYTHONPATH={shlex.quote(pip)}",
            # DeepSpeed's build compiles nothing, yet fails where it finds NVIDIA's driver and no CUDA toolkit.
            "export DS_IGNORE_CUDA_DETECTION=1",
        ]
        # What comes as source is built last, with the rest in place.
        for is_wheel in (True, False):
            if chosen := [path for path in paths if path.endswith(".whl") == is_wheel]:
                steps.append(shlex.join([*install, *chosen]))
        ready = shlex.quote(str(folder / "ready"))
        command = shlex.join([*self.container, "bash", "--norc", "-ec", "\n".join(steps)])
        return [f"[ -e {ready} ] || (", *self.setup, f"{command} && touch {ready}", ") || exit 1"]


def stage_environment(site: Site, cluster: ClusterSpec, specs: Sequence[Spec]) -> StagedEnvironment:
    """`cluster` has the site's paths. What was staged before stays in, so that earlier specs still run."""
    before, container = site.environment(cluster), cluster.software.container
    extras = sorted({*(before.extras if before else ()), *(extra for spec in specs for extra in extras_for(spec))})
    preferred = _versions_here() | (before.versions if before else {})
    ranks, host, own = None, None, stamp_of_own_packages(cluster.software.packages)
    if not container.image or container.runtime in LIKE_APPTAINER:
        ranks = _plan(site, cluster, extras, preferred, for_ranks=True, spec=specs[0])
    elif cluster.software.packages:
        reason = f"cannot be added to an image of {container.runtime}"
        raise Refused(Problem(f"{_KEY}.packages", None, reason, "Build them into the image."))
    if container.image and site.is_remote:
        host = _plan(site, cluster, sorted(HOST_EXTRAS.intersection(extras)), preferred, for_ranks=False, spec=specs[0])

    builds = {build.folder(site) / "ready": build for build in (ranks, host) if build}
    if missing := [builds[path] for path in site.missing(list(builds))]:
        for build in missing:
            if site.is_remote and build.files:
                print(f"Sending {counted(len(build.files), 'package')}", flush=True)
                _send_files(site, build)
        run_build(site, specs[0], [line for build in missing for line in build.lines(site)], list(builds))
    python = str(ranks.folder(site) / "bin/python") if ranks else container.python
    host_python = str(host.folder(site) / "bin/python") if host else sys.executable if container.image else python
    staged = StagedEnvironment(host_python, python, extras, ranks.versions if ranks else {}, own)
    if staged != before:
        site.write(record_file(cluster, site.root), json.dumps(dataclasses.asdict(staged)))
    return staged


def _wheels_dir(site: Site, python: Interpreter) -> Path:
    return site.root.staged_dir / "wheels" / f"{python.version}-{python.machine}-{python.glibc}"


def _send_files(site: Site, build: _Build) -> None:
    target = _wheels_dir(site, build.base)
    for folder in sorted({Path(name).parent for name in build.files}):
        site.run(f"mkdir -p {shlex.quote(str(target / folder))}")
        paths = [str(build.wheelhouse / name) for name in build.files if Path(name).parent == folder]
        # A package's file never changes.
        site.ssh.send(paths, target / folder, "--size-only")


def _plan(
    site: Site, cluster: ClusterSpec, extras: list[str], preferred: dict[str, str], *, for_ranks: bool, spec: Spec
) -> _Build:
    software = cluster.software
    # A module's PYTHONPATH is for the module's Python. It would come before the packages of conda or a venv.
    lines = activation_lines(software) if software.conda or software.venv else loading_lines(software)
    python, container = software.python, list[str]()
    if for_ranks and software.container.image:
        site.run(f"mkdir -p {shlex.quote(str(site.root.dir))}")
        lines, python = activation_lines(software), software.container.python
        (container,) = container_words(software.container, [site.root.dir])
    setup = [*setup_outside_jobs(cluster), *lines]
    try:
        base = examine(site.shell, setup, python, container)
    except ScriptFailed as error:
        fix = f"Name a module that has one in {_KEY}.modules, or the program in {_KEY}.python."
        raise Refused(Problem(_KEY, None, f"gives no Python to build on: {error}", "" if container else fix)) from None

    folder = _wheels_dir(site, base)
    if site.is_remote:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "batchyard/wheels", folder.name)
    wheelhouse, requirements, own = Wheelhouse(folder, base, software.index), requirements_for(extras), []
    for entry in software.packages if for_ranks else ():
        path = Path(entry).expanduser().absolute()
        if path.suffix == ".txt":
            requirements.append(f"-r {path}")
        elif is_project(entry):
            own.append(wheelhouse.add_own(entry if "://" in entry else str(path)))
        elif named := re.fullmatch(r"batchyard\[(.*)\]", entry):
            requirements += requirements_for(named[1].replace(" ", "").split(","))
        else:
            requirements.append(entry)
    print(f"Choosing packages for the site's Python {base.version}", flush=True)
    pins = wheelhouse.resolve(requirements, own, preferred)
    lacking = {name: version for name, version in pins.items() if not wheelhouse.is_on_site(name, version)}
    print_or_refuse(not_overruled(_check_torch(pins, lacking, spec), spec.skip_checks))
    files = sorted(str(file.relative_to(folder)) for file in [*wheelhouse.download(lacking), *own])
    versions = pins | {(parsed := parse_wheel_filename(wheel.name))[0]: str(parsed[1]) for wheel in own}
    return _Build(base, setup, container, folder, files, versions | {"python": base.version})


def _check_torch(pins: dict[str, str], lacking: dict[str, str], spec: Spec) -> Iterator[Problem]:
    if not (version := pins.get("torch")):
        return
    tested = next(found for found in map(Requirement, requirements_for(["train"])) if found.name == "torch")
    if not tested.specifier.contains(version, prereleases=True):
        reason = f"The site's torch {version} is kept, and batchyard is tested with {tested}"
        yield Problem("", None, reason, "Try it with rehearse=true.", "torch-build", "warning")
    vendors = {node.vendor for node in (spec.cluster.node, *(queue.node for queue in spec.cluster.queues)) if node}
    if "torch" in lacking and vendors == {"amd"} and "rocm" not in version:
        reason = f"has no torch, and the torch {version} on offer is not built for AMD's GPUs"
        fix = f"Name a module or image that has torch, or set {_KEY}.index to PyTorch's index for ROCm."
        yield Problem(_KEY, None, reason, fix, "torch-build")
    elif "torch" in lacking and vendors and version.endswith("+cpu"):
        fix = f"Set {_KEY}.index to PyTorch's index for CUDA."
        yield Problem("", None, f"torch {version} cannot use the site's GPUs", fix, "torch-build", "warning")
    elif "torch" in lacking and not spec.cluster.software.index and any(name.endswith("-cu13") for name in pins):
        reason = f"torch {version} is built for CUDA 13, which needs NVIDIA's driver 580 or later"
        fix = f"If the site's is older, set {_KEY}.index to PyTorch's index for CUDA 12.6."
        yield Problem("", None, reason, fix, "torch-build", "warning")


def _versions_here() -> dict[str, str]:
    """What a checkout pins, and over that, what is installed. Which build of a version is for the site to say."""
    pinned = Path(batchyard.__file__).parents[1] / "constraints.txt"
    found = re.findall(r"^([\w.-]+)==(\S+)", pinned.read_text() if pinned.exists() else "", re.M)
    found += [(package.name, package.version) for package in importlib.metadata.distributions() if package.name]
    return {canonicalize_name(name): version.partition("+")[0] for name, version in found}

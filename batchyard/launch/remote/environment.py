"""Build the Python environment that a spec needs on its site, without the network there.

It is a venv on top of the site's Python. Its own packages come first, then those of the site's modules or image,
unless their torch does not run batchyard there.
"""

import dataclasses
import importlib.metadata
import json
import os
import re
import shlex
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from packaging.utils import canonicalize_name, parse_wheel_filename

import batchyard
from batchyard.console.messages import counted
from batchyard.hpc_tech.containers import LIKE_APPTAINER, container_command
from batchyard.hpc_tech.side_environments import SIDE_ENVIRONMENTS
from batchyard.hpc_tech.software import activation_lines, loading_lines, setup_outside_jobs
from batchyard.hpc_tech.staging import listings
from batchyard.hpc_tech.staging.choice import choose_packages
from batchyard.hpc_tech.staging.interpreter import Interpreter, examine
from batchyard.hpc_tech.staging.needs import extras_for, requirements_for
from batchyard.hpc_tech.staging.record import HOST_EXTRAS, StagedEnvironment, record_file
from batchyard.hpc_tech.staging.shell import ScriptFailed
from batchyard.hpc_tech.staging.wheelhouse import Wheelhouse
from batchyard.launch.remote.build_job import run_build
from batchyard.launch.remote.own_packages import is_project, stamp_of_own_packages
from batchyard.launch.remote.site import Site
from batchyard.spec.cluster import ClusterSpec
from batchyard.spec.digest import json_digest
from batchyard.spec.errors import Problem, Refused
from batchyard.spec.spec import Spec

_KEY = "cluster.software"


@dataclass(frozen=True)
class _Build:
    # The Python that the venv is built on, with only those of its packages that are used.
    base: Interpreter
    # All of the site's package folders, used or not.
    site_folders: list[str]
    setup: list[str]
    container: list[str]
    wheelhouse: Path
    # The packages to install, as paths within the wheelhouse.
    files: list[str]
    versions: dict[str, str]
    # The index that its torch came from, if not the usual one.
    index: str | None

    def folder(self, site: Site) -> Path:
        """Return the venv's folder. Its name is a hash of all that goes into it, so a change makes a new venv."""
        content = [dataclasses.asdict(self.base), self.site_folders, self.container[-1:], self.files]
        return site.root.staged_dir / "environments" / json_digest(content, 12)

    def packages(self, site: Site) -> Path:
        return self.folder(site) / f"lib/python{self.base.version.rpartition('.')[0]}/site-packages"

    def lines(self, site: Site) -> list[str]:
        """Return the shell lines that build the venv, unless it is already complete."""
        folder, wheels = self.folder(site), _wheels_dir(site, self.base)
        paths = [str(wheels / name) for name in self.files]
        # If the user submits with the module loaded, its PYTHONPATH reaches the job, where it would come first.
        site_packages = f"import sys; sys.path[:] = [path for path in sys.path if path not in {self.site_folders!a}]"
        site_packages += f"\nimport site; list(map(site.addsitedir, {self.base.folders!a}))"
        install = [str(folder / "bin/python"), "-m", "pip", "install", "--isolated", "--no-index", "--no-deps"]
        install += ["--ignore-installed", "--no-build-isolation", "--no-cache-dir"]
        pip = next((path for path in paths if Path(path).name.startswith("pip-")), "")
        steps = [
            shlex.join(["rm", "-rf", str(folder)]),
            shlex.join([self.base.executable, "-m", "venv", "--without-pip", str(folder)]),
            f"echo {shlex.quote(site_packages)} >{shlex.quote(str(self.packages(site) / 'site.pth'))}",
            f"unset PYTHONHOME; export PYTHONPATH={shlex.quote(pip)}",
            # DeepSpeed's build compiles nothing, yet fails where it finds NVIDIA's driver and no CUDA toolkit.
            "export DS_IGNORE_CUDA_DETECTION=1",
        ]
        # What comes as source is built last, with the rest in place.
        for is_wheel in (True, False):
            if chosen := [path for path in paths if path.endswith(".whl") == is_wheel]:
                steps.append(shlex.join([*install, *chosen]))
        ready = folder / listings.OF_ENVIRONMENT
        command = shlex.join([*self.container, "bash", "--norc", "-ec", "\n".join(steps)])
        return [
            f"{listings.is_whole_line(ready)} || (",
            *self.setup,
            f"{command} && {listings.write_line(ready)}",
            ") || exit 1",
        ]


def stage_environment(site: Site, cluster: ClusterSpec, specs: Sequence[Spec]) -> StagedEnvironment:
    """Build the environments that the specs need on the site, and record them as current.

    `cluster` must have the site's paths. Extras that were staged before stay in, so that earlier specs still run.
    """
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

    names = sorted(set(before.side if before else ()).union(*(spec.needed_environments for spec in specs)))
    if names and not ranks:
        reason = f"the environment for {names[0]} cannot be added to an image of {container.runtime}"
        raise Refused(Problem(f"{_KEY}.container", None, reason, "Use Apptainer, or fetch the run and score it here."))
    side = {name: _plan_side(site, name, ranks) for name in names if ranks}

    builds = {build.folder(site) / listings.OF_ENVIRONMENT: build for build in (ranks, host, *side.values()) if build}
    if missing := [builds[path] for path in site.not_whole(list(builds))]:
        for build in missing:
            if site.is_remote and build.files:
                print(f"Sending {counted(len(build.files), 'package')}", flush=True)
                _send_files(site, build)
        run_build(site, specs[0], [line for build in missing for line in build.lines(site)], list(builds))
    python = str(ranks.folder(site) / "bin/python") if ranks else container.python
    host_python = str(host.folder(site) / "bin/python") if host else sys.executable if container.image else python
    versions, torch_build = (ranks.versions, ranks.base.torch_build) if ranks else ({}, "")
    pythons = {name: str(build.folder(site) / "bin/python") for name, build in side.items()}
    staged = StagedEnvironment(host_python, python, extras, versions, own, torch_build, pythons)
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
    """Plan the ranks' venv or the host's: examine the site's Python, then choose and download what it lacks."""
    software = cluster.software
    # A module's PYTHONPATH is for the module's Python. It would come before the packages of conda or a venv.
    lines = activation_lines(software) if software.conda or software.venv else loading_lines(software)
    python, container = software.python, list[str]()
    if for_ranks and software.container.image:
        site.run(f"mkdir -p {shlex.quote(str(site.root.dir))}")
        lines, python = activation_lines(software), software.container.python
        (container,) = container_command(software.container, [site.root.dir])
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
    is_overruled = "torch-build" in spec.skip_checks
    wheelhouse, pins = choose_packages(wheelhouse, cluster, requirements, own, preferred, takes_any_torch=is_overruled)
    lacking = {name: version for name, version in pins.items() if not wheelhouse.is_on_site(name, version)}
    files = sorted(str(file.relative_to(folder)) for file in [*wheelhouse.download(lacking), *own])
    versions = pins | {(parsed := parse_wheel_filename(wheel.name))[0]: str(parsed[1]) for wheel in own}
    versions["python"] = base.version
    return _Build(wheelhouse.python, base.package_folders, setup, container, folder, files, versions, wheelhouse.index)


def _plan_side(site: Site, name: str, ranks: _Build) -> _Build:
    """Plan a side environment on top of the ranks' environment, with only the packages whose versions differ."""
    print(f"Choosing packages for {name}", flush=True)
    wheelhouse, has = Wheelhouse(ranks.wheelhouse, ranks.base, ranks.index), ranks.base.versions | ranks.versions
    pins = wheelhouse.resolve(SIDE_ENVIRONMENTS[name].requirements_on(ranks.versions), [], ranks.versions)
    base = dataclasses.replace(ranks.base, versions=has, folders=[str(ranks.packages(site)), *ranks.base.folders])
    is_there = dataclasses.replace(wheelhouse, python=base).is_on_site
    lacking = {package: version for package, version in pins.items() if not is_there(package, version)}
    files = sorted(str(file.relative_to(ranks.wheelhouse)) for file in wheelhouse.download(lacking))
    return dataclasses.replace(ranks, base=base, files=files, versions=pins)


def _versions_here() -> dict[str, str]:
    """Return the preferred package versions: those installed here, or else those in a checkout's constraints.txt.

    Build tags such as +cpu are dropped, since the site decides the build.
    """
    pinned = Path(batchyard.__file__).parents[1] / "constraints.txt"
    found = re.findall(r"^([\w.-]+)==(\S+)", pinned.read_text() if pinned.exists() else "", re.M)
    found += [(package.name, package.version) for package in importlib.metadata.distributions() if package.name]
    return {canonicalize_name(name): version.partition("+")[0] for name, version in found}

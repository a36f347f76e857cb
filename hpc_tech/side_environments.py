"""Make side environments: venvs for the libraries whose requirements clash with batchyard's.

Each is layered on a base Python, and holds only what that lacks or has in the wrong version, so seldom a torch.
"""

import hashlib
import importlib.metadata
import os
import subprocess
import sys
import venv
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from batchyard.runs import files
from batchyard.spec.errors import Problem, Refused
from batchyard.spec.memo import remembered
from batchyard.spec.spec import PlannedSpec


@dataclass(frozen=True)
class SideEnvironment:
    requirements: tuple[str, ...]
    # The packages that keep the version that the base Python has.
    shared: tuple[str, ...]

    def requirements_on(self, versions: Mapping[str, str]) -> list[str]:
        """Return the requirements to install over a base Python that has these package versions."""
        return [*self.requirements, *(f"{name}=={versions[name]}" for name in self.shared if name in versions)]


SIDE_ENVIRONMENTS = {
    # COMET needs Transformers 4 and NumPy 1, and imports pkg_resources. SentencePiece 0.2.3 fails on its protobuf.
    "comet": SideEnvironment(("unbabel-comet>=2.2.7,<2.3", "setuptools<81", "sentencepiece<0.2.2"), ("torch",)),
    # The harness's tables need an older chardet. A rank imports it, so what the rank has loaded must keep its version.
    "harness": SideEnvironment(
        ("lm-eval>=0.4.13,<0.4.14",),
        ("torch", "transformers", "peft", "accelerate", "huggingface-hub", "numpy", "pydantic", "pyyaml"),
    ),
}


def _requirements_here(name: str) -> list[str]:
    found = ((one, importlib.metadata.distributions(name=one)) for one in SIDE_ENVIRONMENTS[name].shared)
    versions = {one: package.version for one, packages in found for package in list(packages)[:1]}
    return SIDE_ENVIRONMENTS[name].requirements_on(versions)


@remembered
def python_here(name: str) -> str:
    """Return the path of a side environment's Python on this machine, whether or not it has been made yet."""
    digest = hashlib.sha256(ascii([sys.prefix, sys.version, _requirements_here(name)]).encode()).hexdigest()[:12]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return str(cache / "batchyard/environments" / f"{name}-{digest}" / "bin/python")


def packages_of(python: str | Path) -> Path:
    """Return a side environment's own site-packages folder."""
    return next(Path(python).parents[1].glob("lib/python*/site-packages"))


def make_here(name: str) -> str:
    """Return a side environment's Python on this machine, and make it if it is missing. Raises `Refused`."""
    if Path(python := python_here(name)).exists():
        return python
    folder = Path(python).parents[1]
    print(f"Making the environment for {name} in {folder}. This is done once.", file=sys.stderr, flush=True)
    try:
        with files.new_folder(folder) as new:
            _install(name, new)
    except FileExistsError as error:
        # Another command was quicker, or what is there is broken.
        if not Path(python).exists():
            raise Refused(Problem("", None, f"{folder} has lost its Python", "Delete it.")) from error
    except OSError as error:
        fix = "Free some space there, or name another cache as XDG_CACHE_HOME."
        raise Refused(Problem("", None, f"{folder} cannot be made: {error.strerror}", fix)) from None
    return python


def _install(name: str, folder: Path) -> None:
    venv.create(folder, symlinks=True)
    python, given = folder / "bin/python", os.environ.get("PYTHONPATH", "").split(os.pathsep)
    base = [path for path in sys.path if path.endswith("-packages") or (path in given and Path(path).is_absolute())]
    (packages_of(python) / "site.pth").write_text(f"import site; list(map(site.addsitedir, {base!a}))\n")
    command = [str(python), "-I", "-m", "pip", "install", "--no-warn-conflicts", *_requirements_here(name)]
    if (done := subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)).returncode:
        reason = f"The environment for {name} cannot be made:\n{done.stderr.strip()[-1000:]}"
        raise Refused(Problem("", None, reason, "Check the network and pip's settings."))


def is_ready(spec: PlannedSpec, name: str) -> bool:
    # `lexists`, because a staged environment may link to a Python that exists only inside an image.
    return os.path.lexists(spec.environments.get(name, ""))


def make_ready(spec: PlannedSpec, name: str) -> bool:
    """Make a side environment if the run is local, and tell whether it is there. This is slow, so call it last."""
    if spec.cluster.scheduler == "local" and not spec.dry_run:
        make_here(name)
    return is_ready(spec, name)


def check_side_environments(spec: PlannedSpec, *, on_site: bool) -> Iterator[Problem]:
    """Refuse a job whose side environments are not staged."""
    for name in (name for name in sorted(spec.needed_environments) if not is_ready(spec, name)):
        if spec.dry_run and not on_site:
            reason = f"The environment for {name}, as a dry run does not make it"
            yield Problem("", None, reason, check="staged", level="unchecked")
        elif spec.cluster.scheduler != "local":
            yield Problem("", None, f"The environment for {name} has not been staged", check="staged")

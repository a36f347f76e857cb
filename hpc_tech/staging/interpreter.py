"""Ask a Python on the site for its version, platform and packages."""

import dataclasses
import json
import shlex
from collections.abc import Sequence
from dataclasses import dataclass

from batchyard.hpc_tech.software import shell_path
from batchyard.hpc_tech.staging.shell import ScriptFailed, Shell
from batchyard.hpc_tech.staging.torch_builds import Torch, torch_among

_PROBE_SCRIPT = """\
import json, os, platform, re, site, sys
if sys.version_info < (3, 11):
    sys.exit("%s is Python %s, and batchyard needs 3.11 or later" % (sys.executable, platform.python_version()))
from importlib import metadata, util
del sys.path[0]
# A staged environment follows the .pth files in a module's PYTHONPATH too.
for folder in os.environ.get("PYTHONPATH", "").split(os.pathsep):
    if os.path.isdir(folder):
        site.addsitedir(folder)
packages = {}
for found in metadata.distributions():
    facts = found.metadata
    if facts.get("Name") and facts.get("Version"):
        name = re.sub(r"[-_.]+", "-", facts["Name"]).lower()
        packages.setdefault(name, (facts["Version"], found.requires or []))
# Importing torch is too heavy for a login node, and a site's own build has no name in its version.
build, torch_folder = "", None
if (torch := util.find_spec("torch")) and torch.submodule_search_locations:
    folder = torch.submodule_search_locations[0]
    if os.path.isfile(file := os.path.join(folder, "version.py")):
        told = dict(re.findall(r"^(\\w+)[^=\\n]*= *['\\"](.+)['\\"]", open(file).read(), re.M))
        hip, cuda = (told.get(name, "").split(".")[:2] for name in ("hip", "cuda"))
        build = "rocm" + ".".join(hip) if hip[0] else "cu" + "".join(cuda) if cuda[0] else "cpu"
        build, torch_folder = "xpu" if "xpu" in told else build, os.path.dirname(folder)
        packages.setdefault("torch", (told.get("__version__", "0"), []))
print(json.dumps({
    "executable": sys.executable,
    "version": platform.python_version(),
    "machine": platform.machine(),
    "glibc": platform.libc_ver()[1],
    "folders": [folder for folder in sys.path if os.path.isdir(folder) and not folder.startswith(
        os.path.dirname(os.__file__)) or folder.endswith("-packages")],
    "versions": {name: version for name, (version, _) in packages.items()},
    "requires": {name: requires for name, (_, requires) in packages.items()},
    "torch_build": build,
    "torch_folder": torch_folder,
}))
"""


@dataclass(frozen=True)
class Interpreter:
    executable: str
    version: str
    machine: str
    glibc: str
    # Where its packages are, including what modules add.
    folders: list[str]
    versions: dict[str, str]
    requires: dict[str, list[str]]
    torch_build: str = ""
    torch_folder: str | None = None

    @property
    def torch(self) -> Torch | None:
        return torch_among(self.versions, self.torch_build)

    @property
    def package_folders(self) -> list[str]:
        """The folders that hold installed packages, as opposed to code that a user has put on the path."""
        return [folder for folder in self.folders if folder.endswith("-packages") or folder == self.torch_folder]

    def bare(self) -> "Interpreter":
        """Return the same Python without any of its packages."""
        return dataclasses.replace(self, folders=[], versions={}, requires={}, torch_build="", torch_folder=None)


def examine(shell: Shell, setup: Sequence[str], python: str, container: Sequence[str] = ()) -> Interpreter:
    """Run a Python on the site and return its description, leaving out ~/.local. Raises `ScriptFailed`."""
    command = f"{shlex.join(container)} {shell_path(python)} -s -c {shlex.quote(_PROBE_SCRIPT)}"
    output, _ = shell.run("\n".join([*setup, command]))
    try:
        return Interpreter(**json.loads(output.splitlines()[-1]))
    except (IndexError, ValueError):
        raise ScriptFailed(f"{python} answered {output[-200:]!r}") from None

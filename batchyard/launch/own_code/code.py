"""Describe the user's files that a run will execute, and tell which files count as such."""

import hashlib
import os
import re
import sys
from dataclasses import dataclass, field
from pathlib import Path

from batchyard.hpc_tech.secrets import telltale_values
from batchyard.runs.folder import Root
from batchyard.spec.memo import remembered
from batchyard.spec.secrets import is_credential

SHELL_SUFFIXES = (".sh", ".bash", ".slurm", ".sbatch")
SCRIPT_SUFFIXES = (".py", *SHELL_SUFFIXES, ".pl", ".R", ".r", ".jl", ".js", ".rb", ".lua", ".awk")
CONFIG_SUFFIXES = (".yaml", ".yml", ".toml", ".ini", ".cfg", ".gin")
_MOST_COPIED_BYTES = 5_000_000
_SYSTEM = re.compile(r"((/usr(/local)?)?/(s?bin|lib(64|exec)?)|/(etc|dev|proc|sys)|.*/(site|dist)-packages)(/|$)")
_SETTING = re.compile(r"""(?<![\w-])([\w-]+)["']?\s*[=:]\s*["']?([^\s"'$({\[]{8,})(?=["'\s]|$)""")


@dataclass(frozen=True)
class Project:
    folder: str
    root: Root
    secret_names: tuple[str, ...]


@dataclass
class Code:
    """The user's files that one run executes, by their absolute paths."""

    folder: str
    digests: dict[str, str] = field(default_factory=dict)
    # The files that are read from their original path, so that a copy cannot replace them.
    in_place: set[str] = field(default_factory=set)
    # The text of every other file, and under "" the shell line. Shell text is rewritten to name the copies.
    copies: dict[str, str] = field(default_factory=dict)
    # The folders of the editable installs that it imports from.
    installs: set[str] = field(default_factory=set)
    # Files that it names and may write itself, each with a digest of the script or line that names it.
    awaited: dict[str, str] = field(default_factory=dict)
    # The files that may be read long after the start, such as by a line's second program.
    late: set[str] = field(default_factory=set)

    def name_of(self, path: str) -> str:
        """Return a file's name within the project, which stays the same when the project is moved."""
        inside = f"{self.folder.rstrip('/')}/"
        return path.removeprefix(inside) if path.startswith(inside) else path.rpartition("/")[2]

    @property
    def fingerprint(self) -> str | None:
        listing = sorted(f"{self.name_of(path)}\0{digest}" for path, digest in self.digests.items())
        return digest_of(os.fsencode("\0".join(listing))) if listing else None

    def add(self, other: "Code") -> None:
        self.digests |= other.digests
        self.in_place |= other.in_place
        self.copies |= other.copies
        self.installs |= other.installs
        self.awaited |= other.awaited
        self.late |= other.late

    def add_file(self, path: str, project: Project, *, in_place: bool) -> bool:
        """Add a file, and return whether it is read in place, as one that is large or holds a secret must be."""
        content = read_once(path) or b""
        self.digests[path] = _digest_once(content)
        if in_place or not _may_be_copied(content, project.secret_names):
            self.in_place.add(path)
            return True
        self.copies.setdefault(path, os.fsdecode(content))
        return False

    def is_input_file(self, path: str, named_by: bytes, project: Project) -> bool:
        """Tell whether a file is an input: it exists, and is not the output of an earlier run of the text that names
        it.

        A script or config that is not an input is noted in `awaited`.
        """
        content, naming = read_once(path), _digest_once(named_by)
        if content is not None and not _was_written(project.root, naming, self.name_of(path), content):
            return True
        if path.endswith((*SCRIPT_SUFFIXES, *CONFIG_SUFFIXES, ".json")):
            self.awaited[path] = naming
        return False


def digest_of(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def read(path: str) -> bytes | None:
    try:
        return Path(path).read_bytes() if os.path.isfile(path) else None  # noqa: PTH113
    except OSError:
        return None


# Each file is read once, so that all points of a sweep, their ids and their copies see the same content.
read_once = remembered(read)
real_path = remembered(os.path.realpath)
_digest_once = remembered(digest_of)


def may_be_own_code(path: str) -> bool:
    """Tell whether a file can be the user's code. Installed files are not, nor hidden ones such as .bashrc and .env."""
    folder, name = os.path.split(path)
    return not name.startswith(".") and not name.endswith(".env") and not is_installed(folder)


@remembered
def is_installed(folder: str) -> bool:
    """Tell whether a folder belongs to the system or to an environment, and so holds none of the user's code."""
    if _SYSTEM.match(folder) or any(
        Path(folder).is_relative_to(f"{sys.base_prefix}/{part}") for part in ("bin", "lib")
    ):
        return True
    # Only an environment's bin, lib and etc count, since a project may lie in its top folder.
    tops = (place.parent for place in (Path(folder), *Path(folder).parents) if place.name in ("bin", "lib", "etc"))
    return any(os.path.exists(top / mark) for top in tops for mark in ("pyvenv.cfg", "conda-meta"))  # noqa: PTH110


@remembered
def _may_be_copied(content: bytes, secret_names: tuple[str, ...]) -> bool:
    """Tell whether a file may be copied: it is not large or binary, and holds no credential.

    A credential is the value of a secret variable in this shell, or one that the file itself sets.
    """
    if len(content) > _MOST_COPIED_BYTES or b"\0" in content:
        return False
    text = os.fsdecode(content)
    if any(secret in text for secret in _secrets(secret_names)):
        return False
    # A digit tells most secrets from a program's `token = next_token`.
    return not any(re.search(r"\d", value) and is_credential(name, value) for name, value in _SETTING.findall(text))


@remembered
def _secrets(names: tuple[str, ...]) -> list[str]:
    return list(telltale_values(names).values())


def written_mark(root: Root, named_by: str, name: str, content: bytes) -> Path:
    """Return the marker file which says that a run wrote this content itself, so that it is not the run's input."""
    return root.cache_dir / "written" / digest_of(os.fsencode(f"{named_by}\0{name}\0") + content)


@remembered
def _was_written(root: Root, named_by: str, name: str, content: bytes) -> bool:
    return written_mark(root, named_by, name, content).exists()

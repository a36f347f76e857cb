"""The files that a run will execute, and which files can be among them."""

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
    """The files of one run, by their absolute paths."""

    folder: str
    digests: dict[str, str] = field(default_factory=dict)
    # Those that are read where they lie, so that no copy can stand in for them.
    in_place: set[str] = field(default_factory=set)
    # The texts of the others, and under "" the line. A shell's are rewritten to name the copies.
    copies: dict[str, str] = field(default_factory=dict)
    # Where its modules of editable installs are imported from.
    installs: set[str] = field(default_factory=set)
    # Files that it names and may write itself, each with a digest of the text that names it.
    awaited: dict[str, str] = field(default_factory=dict)
    # Those that may be read long after the start, as by a line's second program.
    late: set[str] = field(default_factory=set)

    def name_of(self, path: str) -> str:
        """The same wherever the project lies."""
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

    def take(self, path: str, project: Project, *, in_place: bool) -> bool:
        """Count a file in. Returns whether it is read in place after all."""
        content = read_once(path) or b""
        self.digests[path] = _digest_once(content)
        if in_place or not _may_be_copied(content, project.secret_names):
            self.in_place.add(path)
            return True
        self.copies.setdefault(path, os.fsdecode(content))
        return False

    def is_given(self, path: str, named_by: bytes, project: Project) -> bool:
        """Whether a file is there, and is not what an earlier run of the text that names it has left."""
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


# All points of a sweep, their ids and their copies see one state of each file.
read_once = remembered(read)
real_path = remembered(os.path.realpath)
_digest_once = remembered(digest_of)


def may_count(path: str) -> bool:
    """Hidden files such as .bashrc and .env set up a shell, and are no part of a project."""
    folder, name = os.path.split(path)
    return not name.startswith(".") and not name.endswith(".env") and not is_installed(folder)


@remembered
def is_installed(folder: str) -> bool:
    """Whether a folder belongs to the system or to an environment, and so holds none of the user's code."""
    if _SYSTEM.match(folder) or any(
        Path(folder).is_relative_to(f"{sys.base_prefix}/{part}") for part in ("bin", "lib")
    ):
        return True
    # Only their own subfolders, as a project may lie in the top folder of its environment.
    tops = (place.parent for place in (Path(folder), *Path(folder).parents) if place.name in ("bin", "lib", "etc"))
    return any(os.path.exists(top / mark) for top in tops for mark in ("pyvenv.cfg", "conda-meta"))  # noqa: PTH110


@remembered
def _may_be_copied(content: bytes, secret_names: tuple[str, ...]) -> bool:
    """Not what is large or binary, and nothing with a credential: one that this shell has, or that the file sets."""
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
    """Exists once a run has itself left this content in a file that it names, which is then no input of that run."""
    return root.cache_dir / "written" / digest_of(os.fsencode(f"{named_by}\0{name}\0") + content)


@remembered
def _was_written(root: Root, named_by: str, name: str, content: bytes) -> bool:
    return written_mark(root, named_by, name, content).exists()

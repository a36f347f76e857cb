"""Copy the code at submission into a folder named by its hash, which jobs run in place of the live files."""

import contextlib
import hashlib
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import batchyard
from batchyard.runs import files
from batchyard.runs.folder import Root
from batchyard.spec.errors import Problem, Refused
from batchyard.spec.memo import remembered

_USER_SUFFIXES = (".py", ".yaml", ".yml")
_SKIPPED_FOLDERS = {"__pycache__", "node_modules", "outputs", "multirun", "wandb", "site-packages"}
_MOST_USER_ENTRIES = 50_000
_MOST_BYTES = 5_000_000
_VARIABLES_FILE = re.compile(r"^\.env(\.|rc$)|\.env$")
# Python runs a folder through this file, with the folder first on its path and the working directory not on it.
_MAIN = b"""\
import importlib
import os
import sys

sys.path.insert(1, os.path.join(os.path.dirname(__file__), "user"))
sys.exit(importlib.import_module("batchyard.launch.job." + sys.argv[1]).main(sys.argv[2:]))
"""


@dataclass(frozen=True)
class Snapshot:
    dir: Path
    contents: dict[str, bytes]
    left_out: Sequence[str] = ()

    def write(self) -> None:
        with contextlib.suppress(FileExistsError):
            if not self.dir.exists():
                with files.new_folder(self.dir) as folder:
                    for parent in sorted({name.rpartition("/")[0] for name in self.contents}):
                        (folder / parent).mkdir(parents=True, exist_ok=True)
                    for name, content in self.contents.items():
                        (folder / name).write_bytes(content)
                return
        # Cleaning spares a snapshot that was used lately. Only its owner can mark it.
        with contextlib.suppress(PermissionError):
            os.utime(self.dir)
        self._mend()

    def _mend(self) -> None:
        """Write purged or edited files again, one by one, since jobs may be running from this snapshot."""
        for name, content in self.contents.items():
            path = self.dir / name
            with contextlib.suppress(FileNotFoundError):
                if path.read_bytes() == content:
                    continue
            path.parent.mkdir(parents=True, exist_ok=True)
            files.write_bytes(path, content)


def entry_command(python: str, snapshot_dir: Path, module: str) -> list[str]:
    return [python, "-u", str(snapshot_dir), module]


@remembered
def snapshot_of(user_folders: frozenset[str | None], root: Path) -> Snapshot:
    contents, left_out = {"__main__.py": _MAIN} | package_files(root), list[str]()
    for folder in sorted(filter(None, user_folders)):
        found = read_user_files(Path(folder), root, _USER_SUFFIXES, left_out)
        contents |= {f"user/{name}": content for name, content in found.items()}
    return Snapshot(Root(root).code_dir / digest_of(contents), contents, left_out)


def digest_of(contents: Mapping[str, bytes]) -> str:
    digest = hashlib.sha256()
    for name, content in sorted(contents.items()):
        digest.update(f"{name}\0{len(content)}\0".encode(errors="surrogateescape") + content)
    return digest.hexdigest()[:12]


def package_files(root: Path) -> dict[str, bytes]:
    # A checkout's package is made of links.
    found = _walk(Path(batchyard.__file__).parent, root, follow_links=True)
    return {f"batchyard/{name}": path.read_bytes() for name, path in found if not path.name.startswith(".")}


def read_user_files(top: Path, root: Path, suffixes: tuple[str, ...], left_out: list[str]) -> dict[str, bytes]:
    """Read a user's files with these suffixes. The names of .env files and large files are added to `left_out`."""
    contents = {}
    for name, path in _walk(top, root, follow_links=False):
        is_large = not name.endswith(".py") and path.stat().st_size > _MOST_BYTES
        if _VARIABLES_FILE.search(path.name) or (is_large and not path.name.startswith(".")):
            left_out.append(name)
        elif name.endswith(suffixes) and not path.name.startswith("."):
            contents[name] = path.read_bytes()
    return contents


def check_contents(
    contents: Mapping[str, bytes], left_out: Sequence[str], secrets: Mapping[str, str]
) -> Iterator[Problem]:
    if left_out:
        listed = ", ".join(sorted(left_out)[:5]) + (f" and {len(left_out) - 5:,} more" if len(left_out) > 5 else "")
        reason = f"The snapshot leaves out .env files and data over {_MOST_BYTES / 1e6:g} MB: {listed}"
        yield Problem("", None, reason, check="snapshot", level="warning")
    for name, content in contents.items():
        for variable, secret in secrets.items():
            if not name.startswith("batchyard/") and os.fsencode(secret) in content:
                reason = f"{name.partition('/')[2]} holds the value of ${variable}, which the snapshot would copy"
                yield Problem("", None, reason, "Read it from the environment instead.", "secrets")


def _walk(top: Path, root: Path, *, follow_links: bool) -> Iterator[tuple[str, Path]]:
    entries = 0
    for folder, folders, names in os.walk(top, followlinks=follow_links):
        here = Path(folder)
        if here != top and (here == root or {"pyvenv.cfg", "conda-meta"} & {*names, *folders}):
            folders.clear()
            continue
        if (entries := entries + len(folders) + len(names)) > _MOST_USER_ENTRIES:
            reason = f"holds over {_MOST_USER_ENTRIES:,} files, too many to search for code to snapshot"
            raise Refused(Problem("action.code", top, reason, "Keep the code in a folder of its own."))
        folders[:] = [name for name in folders if not name.startswith(".") and name not in _SKIPPED_FOLDERS]
        prefix = "" if here == top else f"{os.path.relpath(folder, top)}/"
        yield from ((prefix + name, path) for name in names if (path := here / name).is_file())

"""Recognize and fingerprint the entries of `cluster.software.packages` that are the user's own files or folders."""

from collections.abc import Sequence
from pathlib import Path

from batchyard.launch.snapshot import digest_of, read_user_files
from batchyard.runs.folder import Root

_SOURCE_SUFFIXES = (".py", ".toml", ".cfg")


def is_project(entry: str) -> bool:
    """Tell whether an entry is a wheel, or a folder or URL to build one from."""
    return "/" in entry or entry == "." or entry.endswith(".whl")


def stamp_of_own_packages(entries: Sequence[str]) -> str:
    """Return a digest of the user's own packages and requirements files, or "" if this machine has none of them."""
    contents = {}
    for entry in entries:
        path = Path(entry).expanduser().absolute()
        if path.is_file() and (is_project(entry) or path.suffix == ".txt"):
            contents[entry] = path.read_bytes()
        elif path.is_dir() and is_project(entry):
            found = read_user_files(path, Root.locate().dir, _SOURCE_SUFFIXES, [])
            # Building the wheel leaves copies in build/.
            contents |= {f"{entry}/{name}": code for name, code in found.items() if not name.startswith("build/")}
    return digest_of(contents) if contents else ""

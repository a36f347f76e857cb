"""Keep a listing of each staged folder's files, to know later which are ours and whether a purge has deleted any.

Sites delete files by age and leave the folders, so a folder that exists may still be incomplete.
"""

import os
import shlex
from pathlib import Path

# The listing's file name in an environment, and in a version of an input or of the code.
OF_ENVIRONMENT, OF_VERSION = "ready", ".ready"


def _find_files_line(listing: Path) -> str:
    """Return shell code that prints the folder's files, except those that Python or rsync would write again."""
    skipped = rf"-name __pycache__ -o -name .partial -o -name '{OF_VERSION}*' -o -path './{listing.name}*'"
    return rf"find . \( {skipped} \) -prune -o ! -type d -print | LC_ALL=C sort"


def write_line(listing: Path) -> str:
    """Return shell code that writes `listing`, with the names of the files in its folder."""
    folder, name = shlex.quote(str(listing.parent)), shlex.quote(listing.name)
    return f"(cd {folder} && {_find_files_line(listing)} >{name}.$$ && mv {name}.$$ {name})"


def is_whole_line(listing: Path) -> str:
    """Return shell code that succeeds if the listing and every file in it exist. It opens none of those files."""
    folder, name = shlex.quote(str(listing.parent)), shlex.quote(listing.name)
    gone = f"{_find_files_line(listing)} | LC_ALL=C comm -13 - {name}"
    return f'(cd {folder} 2>/dev/null && [ -f {name} ] && [ -z "$({gone})" ])'


def listed(listing: Path) -> list[Path]:
    """Return the files in a listing on this machine, and the listing itself. An empty or missing one gives none."""
    try:
        names = [name for name in os.fsdecode(listing.read_bytes()).split("\n") if name.startswith("./")]
    except OSError:
        return []
    return [*(listing.parent / name for name in names), listing] if names else []

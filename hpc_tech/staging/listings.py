"""List a staged folder's files as it is finished, to know later which are ours and whether a purge has taken any.

Sites delete files by age and leave the folders, so a folder's being there says nothing.
"""

import os
import shlex
from pathlib import Path

# The listing in an environment, and in a version of an input or of the code.
OF_ENVIRONMENT, OF_VERSION = "ready", ".ready"


def _present(listing: Path) -> str:
    """Python writes its compiled files again, and rsync its hidden ones."""
    skipped = rf"-name __pycache__ -o -name .partial -o -name '{OF_VERSION}*' -o -path './{listing.name}*'"
    return rf"find . \( {skipped} \) -prune -o ! -type d -print | LC_ALL=C sort"


def write_line(listing: Path) -> str:
    """Shell code that lists the files of the folder that `listing` is in."""
    folder, name = shlex.quote(str(listing.parent)), shlex.quote(listing.name)
    return f"(cd {folder} && {_present(listing)} >{name}.$$ && mv {name}.$$ {name})"


def is_whole_line(listing: Path) -> str:
    """Shell code that succeeds if the listing and all that it names are there. It reads folders, and opens no file."""
    folder, name = shlex.quote(str(listing.parent)), shlex.quote(listing.name)
    gone = f"{_present(listing)} | LC_ALL=C comm -13 - {name}"
    return f'(cd {folder} 2>/dev/null && [ -f {name} ] && [ -z "$({gone})" ])'


def listed(listing: Path) -> list[Path]:
    """The files that a listing on this machine names, and itself. An empty one vouches for nothing."""
    try:
        names = [name for name in os.fsdecode(listing.read_bytes()).split("\n") if name.startswith("./")]
    except OSError:
        return []
    return [*(listing.parent / name for name in names), listing] if names else []

"""Paths as users type them."""

import os
from pathlib import Path

# Set on a site for a command that was typed on another machine. It holds the overrides that name the site there.
SITE_VARIABLE = "BATCHYARD_SITE_WORDS"


def absolute(path: str) -> Path:
    """Make a path absolute and expand `~`, without resolving links.

    A `~name` that is no user's stays as it is, where `Path.expanduser` would raise.
    """
    return Path(os.path.abspath(os.path.expanduser(path)))  # noqa: PTH100, PTH111


def found_within(folder: Path, name: str) -> Path | None:
    """Find what a file in `folder` names by a path, also if the folder has been moved since the path was written.

    What the path has after the folder's own name is looked for first, then the path itself, then any end of it.
    """
    parts = Path(name).parts
    ends = {start: folder.joinpath(*parts[start:]) for start in range(len(parts))}
    moved = [path for start, path in ends.items() if start and parts[start - 1] == folder.name]
    return next((path for path in (*moved, absolute(name), *ends.values()) if os.path.exists(path)), None)  # noqa: PTH110

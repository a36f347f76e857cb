"""Find where a site keeps runs, and check that the root folder can hold them."""

import os
import shutil
import string
import tempfile
from collections.abc import Iterator
from pathlib import Path

import psutil

from batchyard.spec.cluster import ClusterSpec
from batchyard.spec.errors import Problem

_IN_MEMORY = ("tmpfs", "ramfs")
_ON_A_DISK = ("ext3", "ext4", "xfs", "btrfs", "zfs", "overlay")
_TEMPORARY = ("/tmp", "/var/tmp")


def _expand(template: str, cluster: ClusterSpec) -> Path | None:
    """Fill in a path's variables. Returns None if one is unset, as it is on any machine but the site's."""
    variables = {**os.environ, **({"account": cluster.account} if cluster.account else {})}
    try:
        return Path(string.Template(template).substitute(variables))
    except (KeyError, ValueError):
        return None


def project_root(cluster: ClusterSpec) -> str | None:
    """Return the site's default root for runs, if its parent folder exists on this machine."""
    root = _expand(cluster.storage.root, cluster) if cluster.storage.root else None
    return str(root) if root and root.parent.is_dir() else None


def _nearest_existing(path: Path) -> Path:
    return next(folder for folder in (path, *path.parents) if os.path.lexists(folder))


def free_bytes(root: Path) -> int:
    """Return the free space on the disk that holds the root, or will hold it."""
    return shutil.disk_usage(next(folder for folder in (root, *root.parents) if os.path.isdir(folder))).free  # noqa: PTH112


def try_writing(root: Path) -> Iterator[Problem]:
    """Write a test file under the root, since a full quota shows only when something is written."""
    try:
        with tempfile.TemporaryFile(dir=_nearest_existing(root)) as file:
            file.write(os.urandom(1 << 20))
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        yield Problem("root", root, f"cannot be written: {error.strerror}", "Free some space, or choose another root.")


def check_root(root: Path, cluster: ClusterSpec) -> Iterator[Problem]:
    existing, fix = _nearest_existing(root), "Choose another with root=DIR or $BATCHYARD_ROOT."
    if not existing.is_dir():
        yield Problem("root", root, f"{existing} is not a folder", fix)
    elif not os.access(existing, os.W_OK | os.X_OK):
        yield Problem("root", root, f"{existing} is not writable", fix, "root")
    for purge in cluster.storage.purged:
        if (folder := _expand(purge.path, cluster)) and root.resolve().is_relative_to(folder.resolve()):
            reason = f"{cluster.name} deletes files under {purge.path} after {purge.days} days"
            yield Problem("root", root, reason, "Copy what you keep elsewhere.", "purge", "warning")


def node_local_folder(root: Path, cluster: ClusterSpec) -> str | None:
    """Return the node-local folder that the root lies in, or None if the root may be shared between nodes.

    The profile tells, or else the kind of file system. A local disk counts only under /tmp and /var/tmp, since this
    machine may serve any other folder to the nodes.
    """
    real = root.resolve()
    for template in cluster.storage.node_local:
        if (folder := _expand(template, cluster)) and real.is_relative_to(folder.resolve()):
            return template
    mounts = [mount for mount in psutil.disk_partitions(all=True) if real.is_relative_to(mount.mountpoint)]
    mount = max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)
    if mount is None or mount.fstype in _IN_MEMORY:
        return mount.mountpoint if mount else None
    return next((name for name in _TEMPORARY if real.is_relative_to(name) and mount.fstype in _ON_A_DISK), None)


def check_disk_space(root: Path, bytes_by_run: list[int]) -> Iterator[Problem]:
    """Check that the disk has space for the runs' checkpoints and models.

    If each run fits alone it is only a warning, since finished runs can be cleaned while the sweep goes on.
    """
    free = free_bytes(root)
    if (needed := sum(bytes_by_run)) > free:
        reason = f"has {free / 1e9:,.2f} GB free, and checkpoints and models need about {needed / 1e9:,.2f} GB"
        fix = "Free space with the clean command, lower trainer.save_total_limit, or choose another root."
        yield Problem("root", root, reason, fix, "disk-space", "error" if max(bytes_by_run) > free else "warning")

"""Record which staged environment is current for a site's software. Restaging changes the record, never the venv."""

import hashlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from batchyard.hpc_tech.staging.listings import OF_ENVIRONMENT
from batchyard.hpc_tech.staging.torch_builds import Torch, torch_among
from batchyard.runs import files
from batchyard.runs.folder import Root
from batchyard.spec.cluster import ClusterSpec

# With a container, planning still runs on the host, and it reads the data.
HOST_EXTRAS = {"data"}
PURGED = "The staged environment has lost files, probably to the site's purge"


@dataclass(frozen=True)
class StagedEnvironment:
    # `host_python` submits and supervises, and `python` runs the ranks. They differ only with a container.
    host_python: str
    python: str
    extras: list[str]
    versions: dict[str, str]
    # A digest of the sources of the user's own packages.
    own_packages: str = ""
    # The build of the site's own torch, if that is used. Its version string may not name the build.
    torch_build: str = ""
    # The Python of each side environment, by its name.
    side: dict[str, str] = field(default_factory=dict)

    @property
    def torch(self) -> Torch | None:
        return torch_among(self.versions, self.torch_build)

    def listings(self, root: Root) -> list[Path]:
        """Return the file listings of the venvs that staging built. A site's or an image's own Python has none."""
        folders = (Path(python).parent.parent for python in {self.python, self.host_python, *self.side.values()})
        return [folder / OF_ENVIRONMENT for folder in folders if folder.parent == root.staged_dir / "environments"]

    def lacking(self, extras: set[str]) -> list[str]:
        """Return those of the extras that were not staged.

        With no `versions`, the ranks use an image's own packages, so only the host's extras count.
        """
        return sorted((extras if self.versions else extras & HOST_EXTRAS) - set(self.extras))


def record_file(cluster: ClusterSpec, root: Root) -> Path:
    # Each submission checks the staged torch against `torch_builds`, so changing that needs no new record.
    left_out: dict[str, Any] = {"container": {"mounts", "options"}, "torch_builds": True}
    software = cluster.software.model_dump_json(exclude_defaults=True, exclude=left_out)
    key = hashlib.sha256(f"{cluster.name} {software}".encode()).hexdigest()[:12]
    return root.staged_dir / "environments" / f"{key}.json"


def staged_environment(cluster: ClusterSpec, root: Root) -> StagedEnvironment | None:
    record = files.read_json(record_file(cluster, root))
    return StagedEnvironment(**record) if record else None

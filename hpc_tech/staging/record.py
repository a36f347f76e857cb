"""Which staged environment is the current one for a site's software. An environment never changes; its record does."""

import hashlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from batchyard.hpc_tech.staging.listings import OF_ENVIRONMENT
from batchyard.hpc_tech.staging.torch_builds import Torch, torch_among
from batchyard.runs import files
from batchyard.runs.folder import Root
from batchyard.spec.cluster import ClusterSpec

# Under a container, the host still plans, and so reads the data.
HOST_EXTRAS = {"data"}
PURGED = "The staged environment has lost files, as to the site's purge"


@dataclass(frozen=True)
class StagedEnvironment:
    # The Python that submits and supervises, and that of the ranks. They differ under a container.
    host_python: str
    python: str
    extras: list[str]
    versions: dict[str, str]
    # A digest of the sources of the user's own packages.
    own_packages: str = ""
    # That of the site's own torch, where it is kept: its version may not tell.
    torch_build: str = ""
    # The Python of each side environment, by its name.
    side: dict[str, str] = field(default_factory=dict)

    @property
    def torch(self) -> Torch | None:
        return torch_among(self.versions, self.torch_build)

    def listings(self, root: Root) -> list[Path]:
        """Those of the environments that were built for it. The other Pythons are the site's or an image's."""
        folders = (Path(python).parent.parent for python in {self.python, self.host_python, *self.side.values()})
        return [folder / OF_ENVIRONMENT for folder in folders if folder.parent == root.staged_dir / "environments"]

    def lacking(self, extras: set[str]) -> list[str]:
        """Without versions, the ranks' packages are the image's own, and only the host's were staged."""
        return sorted((extras if self.versions else extras & HOST_EXTRAS) - set(self.extras))


def record_file(cluster: ClusterSpec, root: Root) -> Path:
    # A submission holds the staged torch to the builds that run, so a change of those needs no other record.
    left_out: dict[str, Any] = {"container": {"mounts", "options"}, "torch_builds": True}
    software = cluster.software.model_dump_json(exclude_defaults=True, exclude=left_out)
    key = hashlib.sha256(f"{cluster.name} {software}".encode()).hexdigest()[:12]
    return root.staged_dir / "environments" / f"{key}.json"


def staged_environment(cluster: ClusterSpec, root: Root) -> StagedEnvironment | None:
    record = files.read_json(record_file(cluster, root))
    return StagedEnvironment(**record) if record else None

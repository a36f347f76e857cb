"""Tell which builds of torch run at a site. Builds have PyTorch's names, such as `cu126`, `rocm7.1` or `cpu`."""

import contextlib
import fnmatch
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from batchyard.spec.cluster import ClusterSpec

_OF_VENDOR = {"nvidia": "cu*", "amd": "rocm*"}


@dataclass(frozen=True)
class Torch:
    version: str
    # Empty if it is unknown.
    build: str

    def __str__(self) -> str:
        is_named = not self.build or self.version.endswith(f"+{self.build}")
        return f"torch {self.version}" + ("" if is_named else f" ({self.build})")


def torch_among(versions: Mapping[str, str], build: str = "") -> Torch | None:
    """Return the torch in a set of packages, or None.

    Unless `build` is given, it comes from torch's version string, or else from the version of NVIDIA's runtime package.
    """
    if not (version := versions.get("torch")):
        return None
    if tag := re.search(r"\+(cpu|xpu|cu\d+|rocm\d+\.\d+)", version):
        return Torch(version, build or tag[1])
    runtimes = (found for name, found in sorted(versions.items()) if name.startswith("nvidia-cuda-runtime"))
    return Torch(version, build or next(("cu" + "".join(found.split(".")[:2]) for found in runtimes), ""))


def allowed_builds(cluster: ClusterSpec) -> list[str]:
    """Return patterns for the builds that run at a site: the profile's own, or else any for its GPUs' vendor."""
    nodes = (cluster.node, *(queue.node for queue in cluster.queues))
    return cluster.software.torch_builds or sorted({_OF_VENDOR[node.vendor] for node in nodes if node and node.gpus})


def torch_needed_by(requirements: Iterable[str]) -> str | None:
    """Return the version specifier that these requirements put on torch, or None if none of them names torch."""
    from packaging.requirements import InvalidRequirement, Requirement

    found = []
    for line in requirements:
        with contextlib.suppress(InvalidRequirement):
            if (needed := Requirement(line)).name.lower() == "torch":
                found.append(str(needed.specifier))
    return ",".join(filter(None, found)) if found else None


def why_unfit(torch: Torch, cluster: ClusterSpec, needed: str) -> str | None:
    """Return why this torch cannot run batchyard at the site, or None if it can."""
    from packaging.specifiers import SpecifierSet

    # Vendors call their build of a release 2.10.0a0, which would come before 2.10.
    release = re.match(r"\d+(\.\d+)*", torch.version)
    if release and not SpecifierSet(needed).contains(release[0] + f"+{torch.build}" * bool(torch.build)):
        return f"{torch} does not meet torch{needed}"
    allowed = allowed_builds(cluster)
    # A build for ROCm always says so, and one for CUDA may not.
    may_be_cuda = not torch.build and any(pattern.startswith("cu") for pattern in allowed)
    if allowed and not may_be_cuda and not any(fnmatch.fnmatchcase(torch.build, pattern) for pattern in allowed):
        return f"{torch} is not a build that runs on {cluster.name} ({', '.join(allowed)})"
    return None

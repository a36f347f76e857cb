"""Choose the packages to stage, around a torch that runs on the site: its own, or else a downloaded one."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from batchyard.console.messages import warn
from batchyard.hpc_tech.staging.needs import requirements_for
from batchyard.hpc_tech.staging.torch_builds import (
    allowed_builds,
    torch_among,
    torch_needed_by,
    why_unfit,
)
from batchyard.hpc_tech.staging.wheelhouse import Wheelhouse
from batchyard.spec.cluster import ClusterSpec
from batchyard.spec.errors import Problem, Refused

_KEY = "cluster.software"


def choose_packages(
    wheelhouse: Wheelhouse,
    cluster: ClusterSpec,
    requirements: Sequence[str],
    own: Sequence[Path],
    preferred: Mapping[str, str],
    *,
    takes_any_torch: bool,
) -> tuple[Wheelhouse, dict[str, str]]:
    """Return the wheelhouse to download from, and every package's version.

    If the site's torch is unfit, the wheelhouse's Python has none of the site's packages.
    """
    pins, named = None, torch_needed_by(requirements)
    needed = named or torch_needed_by(requirements_for(["train"])) or ""
    if named is None:
        # One of the user's packages may still depend on torch.
        pins = wheelhouse.resolve(requirements, own, preferred)
        if "torch" not in pins:
            return wheelhouse, pins
    reason = None
    if present := wheelhouse.python.torch:
        if takes_any_torch or not (reason := why_unfit(present, cluster, needed)):
            return wheelhouse, pins or wheelhouse.resolve(requirements, own, preferred)
        # The packages beside it, such as torchvision, were built against it, and fail to load with another.
        print(f"The site's {reason}, so none of the site's packages are used", flush=True)
        wheelhouse = dataclasses.replace(wheelhouse, python=wheelhouse.python.bare())
    if (before := torch_among(preferred)) and why_unfit(before, cluster, needed):
        preferred = {name: version for name, version in preferred.items() if name != "torch"}
    for index in _indexes_of_torch(wheelhouse, cluster):
        wheelhouse = dataclasses.replace(wheelhouse, index=index)
        pins = wheelhouse.resolve(requirements, own, preferred)
        offered = torch_among(pins)
        if takes_any_torch or not offered or not (wrong := why_unfit(offered, cluster, "")):
            is_chosen = index or cluster.software.torch_builds or takes_any_torch
            if offered and offered.build.startswith("cu13") and not is_chosen:
                fix = f"If the site's is older, set {_KEY}.torch_builds=[cu126]."
                warn(f"{offered} is built for CUDA 13, which needs NVIDIA's driver 580 or later", fix)
            return wheelhouse, pins
    has = f"the site's {reason}" if reason else "the site has no torch"
    raise Refused(Problem(_KEY, None, f"{has}, and the index's {wrong}", _fix(cluster), "torch-build"))


def _indexes_of_torch(wheelhouse: Wheelhouse, cluster: ClusterSpec) -> Iterator[str | None]:
    """Yield where to look for torch, in order. None stands for pip's own index."""
    builds = [build for build in cluster.software.torch_builds if "*" not in build]
    if cluster.software.index or not builds:
        yield cluster.software.index
    else:
        yield from map(wheelhouse.index_of_torch, builds)


def _fix(cluster: ClusterSpec) -> str:
    builds = allowed_builds(cluster)
    if cluster.software.index:
        return f"Leave out {_KEY}.index, or name one that has such a build. Other indexes go in pip's settings."
    example = "rocm7.2" if any(build.startswith("rocm") for build in builds) else "cu126"
    return f"Name a module or an image that has one, or a build to fetch, as in {_KEY}.torch_builds=[{example}]."

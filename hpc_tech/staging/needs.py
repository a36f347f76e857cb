"""Work out which packages a run needs."""

import functools
import importlib.metadata
import os
import re
from collections.abc import Iterable

from batchyard.spec.paths import absolute
from batchyard.spec.spec import Spec

# Only the machine that stages needs these.
_FOR_STAGING = ("uv", "pip")
# An archive may hold Parquet.
_HOLDS_ARROW = re.compile(r"\.(parquet|arrow|zip|tar|t[gx]z|tbz2?)\b", re.I)
# Any other name may be a data set on the Hub, or a folder that only the site has.
_NAMES_FILES = re.compile(r"^(sample|run):|\.(\w{2,5}|ndjson|\w+xliff)$")


@functools.cache
def _extras() -> set[str]:
    """Return the names of batchyard's extras. A code snapshot has no package metadata, and so gives none."""
    found = importlib.metadata.distributions(name="batchyard")
    return {extra for package in found for extra in package.metadata.get_all("Provides-Extra") or ()}


def _may_need_arrow(name: str) -> bool:
    """Tell whether reading this data may need PyArrow: by its files if it is a local folder, or else by its name."""
    if not os.path.isdir(folder := absolute(name)):  # noqa: PTH112
        return bool(_HOLDS_ARROW.search(name)) or not _NAMES_FILES.search(name)
    return any(_HOLDS_ARROW.search(file) for _, _, files in os.walk(folder, followlinks=True) for file in files)


def extras_for(spec: Spec) -> set[str]:
    """Return the extras that a run needs: those that its action lists, and those that follow from its settings."""
    reads = spec.action.reads
    paths = [source.path for source in spec.data.read_sources if source.path]
    is_quantized = spec.peft.method == "qlora" or spec.model.quantization in ("4bit", "8bit")
    wanted = {
        "train": "model" in reads,
        "deepspeed": "deepspeed" in reads and bool(spec.deepspeed.config or spec.deepspeed.file),
        "qlora": "model" in reads and (is_quantized or spec.trainer.needs_bitsandbytes),
        "data": "data" in reads and any(map(_may_need_arrow, paths)),
    }
    named = {*spec.action.extras, *spec.trainer.trackers}.union(*(one.needed_extras() for one in spec.own_sections))
    return ({extra for extra, is_wanted in wanted.items() if is_wanted} | named) & _extras()


def requirements_for(extras: Iterable[str]) -> list[str]:
    """Return batchyard's requirements with those of these extras. batchyard itself is sent as a code snapshot."""
    from packaging.requirements import Requirement

    declared = [line for found in importlib.metadata.distributions(name="batchyard") for line in found.requires or ()]
    chosen, wanted = set(), ["", *extras]
    for extra in wanted:
        for needed in map(Requirement, declared):
            if needed.marker is None or needed.marker.evaluate({"extra": extra, "sys_platform": "linux"}):
                if needed.name == "batchyard":
                    wanted += needed.extras - set(wanted)
                elif needed.name not in _FOR_STAGING:
                    needed.marker = None
                    chosen.add(str(needed))
    return sorted(chosen)

"""Resolve the names of data inputs.

Besides paths and Hub ids, `sample:NAME` is a corpus shipped with batchyard, and `run:ID` is the data that a run left.
"""

import contextlib
import os
import re
from pathlib import Path

from batchyard.runs.folder import Root, Run
from batchyard.spec.data import DataSpec
from batchyard.spec.errors import Refused, RunError
from batchyard.spec.spec import PlannedSpec
from batchyard.spec.storage import load_spec

SAMPLES_DIR = Path(__file__).parent / "samples"
SAMPLE_PREFIX, RUN_PREFIX = "sample:", "run:"
# `run:ID` as a word of a shell line or of a variable's value.
NAMED_RUN = re.compile(rf"(?<![^\s='\"]){RUN_PREFIX}([\w.-]+-[0-9a-f]{{10}}(?:-\d+)?)(?![\w-])")
WILDCARD = re.compile(r"[*?[]")
_HUB_ID = re.compile(r"(?!data/|datasets/)[A-Za-z0-9][\w-]*/[A-Za-z0-9][\w.-]*", re.ASCII)
_FILE_SUFFIX = re.compile(r"\.([a-z]{2,3}|jsonl?|ndjson|parquet|xlsx|bz2)$", re.I)


def sample_names() -> dict[str, Path]:
    return {SAMPLE_PREFIX + path.stem: path for path in SAMPLES_DIR.iterdir() if path.suffix in (".tsv", ".txt")}


def is_hub_id(name: str) -> bool:
    """Return whether a name has the form `OWNER/NAME`, does not look like a file, and OWNER is no folder here."""
    return bool(_HUB_ID.fullmatch(name)) and not _FILE_SUFFIX.search(name) and not os.path.lexists(Path(name).parent)


def is_path(name: str) -> bool:
    return not name.startswith((SAMPLE_PREFIX, RUN_PREFIX)) and not is_hub_id(name)


def all_inputs(data: DataSpec) -> tuple[str, ...]:
    """Return every path, Hub id, sample and run that the data names."""
    return tuple(name for source in data.read_sources for name in source.inputs)


def is_held_out_by(data: DataSpec, run_id: str) -> bool:
    return all(source.path == RUN_PREFIX + run_id for source in data.all_sources)


def file_of(name: str, root: str) -> Path:
    if name.startswith(RUN_PREFIX):
        return _data_of(Root(Path(root)).run(name.removeprefix(RUN_PREFIX)))
    return sample_names().get(name, SAMPLES_DIR / name) if name.startswith(SAMPLE_PREFIX) else Path(name)


def data_path(spec: PlannedSpec) -> str:
    """Return `data.path` as a path or a Hub id, also where it names a run or a sample."""
    if not spec.data.path:
        raise RunError("data.path is not set.")
    return str(file_of(spec.data.path, spec.root))


def _data_of(run: Run) -> Path:
    with contextlib.suppress(Refused):
        if own := load_spec(run.spec_file).action.data_file:
            return run.dir / own
    return run.validation_file


def source_names(data: DataSpec) -> list[str]:
    """Return each source's name in messages and results. A single source has the empty name."""
    if len(sources := data.all_sources) == 1:
        return [""]
    return [source.name or _stem(Path((*source.inputs, "")[0])) for source in sources]


def _stem(path: Path) -> str:
    """Return `news` for `news.tsv`, and also for `news-*.tsv` and `news/*.tsv`."""
    stem = path.name.partition(".")[0]
    if not WILDCARD.search(stem) or ("*" not in stem and os.path.lexists(path)):
        return stem
    return WILDCARD.split(stem)[0].rstrip("-_") or _stem(path.parent)

"""Trace the runs that a model came from, through adapters, merged copies and copied folders."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path

from batchyard.models import locate
from batchyard.runs import files
from batchyard.runs.folder import RUN_ID, Root, Run
from batchyard.spec.errors import Refused
from batchyard.spec.model import split_step
from batchyard.spec.spec import PlannedSpec
from batchyard.spec.storage import load_spec

# It has no suffix, so it is no part of the model's fingerprint.
_MAKER_FILE = "BATCHYARD_RUN"


def record_maker(model_folder: Path, run: Run) -> None:
    """Name the run in its model's folder, so that a copy can be traced to it."""
    files.write_text(model_folder / _MAKER_FILE, f"{run.id}\n")


def ancestry(
    name: str | None, root: Root, awaited: Mapping[str, PlannedSpec]
) -> Iterator[tuple[Run, PlannedSpec | None]]:
    """Yield the run that made a model and each run before it, with their specs. A spec that is gone is None."""
    passed = set()
    while name and (name, root) not in passed:
        passed.add((name, root))
        if (run := _maker(name, root)) is None:
            name = locate.base_here(Path(name)) if Path(name).is_absolute() else None
            continue
        try:
            spec = awaited.get(run.id) or load_spec(run.spec_file)
        except Refused:
            yield run, None
            return
        yield run, spec
        name, root = None if spec.model.random_weights else spec.model.name, run.root
        if name and not Path(name).exists() and Path(name).is_relative_to(spec.root):
            name = str(root.dir / Path(name).relative_to(spec.root))


def _maker(name: str, root: Root) -> Run | None:
    if "/" not in name:
        return root.run(run_id) if RUN_ID.fullmatch(run_id := split_step(name)[0]) else None
    folder = Path(name)
    # A run's model, or one of its checkpoints.
    for parent in folder.parents[:2] if folder.is_absolute() else ():
        if RUN_ID.fullmatch(parent.name) and (parent.parent.name == "runs" or Run(parent).spec_file.exists()):
            return Run(parent)
    with contextlib.suppress(OSError, ValueError):
        if RUN_ID.fullmatch(run_id := Path((folder / _MAKER_FILE).read_text().strip()).name):
            return root.run(run_id)
    return None

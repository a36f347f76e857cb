"""Store the runs' code in their job's folder, and record when a run continues with code that is not its id's."""

import dataclasses
import json
from collections.abc import Iterable, Mapping
from pathlib import Path

from batchyard.launch.own_code.code import Code, digest_of, read
from batchyard.runs import files
from batchyard.runs.folder import Attempt, Run
from batchyard.spec.errors import RunError
from batchyard.spec.spec import PlannedSpec

_NAME = "code.json"
_EDITED = "code-edited.json"
_FIX = "`resume` goes on with the file as it is then, and submitting the command again starts a run of the new code."


def keep(job_folder: Path, codes: Mapping[str, Code]) -> None:
    """Write each run's code, given by run id, to one file in the job's folder. What runs share is stored once."""
    texts: dict[str, int] = {}
    records: dict[str, int] = {}
    runs = {}
    for run_id, code in codes.items():
        if code.digests or code.awaited:
            copies = {path: texts.setdefault(text, len(texts)) for path, text in code.copies.items()}
            record = json.dumps(vars(code) | {"copies": copies}, default=sorted)
            runs[run_id] = records.setdefault(record, len(records))
    if runs:
        files.write_json(job_folder / _NAME, {"runs": runs, "records": list(records), "texts": list(texts)})


def kept_for(attempt: Attempt) -> Code | None:
    """Return the code that was stored when this attempt was submitted, or None."""
    claim = attempt.claim()
    kept = claim and files.read_json(attempt.run.root.dir / claim["job"] / _NAME)
    if not kept or attempt.run.id not in kept["runs"]:
        return None
    code = files.as_record(Code, json.loads(kept["records"][kept["runs"][attempt.run.id]]))
    copies = {path: kept["texts"][index] for path, index in code.copies.items()}
    in_place, installs, late = set(code.in_place), set(code.installs), set(code.late)
    return dataclasses.replace(code, copies=copies, in_place=in_place, installs=installs, late=late)


def record(attempt: Attempt, spec: PlannedSpec, code: Code) -> None:
    """Record which code an attempt starts with. After `resume` that may differ from the code in the run's id."""
    if code.digests:
        attempt.write("code", {"fingerprint": code.fingerprint, "files": code.digests})
    if code.fingerprint != spec.fingerprints.get("code"):
        mark_as_edited(attempt, "it was resumed with other code")


def mark_as_edited(attempt: Attempt, reason: str) -> None:
    files.write_json(attempt.run.dir / _EDITED, {"attempt": attempt.number, "reason": reason})


def has_other_code(run: Run) -> bool:
    """Tell whether a run's checkpoints and result may come from other code than its id stands for."""
    return (run.dir / _EDITED).exists()


def changed(code: Code, paths: Iterable[str]) -> list[str]:
    """Return those of the paths that have been edited or deleted since `code` was read."""
    contents = ((path, read(path)) for path in sorted(paths))
    return [path for path, content in contents if content is None or digest_of(content) != code.digests[path]]


def require_unchanged(attempt: Attempt, spec: PlannedSpec) -> None:
    """Raise `RunError` if a file that is read in place has changed since the run was submitted."""
    if (code := kept_for(attempt)) is None:
        if "code" in spec.fingerprints and not has_other_code(attempt.run):
            raise RunError("the record of its code is gone from the job's folder. `resume` the run.")
        return
    # A file outside the project may be invisible in a container, and then it cannot be run either.
    visible = (path for path in code.in_place if path.startswith(f"{code.folder}/") or Path(path).exists())
    if edited := changed(code, visible):
        raise RunError(f"{edited[0]} has changed since the run was submitted, and it cannot be run from a copy. {_FIX}")

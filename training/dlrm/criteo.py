"""Read Criteo's click logs as TorchRec's preprocessing writes them: `day_N_{dense,sparse,labels}.npy`."""

import re
from pathlib import Path
from typing import Any

from batchyard.models import fingerprints, format_1
from batchyard.runs import files
from batchyard.spec.errors import Problem, Refused
from batchyard.spec.spec import PlannedSpec
from batchyard.training.dlrm.settings import DlrmSpec

DENSE_FEATURES, SPARSE_FEATURES = 13, 26
_COLUMNS = {"dense": DENSE_FEATURES, "sparse": SPARSE_FEATURES, "labels": 1}
_FILE = re.compile(r"day_(\d+)_(dense|sparse|labels)\.npy")
_SAMPLED_RECORDS = 1024
_FIX = "Prepare the days as docs/dlrm.md describes."

# One day's memory-mapped arrays, under the keys "dense", "sparse" and "labels".
Day = dict[str, Any]


def open_days(path: str) -> list[Day]:
    """Memory-map and check each day's files, and return the days in order. The last is for validation."""
    matches = (_FILE.fullmatch(name) for name in files.names_in(Path(path)))
    numbers = sorted({match[1] for match in matches if match}, key=int)
    if len(numbers) < 2:
        reason = f"holds {len(numbers)} days, and one to train on and one to validate on are the least"
        raise Refused(Problem("dlrm.path", path, reason if Path(path).is_dir() else "no such folder", _FIX))
    days = [{part: _open(Path(path) / f"day_{number}_{part}.npy", part) for part in _COLUMNS} for number in numbers]
    for number, day in zip(numbers, days, strict=True):
        if len({len(array) for array in day.values()}) > 1:
            counts = ", ".join(f"{len(array):,} {part}" for part, array in day.items())
            raise Refused(Problem("dlrm.path", path, f"day {number}'s files differ in their records: {counts}", _FIX))
    return days


def _open(file: Path, part: str) -> Any:
    import numpy as np

    def refusal(reason: str) -> Refused:
        return Refused(Problem("dlrm.path", file.parent, f"{file.name} {reason}", _FIX))

    try:
        array: Any = np.lib.format.open_memmap(file, mode="r")
    except OSError as error:
        raise refusal(f"cannot be read: {error.strerror}") from None
    except (ValueError, EOFError):
        raise refusal("is cut short, or is no NumPy array") from None
    array = array[:, None] if array.ndim == 1 else array
    if array.shape[1:] != (_COLUMNS[part],) or array.dtype.kind not in ("iu" if part == "sparse" else "iufb"):
        raise refusal(f"holds {array.dtype} in the shape {array.shape}, not {_COLUMNS[part]} {part} columns")
    if part == "labels" and not np.isin(array[:_SAMPLED_RECORDS], (0, 1)).all():
        raise refusal("holds values other than 0 and 1")
    return array


def records_in(days: list[Day]) -> int:
    return sum(len(day["labels"]) for day in days)


def fingerprint(path: str, root: str, *, remember: bool) -> str:
    paths = (Path(path, name) for name in files.names_in(Path(path)) if _FILE.fullmatch(name))
    return fingerprints.of_files(paths, root, remember=remember)


def find_change(spec: PlannedSpec, days: list[Day]) -> Problem | None:
    """Return a problem if the files have changed since the run was submitted, and otherwise None."""
    path, submitted = str(DlrmSpec.of(spec).path), spec.fingerprints["criteo"]
    if format_1.is_sampled(submitted):
        found = format_1.sample_arrays(array for day in days for array in day.values())
    else:
        found = fingerprint(path, spec.root, remember=not spec.dry_run)
    problem = Problem("dlrm.path", path, "has changed since this run was submitted", "Restore it, or submit anew.")
    return None if found == submitted else problem

"""Remove runs, or only their weights, unless another run depends on them."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from batchyard.launch.control.leftover import Leftover, files_in
from batchyard.launch.control.needs import Needs
from batchyard.launch.control.select import select_runs
from batchyard.launch.status import Status, statuses
from batchyard.models.locate import base_here
from batchyard.runs import files, ledger
from batchyard.runs.folder import Root, Run
from batchyard.spec.errors import Problem, Refused

_HASH = re.compile(r"-[0-9a-f]{10}(?:-\d+)?(?![0-9a-f])")


def weight_folders(run: Run) -> list[Path]:
    """Return those of a run's `model/` and `checkpoints/` that hold something."""
    return [folder for folder in (run.model_dir, run.checkpoints_dir) if folder.is_symlink() or files.names_in(folder)]


def plan_removal(root: Root, runs: Sequence[Run], *, only_weights: bool) -> list[tuple[Status, list[Leftover]]]:
    """Return the folders to remove of each run. Raises `Refused` if one is active, or another run depends on it."""
    everyone = {status.run: status for status in statuses(select_runs(root, None))}
    # A run that has ended and is named too gives up what it needs, also where it has no weights of its own.
    named = set(runs)
    others = [status for run, status in everyone.items() if run not in named or status.is_active]
    runs = [run for run in runs if weight_folders(run) or not only_weights]
    problems = [
        Problem("", None, f"{run.id} is {everyone[run].state}", "Cancel it first, or wait for it to end.")
        for run in runs
        if everyone[run].is_active
    ]
    problems += _check_dependents(runs, others, only_weights=only_weights)
    if problems:
        raise Refused(*problems)
    folders = {run: weight_folders(run) if only_weights else [run.dir] for run in runs}
    return [(everyone[run], [_all_of(folder, run) for folder in folders[run]]) for run in runs]


def _all_of(folder: Path, run: Run) -> Leftover:
    """List a folder's files, the weights first. A link is removed, and what it leads to is not."""
    if link := next((path for path in (run.dir, folder) if path.is_symlink()), None):
        return Leftover(folder, "a link", (link,) if link == folder else ())
    weights = weight_folders(run)
    return Leftover(folder, "", tuple(sorted(files_in(folder), key=lambda path: set(weights).isdisjoint(path.parents))))


def _check_dependents(runs: Sequence[Run], others: Sequence[Status], *, only_weights: bool) -> Iterator[Problem]:
    """Refuse to remove what one of `others` names by its id, or reaches by a path or a link."""
    # Runs of different experiments may share a hash.
    by_hash = defaultdict(list)
    for run in runs:
        for found in _HASH.findall(run.id)[-1:]:
            by_hash[found].append(run)
    doomed = {run: weight_folders(run) if only_weights else [run.dir] for run in runs}
    for other in others:
        is_completed, base = other.state == "completed", base_here(other.run.model_dir) or ""
        base += f" {os.path.realpath(base)}" if Path(base).is_absolute() else ""
        # A completed run has no more use for weights that it only read, but its report and its card need the spec.
        text = base if only_weights and is_completed else " ".join([base, *_texts_of(other.run), *other.after])
        needed = {run for found in _HASH.findall(text) for run in by_hash.get(found, ()) if run.id in text}
        needs = Needs(other.run.root)
        if is_completed:
            needs.add_links(other.run)
        else:
            needs.add(other.run, attempt=other.attempt, is_completed=False)
        needed |= {run for run in runs if needs and any(map(needs.has, doomed[run]))}
        for run in sorted(needed - {other.run}, key=lambda run: run.id):
            how = "is an adapter for" if run.id in base else "comes from" if is_completed else "still needs"
            fix = f"Wait for {other.id} to end, or cancel it" if other.is_active else f"Remove {other.id} too"
            fix += ", or remove only the weights with --weights." if how == "comes from" and not only_weights else "."
            yield Problem("", None, f"{other.id} {how} {run.id}", fix)


def _texts_of(run: Run) -> list[str]:
    """Return the text of the files in which a run names other runs."""
    return [path.read_text(errors="replace") for path in (run.spec_file, run.dir / "choice.json") if path.is_file()]


def remove(status: Status, leftovers: Sequence[Leftover]) -> tuple[int, list[OSError]]:
    """Remove what `plan_removal` listed for one run. Return the bytes freed, and any errors."""
    freed, errors, run = 0, list[OSError](), status.run
    for leftover in leftovers:
        if leftover.path == run.dir:
            # The weights go first, since recording the run's cost takes disk space, and the quota may be full.
            weights = [] if run.dir.is_symlink() else [_all_of(folder, run) for folder in weight_folders(run)]
            freed, errors = remove(status, weights)
            if errors:
                break
            ledger.keep_entries(run, failed=status.has_failed)
        size, failures = leftover.remove()
        freed, errors = freed + size, errors + failures
        if not (failures or leftover.path.is_symlink() or run.dir.is_symlink()):
            # Only empty folders are left.
            files.remove_folder(leftover.path)
    return freed, errors

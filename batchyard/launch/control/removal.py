"""Remove runs, or only their weights, unless another run stands on them."""

import re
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
    return [folder for folder in (run.model_dir, run.checkpoints_dir) if folder.is_symlink() or files.names_in(folder)]


def plan_removal(root: Root, runs: Sequence[Run], *, only_weights: bool) -> list[tuple[Status, list[Leftover]]]:
    """Return the folders to remove of each run. Raises `Refused` if one is active, or another run stands on it."""
    everyone = {status.run: status for status in statuses(select_runs(root, None))}
    runs = [run for run in runs if weight_folders(run) or not only_weights]
    problems = [
        Problem("", None, f"{run.id} is {everyone[run].state}", "Cancel it first, or wait for it to end.")
        for run in runs
        if everyone[run].is_active
    ]
    problems += _check_dependents(runs, list(everyone.values()), only_weights=only_weights)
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


def _check_dependents(runs: Sequence[Run], everyone: Sequence[Status], *, only_weights: bool) -> Iterator[Problem]:
    chosen = set(runs)
    by_hash = {found[-1]: run for run in runs if (found := _HASH.findall(run.id))}
    for other in everyone:
        if other.run in chosen:
            continue
        is_completed, base = other.state == "completed", base_here(other.run.model_dir) or ""
        # A completed run has no more use for weights that it only read, but its report and its card need the spec.
        named = "" if only_weights and is_completed else _text_of(other.run) + " ".join(other.after)
        needed = {by_hash[found] for found in _HASH.findall(f"{base} {named}") if found in by_hash}
        needed = {run for run in needed if run.id in f"{base} {named}"}
        links = Needs(other.run.root)
        links.add_links(other.run)
        needed |= {
            run for run in runs if links and any(map(links.has, weight_folders(run) if only_weights else [run.dir]))
        }
        for run in sorted(needed, key=lambda run: run.id):
            how = "is an adapter for" if run.id in base else "comes from" if is_completed else "still needs"
            fix = f"Name {other.id} too"
            fix += ", or remove only the weights with --weights." if how == "comes from" and not only_weights else "."
            yield Problem("", None, f"{other.id} {how} {run.id}", fix)


def _text_of(run: Run) -> str:
    """Return the text of the files in which a run names other runs."""
    paths = (run.spec_file, run.dir / "choice.json")
    return " ".join(path.read_text(errors="replace") for path in paths if path.is_file()) + " "


def remove(status: Status, leftovers: Sequence[Leftover]) -> tuple[int, list[OSError]]:
    """Remove what `plan_removal` listed for one run. Returns the bytes that came free, and why any file stayed."""
    freed, errors, run = 0, list[OSError](), status.run
    for leftover in leftovers:
        if leftover.path == run.dir:
            # The weights go first, since keeping the run's cost takes a little room, and the quota may be full.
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

"""Update a site's counterpart of the user's working folder. Jobs start in it, and may write there."""

import hashlib
import itertools
from collections.abc import Iterator
from pathlib import Path

from batchyard.console.messages import warn
from batchyard.launch.control.select import select_runs
from batchyard.launch.job.manifest import Manifest
from batchyard.launch.own_code.kept import kept_for
from batchyard.launch.status import statuses
from batchyard.runs import files
from batchyard.runs.folder import Root, Run
from batchyard.spec.errors import Problem, Refused
from batchyard.spec.storage import load_spec

# In a bundle: the folder of the files, and a JSON file that says which are executable and whether scripts were sent.
FILES, LISTING = "work", "work.json"
# In the work folder: the SHA-256 of each file as it was sent.
_SENT = ".batchyard-sent.json"


def update(bundle: Path, folder: Path, root: Root, *, overruled: bool) -> None:
    """Write a bundle's files into the work folder, and delete those that the user has deleted since sending them.

    Queued runs have copies of their code, so a change is refused only if one of them reads that file in place.
    """
    record = files.read_json(bundle / LISTING)
    listing: dict[str, bool] = record["files"]
    contents = {name: (bundle / FILES / name).read_bytes() for name in listing}
    there = {name: (folder / name).read_bytes() for name in listing if (folder / name).is_file()}
    sent: dict[str, str] = files.read_json(folder / _SENT) or {}
    gone = [name for name in sent if name not in listing and (record["own_code"] or name.startswith("prompts/"))]
    # A file that a job has rewritten is that job's.
    stale = [name for name in gone if (folder / name).is_file() and _digest((folder / name).read_bytes()) == sent[name]]
    edited = [name for name in there if there[name] != contents[name]]
    changed = [name for name in (*edited, *stale) if not name.startswith("prompts/")]
    for run, names in itertools.islice(_runs_affected_by(changed, root, folder), 1):
        reason = f"{run.id} is queued, and sending the changes to {', '.join(names[:5])} changes what it runs"
        if not overruled:
            raise Refused(Problem("", None, reason, "Wait until it has started, or cancel it.", check="queued-scripts"))
        warn(reason)
    for name in stale:
        (folder / name).unlink(missing_ok=True)
    now = {name: sent[name] for name in sent if name not in gone} | {name: _digest(contents[name]) for name in listing}
    if now != sent:
        files.write_json(folder / _SENT, now)
    for name, is_executable in listing.items():
        path = folder / name
        if there.get(name) != contents[name]:
            path.parent.mkdir(parents=True, exist_ok=True)
            # By rename, since bash reads a script as it goes.
            (new := path.with_name(f".{path.name}.{bundle.name}")).write_bytes(contents[name])
            new.replace(path)
        if is_executable:
            path.chmod(path.stat().st_mode | 0o100)


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _runs_affected_by(changed: list[str], root: Root, folder: Path) -> Iterator[tuple[Run, list[str]]]:
    """Yield the queued runs that read some of these files in place, each with those files."""
    for status in statuses(select_runs(root, None)) if changed else ():
        attempt, claim = status.run.latest_attempt(), status.run.latest_claim()
        is_queued = status.state == "pending" and status.job_id
        if not (is_queued and attempt and claim and Manifest.read(root.dir / claim["job"]).cwd == str(folder)):
            continue
        if code := kept_for(attempt):
            names = [name for name in changed if str(folder / name) in code.in_place]
        else:
            # Nothing is known of what such a line reads, as when an earlier release submitted it.
            names = changed if load_spec(status.run.spec_file).shell_line else []
        if names:
            yield status.run, names

"""Run a shell line as it was submitted: unchanged if its files are, and otherwise from the copies of them."""

import contextlib
import os
import shutil
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from batchyard.launch.own_code import kept, redirect
from batchyard.launch.own_code.code import Code, read, written_mark
from batchyard.runs import files
from batchyard.runs.context import Context
from batchyard.runs.folder import Attempt

# The most entries to link in a folder above the project, such as /scratch.
_MOST_LINKS = 1000
_MOST_WAIT_SECONDS = 60
_ENDED = ".ended"


@contextlib.contextmanager
def as_submitted(line: str, context: Context) -> Iterator[tuple[str, dict[str, str]]]:
    """Yield the line to run and the variables that it needs, and afterwards move its outputs out of the copies."""
    attempt = context.attempt
    if (code := kept.kept_for(attempt)) is None:
        yield line, {}
        return
    _clear_up_after_kills(context)
    edited = kept.changed(code, code.digests.keys() - code.in_place)
    try:
        if edited:
            print(f"{code.name_of(edited[0])} has changed since the run was submitted, so this runs its copy.")
            if not (top := _copies_folder(attempt)).exists():
                _write_copies(code, top)
            yield code.copies[""], _variables(code, top)
        else:
            yield line, {}
    finally:
        _note_what_it_wrote(code, attempt)
        _note_late_edits(code, attempt, code.in_place if edited else set(code.digests))
        if edited and _is_last_to_end(context):
            _move_outputs_back(attempt)


def _copies_folder(attempt: Attempt) -> Path:
    """Return the folder for an attempt's copies. It is in the job's folder, which all nodes and containers see."""
    claim = attempt.claim()
    job_folder = attempt.run.root.dir / claim["job"] if claim else attempt.dir
    return job_folder.resolve() / f"code-{attempt.run.id}-{attempt.number}"


def _clear_up_after_kills(context: Context) -> None:
    """Move back the outputs that killed attempts left beside their copies, such as a checkpoint that all ranks need."""
    deadline = time.monotonic() + _MOST_WAIT_SECONDS
    for earlier in context.run.attempts()[:-1]:
        if context.rank == 0:
            _move_outputs_back(earlier)
        while context.rank and _copies_folder(earlier).exists() and time.monotonic() < deadline:
            time.sleep(0.2)


def _variables(code: Code, top: Path) -> dict[str, str]:
    installs = ":".join(sorted(code.installs))
    return {
        redirect.VARIABLE: str(top),
        redirect.PYTHON_VARIABLE: sys.executable,
        redirect.INSTALLS_VARIABLE: installs,
        "PYTHONPATH": redirect.search_path(os.environ.get("PYTHONPATH", ""), str(top), installs),
    }


def _write_copies(code: Code, top: Path) -> None:
    """Write each copy at its original's path under `top`, with symlinks to the original's neighbours around it."""
    copies = {Path(path): text for path, text in code.copies.items() if path}
    # The first rank to finish this does it for all.
    with contextlib.suppress(FileExistsError), files.new_folder(top) as new:
        (new / _ENDED).mkdir()
        shutil.copyfile(redirect.__file__, new / redirect.NAME)
        for path, text in copies.items():
            (copy := Path(f"{new}{path}")).parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(os.fsencode(text))
            copy.chmod(copy.stat().st_mode | 0o100)
        for folder in {folder for path in copies for folder in path.parents}:
            with contextlib.suppress(OSError):
                names = set(os.listdir(folder)) - {*os.listdir(f"{new}{folder}"), "__pycache__"}  # noqa: PTH208
                is_near = folder.is_relative_to(code.folder) or any(path.parent == folder for path in copies)
                for name in names if is_near or len(names) <= _MOST_LINKS else ():
                    Path(f"{new}{folder}", name).symlink_to(folder / name)
        files.write_json(new / _ENDED / "copies.json", [str(path) for path in copies])


def _is_last_to_end(context: Context) -> bool:
    ended = _copies_folder(context.attempt) / _ENDED
    with contextlib.suppress(OSError):
        (ended / str(context.rank)).touch()
    return sum(name.isdigit() for name in files.names_in(ended)) == context.world_size


def _move_outputs_back(attempt: Attempt) -> None:
    """Move the files that the line wrote beside its copies to the original folders, and remove the copies."""
    top = _copies_folder(attempt)
    if (listed := files.read_json(top / _ENDED / "copies.json")) is None:
        return
    copies = set(map(Path, listed))
    folders = {folder for path in copies for folder in path.parents}
    try:
        for folder in folders:
            for made in Path(f"{top}{folder}").iterdir():
                place = folder / made.name
                is_ours = place in copies or place in folders or made.name in (_ENDED, redirect.NAME, "__pycache__")
                if not is_ours and not made.is_symlink():
                    _move(made, place)
    except OSError as error:
        print(f"warning: what the line wrote beside its code stays in {top}: {error}", file=sys.stderr)
        return
    files.remove_folder(top)


def _move(made: Path, place: Path) -> None:
    if made.is_dir() and not made.is_symlink() and place.is_dir():
        for inner in made.iterdir():
            _move(inner, place / inner.name)
    else:
        place.parent.mkdir(parents=True, exist_ok=True)
        shutil.move(made, place)


def _note_what_it_wrote(code: Code, attempt: Attempt) -> None:
    """Mark the scripts and configs that the line wrote.

    Otherwise the next submission would take them for inputs, get another id, and not find this run.
    """
    for path, named_by in code.awaited.items():
        if (content := read(path)) is not None:
            mark = written_mark(attempt.run.root, named_by, code.name_of(path), content)
            with contextlib.suppress(OSError):
                mark.parent.mkdir(parents=True, exist_ok=True)
                mark.touch()


def _note_late_edits(code: Code, attempt: Attempt, read_in_place: set[str]) -> None:
    """Mark the run if a file that is read late changed while the line ran, since it may have run the edit."""
    if edited := kept.changed(code, code.late & read_in_place):
        reason = f"{code.name_of(edited[0])} changed while the line ran"
        print(f"warning: {reason}, so submitting it again starts a new run.", file=sys.stderr)
        with contextlib.suppress(OSError):
            kept.mark_as_edited(attempt, reason)

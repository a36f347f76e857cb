"""Find the files and folders that runs depend on: those that their specs name, and that their links lead to."""

import contextlib
import glob
import os
import re
from collections.abc import Iterator
from pathlib import Path

from batchyard.data_tools.inputs import NAMED_RUN
from batchyard.launch.control.leftover import files_in
from batchyard.launch.job.manifest import submitted_from
from batchyard.models.locate import adapter_base
from batchyard.runs.folder import Root, Run
from batchyard.spec.errors import Refused
from batchyard.spec.model import split_step
from batchyard.spec.storage import load_spec

_SHELL_WORD = re.compile(r"[^\s'\"=,:;|&<>()]+")
# The part of a path from its first glob or variable on, which only a shell can expand.
_OPEN_END = re.compile(r"[*?\[{$].*")
# The part of a path inside the root. What comes before it may be a variable, or where the root was moved from.
_IN_ROOT = re.compile(r"([^/]+/checkpoints\b.*)|\b(staged/(?:inputs|environments)/.*)")


class Needs:
    """The paths that some runs depend on.

    A run is read once for each attempt, so adding it again costs little and misses no new submission.
    """

    def __init__(self, root: Root) -> None:
        self._root = root
        self._read: set[tuple[str, int, bool]] = set()
        # Real paths. One that ends in a slash stands for a file or folder, and any other for all names that start so.
        self._places: set[str] = set()

    def add(self, run: Run, *, attempt: int, is_completed: bool) -> None:
        """Add the paths that a run's spec names, and those that its links lead to."""
        if (key := (run.id, attempt, is_completed)) in self._read:
            return
        # A submission claims a run before it writes the spec.
        if run.spec_file.exists():
            self._read.add(key)
        cwd, (of_model, others, given) = submitted_from(run) or Path.cwd(), _texts_of(run)
        self._places.update(place for text in of_model for place in self._named(text, cwd))
        # A completed run has no more use for its staged data. It still needs the model that it started from.
        spent = f"{os.path.realpath(self._root.staged_dir)}/"
        named = (place for text in others for place in self._named(text, cwd))
        self._places.update(place for place in named if not (is_completed and place.startswith(spent)))
        self.add_links(run)
        if not is_completed:
            self._places.update(f"{os.path.realpath(run.root.run(run_id).dir)}/" for run_id in given)

    def __bool__(self) -> bool:
        return bool(self._places)

    def add_links(self, run: Run) -> None:
        links = (path for path in files_in(run.dir.resolve()) if path.is_symlink())
        # A resharded checkpoint links to its original, which does not make that needed.
        self._places.update(f"{os.path.realpath(link)}/" for link in links if link.parent.name != "resharded")

    def add_text(self, text: str) -> None:
        """Add the paths that a text, such as a job script, names."""
        self._places.update(self._named(text, self._root.dir))

    def has(self, folder: Path) -> bool:
        """Tell whether a run needs this folder, something in it, or a run's folder that holds it."""
        real, runs = f"{os.path.realpath(folder)}/", f"{os.path.realpath(self._root.dir / 'runs')}/"
        return any(
            place.startswith(real) or (real.startswith(place) and not runs.startswith(place) and real.startswith(runs))
            for place in self._places
        )

    def _named(self, text: str, cwd: Path) -> Iterator[str]:
        """Yield the real paths that a text may mean, as `RUN@STEP`, a path or a shell line."""
        run_id, step = split_step(text)
        if step is not None:
            yield f"{os.path.realpath(self._root.run(run_id).model_at(step))}/"
        for word in {text, *_SHELL_WORD.findall(text)} if "/" in text else ():
            paths = [os.path.expanduser(word)]  # noqa: PTH111
            if found := _IN_ROOT.search(word):
                paths.append(f"{self._root.dir}/runs/{found[1]}" if found[1] else f"{self._root.dir}/{found[2]}")
            for path in paths:
                known = _OPEN_END.sub("", path)
                is_cut = known != path and not known.endswith("/")
                with contextlib.suppress(ValueError):
                    yield os.path.realpath(cwd / known) + "/" * (not is_cut)
                    yield f"{os.path.realpath(cwd / path)}/"
                    if known != path and "/checkpoints" in path:
                        matches = glob.glob(path, root_dir=cwd)  # noqa: PTH207
                        yield from (f"{os.path.realpath(cwd / match)}/" for match in matches)


def _texts_of(run: Run) -> tuple[list[str], list[str], list[str]]:
    """Return a spec's texts that name its model, all its others, and the ids that its line or `env` has as `run:ID`."""
    base = [adapter_base(run.model_dir) or ""]
    try:
        spec = load_spec(run.spec_file)
    except Refused:
        return [*base, run.spec_file.read_text(errors="replace") if run.spec_file.is_file() else ""], [], []
    tree = spec.model_dump(mode="json", exclude={"root", "placement"})
    given = [run_id for text in (spec.shell_line, *spec.env.values()) for run_id in NAMED_RUN.findall(text or "")]
    return [*base, *_strings(tree.pop("model"))], list(_strings(tree)), given


def _strings(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)

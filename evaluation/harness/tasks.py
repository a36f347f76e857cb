"""Which tasks a spec names and what data they read, as the harness's own index tells. It imports no torch."""

import json
import os
import subprocess
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from batchyard.data_tools import findings
from batchyard.hpc_tech import side_environments
from batchyard.hpc_tech.containers import container_words
from batchyard.models import fingerprints, locate
from batchyard.spec.errors import Problem, Refused
from batchyard.spec.memo import remembered
from batchyard.spec.paths import absolute
from batchyard.spec.spec import PlannedSpec

# What `datasets` takes for a format of files, in place of a data set's name.
FORMATS = ("json", "csv", "parquet", "arrow", "text")


@dataclass(frozen=True)
class Task:
    """Its fields have the names of the harness's YAML."""

    task: str
    dataset_path: str | None = None
    dataset_name: str | None = None
    dataset_kwargs: dict[str, Any] | None = field(default_factory=dict)
    unsafe_code: bool = False

    @property
    def is_on_hub(self) -> bool:
        return self.dataset_path not in (None, *FORMATS) and locate.is_hub_id(str(self.dataset_path))

    @property
    def dataset(self) -> tuple[str, str | None, str | None]:
        """Give its data set's id, subset and revision."""
        return str(self.dataset_path), self.dataset_name, (self.dataset_kwargs or {}).get("revision")

    @property
    def paths(self) -> list[str]:
        """Give the files, folders, patterns or addresses that it reads, unless its data is on the Hub."""
        found: list[str] = []
        if self.dataset_path in FORMATS:
            with_paths((self.dataset_kwargs or {}).get("data_files"), found.append)
        elif self.dataset_path and not self.is_on_hub:
            found.append(self.dataset_path)
        return found


def with_paths(data_files: Any, change: Callable[[str], Any]) -> Any:
    """Change each path in `data_files`, which may be one, a list, or either for each split."""
    if isinstance(data_files, dict):
        return {split: with_paths(value, change) for split, value in data_files.items()}
    if isinstance(data_files, list):
        return [with_paths(value, change) for value in data_files]
    return data_files and change(data_files)


def files_under(folder: Path) -> Iterator[Path]:
    for parent, folders, names in os.walk(folder, followlinks=True):
        folders[:] = [name for name in folders if not name.startswith(".") and name != "__pycache__"]
        yield from (Path(parent, name) for name in names if not name.startswith("."))


def tasks_here(names: Sequence[str], include_path: str | None) -> list[Task]:
    """Ask this machine's harness, as for staging. A folder that only the site has cannot be looked into."""
    folder = absolute(include_path) if include_path else None
    if folder and not folder.is_dir():
        return []
    python = side_environments.make_here("harness")
    return _tasks((python,), tuple(names), folder, str(Path(python).parents[1]), True)


def tasks_of(spec: PlannedSpec, names: Sequence[str], include_path: str | None) -> list[Task]:
    """Ask the harness that the run will use. Raises `Refused` for a name that it does not know."""
    container, folder = spec.cluster.software.container, Path(include_path) if include_path else None
    seen = [Path(spec.root), Path(__file__).parent, *filter(None, [folder])]
    words = container_words(container, seen)[0] if container.image else []
    return _tasks((*words, spec.environments["harness"]), tuple(names), folder, spec.root, not spec.dry_run)


@remembered
def _tasks(python: Sequence[str], names: Sequence[str], folder: Path | None, root: str, remember: bool) -> list[Task]:
    own = [path for path in files_under(folder) if path.suffix in (".yaml", "")] if folder else []
    request = [names, folder and str(folder)]
    key = ["harness", python[-1], request, fingerprints.of_files(own, root, remember=False)]
    if not (answer := findings.recall(key, root)):
        command = [*python, "-I", str(Path(__file__).with_name("program.py")), json.dumps(request)]
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
        if done.returncode:
            said = done.stderr.strip().rpartition("\n")[2][:300]
            raise Refused(Problem("lm_eval.tasks", None, f"the harness cannot read its tasks: {said}"))
        answer = json.loads(done.stdout.splitlines()[-1])
        if remember:
            findings.remember(key, root, answer)
    if answer["unknown"]:
        raise Refused(*(_unknown(name, close) for name, close in answer["unknown"].items()))
    return [Task(**task) for task in answer["tasks"]]


def _unknown(name: str, close: Sequence[str]) -> Problem:
    fix = f"Did you mean {' or '.join(close)}?" if close else "Your own go in a folder, named as lm_eval.include_path."
    return Problem("lm_eval.tasks", name, "the harness has no such task", fix)

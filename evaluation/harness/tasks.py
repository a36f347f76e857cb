"""Look up a spec's tasks, and the data that they read, in the harness's index without importing torch."""

import json
import subprocess
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from batchyard.data_tools import findings
from batchyard.hpc_tech import side_environments
from batchyard.hpc_tech.containers import container_command
from batchyard.models import fingerprints, locate
from batchyard.runs import files
from batchyard.spec.errors import Problem, Refused
from batchyard.spec.memo import remembered
from batchyard.spec.paths import absolute
from batchyard.spec.spec import PlannedSpec

# The names that `datasets.load_dataset` reads as a file format, and not as a data set.
FORMATS = ("json", "csv", "parquet", "arrow", "text")


@dataclass(frozen=True)
class Task:
    """One of the harness's tasks. The fields have the same names as in its YAML."""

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
        """The id, subset and revision of its data set."""
        return str(self.dataset_path), self.dataset_name, (self.dataset_kwargs or {}).get("revision")

    @property
    def paths(self) -> list[str]:
        """The files, folders, patterns or URLs that it reads. The list is empty if its data is on the Hub."""
        found: list[str] = []
        if self.dataset_path in FORMATS:
            with_paths((self.dataset_kwargs or {}).get("data_files"), found.append)
        elif self.dataset_path and not self.is_on_hub:
            found.append(self.dataset_path)
        return found


def with_paths(data_files: Any, change: Callable[[str], Any]) -> Any:
    """Apply `change` to each path in `data_files`, which is a path, a list, or a dict of those by split."""
    if isinstance(data_files, dict):
        return {split: with_paths(value, change) for split, value in data_files.items()}
    if isinstance(data_files, list):
        return [with_paths(value, change) for value in data_files]
    return data_files and change(data_files)


def tasks_here(names: Sequence[str], include_path: str | None) -> list[Task]:
    """Look up tasks with this machine's harness, for staging. None are found if only the site has `include_path`."""
    folder = absolute(include_path) if include_path else None
    if folder and not folder.is_dir():
        return []
    python = side_environments.make_here("harness")
    return _tasks((python,), tuple(names), folder, str(Path(python).parents[1]), True)


def tasks_of(spec: PlannedSpec, names: Sequence[str], include_path: str | None) -> list[Task]:
    """Look up tasks with the harness that the run will use. Raises `Refused` for an unknown name."""
    container, folder = spec.cluster.software.container, Path(include_path) if include_path else None
    mounts = [Path(spec.root), Path(__file__).parent, *filter(None, [folder])]
    in_container = container_command(container, mounts)[0] if container.image else []
    return _tasks((*in_container, spec.environments["harness"]), tuple(names), folder, spec.root, not spec.dry_run)


@remembered
def _tasks(python: Sequence[str], names: Sequence[str], folder: Path | None, root: str, remember: bool) -> list[Task]:
    """Run `program.py` by the command `python` to look up the tasks, unless the root's cache has its answer."""
    own = [path for path in files.under(folder) if path.suffix in (".yaml", "")] if folder else []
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
